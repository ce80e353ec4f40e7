"""The instructions for each of a program's calls."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlkit.tracing.native.fusion import TEXTS, Formula, formula_of
from rlkit.tracing.native.instructions import Instruction, copy_loop, formula_loop, instruction
from rlkit.tracing.native.products import product, stacked_products
from rlkit.tracing.values import Value, arrays_of, at, put, require_all, take


def translated(value: Value) -> list[Instruction] | None:
    """The instructions that compute a value, or None if that is left to NumPy."""
    function, args, out = value.function, arrays_of(value.args), value.array
    if value.kind == "parts":
        return [copy_loop(x, at(out, place)) for place, x in zip(args[0], args[1:], strict=True)]
    if formula := formula_of(value):
        return [formula_loop(formula, out, *arrays_of(tuple(value.operands)))]
    if getattr(function, "__name__", "") == "reduce" and function.__self__ in TEXTS:
        return _reduction(function.__self__, out, *args)
    if value.kind == "random" or function not in _TRANSLATIONS:
        return None
    return _TRANSLATIONS[function](out, *args)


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
    return [
        copy_loop(start, total),
        formula_loop(Formula(ufunc, out.dtype.name, (0, 1)), spread, spread, x),
    ]


def _check(_: np.ndarray, conditions: np.ndarray, *error: Any) -> list[Instruction] | None:
    if not conditions.flags.forc:
        return None
    return [instruction("kernel = require_all", conditions, conditions.size)]


def _take(out: np.ndarray, x: np.ndarray, positions: np.ndarray) -> list[Instruction]:
    return [instruction(f"kernel = take(uint{8 * x.itemsize})", out, x, positions, out.size)]


def _put(
    out: np.ndarray, x: np.ndarray, positions: np.ndarray, values: np.ndarray, adds: bool
) -> list[Instruction] | None:
    if out.dtype == bool:
        return None
    source = f"kernel = put({out.dtype.name}, {adds})"
    return [copy_loop(x, out), instruction(source, out, values, positions, positions.size)]


def _argmax(out: np.ndarray, x: np.ndarray, axis: int | None) -> list[Instruction] | None:
    if axis not in (-1, x.ndim - 1) or not (x.flags.c_contiguous and x.ndim) or x.dtype == bool:
        return None
    return [instruction(f"kernel = argmax({x.dtype.name})", out, x, out.size, x.shape[-1])]


_TRANSLATIONS: dict[Any, Callable[..., list[Instruction] | None]] = {
    np.ndarray.dot: product,
    np.matmul: stacked_products,
    np.ndarray.argmax: _argmax,
    require_all: _check,
    take: _take,
    put: _put,
}
