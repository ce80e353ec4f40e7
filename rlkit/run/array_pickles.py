"""Arrays and tensors in stored pickles: as NumPy's data, and with views that stay views."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from itertools import pairwise
from pickle import PickleBuffer
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from rlkit.run.object_contents import kind_of
from rlkit.run.pickling import Device, Reduced, update_attributes

if TYPE_CHECKING:  # a worker may do without torch
    import torch
    from torch import Tensor

_SMALL_BLOCK = 2**12
Shape = tuple[int, ...]


class Placed(Protocol):
    """Says where tensors go, as the `Destination` of a pickle does."""

    device: Device


class SharedMemory:
    """Knows what stands for each block of memory in a pickle: one of the `known` arrays and
    tensors, which the loading process has too, or else a copy of the whole block. Of a small view
    into a large block that nothing else in the pickle shares, only the view is copied."""

    def __init__(self, known: Iterable[Any]) -> None:
        self._unread, self._known = known, defaultdict[int, list[Any]](list)
        self._copies: dict[int, Any] = {}
        self._cut = defaultdict[int, list[np.ndarray]](list)

    def _known_in(self, address: int) -> list[Any]:
        for value in self._unread:  # only now, since most pickles have no arrays
            if type(value) is np.ndarray:
                self._known[id(_owner(value))].append(value)
            elif kind_of(value) == "tensor" and is_dense(value):
                self._known[value.untyped_storage().data_ptr()].append(value)
        self._unread = ()
        return self._known.get(address, [])

    def block(self, address: int, copy: Any) -> Any:
        return (self._known_in(address) or [self._copies.setdefault(address, copy)])[0]

    def reduce_array(self, array: np.ndarray) -> Reduced:
        owner = _owner(array)
        if owner is array or not owner.flags.forc or owner.dtype.hasobject or not array.size:
            self._copies[id(array)] = array
            return reduce_numpy(array)
        start, stop = _bounds(array)
        around = ((x, *_bounds(x)) for x in self._known_in(id(owner)))
        block = next((x for x, low, high in around if low <= start and stop <= high), None)
        is_small = owner.nbytes > max(_SMALL_BLOCK, 4 * (stop - start))
        if block is None and is_small and id(owner) not in self._copies:
            self._cut[id(owner)].append(array)
            return reduce_numpy(array)
        block = owner if block is None else block
        offset = array.ctypes.data - block.ctypes.data
        return array_view, (block, array.shape, array.dtype, offset, array.strides)

    def has_cut_shared_views(self) -> bool:
        """Whether overlapping views were copied apart. A second pickle holds their blocks whole."""
        cut, self._cut, found = self._cut, defaultdict(list), False
        for address, views in cut.items():
            bounds = sorted(map(_bounds, views))
            if address in self._copies or any(a[1] > b[0] for a, b in pairwise(bounds)):
                self._copies[address], found = _owner(views[0]), True
        return found


def _bounds(array: np.ndarray) -> tuple[int, int]:
    """The addresses of an array's first byte, and of the one after its last."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(min(reach, 0) for reach in reaches)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def _owner(array: np.ndarray) -> np.ndarray:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


def reduce_numpy(value: Any) -> Reduced:
    """Pickle an array, a number or a generator, several times as fast as NumPy does."""
    if isinstance(value, np.random.Generator):
        bits, seeds = value.bit_generator, value.bit_generator.seed_seq
        if type(bits) is np.random.PCG64 and type(seeds) is np.random.SeedSequence:
            return new_pcg64, (bits.state, seeds.entropy, seeds.spawn_key, seeds.n_children_spawned)
    elif value.dtype.kind in "biuf" and value.flags.c_contiguous:
        if isinstance(value, np.generic):
            return new_array, (value.tobytes(), value.dtype.str, None)
        if value.flags.writeable:
            return new_array, (PickleBuffer(value), value.dtype.str, value.shape)
    return NotImplemented


def new_array(data: bytes, dtype: str, shape: Shape | None) -> np.ndarray | np.generic:
    array = np.frombuffer(data, dtype)
    return array[0] if shape is None else array.reshape(shape).copy()


def new_pcg64(
    state: Any, entropy: int, spawn_key: tuple[int, ...], n_spawned: int
) -> np.random.Generator:
    seeds = np.random.SeedSequence(entropy, spawn_key=spawn_key, n_children_spawned=n_spawned)
    (bits := np.random.PCG64(seeds)).state = state
    return np.random.Generator(bits)


def array_view(
    block: np.ndarray, shape: Shape, dtype: np.dtype, offset: int, strides: Shape
) -> np.ndarray:
    owner = _owner(block)
    offset += block.ctypes.data - owner.ctypes.data
    return np.ndarray(shape, dtype, owner.ravel("K"), offset, strides)


def is_dense(tensor: Tensor) -> bool:
    torch = sys.modules["torch"]
    is_special = tensor.is_quantized or tensor.is_meta or torch.nn.parameter.is_lazy(tensor)
    return tensor.layout is torch.strided and not is_special


class _Data:
    """Its pickle loads as a tensor with these numbers, on a `destination` or on the CPU."""

    def __init__(self, tensor: Tensor, destination: Placed | None) -> None:
        self.tensor, self.destination = tensor, destination

    def __reduce__(self) -> Reduced:
        tensor, name = self.tensor.cpu(), _name_of(self.tensor.dtype)
        if "bfloat" in name or "float8" in name:  # NumPy lacks them
            tensor = tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.itemsize}"))
        array = tensor.numpy(force=True)
        data: Any = np.ascontiguousarray(array)
        return new_tensor, (PickleBuffer(data), name, array.shape, self.destination)


@cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def reduce_tensor(
    tensor: Tensor, destination: Placed | None, memory: SharedMemory | None
) -> Reduced:
    is_weight, learns = (
        type(tensor).__name__ == "Parameter",
        tensor.requires_grad and tensor.is_leaf,
    )
    if tensor.is_contiguous() and not (memory or is_weight or learns or vars(tensor)):
        return _Data(tensor, destination).__reduce__()
    data, gradient, offset = tensor.detach(), None, 0
    if memory and data.numel():
        storage = data.untyped_storage()
        whole = data.as_strided((storage.nbytes() // data.itemsize,), (1,), 0)
        block = memory.block(storage.data_ptr(), _Data(whole, destination))
        offset = _first_byte(data) - (0 if isinstance(block, _Data) else _first_byte(block))
        gradient = tensor.grad if tensor.is_leaf else None
    else:
        data = data.clone()  # it keeps the order of the axes, on which a product's bits depend
        block = _Data(data.as_strided((data.numel(),), (1,)), destination)
    layout = _name_of(data.dtype), offset, tuple(data.shape), data.stride()
    arguments = block, layout, is_weight, learns, gradient
    return tensor_view, arguments, vars(tensor) or None, None, None, update_attributes


def _first_byte(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def new_tensor(data: bytes, dtype: str, shape: Shape, destination: Placed | None) -> Tensor:
    import torch

    tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return tensor.to(destination.device) if destination else tensor


def tensor_view(
    block: Tensor,
    layout: tuple[str, int, Shape, Shape],
    is_weight: bool,
    learns: bool,
    gradient: Tensor | None,
) -> Tensor:
    torch, (dtype, offset, shape, strides) = sys.modules["torch"], layout
    view = torch.empty(0, dtype=getattr(torch, dtype), device=block.device)
    view.set_(
        block.untyped_storage(), (_first_byte(block) + offset) // view.itemsize, shape, strides
    )
    tensor = torch.nn.Parameter(view, learns) if is_weight else view.requires_grad_(learns)
    tensor.grad = gradient
    return tensor


def place_tensor(
    destination: Placed, make: Callable[..., Any], arguments: tuple[object, ...]
) -> Tensor | torch.device:
    """Load a device, or a tensor that torch has pickled, at its destination."""
    made = make(*arguments)
    if not hasattr(made, "device"):
        return type(made)(destination.device)
    if str(destination.device) == "cpu":
        return made
    return made.detach().to(destination.device).requires_grad_(made.requires_grad)


def new_generator(device: str, state: np.ndarray) -> torch.Generator:
    import torch

    return torch.Generator(device).set_state(torch.from_numpy(state))
