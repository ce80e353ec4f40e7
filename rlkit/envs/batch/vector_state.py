"""Saving a vector env in mid-episode, and bringing a new one to that state.

Each layer, which is a wrapper or the env itself, is saved by its `state_dict` if it has one, and
otherwise as a pickle of its attributes. A plain pickle would give a simulator that runs, but
wrongly: its views of one array would become separate copies, and its helpers and bound methods
would refer to a copy of the env. So those are stored as references.
"""

import copy
import io
import pickle
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from rlkit.envs.generators import EnvGenerators
from rlkit.envs.vector import vector_layers
from rlkit.run.pickling import Pickler
from rlkit.run.stored import Destination, dump_stored, load_stored


def _has_state_dict(layer: Any) -> bool:
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def _is_ez_pickled(layer: Any) -> bool:
    """gymnasium's EzPickle keeps only the constructor's arguments, so it is passed over."""
    return type(layer).__getstate__ is EzPickle.__getstate__


def _attributes_of(layer: Any) -> Any:
    """What a pickle would hold. It fails if there is more, as in a subclass of a C++ simulator."""
    if _is_ez_pickled(layer):
        return vars(layer)
    return layer.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[2]


def _set_attributes(layer: Any, saved: Any) -> None:
    if hasattr(layer, "__setstate__") and not _is_ez_pickled(layer):
        layer.__setstate__(saved)
        return
    attributes, slots = saved if isinstance(saved, tuple) else (saved, {})
    vars(layer).update(attributes or {})
    for name, value in slots.items():
        setattr(layer, name, value)


def state_of(env: Any) -> dict[str, Any]:
    """Its `attributes` are None if they cannot be pickled, as when one is a simulator's handle."""
    layers = vector_layers(env)[::-1]
    state: dict[str, Any] = {
        "memory": [copy.deepcopy(layer.state_dict()) for layer in filter(_has_state_dict, layers)],
        "generators": [EnvGenerators(layer).get_states() for layer in layers],
        "attributes": None,
    }
    anchors = {id(part): name for name, part in _live_parts(layers).items()}
    with suppress(Exception):
        attributes = [_attributes_of(layer) for layer in layers if not _has_state_dict(layer)]
        state["attributes"] = _dump(attributes, anchors)
    return state


def load_state(env: Any, state: dict[str, Any]) -> bool:
    """It changes `env` in place, since the user may hold it. False if a layer was not saved."""
    layers = vector_layers(env)[::-1]
    for layer, memory in zip(filter(_has_state_dict, layers), state["memory"], strict=True):
        layer.load_state_dict(copy.deepcopy(memory))
    if state["attributes"] is not None:
        pickled = [layer for layer in layers if not _has_state_dict(layer)]
        loaded = _load(state["attributes"], _live_parts(layers))
        for layer, attributes in zip(pickled, loaded, strict=True):
            _set_attributes(layer, attributes)
    for layer, generators in zip(layers, state["generators"], strict=True):
        EnvGenerators(layer).set_states(generators)
    return state["attributes"] is not None


def _live_parts(layers: list[Any]) -> dict[str, Any]:
    """What a new env has already: its layers, and the helpers of those that restore themselves."""
    parts = {f"layer {depth}": layer for depth, layer in enumerate(layers)}
    for depth, layer in enumerate(layers):
        for name, value in vars(layer).items() if _has_state_dict(layer) else ():
            if type(value).__module__ != "builtins" and not hasattr(value, "shape"):
                parts[f"{name} of layer {depth}"] = value
    return parts


# Pickles that keep shared memory shared


class _ArrayFinder(Pickler):
    """Goes through a value as a pickler does, and collects its arrays and tensors by their ids."""

    def __init__(self, anchors: dict[int, str]) -> None:
        super().__init__(io.BytesIO())
        torch = sys.modules.get("torch")
        self.anchors, self.torch_types = anchors, (torch.Tensor, torch.device) if torch else ()
        self.arrays: dict[int, np.ndarray] = {}
        self.tensors: dict[int, Any] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) is np.ndarray and not obj.dtype.hasobject:
            self.arrays[id(obj)] = obj
        elif isinstance(obj, self.torch_types):
            self.tensors[id(obj)] = obj
        elif id(obj) not in self.anchors:
            return None
        return id(obj)


def _sharing_memory(arrays: Any) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """Each array that several of `arrays` lie in, and those that do."""
    by_owner = defaultdict(list)
    for array in arrays:
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        by_owner[id(owner)].append((owner, array))
    for pairs in by_owner.values():
        if len(pairs) > 1 and pairs[0][0].flags.forc:
            yield pairs[0][0], [array for _, array in pairs]


def _dump(value: Any, anchors: dict[int, str]) -> dict[str, Any]:
    """`anchors` names the objects, by their ids, that are referred to and not copied."""
    (finder := _ArrayFinder(anchors)).dump(value)
    anchors, blocks = dict(anchors), []
    for owner, views in _sharing_memory(finder.arrays.values()):
        layouts = {}
        for view in views:
            anchors[id(view)] = name = f"view {len(anchors)}"
            offset = view.ctypes.data - owner.ctypes.data
            layouts[name] = view.shape, view.dtype, offset, view.strides
        blocks.append((np.asarray(owner).ravel("K"), layouts))
    tensors, stream = {}, io.BytesIO()
    for tensor in finder.tensors.values():
        anchors[id(tensor)] = name = f"tensor {len(anchors)}"
        tensors[name] = tensor
    if tensors:  # torch's own format keeps their views and their devices
        sys.modules["torch"].save(tensors, stream)
    pickled = dump_stored(value, anchors)
    return {"value": pickled, "blocks": dump_stored(blocks), "tensors": stream.getvalue()}


def _load(saved: dict[str, Any], parts: dict[str, Any]) -> Any:
    """`parts` are the objects that the anchors named."""
    for memory, layouts in load_stored(saved["blocks"]):
        for name, (shape, dtype, offset, strides) in layouts.items():
            parts[name] = np.ndarray(shape, dtype, memory, offset, strides)
    if saved["tensors"]:
        parts |= sys.modules["torch"].load(io.BytesIO(saved["tensors"]), weights_only=False)
    return load_stored(saved["value"], Destination(find_anchor=parts.__getitem__))
