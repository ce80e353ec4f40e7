"""The writes of a recorded call: which tensors they touch, and how to take them back."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rlkit.tracing.graph import Ref
from rlkit.tracing.marks import Untraceable
from rlkit.tracing.values import Place


class Writes:
    """The writes that a call has made so far.

    `lasting` has the memory of the tensors that outlive the call, such as weights.
    """

    def __init__(self) -> None:
        self.lasting: set[int] = set()
        self._count = 0
        self._by_memory: dict[int, list[tuple[int, Place, np.ndarray, Ref]]] = defaultdict(list)
        self._earlier: list[tuple[np.ndarray, np.ndarray]] = []

    def __len__(self) -> int:
        return self._count

    @property
    def are_lasting(self) -> bool:
        """Whether any write has been to a lasting tensor."""
        return bool(self._earlier)

    def save(self, tensor: Tensor) -> None:
        """Keep the values of a tensor that is about to be written to, for `undo`."""
        if memory_of(tensor) in self.lasting:
            self._earlier.append((array := tensor.detach().numpy(), array.copy()))

    def add(self, tensor: Tensor, value: Ref) -> None:
        write = self._count, place_in_memory(tensor), tensor.detach().numpy(), value
        self._by_memory[memory_of(tensor)].append(write)
        self._count += 1

    def have_touched(self, tensor: Tensor) -> bool:
        """Whether any part of the memory that a tensor lies in has been written to."""
        return bool(tensor.numel()) and memory_of(tensor) in self._by_memory

    def since(self, count: int, tensor: Tensor) -> Iterator[tuple[Place, Ref]]:
        """The place and the value of each write after the first `count` that touched a tensor."""
        for number, place, array, value in self._by_memory.get(memory_of(tensor), ()):
            if number >= count and np.shares_memory(array, tensor.detach().numpy()):
                yield place, value

    def undo(self) -> None:
        """Give the lasting tensors the values that they had before the call."""
        for array, values in reversed(self._earlier):
            array[...] = values


def refuse_hidden_aliases(written: list[Tensor], others: list[Tensor]) -> None:
    """Refuse a write that touches a tensor which torch does not know to share its memory."""
    arrays = [(memory_of(other), other.detach().numpy()) for other in others]
    for tensor in written:
        own, array = memory_of(tensor), tensor.detach().numpy()
        if any(memory != own and np.shares_memory(array, other) for memory, other in arrays):
            raise Untraceable("it writes to memory that another tensor shares")


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


def place_in_memory(tensor: Tensor) -> Place:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
