"""Pickles that go into a run's files, and so must outlive any change of rlkit's code.

They name rlkit's classes by their stable names (names.py) and its attributes by their keys
(keys.py), and hold every tensor on the CPU. Only `load_stored` opens them.
"""

import importlib
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from rlkit.checks import InputError
from rlkit.run.keys import by_key, by_name, has_keys
from rlkit.run.names import find_by_name, stable_name
from rlkit.run.pickling import Pickler, is_on_cpu, is_tensor_or_device, reduce_on_cpu


@dataclass
class Destination:
    """Where a pickle is opened. In a pickle, an instance stands for the one that will open it.

    device: where tensors go that were on a GPU, or on the learner's device.
    find_anchor: gives the live object at a path of the algorithm's state.
    """

    device: Any = "cpu"
    find_anchor: Callable[[str], Any] | None = None


class _StoredPickler(Pickler):
    anchors: Mapping[int, str] | None
    device: Any

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, Destination):
            return ("destination",)
        if isinstance(obj, ModuleType) and obj.__name__.startswith("rlkit."):
            return "module", obj.__name__
        if name := stable_name(obj):
            return "rlkit", name
        if self.anchors is None:
            return None
        if isinstance(obj, type) and obj.__module__ == "__main__":
            # The launcher will define it again, and `isinstance` must hold for that one.
            return "main", obj.__qualname__, dump_stored(obj)
        path = self.anchors.get(id(obj))
        return None if path is None else ("anchor", path)

    def reducer_override(self, obj: Any) -> Any:
        if is_tensor_or_device(obj) and (
            not is_on_cpu(obj) or getattr(obj, "device", obj) == self.device
        ):
            return place_tensor, (Destination(), *reduce_on_cpu(obj))
        if type(obj) is getattr(sys.modules.get("torch"), "Generator", None):
            return pickle.loads, (pickle.dumps(obj),)  # its state must stay on the CPU
        reduced = super().reducer_override(obj)
        if not has_keys(type(obj)):
            return reduced
        if reduced is NotImplemented:
            reduced = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        make, arguments, state, items, pairs, setter = (*reduced, None, None, None, None)[:6]
        if type(state) is not dict:
            return reduced
        state = by_key(type(obj), state)
        return make, arguments, state, items, pairs, partial(set_attributes, setter)


def place_tensor(destination: Destination, make: Callable[..., Any], arguments: Any) -> Any:
    made = make(*arguments)
    if not hasattr(made, "device"):
        return type(made)(destination.device)  # not a tensor, but a device
    if str(destination.device) == "cpu":
        return made
    return made.detach().to(destination.device).requires_grad_(made.requires_grad)


def set_attributes(setter: Callable[..., Any] | None, obj: Any, stored: dict[str, Any]) -> None:
    attributes = by_name(type(obj), stored)
    if setter := setter or getattr(type(obj), "__setstate__", None):
        setter(obj, attributes)
    else:
        vars(obj).update(attributes)


def dump_stored(value: Any, anchors: Mapping[int, str] | None = None, device: Any = None) -> bytes:
    """`anchors` gives the path of each object, by its id, that is referred to and not copied."""
    stream = io.BytesIO()
    pickler = _StoredPickler(stream)
    pickler.anchors, pickler.device = anchors, device
    pickler.dump(value)
    return stream.getvalue()


def resolve_reference(reference: tuple[Any, ...], destination: Destination) -> Any:
    match reference:
        case ("destination",):
            return destination
        case ("module", name):
            # cloudpickle lists every submodule whose name a function happens to use.
            with suppress(ModuleNotFoundError):
                return importlib.import_module(name)
            return None
        case ("rlkit", name) if (found := find_by_name(name)) is not None:
            return found
        case ("main", name, pickled):
            return getattr(sys.modules["__main__"], name, None) or load_stored(pickled, destination)
        case ("anchor", path) if destination.find_anchor:
            return destination.find_anchor(path)
    raise InputError(f"a stored object refers to {reference[-1]}, which this rlkit does not know")


def load_stored(data: bytes, destination: Destination | None = None) -> Any:
    """This runs whatever code the pickle holds."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            return resolve_reference(reference, destination or Destination())

    return Unpickler(io.BytesIO(data)).load()
