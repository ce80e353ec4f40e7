"""Finding the tensors in a call's arguments, and what else a record of the call depends on."""

from collections.abc import Iterable, Sequence
from operator import is_

from torch import Tensor

from rlkit.tracing.watchable import PLAIN


class Layout:
    """The tensors in a call's arguments, and the shapes and plain values around them.

    Two calls with equal `key` differ only in the values of `tensors`, and in `others`.
    `others` has the name of each entry that is neither a tensor nor plain, such as `paths`.
    """

    def __init__(self, *arguments: object) -> None:
        self.tensors: list[Tensor] = []
        self.others: set[str] = set()
        self.has_plain_entries = False
        self._parts: list[object] = []
        self._add([(None, argument) for argument in arguments])
        self.key = tuple(self._parts)

    def is_just(self, other: "Layout") -> bool:
        """Whether it has the very same tensors."""
        return self.key == other.key and all(map(is_, self.tensors, other.tensors))

    def _add(self, entries: Iterable[tuple[object, object]]) -> None:
        parts = self._parts
        for name, value in entries:
            if isinstance(value, Tensor):
                self.tensors.append(value)
                parts += name, value.shape, value.dtype, value.requires_grad
            elif getattr(value, "__dict__", None):  # such as a dict's subclass with attributes
                self._add_other(name, value)
            elif isinstance(value, dict):
                parts += name, type(value), len(value)
                self._add(value.items())
            elif type(value) in PLAIN:
                parts += name, type(value), value
                self.has_plain_entries = True
            elif isinstance(value, list | tuple) and (name is None or _all_tensors(value)):
                parts += name, type(value), len(value)
                self._add([(name, item) for item in value])
            else:
                self._add_other(name, value)

    def _add_other(self, name: object, value: object) -> None:
        self._parts += name, object
        self.others.add(type(value).__name__ if name is None else str(name))


def _all_tensors(items: Sequence[object]) -> bool:
    return bool(items) and all(isinstance(item, Tensor) for item in items)
