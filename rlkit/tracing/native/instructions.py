"""A call of a program as instructions, and a table of them that runs without Python."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from rlkit.checks import InputError
from rlkit.tracing.native.cache import blas_function, kernel_address
from rlkit.tracing.native.fusion import TEXTS, Formula, formula_of
from rlkit.tracing.native.loops import loop
from rlkit.tracing.values import Value, address_of, arrays_of, at, copy, put, require_all, take

_MAX_STACKED = 256  # products in one `matmul`, each of which is an instruction
_Pairs = Sequence[tuple[np.ndarray, np.ndarray]]


class Instruction(NamedTuple):
    """`words` are their own number, a kernel's address, and its arguments."""

    words: list[int]
    held: Any  # the arrays that it has the addresses of, which must stay alive


def _instruction(source: str, *args: Any) -> Instruction:
    words = [address_of(arg) if isinstance(arg, np.ndarray) else int(arg) for arg in args]
    return Instruction([len(words) + 2, kernel_address(source), *words], args)


class Instructions:
    """Runs instructions in their order."""

    def __init__(self, instructions: Iterable[Instruction]) -> None:
        self._instructions = list(instructions)
        self._table = _table(self._instructions)
        self._start = ctypes.byref(ctypes.c_int64(address_of(self._table)))

    def __call__(self) -> None:
        if not _runner()(self._start, 1):
            raise InputError("a distribution got an invalid argument, or an index is out of bounds")

    def run_on_rows(self, taken: _Pairs, rows: np.ndarray, stacked: _Pairs) -> int:
        """Do the loop of `Program.run_on_rows` in one call. Returns the number of whole runs."""
        n_runs, size = (rows := np.ascontiguousarray(rows, np.int64)).shape
        before = [
            _instruction("kernel = take_rows", part, array, rows, size, part.nbytes // size)
            for array, part in taken
        ]
        after = [_instruction("kernel = keep", stack, x, x.nbytes) for stack, x in stacked]
        table = np.concatenate([_table(before)[:-1], self._table[:-1], _table(after)])
        return _runner()(ctypes.byref(ctypes.c_int64(address_of(table))), n_runs)


def _table(instructions: list[Instruction]) -> np.ndarray:
    return np.array([*(word for each in instructions for word in each.words), 0], np.int64)


@cache
def _runner() -> Callable[[Any, int], int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
    return signature(kernel_address("kernel = run_table"))


def joined(calls: list[Any]) -> list[Callable[[], Any]]:
    """The calls, with each stretch of instructions among them as one."""
    stretches = groupby(calls, key=lambda call: isinstance(call, Instruction))
    return [x for is_code, run in stretches for x in ([Instructions(run)] if is_code else run)]


def translated(value: Value) -> list[Instruction] | None:
    """The instructions that compute a value, or None if that is left to NumPy."""
    function, args, out = value.function, arrays_of(value.args), value.array
    if value.kind == "parts":
        return [_copy(x, at(out, place)) for place, x in zip(args[0], args[1:], strict=True)]
    if formula := formula_of(value):
        return [_loop(formula, out, *arrays_of(tuple(value.operands)))]
    if getattr(function, "__name__", "") == "reduce" and function.__self__ in TEXTS:
        return _reduction(function.__self__, out, *args)
    if value.kind == "random" or function not in _TRANSLATIONS:
        return None
    return _TRANSLATIONS[function](out, *args)


def _loop(formula: Formula, out: np.ndarray, *operands: np.ndarray) -> Instruction:
    source, arguments = loop(formula, out, operands)
    return _instruction(source, *arguments)._replace(held=(out, operands))


def _copy(x: np.ndarray, out: np.ndarray) -> Instruction:
    return _loop(Formula(copy, out.dtype.name, (0,)), out, x)


def _reduction(
    ufunc: np.ufunc, out: np.ndarray, x: np.ndarray, axes: tuple[int, ...]
) -> list[Instruction] | None:
    if not x.size:
        return None
    total, first = (
        np.expand_dims(out, axes),
        x[*(slice(1 if i in axes else None) for i in range(x.ndim))],
    )
    start = first if ufunc.identity is None else np.array(ufunc.identity, out.dtype)
    spread = np.broadcast_to(total, x.shape)
    return [_copy(start, total), _loop(Formula(ufunc, out.dtype.name, (0, 1)), spread, spread, x)]


def _product(out: np.ndarray, x: np.ndarray, y: np.ndarray) -> list[Instruction] | None:
    """A call of BLAS, which reads memory by columns, and so computes out' = y' x'."""
    x, y = (x[None] if x.ndim == 1 else x), (y[:, None] if y.ndim == 1 else y)
    if not (x.dtype == y.dtype and x.dtype.kind == "f" and x.size and y.size):
        return None
    copies = []
    if None in (_blas_layout(x), _blas_layout(y)):
        originals, (x, y) = (x, y), (x.copy(), y.copy())
        copies = [_copy(*pair) for pair in zip(originals, (x, y), strict=True)]
    (m, k), n, one, zero = x.shape, y.shape[1], *np.array([[1], [0]], x.dtype)
    (x_order, x_stride), (y_order, y_stride) = map(_blas_layout, (x, y))  # type: ignore[misc]
    if m == 1 or n == 1:
        matrix, vector = (y, x[0]) if m == 1 else (x.T, y[:, 0])
        order, stride = _blas_layout(matrix)  # type: ignore[misc]
        sizes = matrix.shape[::-1] if order == "N" else matrix.shape
        step = vector.strides[0] // vector.itemsize if k > 1 else 1
        name, arguments = (
            "gemv",
            [order, *sizes, one, matrix, stride, vector, step, zero, out, 1, 0, 0],
        )
    else:
        name = "gemm"
        arguments = [y_order, x_order, n, m, k, one, y, y_stride, x, x_stride, zero, out, n]
    function = blas_function({4: "s", 8: "d"}[x.itemsize] + name)
    return [*copies, _instruction("kernel = call_blas", function, *map(_by_address, arguments))]


def _blas_layout(matrix: np.ndarray) -> tuple[str, int] | None:
    """Whether BLAS finds the matrix's transpose ("N") or the matrix ("T"), and its stride."""
    for order, each in ("N", matrix), ("T", matrix.T):
        (n_rows, n_columns), (row, column) = each.shape, np.array(each.strides) // each.itemsize
        if (column == 1 or n_columns == 1) and (row >= n_columns or n_rows == 1):
            return order, int(row) if n_rows > 1 else n_columns
    return None


def _by_address(argument: np.ndarray | str | int) -> np.ndarray:
    if isinstance(argument, str):
        return np.array(ord(argument), np.uint8)
    return argument if isinstance(argument, np.ndarray) else np.array(argument, np.intc)


def _stacked_products(out: np.ndarray, x: np.ndarray, y: np.ndarray) -> list[Instruction] | None:
    if not (x.ndim == y.ndim == 3 and len(x) == len(y) <= _MAX_STACKED):
        return None
    products = list(map(_product, out, x, y))
    return None if None in products else [each for some in products for each in some or ()]


def _check(_: np.ndarray, conditions: np.ndarray, *error: Any) -> list[Instruction] | None:
    if not conditions.flags.forc:
        return None
    return [_instruction("kernel = require_all", conditions, conditions.size)]


def _take(out: np.ndarray, x: np.ndarray, positions: np.ndarray) -> list[Instruction]:
    return [_instruction(f"kernel = take(uint{8 * x.itemsize})", out, x, positions, out.size)]


def _put(
    out: np.ndarray, x: np.ndarray, positions: np.ndarray, values: np.ndarray, adds: bool
) -> list[Instruction] | None:
    if out.dtype == bool:
        return None
    source = f"kernel = put({out.dtype.name}, {adds})"
    return [_copy(x, out), _instruction(source, out, values, positions, positions.size)]


def _argmax(out: np.ndarray, x: np.ndarray, axis: int | None) -> list[Instruction] | None:
    if axis not in (-1, x.ndim - 1) or not (x.flags.c_contiguous and x.ndim) or x.dtype == bool:
        return None
    return [_instruction(f"kernel = argmax({x.dtype.name})", out, x, out.size, x.shape[-1])]


_TRANSLATIONS: dict[Any, Callable[..., list[Instruction] | None]] = {
    np.ndarray.dot: _product,
    np.matmul: _stacked_products,
    np.ndarray.argmax: _argmax,
    require_all: _check,
    take: _take,
    put: _put,
}
