"""A recorded call, as plain data that can be compared and pickled."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

# A tensor is named by a string such as "%3", as no other argument of an operation looks like that.
Ref = str
CHECK = "_is_all_true"  # the operation by which torch's distributions check their arguments
GRADIENT = "joined_gradient"  # the operation that lays a step's gradients out in one vector


def ref(number: int) -> Ref:
    return f"%{number}"


@dataclass(frozen=True)
class Constant:
    """An array that the recorded code made from numbers of its own."""

    data: bytes
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        return cls(array.tobytes(), array.dtype.str, array.shape)

    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class RowCount:
    """An argument that is `factor` times the number of rows."""

    factor: int


class Node(NamedTuple):
    op: str | Callable[..., np.ndarray]  # a name in the table of ops, or a random draw
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[tuple[Ref, str] | None, ...]  # each with its dtype
    promotes: bool  # whether the operands are first converted to the result's dtype


@dataclass
class Graph:
    """The operations of a call, in order. Its inputs are `ref(0)`, `ref(1)` and so on.

    `captured` has the tensors that the call found elsewhere, such as weights. They share their
    memory with torch's. `writes` pairs each that the call wrote to with its new value.
    """

    nodes: tuple[Node, ...]
    captured: dict[Ref, np.ndarray]
    outputs: tuple[Ref, ...]
    writes: tuple[tuple[Ref, Ref], ...] = ()

    def frozen(self) -> Self:
        """A graph that keeps the values which the captured tensors have now."""
        return replace(self, captured={name: a.copy() for name, a in self.captured.items()})

    def pruned(self) -> Self:
        """A graph with only the nodes that outputs and writes need, the checks, and the draws."""
        needed: set[Any] = {*self.outputs, *(value for _, value in self.writes)}
        kept = []
        for node in reversed(self.nodes):
            has_effect = callable(node.op) or node.op == CHECK
            if has_effect or any(result and result[0] in needed for result in node.results):
                kept.append(node)
                substituted((node.args, node.kwargs), needed.add)
        return replace(self, nodes=tuple(kept[::-1]))


def substituted(value: Any, change: Callable[[Any], Any]) -> Any:
    """A sequence of arguments, with `change` applied to each, however they are nested."""
    return tuple([substituted(x, change) if isinstance(x, _NESTED) else change(x) for x in value])


def leaves(value: Any) -> list[Any]:
    """All that nested lists and tuples hold, in order."""
    return [x for item in value for x in leaves(item)] if isinstance(value, _NESTED) else [value]


_NESTED = (list, tuple)
