"""Handing a program on from one record to the next equal one."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

from rlkit.tracing.recorder import RECORDING

_Built = TypeVar("_Built")
_MAX_SPARE = 12
_spare: list[tuple[object, object, Any]] = []  # each after its purpose and its key, oldest first


def reused(owner: object, purpose: object, key: object, build: Callable[[], _Built]) -> _Built:
    """`build()`, or what that gave for an equal purpose and key to an owner that is gone.

    A program has one set of arrays, so it has one owner at a time. When one has to be built, the
    spare ones for the same purpose are dropped, as its shapes or its numbers have moved on.
    """
    with RECORDING:
        spare = [_spare.pop(0) for _ in range(len(_spare))][-_MAX_SPARE:]
    index = next((i for i, entry in enumerate(spare) if entry[:2] == (purpose, key)), None)
    if index is None:
        spare = [entry for entry in spare if entry[0] != purpose]
    _spare.extend(entry for i, entry in enumerate(spare) if i != index)
    built = build() if index is None else spare[index][2]
    weakref.finalize(owner, _spare.append, (purpose, key, built))
    return built


def memory_layout(tensors: Iterable[Tensor]) -> list[Any]:
    """The part of a key that says that a program would work on the very same tensors."""
    return [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
