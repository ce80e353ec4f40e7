"""Handing a program on from one record to the next equal one."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

from rlkit.tracing.recorder import RECORDING

_Built = TypeVar("_Built")
_spare: list[tuple[object, Any]] = []  # each with its key


def reused(owner: object, key: object, build: Callable[[], _Built]) -> _Built:
    """`build()`, or what that gave for an equal key to an owner that is gone.

    A program has one set of arrays, so it has one owner at a time. Those that are spare are dropped
    when another has to be built, as shapes or numbers have then moved on.
    """
    with RECORDING:
        waiting = [_spare.pop() for _ in range(len(_spare))]
    index = next((i for i, (other, _) in enumerate(waiting) if other == key), None)
    if index is None:
        waiting.clear()
        entry = key, build()
    else:
        entry = waiting.pop(index)
    _spare.extend(waiting)
    weakref.finalize(owner, _spare.append, entry)
    return entry[1]


def memory_layout(tensors: Iterable[Tensor]) -> list[Any]:
    """The part of a key that says that a program would work on the very same tensors."""
    return [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
