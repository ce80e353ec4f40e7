"""Where a buffer's numbers are: in NumPy's arrays, or in tensors on a device.

Each copy to a GPU takes time to start, and each read makes the host wait. So small arrays travel
together.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from rlkit.arrays import all_on_host, as_array, is_numeric
from rlkit.checks import InputError
from rlkit.types import Array

Device: TypeAlias = torch.device | None  # None stands for NumPy's arrays
_ON_HOST = np.ndarray, np.bool_, bool
_MAX_PACKED_BYTES = 2**20  # a larger array is quicker to upload by itself


def dtype_of(array: Array) -> np.dtype:
    if isinstance(array, np.ndarray):
        return array.dtype
    return np.dtype(str(array.dtype).removeprefix("torch."))


def cast(array: Array, dtype: DTypeLike) -> Array:
    """The array in one of NumPy's dtypes. It is a copy only if it had another."""
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=False)
    return array.type(getattr(torch, np.dtype(dtype).name))


def zeros_like_rows(rows: Array, n: int) -> Array:
    """n rows of zeros, with the shape, the dtype and the place that these rows have."""
    shape = n, *rows.shape[1:]
    return rows.new_zeros(shape) if isinstance(rows, Tensor) else np.zeros(shape, rows.dtype)


def converted(device: Device, value: Any) -> Array:
    """A user's value as an array, or as a tensor on the device if it consists of numbers."""
    if device is None:
        return as_array(value)
    if isinstance(value, Tensor):
        is_half = value.is_floating_point() and value.element_size() < 4
        return (value.float() if is_half else value).detach().to(device)
    array = as_array(value)
    return placed(device, array.copy())[0] if is_numeric(array) else array


def placed(device: Device, *arrays: Array) -> Sequence[Array]:
    """The arrays as tensors on the device. Those that are tensors already are only moved there."""
    if device is None:
        return arrays
    if device.type == "cpu":
        return [torch.as_tensor(array, device=device) for array in arrays]
    tensors = list(map(torch.as_tensor, arrays))
    small = [i for i, array in enumerate(arrays) if _is_packed(array)]
    if len(small) > 1:
        small.sort(key=lambda i: -tensors[i].element_size())  # so each is aligned for its dtype
        parts = [np.ravel(arrays[i]).view(np.uint8) for i in small]
        packed = torch.from_numpy(np.concatenate(parts)).to(device)
        for i, part in zip(small, packed.split(list(map(len, parts))), strict=True):
            # Without the clone, autograd would take a write to one for a write to all.
            tensors[i] = part.view(tensors[i].dtype).view(tensors[i].shape).clone()
    return [tensor.to(device) for tensor in tensors]


def _is_packed(array: Array) -> bool:
    return isinstance(array, np.ndarray) and array.nbytes <= _MAX_PACKED_BYTES


class Checks:
    """Conditions that refuse a call. Those on arrays do so at once, and those on tensors wait."""

    def __init__(self) -> None:
        self._verdicts: list[Tensor] = []
        self._messages: list[tuple[Any, ...]] = []

    def require(self, holds: Array, message: str, *arguments: object) -> None:
        """All of `holds` must be true. The arguments fill in the message's braces."""
        if not isinstance(holds, _ON_HOST):
            self._verdicts.append(holds.all()[None])
            self._messages.append((message, *arguments))
        elif b"\0" in np.asarray(holds).tobytes():  # a third of the cost of .all()
            raise InputError(message.format(*arguments))

    def require_finite(self, array: Array, message: str, *arguments: object) -> None:
        if isinstance(array, np.ndarray):
            self.require(np.isfinite(array), message, *arguments)
        else:  # several times faster than torch's isfinite
            self.require((0 * array).sum() == 0, message, *arguments)

    def finish(self, *arrays: Array) -> Sequence[np.ndarray]:
        """Decide the conditions that wait. Returns the arrays as NumPy's, from the same read."""
        if not self._verdicts:
            return arrays
        *read, verdicts = all_on_host((*arrays, torch.cat(self._verdicts)))
        for holds, message in zip(verdicts, self._messages, strict=True):
            self.require(holds, *message)
        return read
