"""The objects that guards can watch, and the C code that is known to be pure.

An object of a class that is written in Python keeps its state in its attributes, where guards see
it. One that is written in C may keep anything anywhere, so only the kinds listed here are watched.
"""

from collections import OrderedDict, defaultdict, deque, namedtuple
from functools import cache, lru_cache, partial
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    FunctionType,
    GenericAlias,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any, Generic

import numpy as np
import torch

from rlkit.tracing.marks import is_trusted

# Two values of one of these types are interchangeable if they are equal.
PLAIN = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device}
    | {kind for kind in np.sctypeDict.values() if kind is not np.void}
)
C_METHODS = MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType
C_FUNCTIONS = BuiltinFunctionType, np.ufunc, type(np.sum), type(cache(len))
CONTAINERS = OrderedDict, dict, list, deque, set

# The C classes that hold other objects for good, with the attributes under which they do.
HOLDERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    MethodWrapperType: ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
} | dict.fromkeys(C_METHODS, ("__objclass__",))

_STATELESS = object, Generic, type(...), type(NotImplemented), GenericAlias, UnionType
_DESCRIPTORS = (
    GetSetDescriptorType,
    MemberDescriptorType,
    type(vars(namedtuple("Example", "x"))["x"]),
)
_CONSTANTS = torch.layout, torch.memory_format, torch.finfo, torch.iinfo, np.dtype
_WATCHED_C_CLASSES = {
    *(*PLAIN, *CONTAINERS, *HOLDERS, *_STATELESS, *_DESCRIPTORS, *_CONSTANTS),
    *(defaultdict, frozenset, SimpleNamespace, FunctionType, ModuleType),
    *(np.ndarray, torch.Tensor.__base__),
}
_IMMUTABLE_TYPE = 1 << 8  # CPython's flag
_MAX_BYTES = 2**20  # of an array, which is compared before every replay

_PURE_MODULES = {"math", "cmath", "operator", "itertools", "collections", "types", "bisect"}
_PURE_BUILTINS = """abs all any bool bytes callable chr classmethod complex dict divmod enumerate
filter float format frozenset hash int isinstance issubclass iter len list map max min next object
ord pow property range repr reversed round set slice sorted staticmethod str sum super tuple type
zip NoneType""".split()  # noqa: SIM905
# Functions of trusted or pure modules that read files or seeds, or find things by unseen names.
_IMPURE = {"load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "import_module"}
_IMPURE |= {"attrgetter", "methodcaller", "initial_seed", "manual_seed", "seed", "set_rng_state"}
# Through these attributes, code reaches state without naming it.
INTROSPECTION = frozenset(
    """__dict__ __getattribute__ __getstate__ __reduce__ __reduce_ex__ __globals__ __builtins__
    __closure__ __defaults__ __kwdefaults__ __subclasses__ __traceback__ gi_frame""".split()  # noqa: SIM905
)


@lru_cache(maxsize=4096)
def is_written_in_c(cls: type) -> bool:
    """Whether a class is immutable or owns C methods. A class statement makes neither kind."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE) or any(
        (type(member) in C_METHODS and member.__objclass__ is cls)
        or (type(member) is BuiltinFunctionType and member.__self__ is cls)
        for member in vars(cls).values()
    )


def can_watch(value: Any) -> bool:
    """Whether all that this object holds is in places that guards compare."""
    cls: type = type(value)
    if issubclass(cls, np.ndarray) and (value.dtype.hasobject or value.nbytes > _MAX_BYTES):
        return False
    return _can_watch_instances_of(cls)


@lru_cache(maxsize=4096)
def _can_watch_instances_of(cls: type) -> bool:
    for base in cls.__mro__:
        if is_written_in_c(base):
            if not (base in _WATCHED_C_CLASSES or issubclass(base, tuple | np.dtype)):
                return False
        elif "__getattribute__" in vars(base) or (
            "__iter__" in vars(base) and issubclass(cls, list | deque | set | tuple | frozenset)
        ):
            return False  # it could hide its contents from the guards themselves
    return True


def is_pure(function: Any) -> bool:
    """Whether a C function or a C class computes its result from its arguments alone."""
    name, module = getattr(function, "__name__", ""), str(getattr(function, "__module__", ""))
    if isinstance(function, np.ufunc):
        return vars(np).get(name) is function
    if module == "builtins":
        is_exception = isinstance(function, type) and issubclass(function, BaseException)
        return is_exception or name in _PURE_BUILTINS
    module = module.lstrip("_")  # a module's C half has its name, after an underscore
    return (module in _PURE_MODULES or is_trusted(module)) and not is_known_impure(function)


def is_known_impure(function: Any) -> bool:
    """Whether a function or a class is one of a library's that guards must not trust."""
    module = str(getattr(function, "__module__", ""))
    is_of_library = is_trusted(module) or module == "operator"
    return module.startswith("numpy.random") or (is_of_library and function.__name__ in _IMPURE)


def description_of(value: Any) -> str:
    """The log's words for an object that cannot be watched."""
    cls = type(value)
    if issubclass(cls, (type, FunctionType, *C_FUNCTIONS)):
        return f"{value.__name__}(), which is not known to be pure"
    if issubclass(cls, np.ndarray):
        return f"an array of {value.dtype} with the shape {value.shape}, which cannot be watched"
    return f"a {cls.__name__}, which cannot be watched"
