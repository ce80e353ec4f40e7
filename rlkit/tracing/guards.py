"""Noticing that something which a recorded call may have read has changed since.

Just before a function first runs, the attributes that its code names are looked up on every object
found so far, starting from the recorded function and the globals that it names. What is found
is remembered, and searched in turn. That is a little more than the call reads, which can only cost
a new recording. Modules need no rule of their own: torch's code names `training`, `_parameters`
and the hooks.
"""

import array
import ctypes
import dis
import inspect
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from operator import call, getitem, is_
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution
from torch.distributions.utils import lazy_property
from torch.utils._python_dispatch import _disable_current_modes

from rlkit.tracing.marks import author_at, author_of

PLAIN = (type(None), bool, int, float, str, np.generic)
_UNREPEATABLE = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
_TENSOR_SWITCHES = ("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set, tuple)
_BUFFERS = (np.ndarray, bytearray, array.array, ctypes._SimpleCData, ctypes.Array)
_MAX_BYTES = 2**20  # of an array that is compared before every replay
_REFLECTION = frozenset({"getattr", "vars", "attrgetter", "__dict__", "asdict"})


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes or keys that the code names, and the globals."""
    attributes = {constant for constant in code.co_consts if isinstance(constant, str)}
    variables: set[str] = set()
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            (variables if "GLOBAL" in instruction.opname else attributes).add(instruction.argval)
    return frozenset(attributes), frozenset(variables)


class Guards:
    """`obstacle` names something that was found and that no guard can make safe."""

    def __init__(self, *roots: Any, names: Collection[str] = ()) -> None:
        self.names = {"__call__", "__getitem__", *names}
        self.tensors: dict[int, torch.Tensor] = {}
        self.obstacle: str | None = None
        self._found: dict[int, Any] = {}
        self._namespaces: list[tuple[Any, Any]] = []  # (an object, its attributes by name)
        self._codes: set[CodeType] = set()
        self._reflects, self._differentiates = False, torch.is_grad_enabled()
        # Each is kept as columns, so that `hold` needs no loop in Python.
        self._items: tuple[list[Any], ...] = [], [], []  # containers, keys, values
        self._attributes: tuple[list[Any], ...] = [], [], []  # objects, names, values
        self._sizes: tuple[list[Any], ...] = [], []  # containers, lengths
        self._empty: list[Any] = []
        self._readings: tuple[list[Any], ...] = [], []  # functions, results
        for root in roots:
            self._search(root)

    def hold(self) -> bool:
        try:
            return (
                not any(self._empty)
                and list(map(len, self._sizes[0])) == self._sizes[1]
                and list(map(call, self._readings[0])) == self._readings[1]
                and _same(getitem, *self._items)
                and _same(getattr, *self._attributes)
            )
        except (LookupError, AttributeError, ValueError):
            return False

    def changed(self) -> str:
        """For a message: what keeps the guards from holding."""
        for container, key, item in zip(*self._items, strict=True):
            if isinstance(container, dict) and not _same(dict.get, [container], [key], [item]):
                return repr(key)
        for container, size in zip(*self._sizes, strict=True):
            if isinstance(container, dict) and len(container) > size:
                return repr(next(reversed(container)))
        for read, result in zip(*self._readings, strict=True):
            if read() != result:
                return "a tensor's `.data`" if type(result) is int else "an array or a set"
        return "a list, a dict or a variable"

    def enter(self, frame: FrameType) -> None:
        """Remember what the function that is about to run can read."""
        if frame.f_code in self._codes:
            return
        self._codes.add(frame.f_code)
        attributes, variables = _names_in(frame.f_code)
        if author_at(frame) == "user":
            for name in variables & frame.f_globals.keys():
                self._keep_item(frame.f_globals, name)
            if not self._reflects and _REFLECTION & (attributes | variables):
                self._reflects = True  # it may compute the names that it reads
                attributes = frozenset(self.names | attributes)
                self.names.clear()
        if new := attributes - self.names:
            self.names |= new
            for owner, namespace in list(self._namespaces):
                self._look_up(owner, namespace, new)

    def _look_up(self, owner: Any, namespace: Any, names: Any) -> None:
        names = namespace.keys() & names
        if self._reflects:
            names |= {name for name, value in namespace.items() if _may_be_read(value)}
        for name in names:
            if not isinstance(namespace[name], MemberDescriptorType):
                self._keep_item(namespace, name)
            elif not isinstance(owner, type) and hasattr(owner, name):  # a slot
                self._keep_attribute(owner, name)

    def _keep_item(self, container: Any, key: Any) -> None:
        self._keep(self._items, container, key, container[key])

    def _keep_attribute(self, owner: Any, name: str) -> None:
        self._keep(self._attributes, owner, name, getattr(owner, name))

    def _keep(self, columns: tuple[list[Any], ...], owner: Any, key: Any, value: Any) -> None:
        _append(columns, owner, key, value)
        is_hooked = isinstance(key, str) and key.endswith("_hooks") and value
        if is_hooked and (self._differentiates or "forward" in key):
            self.obstacle = f"a module or a weight has a hook, in `{key}`"
        self._search(value)

    def _keep_reading(self, read: Callable[[], Any]) -> None:
        _append(self._readings, read, read())

    def _keep_namespace(self, owner: Any, namespace: Any) -> None:
        self._namespaces.append((owner, namespace))
        self._look_up(owner, namespace, self.names)

    def _search(self, value: Any) -> None:
        if isinstance(value, PLAIN) or id(value) in self._found:
            return
        self._found[id(value)] = value
        if isinstance(value, _CONTAINERS) and type(value) not in _CONTAINERS:
            self._search_object(value)
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = value
            if value.layout is torch.strided:
                self._keep_reading(value.data_ptr)
            for name in _TENSOR_SWITCHES[: 3 if value.requires_grad else 1]:
                self._keep_attribute(value, name)
        elif isinstance(value, dict | list | deque | set) and not value:
            self._empty.append(value)
        elif isinstance(value, dict | list | deque):
            _append(self._sizes, value, len(value))
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                self._keep_item(value, key)
        elif isinstance(value, tuple):
            for item in value:
                self._search(item)
        elif isinstance(value, np.ndarray) and value.nbytes > _MAX_BYTES:
            self.obstacle = f"it can read a NumPy array of the shape {value.shape}"
        elif isinstance(value, _BUFFERS):
            self._keep_reading(getattr(value, "tobytes", None) or partial(bytes, value))
        elif isinstance(value, set):
            self._keep_reading(value.copy)
        elif isinstance(value, FunctionType):
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # the variable has no value yet
                    self._keep_attribute(cell, "cell_contents")
            self._search((value.__defaults__, value.__kwdefaults__))
        elif isinstance(value, MethodType | BuiltinMethodType):
            self._search((value.__self__, getattr(value, "__func__", None)))
        elif isinstance(value, partial):
            self._search((value.func, value.args, value.keywords))
        elif isinstance(value, ModuleType):
            if author_of(value.__name__) == "user":
                self._keep_namespace(value, vars(value))
        elif isinstance(value, type):
            if author_of(value.__module__) == "user":
                self._keep_namespace(value, vars(value))
                self._search(value.__bases__)
        elif isinstance(value, _UNREPEATABLE):
            self.obstacle = f"it can draw from a {type(value).__name__}"
        else:
            self._search_object(value)

    def _search_object(self, value: Any) -> None:
        if isinstance(value, Distribution):
            _fill_caches(value)
        if hasattr(value, "__dict__"):
            _append(self._sizes, vars(value), len(vars(value)))
            self._keep_namespace(value, vars(value))
        for base in type(value).__mro__:
            if vars(base).get("__slots__"):
                self._keep_namespace(value, vars(base))
        self._search(type(value))


def _append(columns: tuple[list[Any], ...], *entries: Any) -> None:
    for column, entry in zip(columns, entries, strict=True):
        column.append(entry)


def _may_be_read(value: Any) -> bool:
    """By code that computes the names that it reads. That leaves out a sampler or an optimizer."""
    is_data = isinstance(value, (*PLAIN, *_CONTAINERS, *_BUFFERS, SimpleNamespace, torch.Tensor))
    is_users = author_of(type(value).__module__) == "user"
    return is_data or is_users or isinstance(value, torch.nn.Module)


def _fill_caches(dist: Distribution) -> None:
    """Or only a process's first call would compute them, and a resumed run would differ."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        for name in dir(type(dist)):
            if isinstance(inspect.getattr_static(type(dist), name), lazy_property):
                getattr(dist, name)


def _same(get: Callable[..., Any], owners: list[Any], keys: list[Any], before: list[Any]) -> bool:
    return all(map(is_, map(get, owners, keys), before)) or all(
        a is b or (type(a) is type(b) and isinstance(a, PLAIN) and a == b)
        for a, b in zip(map(get, owners, keys), before, strict=True)
    )
