"""Arrays that remember how they were computed.

The table of ops is ordinary NumPy on these values. Each operation is carried out at once, which
gives its shape and dtype, and is noted on a tape, from which program.py makes a list of calls.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, Literal

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, DTypeLike

_SMALL = 2**14  # numbers in an array for which a call costs more than its arithmetic
_CACHE_LINE = 64
_NEUTRAL = {np.add: 0, np.subtract: 0, np.multiply: 1, np.true_divide: 1}  # as second operand

# Where an array lies within a larger one: its shape, its strides and its offset, in entries.
Place = tuple[tuple[int, ...], tuple[int, ...], int]


class Changes(IntEnum):
    """How often a value changes, and so how often it must be computed."""

    NEVER = 0
    ON_REFRESH = 1  # it depends only on what a program holds constant between refreshes
    EACH_RUN = 2


class Tape:
    """The values that have been computed, in their order.

    With `by_row`, no product spans rows, so that a row has the same bits in any batch.
    `is_compiled` says that the calls will be compiled, so that their number hardly matters.
    """

    def __init__(self, by_row: bool, is_compiled: bool) -> None:
        self.by_row, self.is_compiled = by_row, is_compiled
        self.values: dict[Any, Value] = {}  # by what computes them, so that nothing is done twice

    def source(self, array: np.ndarray, changes: Changes) -> "Value":
        return Value(self, array, changes)

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> "Value":
        array = np.array(value, dtype)
        key = array.shape, array.dtype, array.tobytes()
        return self.values.setdefault(key, Value(self, array, Changes.NEVER))

    def note(self, kind: str, function: Callable[..., Any], *args: Any) -> "Value":
        """Compute and note `function(*args)`. `kind` says how the function gives its result.

        "view": as a view of its first argument. "out" and "elementwise": by writing to `out=`.
        "return" and "random": as a new array. A "check" has no result. Only these three may raise.
        """
        key = function, *(id(arg) if type(arg) is Value else repr(arg) for arg in args)
        if key not in self.values or kind == "random":
            array = np.asarray(function(*arrays_of(args)))
            if kind == "random":
                key, changes = (len(self.values),), Changes.EACH_RUN
            else:
                changes = max(arg.changes for arg in args if type(arg) is Value)
            if kind != "view":
                array = aligned(array)
            self.values[key] = Value(self, array, changes, kind, function, args)
        return self.values[key]

    def assemble(
        self, shape: Sequence[int], parts: Sequence["Value"], places: Sequence[Place]
    ) -> "Value":
        """A new array into which the parts are copied in turn. Its kind is "parts"."""
        array = aligned(np.zeros(shape, np.result_type(*arrays_of(tuple(parts)))))
        for part, place in zip(parts, places, strict=True):
            at(array, place)[...] = part.array
        changes = max(part.changes for part in parts)
        value = Value(self, array, changes, "parts", None, (tuple(places), *parts))
        return self.values.setdefault((len(self.values),), value)


def at(array: np.ndarray, place: Place) -> np.ndarray:
    """The view of a contiguous array at a place."""
    shape, strides, offset = place
    return as_strided(array.reshape(-1)[offset:], shape, [n * array.itemsize for n in strides])


def place_of(view: np.ndarray, array: np.ndarray) -> Place:
    strides = tuple(stride // array.itemsize for stride in view.strides)
    return view.shape, strides, (address_of(view) - address_of(array)) // array.itemsize


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, where vector instructions read it faster."""
    memory = np.empty(array.nbytes + _CACHE_LINE, np.uint8)
    start = -address_of(memory) % _CACHE_LINE
    order: Literal["F", "C"] = "F" if array.flags.fnc else "C"
    copy: np.ndarray = np.ndarray(array.shape, array.dtype, memory, start, order=order)
    copy[...] = array
    return copy


def arrays_of(args: tuple[Any, ...]) -> list[Any]:
    return [arg.array if type(arg) is Value else arg for arg in args]


class Value(NDArrayOperatorsMixin):
    """An array, with the call that computed it.

    `owner` is the value whose memory this one uses: itself, unless it is a view.
    """

    __slots__ = ("args", "array", "base", "changes", "function", "kind", "tape")
    __hash__ = object.__hash__

    def __init__(
        self,
        tape: Tape,
        array: np.ndarray,
        changes: Changes,
        kind: str = "source",
        function: Any = None,
        args: tuple[Any, ...] = (),
    ) -> None:
        self.tape, self.array, self.changes = tape, array, changes
        self.kind, self.function, self.args = kind, function, args
        self.base: Value | None = args[0].owner if kind == "view" else None

    @property
    def owner(self) -> "Value":
        return self if self.base is None else self.base  # a cycle would hold the array's memory

    @property
    def operands(self) -> list["Value"]:
        return [arg for arg in self.args if type(arg) is Value]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def view(self, function: Callable[..., np.ndarray], *args: Any) -> "Value":
        return self.tape.note("view", function, self, *args)

    def apply(self, function: Callable[..., Any], *args: Any) -> "Value":
        return self.tape.note("return", function, self, *args)

    def __getitem__(self, index: tuple[Any, ...]) -> "Value":
        """A view, for an index of slices, numbers and None."""
        return self.view(np.ndarray.__getitem__, index if ... in index else (*index, ...))

    def transpose(self, *axes: int) -> "Value":
        return self.view(np.ndarray.transpose, *axes)

    def expand(self, shape: tuple[int, ...]) -> "Value":
        return self if shape == self.shape else self.view(np.broadcast_to, shape)

    def reshape(self, *shape: int) -> "Value":
        if shape == self.shape:
            return self
        is_view = not self.array.size or np.may_share_memory(self.array.reshape(shape), self.array)
        return (self if is_view else self.contiguous()).view(np.ndarray.reshape, shape)

    def contiguous(self) -> "Value":
        return self if self.array.flags.c_contiguous else self.copy(self.dtype)

    def astype(self, dtype: DTypeLike) -> "Value":
        if self.dtype == dtype:
            return self
        return self.unexpanded().copy(np.dtype(dtype)).expand(self.shape)

    def copy(self, dtype: np.dtype) -> "Value":
        return self.tape.note("out", copy, self, dtype)

    def unexpanded(self) -> "Value":
        """The value without the repeats that `expand` made."""
        if self.array.flags.c_contiguous or 0 not in self.array.strides:
            return self
        return self[tuple(slice(None if stride else 1) for stride in self.array.strides)]

    def is_constant(self, number: float) -> bool:
        return self.changes is Changes.NEVER and self.array.size == 1 and bool(self.array == number)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> "Value":
        """Note an elementwise function. NumPy's operators come here too."""
        dtype = np.result_type(*arrays_of(operands))
        values = [x if type(x) is Value else self.tape.constant(x, dtype) for x in operands]
        shape = np.broadcast(*arrays_of(tuple(values))).shape
        values = [value.unexpanded() for value in values]
        if ufunc in (np.add, np.multiply) and values[0].changes is Changes.NEVER:
            values.reverse()
        if ufunc in _NEUTRAL and values[1].is_constant(_NEUTRAL[ufunc]):
            return values[0].astype(dtype).expand(shape)
        if len(values) == 2:
            values = [_prepared(a, b, ufunc) for a, b in (values, values[::-1])]
        return self.tape.note("elementwise", ufunc, *values).expand(shape)


def _prepared(value: Value, other: Value, ufunc: np.ufunc) -> Value:
    """An operand that is broadcast beforehand, as that costs more than a small array's sums."""
    if value.array.size == 1 and ufunc not in (np.maximum, np.minimum):
        return value.reshape() if other.ndim >= value.ndim else value
    if value.tape.is_compiled:
        return value
    if value.changes < other.changes == Changes.EACH_RUN and other.array.flags.c_contiguous:
        both = np.broadcast(value.array, other.array)
        if both.size <= _SMALL:
            return value.expand(both.shape).contiguous()
        if value.array.size == 1:  # NumPy's maximum is twice as fast with a row as with a number
            return value.reshape().expand(both.shape[-1:]).contiguous()
    return value


def copy(array: np.ndarray, dtype: np.dtype, out: np.ndarray | None = None) -> np.ndarray:
    if out is None:
        return array.astype(dtype, order="C")
    out[...] = array
    return out


# The calls of the table of ops that NumPy has under no name of its own. native/ knows them too.


def select(
    condition: np.ndarray, x: np.ndarray, y: np.ndarray, out: np.ndarray | None = None
) -> np.ndarray:
    return copy(chosen := np.where(condition, x, y), chosen.dtype, out)


def require_all(conditions: np.ndarray, error: type[Exception], message: str) -> bool:
    if b"\0" in conditions.tobytes():  # a third of the cost of .all()
        raise error(message)
    return True


def take(x: np.ndarray, positions: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """The entries of a contiguous array at positions in its memory, which have been checked."""
    return x.take(positions, None, out, "clip")


def put(
    x: np.ndarray,
    positions: np.ndarray,
    values: np.ndarray,
    adds: bool,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """A copy of `x`, with the values written or added where `take` would read."""
    out = copy(x, x.dtype, out)
    (np.add.at if adds else np.put)(out.reshape(-1), positions, values)
    return out
