"""Matrix products as calls of SciPy's BLAS, which SciPy offers to compiled code."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info

from rlkit.tracing.native.instructions import Instruction, copy_loop, in_halves, instruction
from rlkit.tracing.values import aligned

_MAX_STACKED = 256  # products in one `matmul`, each of which is an instruction
_WORTH_TWO_CORES = 2**22  # multiplications
# Up to this many multiplications, OpenBLAS with AVX-512 multiplies without packing, and up to twice
# as fast. So a larger product is done in blocks of rows, and a small transposed matrix is copied.
_MAX_DIRECT, _FEWEST_ROWS, _MAX_TRANSPOSED = 10**6, 12, 2**13


def product(out: np.ndarray, x: np.ndarray, y: np.ndarray) -> list[Instruction] | None:
    x, y = (x[None] if x.ndim == 1 else x), (y[:, None] if y.ndim == 1 else y)
    if not (x.dtype == y.dtype and x.dtype.kind == "f" and x.size and y.size):
        return None
    copies, n_rows = [], len(x)
    is_direct = _has_direct_products() and 1 not in (n_rows, y.shape[1])
    if not _blas_layout(x):
        copies.append(copy_loop(x, x := aligned(np.ascontiguousarray(x))))
    if not _blas_layout(y) or (is_direct and y.flags.fnc and y.size <= _MAX_TRANSPOSED):
        copies.append(copy_loop(y, y := aligned(np.ascontiguousarray(y))))
    if is_direct and y.flags.c_contiguous and y.size * _FEWEST_ROWS <= _MAX_DIRECT:
        n_blocks = -(-n_rows // (_MAX_DIRECT // y.size // 4 * 4))
        n_rows = -(-n_rows // (4 * n_blocks)) * 4
    is_large = len(x) * y.size >= _WORTH_TWO_CORES and len(x) >= 2 * _FEWEST_ROWS
    n_rows = min(n_rows, (len(x) + 1) // 2) if is_large else n_rows
    out, starts = out.reshape(len(x), -1), range(0, len(x), n_rows)
    calls = [_call_blas(out[i : i + n_rows], x[i : i + n_rows], y) for i in starts]
    half = len(calls) // 2
    return copies + ([in_halves(calls[:half], calls[half:])] if is_large else calls)


def _call_blas(out: np.ndarray, x: np.ndarray, y: np.ndarray) -> Instruction:
    """BLAS reads memory by columns, so it is asked for out' = y' x'."""
    (m, k), n, (one, zero) = x.shape, y.shape[1], np.array([[1], [0]], x.dtype)
    if m == 1 or n == 1:
        matrix, vector = (y, x[0]) if n > 1 else (x.T, y[:, 0])
        order, stride = _blas_layout(matrix)
        sizes = matrix.shape[::-1] if order == "N" else matrix.shape
        step = vector.strides[0] // vector.itemsize if k > 1 else 1
        name = "gemv"
        arguments = [order, *sizes, one, matrix, stride, vector, step, zero, out, 1, 0, 0]
    else:
        (x_order, x_stride), (y_order, y_stride) = _blas_layout(x), _blas_layout(y)
        name = "gemm"
        arguments = [y_order, x_order, n, m, k, one, y, y_stride, x, x_stride, zero, out, n]
    function = _blas_function({4: "s", 8: "d"}[x.itemsize] + name)
    return instruction("kernel = call_blas", function, *map(_by_address, arguments))


def _blas_layout(matrix: np.ndarray) -> tuple[Any, ...]:
    """Whether BLAS finds the matrix's transpose ("N") or the matrix ("T"), and with what stride.

    It is empty if BLAS can read neither.
    """
    layouts = ("N", matrix), ("T", matrix.T)
    for order, each in layouts[::-1] if matrix.shape[1] == 1 else layouts:
        (n_rows, n_columns), (row, column) = each.shape, (n // each.itemsize for n in each.strides)
        if (column == 1 or n_columns == 1) and (row >= n_columns or n_rows == 1):
            return order, row if n_rows > 1 else n_columns
    return ()


def _by_address(argument: np.ndarray | str | int) -> np.ndarray:
    if isinstance(argument, str):
        return np.array(ord(argument), np.uint8)
    return argument if isinstance(argument, np.ndarray) else np.array(argument, np.intc)


def stacked_products(out: np.ndarray, x: np.ndarray, y: np.ndarray) -> list[Instruction] | None:
    if not (x.ndim == y.ndim == 3 and len(x) == len(y) <= _MAX_STACKED):
        return None
    products = list(map(product, out, x, y))
    return None if None in products else [each for some in products for each in some or ()]


@cache
def _blas_function(name: str) -> int:
    """The address of a routine."""
    from scipy.linalg import cython_blas

    capsule, function = cython_blas.__pyx_capi__[name], ctypes.PYFUNCTYPE
    api = ctypes.pythonapi
    label = function(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    address = function(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return address(("PyCapsule_GetPointer", api))(capsule, label(capsule))


@cache
def _has_direct_products() -> bool:
    kernels = {pool.get("architecture") for pool in threadpool_info()}
    return bool(kernels & {"SkylakeX", "Cooperlake", "SapphireRapids"})
