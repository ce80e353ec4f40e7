"""Arrays and tensors in stored pickles: as NumPy's data, and with views that stay views."""

import sys
from collections.abc import Callable, Iterable
from functools import cache
from pickle import PickleBuffer
from typing import Any

import numpy as np

from rlkit.run.pickling import update_attributes


class SharedMemory:
    """Knows what stands for each block of memory in a pickle: one of the `known` arrays and
    tensors, which the loading process has too, or else a copy of the whole block."""

    def __init__(self, known: Iterable[Any]) -> None:
        self._known, self._blocks = known, dict[int, Any]()

    def block(self, address: int, copy: Any) -> Any:
        for array in self._known:  # only now, since most pickles have no arrays
            if not isinstance(array, np.ndarray):
                if is_dense(array):
                    self._blocks.setdefault(array.untyped_storage().data_ptr(), array)
            elif array.flags.forc and array.nbytes == _owner(array).nbytes:
                self._blocks.setdefault(id(_owner(array)), array)
        self._known = ()
        return self._blocks.setdefault(address, copy)

    def reduce_array(self, array: np.ndarray) -> Any:
        block = self.block(id(_owner(array)), _owner(array))
        if block is array or not block.flags.forc or block.dtype.hasobject or not array.size:
            return reduce_numpy(array)
        offset = array.ctypes.data - block.ctypes.data
        return array_view, (block, array.shape, array.dtype, offset, array.strides)


def _owner(array: np.ndarray) -> np.ndarray:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


def reduce_numpy(value: Any) -> Any:
    """For an array, a number or a generator. NumPy's own pickles take several times as long."""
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


def new_array(data: Any, dtype: str, shape: tuple[int, ...] | None) -> Any:
    array = np.frombuffer(data, dtype)
    return array[0] if shape is None else array.reshape(shape).copy()


def new_pcg64(state: Any, entropy: Any, spawn_key: Any, n_spawned: int) -> np.random.Generator:
    seeds = np.random.SeedSequence(entropy, spawn_key=spawn_key, n_children_spawned=n_spawned)
    (bits := np.random.PCG64(seeds)).state = state
    return np.random.Generator(bits)


def array_view(block: np.ndarray, shape: Any, dtype: Any, offset: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, block.ravel("K"), offset, strides)


def is_dense(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_special = tensor.is_quantized or tensor.is_meta or torch.nn.parameter.is_lazy(tensor)
    return tensor.layout is torch.strided and not is_special


class _Data:
    """Is loaded as a tensor with these numbers, on the device of a `destination` or on the CPU."""

    def __init__(self, tensor: Any, destination: Any) -> None:
        self.tensor, self.destination = tensor, destination

    def __reduce__(self) -> tuple[Any, ...]:
        tensor, name = self.tensor.cpu(), _name_of(self.tensor.dtype)
        if "bfloat" in name or "float8" in name:  # NumPy lacks them
            tensor = tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.itemsize}"))
        array = tensor.numpy(force=True)
        data: Any = np.ascontiguousarray(array)
        return new_tensor, (PickleBuffer(data), name, array.shape, self.destination)


@cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def reduce_tensor(tensor: Any, destination: Any, memory: SharedMemory | None) -> tuple[Any, ...]:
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


def _first_byte(tensor: Any) -> int:
    return tensor.storage_offset() * tensor.itemsize


def new_tensor(data: Any, dtype: str, shape: tuple[int, ...], destination: Any) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return tensor.to(destination.device) if destination else tensor


def tensor_view(block: Any, layout: Any, is_weight: bool, learns: bool, gradient: Any) -> Any:
    torch, (dtype, offset, shape, strides) = sys.modules["torch"], layout
    view = torch.empty(0, dtype=getattr(torch, dtype), device=block.device)
    view.set_(
        block.untyped_storage(), (_first_byte(block) + offset) // view.itemsize, shape, strides
    )
    tensor = torch.nn.Parameter(view, learns) if is_weight else view.requires_grad_(learns)
    tensor.grad = gradient
    return tensor


def place_tensor(destination: Any, make: Callable[..., Any], arguments: Any) -> Any:
    """A device, or a tensor that torch has pickled, at its destination."""
    made = make(*arguments)
    if not hasattr(made, "device"):
        return type(made)(destination.device)
    if str(destination.device) == "cpu":
        return made
    return made.detach().to(destination.device).requires_grad_(made.requires_grad)


def new_generator(device: str, state: np.ndarray) -> Any:
    import torch

    return torch.Generator(device).set_state(torch.from_numpy(state))
