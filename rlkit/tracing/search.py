"""Finding all that a call can read while it is recorded, and putting it under guard.

Just before code runs, the attributes that it names are looked up on every object found so far,
starting from the recorded function and the globals that it names. What is found is watched, and
searched in turn. That is a little more than the call reads, which can only cost speed.

Trusted code, such as rlkit's and torch's, reads nothing but its arguments, so only its attributes
are followed. That covers modules: torch's code names `training`, `_parameters` and the hooks. Any
other code is followed line by line, and everything that it names must be watchable or pure.
"""

import builtins
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from operator import contains
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution
from torch.distributions.utils import lazy_property
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._python_dispatch import _disable_current_modes

from rlkit.tracing import watchable
from rlkit.tracing.code_names import (
    LOOKUP_CODE,
    LOOKUPS,
    VISIBLE_LOOKUPS,
    Names,
    attributes_in,
    names_by_line,
)
from rlkit.tracing.guards import Guards
from rlkit.tracing.marks import author_of, is_trusted, is_trusted_at

_TENSOR_SWITCHES = ("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_WEIGHT_HOOKS = (
    WeightNorm,
    SpectralNorm,
)  # each computes an attribute of its layer anew at each call
_GENERATORS = np.random.Generator, np.random.RandomState
_CONSTANT_MODULES = ("math", "numpy", "torch", "rlkit")  # which a function may import as it runs
_MAX_DEPTH = 50  # of the search, which must stay within Python's limit on recursion

Problem = str | None  # describes an object that cannot be watched


class Search:
    """Fills `guards` while a call is recorded.

    After `finish`, `obstacle` says why they cannot make a replay safe, or is None.
    """

    def __init__(self, *roots: Any) -> None:
        self.guards = Guards()
        self.obstacle: str | None = None
        self.has_seen_users_code = False
        self.computed_weights: dict[tuple[int, str], torch.nn.Module] = {}  # which are not watched
        self._names = {"__getattr__", "__getattribute__"}  # of all code
        self._users_names: set[str] = set()  # of code that is not trusted
        # Each namespace comes with its owner. Libraries' classes and modules, and tensors, hold
        # something of the user's only under a name that the user's code has.
        self._namespaces: dict[str, list[tuple[Any, Any]]] = defaultdict(list)  # by unused names
        self._library_namespaces: list[tuple[Any, Any, set[str]]] = []  # with their first keys
        # A problem counts only if the user's code uses the name or the function that leads to it.
        self._problems: dict[str | CodeType, tuple[str, str]] = {}
        self._used: set[str | CodeType] = set()
        self._found: dict[int, tuple[Any, Problem]] = {}
        self._depth = 0
        self._followed: set[Any] = set()
        self._differentiates = torch.is_grad_enabled()
        self.guards.keep_result(torch.get_default_dtype, "torch's default dtype")
        self.guards.keep_result(partial(torch.is_autocast_enabled, "cpu"), "torch's autocast")
        for name, hooks in vars(torch.nn.modules.module).items():
            if name.startswith("_global_"):
                self._search_attribute(name, hooks)
        self.watch(*roots)

    def watch(self, *roots: Any) -> None:
        """Search from these objects too."""
        self._differentiates |= torch.is_grad_enabled()
        if problem := self._search_all(roots):
            self.obstacle = self.obstacle or f"it uses {problem}"

    def enter(self, frame: FrameType) -> bool:
        """Follow a function that is about to run. Returns whether `follow_line` must see it."""
        code, is_users = frame.f_code, not is_trusted_at(frame)
        if code is LOOKUP_CODE:
            if isinstance(name := frame.f_locals["name"], str):
                self._follow_attributes({name}, is_users)
            return False
        if is_users:
            self.has_seen_users_code = True
            self._used.add(code)
            self._follow_attributes({code.co_name}, False)  # C code may have looked it up
            self._follow(frame, None)
            self.follow_line(frame)
        elif code not in self._followed:
            self._followed.add(code)
            self._follow_attributes(attributes_in(code), False)
            if "getattr" in code.co_names:
                vars(builtins).update(VISIBLE_LOOKUPS)
        return is_users

    def follow_line(self, frame: FrameType) -> None:
        self._follow(frame, frame.f_lineno)

    def finish(self) -> None:
        """Complete the guards, once the recorded call has ended in whichever way."""
        vars(builtins).update(LOOKUPS)
        for owner, namespace, keys in self._library_namespaces if self._users_names else ():
            keys = set(namespace) if isinstance(owner, ModuleType) else keys  # those load lazily
            self.guards.keep_absent(namespace, keys, self._users_names)
        for key, (name, problem) in self._problems.items():
            if key in self._used:
                self._deny(name, problem)
        self.guards.texts |= self._names

    def guards_for(self, other: Any) -> Guards:
        """Guards for the same call on another object, of which the recorded one was a copy."""
        search = Search(other)
        search._follow_attributes(self._names, False)
        search._follow_attributes(self._users_names, True)
        search.finish()
        return search.guards

    def _deny(self, name: str, problem: Problem) -> None:
        if problem:
            self.obstacle = self.obstacle or f"`{name}` leads to {problem}"

    # Following names

    def _follow(self, frame: FrameType, line: int | None) -> None:
        key = frame.f_code, id(frame.f_globals), line
        if key in self._followed:
            return
        self._followed.add(key)
        names = names_by_line(frame.f_code).get(line, Names())
        for name in sorted(names.variables):
            self._follow_variable(frame, name)
        for name in names.imports:
            if (package := name.partition(".")[0]) in _CONSTANT_MODULES:
                self._search(sys.modules[package])
            else:
                self.obstacle = self.obstacle or f"it imports {name or 'a module'} as it runs"
        self._follow_attributes(names.words, False)
        self._look_up_in_libraries(names.words)
        self._follow_attributes(names.attributes, True)

    def _follow_variable(self, frame: FrameType, name: str) -> None:
        if name in frame.f_globals:
            return self._deny(name, self._search(self.guards.keep_item(frame.f_globals, name)))
        self.guards.keep_result(partial(contains, frame.f_globals, name), repr(name))
        if name in LOOKUPS:
            vars(builtins).update(VISIBLE_LOOKUPS)
        elif name in frame.f_builtins:
            self._deny(name, self._search(self.guards.keep_item(frame.f_builtins, name)))

    def _follow_attributes(self, names: Iterable[str], is_users: bool) -> None:
        if new := set(names) - self._names:
            self._names |= new
            for name in sorted(new & self._namespaces.keys()):
                for owner, namespace in self._namespaces.pop(name):
                    self._look_up(owner, namespace, {name})
        if is_users:
            self._used.update(names)
            self._look_up_in_libraries(names)
            for name in watchable.INTROSPECTION.intersection(names):
                self._deny(name, "state that it does not name")

    def _look_up_in_libraries(self, names: Iterable[str]) -> None:
        if new := set(names) - self._users_names:
            self._users_names |= new
            for owner, namespace, _ in list(self._library_namespaces):
                self._look_up(owner, namespace, new)

    def _add_namespace(self, owner: Any, namespace: Any, is_librarys: bool) -> None:
        if is_librarys:
            self._library_namespaces.append((owner, namespace, set(namespace)))
            return self._look_up(owner, namespace, self._users_names)
        self.guards.keep_absent(namespace, keys := set(namespace), self._names)
        for name in keys - self._names:
            self._namespaces[name].append((owner, namespace))
        self._look_up(owner, namespace, self._names)

    def _look_up(self, owner: Any, namespace: Any, names: set[str]) -> None:
        for name in sorted(namespace.keys() & names):
            if (id(owner), name) in self.computed_weights:
                continue
            if not isinstance(owner, _Slots):
                value = self.guards.keep_item(namespace, name)
            elif owner.is_set(name):
                value = self.guards.keep_attribute(owner.instance, name)
            else:
                self.guards.keep_result(partial(owner.is_set, name), repr(name))
                continue
            if self._search_attribute(name, value) and callable(value):
                # Trusted code may call an object's member, which makes that no safer.
                self._used.update([] if isinstance(owner, ModuleType) else [name])

    def _search_attribute(self, name: str, value: Any) -> Problem:
        is_hooks = name.startswith("_") and name.endswith("_hooks")
        is_hooks = is_hooks and value and (self._differentiates or "forward" in name)
        if is_hooks and not (name == "_forward_pre_hooks" and _only_compute_weights(value)):
            self.obstacle = f"a module or a weight has a hook, in `{name}`"
        if problem := self._search(value):
            self._problems.setdefault(name, (name, problem))
            if type(value) in _GENERATORS:  # not even trusted code can use one without changing it
                self._used.add(name)
        return problem

    # Searching objects

    def _search_all(self, values: Iterable[Any]) -> Problem:
        return next(filter(None, [self._search(value) for value in values]), None)

    def _search(self, value: Any) -> Problem:
        """Watch an object. A problem among its attributes is not returned, but noted by name."""
        if type(value) in watchable.PLAIN:
            if type(value) is str:  # a format or a pattern may use its words as attributes
                self.guards.texts.add(value)
                self._follow_attributes(re.findall(r"\w+", value), False)
            return None
        if id(value) not in self._found:
            if self._depth > _MAX_DEPTH:
                self.obstacle = "it can reach a chain of objects that is too long to watch"
                return None
            self._found[id(value)], self._depth = (value, None), self._depth + 1
            self._found[id(value)] = value, self._search_new(value)
            self._depth -= 1
        return self._found[id(value)][1]

    def _search_new(self, value: Any) -> Problem:
        cls = type(value)  # `isinstance` would believe a proxy
        if issubclass(cls, type):
            return self._search_class(value)
        if cls is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None):
            return None if watchable.is_pure(value) else self._search(value.__self__)
        if cls in watchable.C_FUNCTIONS:
            return None if watchable.is_pure(value) else watchable.description_of(value)
        if not watchable.can_watch(value):
            return watchable.description_of(value)
        if cls is FunctionType:
            return self._search_function(value)
        self._search_attributes(value)
        return self._search_all(self._contents_of(value))

    def _search_class(self, cls: type) -> Problem:
        is_in_c = watchable.is_written_in_c(cls)
        if watchable.is_known_impure(cls) or (is_in_c and not watchable.is_pure(cls)):
            return watchable.description_of(cls)
        if is_in_c:
            return None
        is_librarys = is_trusted(cls.__module__)
        self._add_namespace(cls, vars(cls), is_librarys)
        if not is_librarys:  # Python calls special methods without their names
            special = {k for k, v in vars(cls).items() if k.startswith("__") and _is_method(v)}
            self._look_up(cls, vars(cls), special - self._names)
        return self._search_all([*cls.__bases__, type(cls)])

    def _search_function(self, function: FunctionType) -> Problem:
        if watchable.is_known_impure(function):
            return watchable.description_of(function)
        code = function.__code__
        held = {f"{code.co_name}()": (function.__defaults__, function.__kwdefaults__)}
        if not (is_librarys := is_trusted(function.__globals__.get("__name__"))):
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self.guards.keep_attribute(function, name)
        self._add_namespace(function, vars(function), is_librarys=True)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                held[name] = self.guards.keep_attribute(cell, "cell_contents")
        if is_librarys:  # a decorator's code is shared by all that it wraps
            return self._search_all(held.values())
        for name, value in held.items():
            if problem := self._search(value):
                self._problems.setdefault(code, (name, problem))
        return None

    def _search_attributes(self, value: Any) -> None:
        cls: type = type(value)
        if issubclass(cls, Distribution):
            _fill_caches(value)
        if issubclass(cls, torch.nn.Module):
            for hook in vars(value).get("_forward_pre_hooks", {}).values():
                if type(hook) in _WEIGHT_HOOKS:
                    self.computed_weights[id(value), hook.name] = value
        if cls.__dictoffset__ and cls not in watchable.CONTAINERS:
            is_library = issubclass(cls, ModuleType) and author_of(value.__name__) != "user"
            self._add_namespace(value, vars(value), is_library or issubclass(cls, torch.Tensor))
        if watchable.is_written_in_c(cls):
            return
        if not is_trusted(cls.__module__):
            for name in ("__class__", "__dict__")[: 2 if cls.__dictoffset__ else 1]:
                self.guards.keep_attribute(value, name)
        if (slots := _Slots(value)).descriptors:
            self._add_namespace(slots, slots.descriptors, is_librarys=False)
        self._search(cls)

    def _contents_of(self, value: Any) -> list[Any]:
        """Watch what an object holds besides its attributes, and return the objects among that."""
        guards = self.guards
        if isinstance(value, torch.Tensor):
            guards.tensors[id(value)] = value
            if value.layout is torch.strided:
                for read in (value.data_ptr, value.size, value.stride):
                    guards.keep_result(read, "a tensor's `.data`")
            for name in _TENSOR_SWITCHES[: 3 if value.requires_grad else 1]:
                self._search_attribute(name, guards.keep_attribute(value, name))
        elif isinstance(value, np.ndarray):
            guards.keep_result(partial(np.ndarray.tobytes, value), "an array")
        elif isinstance(value, SimpleNamespace):  # its comparison reads all attributes
            guards.keep_contents(vars(value).keys())
            self._look_up(value, vars(value), set(vars(value)))
        elif type(value) in watchable.CONTAINERS and not value:
            guards.keep_empty(value)
        elif isinstance(value, dict):
            base: Any = next(kind for kind in watchable.CONTAINERS if isinstance(value, kind))
            return guards.keep_contents(base.keys(value)) + guards.keep_contents(base.values(value))
        elif isinstance(value, watchable.CONTAINERS):
            return guards.keep_contents(value)
        elif isinstance(value, tuple | frozenset):
            return list(value)
        holders = (names for kind, names in watchable.HOLDERS.items() if isinstance(value, kind))
        return [getattr(value, name) for name in next(holders, ())]


class _Slots:
    """The slots of an object, as a namespace of their descriptors."""

    def __init__(self, instance: Any) -> None:
        self.instance = instance
        self.descriptors = {
            name: member
            for base in type(instance).__mro__
            if vars(base).get("__slots__")
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
        }

    def is_set(self, name: str) -> bool:
        with suppress(AttributeError):
            self.descriptors[name].__get__(self.instance)
            return True
        return False


def _only_compute_weights(hooks: dict[int, Any]) -> bool:
    return all(type(hook) in _WEIGHT_HOOKS for hook in hooks.values())


def _is_method(member: Any) -> bool:
    return callable(member) or hasattr(type(member), "__get__")


def _fill_caches(dist: Distribution) -> None:
    """Compute a distribution's lazy properties, so that a process's first call is like the rest."""
    with _disable_current_modes():
        for name in dir(type(dist)):
            if isinstance(inspect.getattr_static(type(dist), name), lazy_property):
                getattr(dist, name)
