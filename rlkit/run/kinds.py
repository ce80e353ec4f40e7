"""The kinds of object whose state can be read, and written back in place."""

import dis
import inspect
import random
import sys
import sysconfig
import types
from collections import deque
from functools import cache
from typing import Any

import numpy as np
import torch

from rlkit.checks import InputError
from rlkit.run.keys import MARK, by_key, by_name, not_saved
from rlkit.run.names import is_ours
from rlkit.run.plain import SCALARS

WITH_ATTRIBUTES = ("object", "module")
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"}
_LIBRARY_DIRS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def is_from_a_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    installed = module != "__main__" and file.startswith(_LIBRARY_DIRS)
    return installed or module in sys.builtin_module_names


def is_only_attributes(value: Any, slots: bool = False) -> bool:
    """Whether an object is no more than its attributes. Other libraries' objects are pickled."""
    cls = type(value)
    if cls is types.SimpleNamespace or is_ours(cls):
        return hasattr(value, "__dict__")
    if cls.__reduce_ex__ is not object.__reduce_ex__ or not (slots or hasattr(value, "__dict__")):
        return False
    return not any(
        is_from_a_library(base.__module__) or (vars(base).get("__slots__") and not slots)
        for base in cls.__mro__[:-1]
        if not is_ours(base) and base.__module__ not in ("abc", "typing")
    )


def kind_of(value: Any) -> str | None:
    """None for what is stored by value. A constant has no state."""
    if inspect.isroutine(value) or isinstance(value, type | types.ModuleType):
        return "constant"
    if getattr(type(value), "__rlkit_constant__", False):
        return "constant"
    if isinstance(value, torch.nn.Module):
        return "module"
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return "stateful"
    if isinstance(value, torch.Tensor):
        return "tensor" if value.is_leaf else None
    if isinstance(value, np.ndarray):
        return "array" if value.flags.writeable else None
    if isinstance(value, np.random.Generator):
        return "numpy generator"
    if isinstance(value, np.random.RandomState | torch.Generator):
        return "generator"
    if type(value) is random.Random:
        return "python generator"
    if isinstance(value, dict):
        return "dict"
    if isinstance(value, list | deque | set):
        return "collection"
    return "object" if is_only_attributes(value) else None


def _is_users(cls: type) -> bool:
    return not (is_ours(cls) or is_from_a_library(cls.__module__))


def extends_its_kind(kind: str | None, value: Any) -> bool:
    """Whether it is of a user's subclass, as of `list` or of an optimizer, whose added attributes
    the inherited state knows nothing of."""
    if kind not in ("stateful", "dict", "collection") or not _is_users(type(value)):
        return False
    if kind == "stateful":
        return not _is_users(next(b for b in type(value).__mro__ if "state_dict" in vars(b)))
    return getattr(value, "__dict__", value) is not value


@cache
def _assigned_by(cls: type) -> frozenset[str]:
    """The attributes that a class's own methods set."""
    methods = (inspect.unwrap(item) for item in vars(cls).values() if inspect.isfunction(item))
    steps = (s for m in methods if inspect.isfunction(m) for s in dis.get_instructions(m))
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


def attributes_of(kind: str | None, value: Any) -> dict[str, Any] | None:
    """The attributes that are stored beside the state, by key. None if the kind has none."""
    if kind in WITH_ATTRIBUTES:
        return read_attributes(value)
    if not extends_its_kind(kind, value):
        return None
    bases = [base for base in type(value).__mro__ if not _is_users(base)]
    inherited = {name for base in bases for name in (*_assigned_by(base), *vars(base))}
    added = read_attributes(value).items()
    return {key: item for key, item in added if key not in inherited and not key.startswith(MARK)}


def read_attributes(value: Any) -> dict[str, Any]:
    """The attributes that a resume restores, by key. `device` is not: the launcher sets it."""
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
    skipped = not_saved(value)
    if isinstance(value, torch.nn.Module):
        skipped |= _MODULE_INTERNALS
    return {
        key: item
        for key, item in by_key(type(value), (in_dict or {}) | in_slots).items()
        if key not in skipped and not (key == "device" and isinstance(item, str | torch.device))
    }


def write_attributes(value: Any, attributes: dict[str, Any]) -> None:
    for name, item in by_name(type(value), attributes, value).items():
        if inspect.ismemberdescriptor(getattr(type(value), name, None)):  # a slot
            object.__setattr__(value, name, item)
        else:
            vars(value)[name] = item


def _switches(module: torch.nn.Module) -> dict[str, dict[str, Any]]:
    """What state_dict leaves out and training may change: a dropout rate, `frozen`, and so on."""
    switches = {
        name: {key: item for key, item in read_attributes(part).items() if type(item) in SCALARS}
        for name, part in module.named_modules()
    }
    return switches | {n: {"requires_grad": p.requires_grad} for n, p in module.named_parameters()}


def _set_switches(module: torch.nn.Module, switches: dict[str, dict[str, Any]]) -> None:
    parts = dict((*module.named_modules(), *module.named_parameters()))
    for name, scalars in switches.items():
        if name not in parts:
            raise InputError(f"the saved part {name!r} has no place in it")
        skipped = not_saved(parts[name])
        kept = {key: item for key, item in scalars.items() if key not in skipped}
        for attribute, item in by_name(type(parts[name]), kept, parts[name]).items():
            setattr(parts[name], attribute, item)


def read_state(kind: str, value: Any) -> Any:
    """The value's state apart from its attributes, such as a module's weights."""
    match kind:
        case "module":
            return {"state_dict": value.state_dict(), "switches": _switches(value)}
        case "stateful":
            return value.state_dict()
        case "tensor":
            return value.detach()
        case "array":
            return value.view()
        case "numpy generator":
            return value.bit_generator.state
        case "generator":
            return value.get_state()
        case "python generator":
            return value.getstate()
        case "dict":
            return dict(value)
        case "collection":
            return list(value)


def write_state(kind: str, value: Any, state: Any) -> None:
    match kind:
        case "module":
            value.load_state_dict(state["state_dict"])
            _set_switches(value, state["switches"])
        case "stateful":
            value.load_state_dict(state)
        case "tensor":
            value.detach().copy_(state)
        case "array":
            value[...] = state
        case "numpy generator":
            value.bit_generator.state = state
        case "generator":
            value.set_state(state)
        case "python generator":
            value.setstate(state)
        case "dict" | "collection":
            value.clear()
            (value.update if isinstance(value, dict | set) else value.extend)(state)
