"""Moving data between the host and a device in few copies, since the host waits for each."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from rlkit.arrays import as_array, concatenate, is_tensor, like
from rlkit.types import Array


def all_on_host(values: Any) -> Any:
    """Nested dicts, lists and tuples, with an array for each tensor. Each dtype takes one copy."""
    groups: dict[Any, list[Array]] = defaultdict(list)
    map_tensors(lambda tensor: groups[tensor.dtype, tensor.device].append(tensor), values)
    arrays = {}
    for tensors in groups.values():
        joined = as_array(concatenate([tensor.detach().reshape(-1) for tensor in tensors]))
        parts = np.split(joined, np.cumsum([tensor.numel() for tensor in tensors[:-1]], dtype=int))
        arrays |= {id(x): part.reshape(x.shape) for x, part in zip(tensors, parts, strict=True)}
    return map_tensors(lambda tensor: arrays[id(tensor)], values)


def map_tensors(function: Callable[[Array], Any], values: Any) -> Any:
    if type(values) is dict:
        return {key: map_tensors(function, value) for key, value in values.items()}
    if type(values) in (list, tuple):
        return type(values)([map_tensors(function, value) for value in values])
    return function(values) if is_tensor(values) else values


class Constants:
    """Arrays that are copied once to each device where they are used."""

    not_saved = ("_by_device",)

    def __init__(self, *arrays: np.ndarray) -> None:
        self._arrays, self._by_device = arrays, dict[Any, tuple[Array, ...]]()

    def like(self, model: Array) -> tuple[Array, ...]:
        if isinstance(model, np.ndarray):
            return self._arrays
        if model.device not in self._by_device:
            self._by_device[model.device] = tuple(like(model, array) for array in self._arrays)
        return self._by_device[model.device]
