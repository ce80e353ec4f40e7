"""Saving and restoring whatever an object holds, without its help.

A resume builds every object again, by running the launcher. The objects that exist when training
starts are therefore *anchors*: each has a path of attribute names that is the same in the next
process, and gets its state back in place, so an optimizer still holds the policy's own weights.
What appears later is stored by value, with its references to anchors kept as paths.
"""

import inspect
import random
import sys
import sysconfig
import types
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rlkit._checks import InputError
from rlkit.run.plain import SCALARS, Encoded
from rlkit.run.references import StateDecoder, StateEncoder

_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"}
_LIBRARY_DIRS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _is_open(value: Any) -> bool:
    """Whether an object is no more than its attributes. Other libraries' objects are pickled."""
    kind = type(value)
    if kind is types.SimpleNamespace or kind.__module__.startswith("rlkit."):
        return hasattr(value, "__dict__")
    if kind.__reduce_ex__ is not object.__reduce_ex__ or not hasattr(value, "__dict__"):
        return False
    for base in kind.__mro__[:-1]:
        module = base.__module__
        if module.startswith("rlkit.") or module in ("abc", "typing"):
            continue
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        installed = module != "__main__" and file.startswith(_LIBRARY_DIRS)
        if installed or module in sys.builtin_module_names or vars(base).get("__slots__"):
            return False
    return True


def _kind(value: Any) -> str | None:
    """How an anchor's state is read and written; None for what is stored by value."""
    if inspect.isroutine(value) or isinstance(value, type | types.ModuleType):
        return "constant"
    if getattr(type(value), "_constant", False):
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
    return "object" if _is_open(value) else None


def _attributes(value: Any) -> dict[str, Any]:
    """A class lists in `_not_saved` the attributes that every process makes for itself."""
    skipped = {name for base in type(value).__mro__ for name in vars(base).get("_not_saved", ())}
    if isinstance(value, torch.nn.Module):
        skipped |= _MODULE_INTERNALS
    return {name: item for name, item in vars(value).items() if name not in skipped}


def _children(path: str, kind: str | None, value: Any) -> Iterator[tuple[str, Any]]:
    if kind in ("object", "module"):
        yield from ((f"{path}.{name}", item) for name, item in _attributes(value).items())
    elif kind == "dict":
        for index, (key, item) in enumerate(value.items()):
            yield f"{path}[{key!r}]" if type(key) in SCALARS else f"{path}[#{index}]", item
    elif isinstance(value, list | tuple | deque):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))


def _switches(module: torch.nn.Module) -> dict[str, dict[str, Any]]:
    """What state_dict leaves out and training may change: a dropout rate, `frozen`, and so on."""
    switches = {
        name: {key: item for key, item in _attributes(part).items() if type(item) in SCALARS}
        for name, part in module.named_modules()
    }
    return switches | {n: {"requires_grad": p.requires_grad} for n, p in module.named_parameters()}


def _set_switches(module: torch.nn.Module, switches: dict[str, dict[str, Any]]) -> None:
    for name, part in (*module.named_modules(), *module.named_parameters()):
        for key, item in switches.get(name, {}).items():
            setattr(part, key, item)


def _read(kind: str, value: Any) -> Any:
    match kind:
        case "object":
            return _attributes(value)
        case "module":
            return _attributes(value) | {
                "state_dict": value.state_dict(),
                "switches": _switches(value),
            }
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


def _write(kind: str, value: Any, state: Any) -> None:
    match kind:
        case "object" | "module":
            if kind == "module":
                value.load_state_dict(state.pop("state_dict"))
                _set_switches(value, state.pop("switches"))
            vars(value).update(state)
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


class LiveState:
    """The state of `owner`, of `others` and of all that they hold. Make it when training starts."""

    def __init__(self, owner: Any, others: dict[str, Any]) -> None:
        self.anchors: dict[str, tuple[str, Any]] = {}
        self.paths: dict[int, str] = {}
        self._reported: set[str] = set()
        self._add("self", owner, "object")
        for path, value in others.items():
            self._add(path, value, _kind(value))

    def _add(self, path: str, value: Any, kind: str | None) -> None:
        if id(value) in self.paths:
            return
        if kind is not None:
            self.paths[id(value)] = path
            self.anchors[path] = kind, value
        for child_path, child in _children(path, kind, value):
            if type(child) not in SCALARS:
                self._add(child_path, child, _kind(child))
        if kind == "module":
            # Its state_dict holds their numbers, but other objects may refer to them.
            for name, tensor in (*value.named_parameters(), *value.named_buffers()):
                self._add(f"{path}.{name}", tensor, "constant")
            for name, module in value.named_modules():
                own = type(module).__module__.startswith(("torch.", "rlkit."))
                self._add(f"{path}.{name}", module, "constant" if own else "object")

    def capture(self) -> Encoded:
        encoder = StateEncoder(self.paths)
        states = {}
        for path, (kind, value) in self.anchors.items():
            if kind != "constant":
                state = _read(kind, value)
                if kind in ("object", "module"):
                    states[path] = {k: encoder.entry(f"{path}.{k}", v) for k, v in state.items()}
                else:
                    states[path] = encoder.entry(path, state)
        objects, lost = encoder.pickled_objects()
        if news := sorted(set(lost) - self._reported):
            self._reported.update(news)
            warnings.warn(
                f"snapshots cannot hold {', '.join(news)}: a resume will start that afresh. "
                "Override state_dict and load_state_dict if it affects training",
                stacklevel=2,
            )
        return Encoded(states=states, objects=objects)

    def restore(self, saved: Encoded) -> None:
        decoder = StateDecoder(self.anchors, saved["objects"])
        for path, data in saved["states"].items():
            if path not in self.anchors:
                continue  # an error only if something that is still here refers to it
            kind, value = self.anchors[path]
            try:
                if kind in ("object", "module"):
                    _write(kind, value, decoder.entries(data))
                else:
                    for state in decoder.entries({path: data}).values():
                        _write(kind, value, state)
            except Exception as error:
                cause = " ".join(str(error).split())
                raise InputError(f"cannot restore {path} from the snapshot: {cause}") from error
