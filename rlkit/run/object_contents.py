"""What an object of each kind holds, and how that is read and written back in place.

Workers use this too, so torch is looked at only if something else has imported it.
"""

from __future__ import annotations

import datetime
import enum
import inspect
import logging
import numbers
import os
import random
import re
import sys
import sysconfig
import types
import weakref
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rlkit.checks import InputError
from rlkit.run.stable_names import is_ours
from rlkit.types import Array, Unchanging

if TYPE_CHECKING:  # a worker may do without torch
    from torch import Tensor

SCALARS = frozenset({type(None), bool, int, float, str})
ITEMS = "[]"  # the items of a container count as one attribute, of this name
CONTAINERS = ("dict", "collection")
WITH_STATE = ("array", "tensor", "generator")
_VALUES = (str, bytes, numbers.Number, types.NoneType, tuple, frozenset, range, slice, enum.Enum)
_VALUES += (np.generic, np.dtype, os.PathLike, re.Pattern, datetime.date, datetime.timedelta)  # type: ignore[assignment]
_CONSTANTS = type, types.ModuleType, logging.Logger, weakref.ref, np.ufunc, np.memmap
_CALLABLES = types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, partial
_LIBRARY_DIRS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_NEVER_SAVED = ("not_saved", "_not_saved", "learned_by_wrappers")  # the sampler saves the third
_HEAP_TYPE = 1 << 9
Outline = tuple[Any, ...]  # the number of its hooks; for a tensor, then its shape
SettingKey = int | tuple[int, str]  # 0 in a tensor; in an optimizer, a group and a key


def package_of(module: str | None) -> str:
    return (module or "builtins").partition(".")[0]


@lru_cache(maxsize=4096)
def is_users(module: str | None) -> bool:
    """Whether the module of this name is neither rlkit's nor that of an installed library."""
    if module in sys.builtin_module_names or f"{module}".startswith("rlkit."):
        return False
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return module == "__main__" or not (file and _is_installed(file))


def _is_installed(file: str) -> bool:
    """pip lists each file that it installs, also outside site-packages, as with `--user`."""
    return file.startswith(_LIBRARY_DIRS) or any(
        Path(file).relative_to(folder).as_posix() in _installed_in(folder)
        for folder in Path(file).parents
    )


@cache
def _installed_in(folder: Path) -> set[str]:
    lists = (record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD"))
    return {line.partition(",")[0] for text in lists for line in text.splitlines()}


def kind_of(value: object) -> str:
    """Say how an object is saved.

    A "value" never changes, and a "constant" has no state. An "array", a "tensor" and a "generator"
    have a state. A "dict" and a "collection" have items. An "object", a "module", a "function" and
    a "callable" have attributes. An "opaque" object has more than its attributes, as a simulator
    that is written in C does.
    """
    cls: Any = type(value)
    return _kind_of_class(cls)


@lru_cache(maxsize=4096)
def _kind_of_class(cls: type) -> str:
    kinds: dict[str, Any] = {
        "value": _VALUES,
        "constant": _CONSTANTS,
        "function": types.FunctionType,
        "callable": _CALLABLES,
        "generator": (np.random.Generator, np.random.RandomState),
        "dict": dict,
        "collection": (list, deque, set),
    }
    if torch := sys.modules.get("torch"):
        kinds["value"] += torch.device, torch.dtype
        kinds["generator"] += (torch.Generator,)
        kinds |= {"tensor": torch.Tensor, "module": torch.nn.Module}
    exact = {np.ndarray: "array", random.Random: "generator", types.SimpleNamespace: "object"}
    if issubclass(cls, Unchanging):
        return "constant"
    if kind := exact.get(cls) or next((k for k in kinds if issubclass(cls, kinds[k])), None):
        return kind
    return "object" if all(map(_is_plain_python, cls.__mro__[:-1] or [cls])) else "opaque"


def _is_plain_python(cls: type) -> bool:
    """Whether attributes are all that a class holds, unlike C's or a file's or a thread's."""
    package = package_of(cls.__module__)
    if package in sys.stdlib_module_names and not is_users(cls.__module__):
        return package in ("abc", "typing", "argparse")
    made_in_c = inspect.isbuiltin(vars(cls).get("__new__")) or not cls.__flags__ & _HEAP_TYPE
    return not (made_in_c or isinstance(vars(cls).get("__init__"), types.WrapperDescriptorType))


def state_dict_owner(cls: type) -> type | None:
    """Find the class that wrote this one's `state_dict`, if any. That of torch's modules does not
    count, as it holds less than their attributes do.
    """
    if not hasattr(cls, "load_state_dict"):
        return None
    methods = {"state_dict", "get_extra_state"}
    owner = next((base for base in cls.__mro__ if methods & vars(base).keys()), None)
    is_plain_module = (
        owner and _kind_of_class(owner) == "module" and owner.__module__.startswith("torch.")
    )
    return None if is_plain_module else owner


def _names(listed: object) -> tuple[str, ...]:
    if isinstance(listed, tuple | list | set | frozenset):
        return tuple(listed)
    return (listed,) if isinstance(listed, str) else ()


def not_saved(value: object) -> set[str]:
    """The attributes that a resume leaves as the launcher made them, by the lists of the object,
    its class and that one's bases. rlkit's own classes call their lists `_not_saved`."""
    classes = (value if isinstance(value, type) else type(value)).__mro__
    spaces = *map(vars, classes), getattr(value, "__dict__", {})
    lists = (space.get(key) for space in spaces for key in ("not_saved", "_not_saved"))
    return {*_NEVER_SAVED, *(name for listed in lists for name in _names(listed))}


def no_place(path: str) -> InputError:
    return InputError(
        f"cannot resume: the snapshot holds {path}, which the launcher no longer builds. Build it "
        "again under that name; or, to go on without it, list its attribute in `not_saved`"
    )


@cache
def _module_internals() -> frozenset[str]:
    return frozenset(vars(sys.modules["torch"].nn.Module())) - {"training"}


def read_attributes(kind: str, value: Any) -> dict[str, Any]:
    """Read an object's attributes, a module's weights and layers, or a function's variables."""
    if kind == "function":
        return _variables(value)
    if kind == "callable":
        names = "__self__", "__func__", "func", "args", "keywords"
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if kind == "class":
        shared = {name: item for base in value.__mro__[::-1] for name, item in _shared_by(base)}
        return {name: getattr(item, "__func__", item) for name, item in shared.items()}
    if kind == "module":
        own, hidden = vars(value), _module_internals()
        is_stock = type(value).__module__.startswith("torch.")
        found = {k: v for k, v in own.items() if k not in hidden and not (is_stock and k[0] == "_")}
        for members in own["_parameters"], own["_buffers"], own["_modules"]:
            found.update(members.items())
        return found
    if kind in CONTAINERS:
        added = getattr(value, "__dict__", value)  # by a subclass
        return {ITEMS: read_state(kind, value)} | ({} if added is value else added)
    state: Any = object.__getstate__(value)
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else dict(state or {})


def _shared_by(cls: type) -> list[tuple[str, object]]:
    """The methods of a class, and the attributes that its instances share."""
    return [
        (name, item)
        for name, item in (vars(cls).items() if is_users(cls.__module__) else ())
        if isinstance(item, types.FunctionType | classmethod | staticmethod) or _is_data(name, item)
    ]


def _is_data(name: str, item: object) -> bool:
    return not (hasattr(type(item), "__get__") or name.startswith(("__", "_abc_")))


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _closure(function: types.FunctionType) -> dict[str, Any]:
    """The values of the variables that a function closes over, if they have any yet."""
    found = {}
    for name, cell in _cells(function).items():
        with suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def names_in(code: types.CodeType) -> list[str]:
    inner = (names_in(constant) for constant in code.co_consts if inspect.iscode(constant))
    return [*code.co_names, *(name for names in inner for name in names)]


def referred_to_by(code: type | types.FunctionType, but: Collection[str] = ()) -> Iterator[Any]:
    """The methods, bases and data of a class, `but` for some names; or what a function names."""
    if isinstance(code, type):
        yield from code.__bases__
        for name, item in vars(code).items():
            is_code = isinstance(item, types.FunctionType | property | classmethod | staticmethod)
            if is_code or (_is_data(name, item) and name not in but):
                yield item
        return
    # A module that the function imports itself is among its names, and among its own variables.
    own = code.__code__.co_varnames + code.__code__.co_cellvars
    yield from filter(None, map(sys.modules.get, set(names_in(code.__code__)).intersection(own)))
    yield from (space[name] for space, name in _globals_of(code).values())
    yield from _closure(code).values()


def _globals_of(function: types.FunctionType) -> dict[str, tuple[dict[str, Any], str]]:
    """Where each global that a function may use is kept, in the user's other modules too."""
    names, space = names_in(function.__code__), function.__globals__
    found = {name: (space, name) for name in names if name in space}
    for alias in list(found):
        if isinstance(module := space[alias], types.ModuleType) and is_users(module.__name__):
            found |= {f"{alias}.{n}": (vars(module), n) for n in names if n in vars(module)}
    return found


def _variables(function: types.FunctionType) -> dict[str, Any]:
    """What a function keeps from call to call: its defaults, attributes, globals and closure."""
    if is_ours(function):
        return {}
    places = _globals_of(function) if is_users(function.__globals__.get("__name__")) else {}
    found = {label: space[name] for label, (space, name) in places.items()}
    found |= {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    found |= _closure(function)
    return found | {f"__dict__.{name}": item for name, item in vars(function).items()}


def write_attribute(kind: str, value: Any, name: str, item: Any) -> None:
    """Set an attribute without `__setattr__` or a property, which made the saved value already."""
    if name == ITEMS:
        if isinstance(value, dict) != isinstance(item, dict):
            raise InputError(f"it is now a {type(value).__name__}")
        value.clear()
        (value.update if isinstance(value, dict | set) else value.extend)(item)
    elif kind == "function" and name in _cells(value):
        _cells(value)[name].cell_contents = item
    elif kind == "function" and name.startswith("__dict__."):
        vars(value)[name.removeprefix("__dict__.")] = item
    elif kind == "function" and not name.endswith("defaults__"):
        space, name = _globals_of(value).get(name, (value.__globals__, name))
        space[name] = item
    elif kind == "class":
        setattr(next((base for base in value.__mro__ if name in vars(base)), value), name, item)
    elif kind == "module" and (name not in vars(value) or kind_of(item) == "module"):
        setattr(value, name, item)  # which knows its weights, buffers and layers
    elif kind == "function" or inspect.ismemberdescriptor(getattr(type(value), name, None)):
        object.__setattr__(value, name, item)  # it is not in the `__dict__`
    else:
        vars(value)[name] = item


def outline_of(kind: str, value: Any) -> Outline | None:
    """The number of hooks of a module or a tensor; and a tensor's shape, unless it is lazy."""
    if kind == "module":
        hooks = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks"
        return (sum(len(vars(value).get(name, ())) for name in hooks),)
    return _tensor_outline(value) if kind == "tensor" else None


def _tensor_outline(value: Tensor) -> Outline:
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy(value)
    return (
        (0, None) if is_lazy else (len(getattr(value, "_backward_hooks", None) or ()), value.shape)
    )


def read_settings(value: Any) -> dict[SettingKey, object]:
    """What a launcher may set within a state: an optimizer's rates, or a tensor's one number."""
    if kind_of(value) == "tensor":
        return {0: value.item()} if _tensor_outline(value)[1] in ((), (1,)) else {}
    groups = enumerate(getattr(value, "param_groups", ()))
    return {(n, k): v for n, group in groups for k, v in group.items() if type(v) in (float, tuple)}


def write_setting(value: Any, key: SettingKey, setting: object) -> None:
    if isinstance(key, int):
        value.detach().fill_(setting)
    else:
        value.param_groups[key[0]][key[1]] = setting


def read_state(kind: str, value: Any) -> Any:
    """What the object holds besides its attributes. It is not copied."""
    match kind:
        case "dict":
            return dict(value)
        case "collection":
            return list(value)
        case "tensor":
            return value.data, value.grad, value.requires_grad
        case "module":  # so that a buffer which training adds comes back as one
            buffers, fleeting = vars(value)["_buffers"], vars(value)["_non_persistent_buffers_set"]
            return {name: name not in fleeting for name, _ in buffers.items()}
        case "generator" if isinstance(value, np.random.Generator):
            return value.bit_generator.state
        case "generator" if isinstance(value, np.random.RandomState):
            return value.get_state(legacy=False)
        case "generator":
            return value.getstate() if isinstance(value, random.Random) else value.get_state()
    return value


def write_state(kind: str, value: Any, state: Any) -> None:
    match kind:
        case "array":
            value[...] = _same_shape(state, value)
        case "tensor":
            _write_tensor(value, *state)
        case "module":
            for name in state.keys() - vars(value)["_buffers"].keys():
                value.register_buffer(name, None, persistent=state[name])
        case "generator" if isinstance(value, np.random.Generator):
            value.bit_generator.state = state
        case "generator":
            (value.setstate if isinstance(value, random.Random) else value.set_state)(state)


def _write_tensor(tensor: Any, data: Tensor, gradient: Tensor | None, requires_grad: bool) -> None:
    if sys.modules["torch"].nn.parameter.is_lazy(tensor):
        tensor.materialize(data.shape)
    if not tensor.cpu().equal(_same_shape(data.cpu(), tensor)):  # none may write to an expanded one
        tensor.detach().copy_(data)
    tensor.requires_grad_(requires_grad)
    tensor.grad = None if gradient is None else gradient.to(tensor)


def _same_shape(saved: Array, live: Array) -> Array:
    if saved.shape != live.shape:
        raise InputError(f"its shape was {tuple(saved.shape)} and is now {tuple(live.shape)}")
    return saved
