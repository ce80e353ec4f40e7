"""Pickles that go into a run's files, and so must outlive any change of rlkit's code.

They name rlkit's classes by the names of stable_names.py, and hold every tensor on the CPU. Only
`load_stored` opens them.
"""

from __future__ import annotations

import importlib
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from rlkit.checks import InputError
from rlkit.run.array_pickles import (
    SharedMemory,
    is_dense,
    new_generator,
    place_tensor,
    reduce_numpy,
    reduce_tensor,
)
from rlkit.run.pickling import (
    Device,
    Pickler,
    Reduced,
    is_on_cpu,
    is_tensor_or_device,
    reduce_on_cpu,
)
from rlkit.run.stable_names import find_by_name, stable_name
from rlkit.run.trust import refuse_names_of_modules, refuse_unless_data

LARGE_BYTES = 2048
Reference = tuple[object, ...]  # what stands for an object that a pickle does not hold
TRACKED = "anchor"  # in stored pickles, this tags the path of an object that a crawl tracks


@dataclass
class Destination:
    """Where a pickle is opened. In a pickle, an instance stands for the one that will open it.

    device: where tensors go that were on a GPU, or on the learner's device.
    find_tracked: gives the live object at a path of a crawl.
    find_classes: gives the user's live classes by their names.
    """

    device: Device = "cpu"
    find_tracked: Callable[[Any], object] | None = None
    find_classes: Callable[[], dict[str, type]] = dict


_THERE = Destination()
NAMED = Destination, ModuleType, type, FunctionType


class StoredPickler(Pickler):
    """Makes one pickle. With a `memory`, arrays or tensors that share theirs will do so again."""

    memory: SharedMemory | None = None

    def __init__(self, device: Device | None = None) -> None:
        self._stream, self._device = io.BytesIO(), device
        self._buffers: list[np.ndarray] | None = None
        super().__init__(self._stream, buffer_callback=self._is_kept_within)

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._stream.getvalue()

    def dump_apart(self, value: object) -> dict[str, Any]:
        """Pickle a value as the arguments of `load_stored`. Large arrays stay outside the pickle,
        so that a snapshot can store equal ones once.
        """
        self._buffers = []
        data = self.dumps(value)
        if self.memory and self.memory.has_cut_shared_views():
            self._stream.truncate(self._stream.seek(0))
            self.clear_memo()
            return self.dump_apart(value)
        return {"data": data, "buffers": self._buffers}

    def _is_kept_within(self, buffer: pickle.PickleBuffer) -> bool:
        if self._buffers is None or buffer.raw().nbytes < LARGE_BYTES:
            return True
        self._buffers.append(np.frombuffer(buffer.raw(), np.uint8).copy())
        return False

    def persistent_id(self, obj: object) -> Reference | None:
        if not isinstance(obj, NAMED):
            return None
        if isinstance(obj, Destination):
            return ("destination",)
        if isinstance(obj, ModuleType):
            return ("module", obj.__name__) if obj.__name__.startswith("rlkit.") else None
        return ("rlkit", name) if (name := stable_name(obj)) else None

    def reducer_override(self, obj: Any) -> Reduced:
        torch = sys.modules.get("torch")
        if type(obj) is np.ndarray:
            return self.memory.reduce_array(obj) if self.memory else reduce_numpy(obj)
        if type(obj) is np.random.Generator or isinstance(obj, np.generic):
            return reduce_numpy(obj)
        if torch and type(obj) in (torch.Tensor, torch.nn.Parameter) and is_dense(obj):
            return reduce_tensor(obj, _THERE if self._moves(obj) else None, self.memory)
        if is_tensor_or_device(obj) and self._moves(obj):
            return place_tensor, (_THERE, *reduce_on_cpu(obj))
        if torch and type(obj) is torch.Generator:
            return new_generator, (str(obj.device), obj.get_state().numpy())
        return super().reducer_override(obj)

    def _moves(self, obj: object) -> bool:
        return not is_on_cpu(obj) or getattr(obj, "device", obj) == self._device


def dump_stored(value: object) -> bytes:
    return StoredPickler().dumps(value)


class StoredUnpickler(pickle.Unpickler):
    destination: Destination

    def find_class(self, module: str, name: str) -> object:
        refuse_unless_data(module, name)
        return super().find_class(module, name)

    def persistent_load(self, reference: Any) -> object:
        match reference:
            case ("destination",):
                return self.destination
            case (tag, path) if tag == TRACKED and self.destination.find_tracked:
                if callable(tracked := self.destination.find_tracked(path)):
                    refuse_unless_data("", "".join(path))
                return tracked
            case ("rlkit", name) if (found := find_by_name(name)) is not None:
                refuse_unless_data("rlkit", name)
                return found
            case ("module", name):
                refuse_unless_data("", name)
                # cloudpickle lists every submodule whose name a function happens to use.
                with suppress(ModuleNotFoundError):
                    return importlib.import_module(name)
                return None
            case ("main", name, pickled):
                refuse_unless_data("__main__", name)
                live = self.destination.find_classes().get(name)
                live = live or getattr(sys.modules["__main__"], name, None)
                return live or load_stored(pickled, self.destination)
        raise InputError(
            f"a stored object refers to {reference[-1]}, which this rlkit does not know"
        )


def load_stored(
    data: bytes, destination: Destination | None = None, buffers: Sequence[np.ndarray] = ()
) -> Any:
    """Open a stored pickle. This runs any code that it holds, except within `trusting(False)`."""
    refuse_names_of_modules(data)
    unpickler = StoredUnpickler(io.BytesIO(data), buffers=[array.copy() for array in buffers])
    unpickler.destination = destination or Destination()
    return unpickler.load()
