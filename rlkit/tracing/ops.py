"""The table of torch's operations in NumPy. A call that uses any other runs through torch.

An entry has the name and the arguments of the operation in `torch.ops.aten`, and works on the
values of values.py. Its result is converted to the dtype that torch gave. No entry may give a shape
that depends on values. `tests/tracing/test_ops.py` holds each to torch.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rlkit.checks import InputError
from rlkit.tracing.marks import Untraceable
from rlkit.tracing.values import Changes, Place, at, place_of, put, require_all, select, take

OPS: dict[str, Callable[..., Any]] = {}
X = Any  # a Value, or where torch allows that, a number
Axes = int | Sequence[int] | None


def op(function: Callable[..., Any]) -> Callable[..., Any]:
    OPS[function.__name__.rstrip("_")] = function
    return function


def _require(condition: Any, form: str) -> None:
    if not condition:
        raise Untraceable(f"{form} cannot be replayed")


# What torch refuses, a replay refuses too.


def _check(conditions: X, message: str, error: type[Exception] = InputError) -> X:
    return conditions.tape.note("check", require_all, conditions.unexpanded(), error, message)


@op
def _is_all_true(conditions: X) -> X:
    return _check(conditions, "a distribution got an invalid argument, such as a negative scale")


# Elementwise arithmetic

_SAME_NAME = "abs exp expm1 log log1p log2 sqrt sin cos tanh floor ceil isnan reciprocal \
maximum minimum logaddexp logical_and logical_or logical_not bitwise_and bitwise_or \
bitwise_not"
OPS |= {name: getattr(np, name) for name in _SAME_NAME.split()}
OPS |= {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
OPS |= {"ge": np.greater_equal, "neg": np.negative, "mul": np.multiply}
OPS |= {"atanh": np.arctanh, "atan2": np.arctan2}
OPS |= {
    "add": lambda x, y, alpha=1: x + (y if alpha == 1 else y * alpha),
    "sub": lambda x, y, alpha=1: x - (y if alpha == 1 else y * alpha),
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "addcmul": lambda x, y, z, value=1: x + y * z * value,
    "sgn": lambda x: sign(x),
    "clamp_min": np.maximum,
    "clamp_max": np.minimum,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
}


@op
def lerp(start: X, end: X, weight: X) -> X:
    if isinstance(weight, int | float) and weight >= 0.5:  # as in torch, 1 gives `end` exactly
        return end - (end - start) * (1 - weight)
    return start + (end - start) * weight


@op
def div(x: X, y: X, rounding_mode: str | None = None) -> X:
    _require(rounding_mode is None, "a division that rounds")
    return x / y


@op
def remainder(x: X, y: X) -> X:
    result = np.remainder(x, y)
    if result.dtype.kind != "f" and hasattr(y, "tape"):
        _check(y != 0, "a whole number was divided by zero")
    return result


@op
def pow_(x: X, exponent: X) -> X:
    if isinstance(exponent, int | float) and exponent in (1, 2):
        return x if exponent == 1 else x * x
    return np.power(x, exponent)


@op
def sign(x: X) -> X:
    """The sign, with 0 for nan as in torch, so `abs` passes no nan back from a masked entry."""
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


@op
def xlogy(x: X, y: X) -> X:
    x = x if hasattr(x, "tape") else y.tape.constant(x, y.dtype)
    return where((x == 0) & ~np.isnan(y), 0, x * np.log(y))


@op
def clamp(x: X, low: X = None, high: X = None) -> X:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@op
def where(condition: X, x: X, y: X) -> X:
    dtype = np.result_type(*(getattr(each, "array", each) for each in (x, y)))
    x, y = (v if hasattr(v, "tape") else condition.tape.constant(v, dtype) for v in (x, y))
    return condition.tape.note("out", select, condition, x, y)


def _zero_unless(condition: X, x: X) -> X:
    """`where(condition, x, 0)`, but quick. A product of the bits also turns inf and nan into 0."""
    if x.tape.is_compiled:
        return where(condition, x, 0)
    bits = x.view(np.ndarray.view, f"i{x.dtype.itemsize}")
    return (bits * condition.astype(bits.dtype)).view(np.ndarray.view, x.dtype)


@op
def erf(x: X) -> X:
    """The error function. In float32 it is Abramowitz and Stegun's 7.1.26, exact to 2e-7."""
    if x.dtype == np.float64:
        return x.apply(np.vectorize(math.erf, [float]))
    t = 1 / (1 + 0.3275911 * abs(x))
    coefficients = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592
    polynomial = reduce(lambda total, coefficient: (total + coefficient) * t, coefficients, 0.0)
    return np.copysign(1 - polynomial * np.exp(-(x * x)), x)


_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730  # B_2, B_4 and so on
_SHIFT = 10  # from here on, Stirling's series is exact to float64's precision


def _gamma_series(x: X, order: int) -> X:
    """log |gamma(x)|, or its first or second derivative, in float64.

    The recurrence moves x up to where Stirling's series holds, and the reflection formula serves
    negative numbers.
    """
    x = x.astype(np.float64)
    y = where(x < 0, 1 - x, x)
    z, angle = y + _SHIFT, (x - np.floor(x)) * math.pi
    series: X = 0.0
    for k, number in reversed(list(enumerate(_BERNOULLI, 1))):
        series = (series + number / [2 * k * (2 * k - 1), -2 * k, 1][order]) / (z * z)
    if order == 0:
        value = (z - 0.5) * np.log(z) - z + math.log(2 * math.pi) / 2 + series * z
        value = value - np.log(reduce(np.multiply, (y + k for k in range(_SHIFT))))
        value = where(x < 0, np.log(math.pi / np.sin(angle)) - value, value)
        return where(abs(x) == math.inf, math.inf, value)
    if order == 1:
        angle = where(angle == 0, math.nan, angle)
        value = np.log(z) - 0.5 / z + series - sum(1 / (y + k) for k in range(_SHIFT))
        return where(x < 0, value - math.pi * np.cos(angle) / np.sin(angle), value)
    value = (1 + 0.5 / z + series) / z + sum(1 / pow_(y + k, 2) for k in range(_SHIFT))
    return where(x < 0, pow_(math.pi / np.sin(angle), 2) - value, value)


@op
def polygamma(order: int, x: X) -> X:
    _require(order < 2, f"polygamma of order {order}")
    return _gamma_series(x, order + 1)


OPS |= {"lgamma": lambda x: _gamma_series(x, 0), "digamma": lambda x: _gamma_series(x, 1)}

# Activations


@op
def sigmoid(x: X) -> X:
    return 1 / (1 + np.exp(-x))


@op
def softplus(x: X, beta: float = 1, threshold: float = 20) -> X:
    return where(x * beta > threshold, x, np.log1p(np.exp(x * beta)) / beta)


@op
def elu(x: X, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> X:
    negative = (np.exp(np.minimum(x, 0) * input_scale) - 1) * alpha
    if alpha == input_scale == 1:  # exp(x) - 1 is never below x, which saves a pass
        return np.maximum(x, negative) * scale
    return (np.maximum(x, 0) + negative) * scale


@op
def elu_backward(
    grad: X, alpha: float, scale: float, input_scale: float, is_result: bool, x: X
) -> X:
    negative = np.minimum(x, 0)
    slope = negative / scale + alpha if is_result else np.exp(negative * input_scale) * alpha
    slope = slope * input_scale  # for a positive x this is alpha * input_scale, and should be 1
    if alpha * input_scale != 1:
        slope = where(x > 0, 1, slope)
    return grad * (slope * scale)


def _gelu_gate(x: X, approximate: str) -> tuple[X, X]:
    """The normal distribution function or its approximation by tanh, and the derivative of that."""
    if approximate == "none":
        return (erf(x * math.sqrt(0.5)) + 1) * 0.5, np.exp(x * x * -0.5) / math.sqrt(2 * math.pi)
    factor = math.sqrt(2 / math.pi)
    t = np.tanh(x * (x * x * 0.044715 + 1) * factor)
    return (t + 1) * 0.5, (1 - t * t) * (x * x * (3 * 0.044715) + 1) * (factor / 2)


@op
def gelu_backward(grad: X, x: X, approximate: str = "none") -> X:
    gate, slope = _gelu_gate(x, approximate)
    return grad * (gate + x * slope)


@op
def mish_backward(grad: X, x: X) -> X:
    gate = np.tanh(softplus(x))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


OPS |= {
    "relu": lambda x: np.maximum(x, 0),
    "threshold_backward": lambda grad, x, threshold: _zero_unless(x > threshold, grad),
    "leaky_relu": lambda x, slope=0.01: np.maximum(x, 0) + np.minimum(x, 0) * slope,
    "leaky_relu_backward": lambda grad, x, slope, _: where(x > 0, grad, grad * slope),
    "hardtanh": lambda x, low=-1, high=1: clamp(x, low, high),
    "hardtanh_backward": lambda grad, x, low, high: _zero_unless((x > low) & (x < high), grad),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid_backward": lambda grad, y: grad * (y * (1 - y)),
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": lambda grad, x: grad * (sigmoid(x) * (1 + x * (1 - sigmoid(x)))),
    "gelu": lambda x, approximate="none": x * _gelu_gate(x, approximate)[0],
    "mish": lambda x: x * np.tanh(softplus(x)),
    "softplus_backward": lambda grad, x, beta, threshold: (
        grad * where(x * beta > threshold, 1, sigmoid(x * beta))
    ),
    "log_sigmoid_forward": lambda x: (-softplus(-x, threshold=40), x),
    "log_sigmoid_backward": lambda grad, x, _: grad * sigmoid(-x),
}

# Products and reductions


def _dot(x: X, y: X) -> X:
    return x.tape.note("out", np.ndarray.dot, x, y)


def _vecmat(x: np.ndarray, y: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    return np.matmul(x[..., None, :], y, out=None if out is None else out[..., None, :])[..., 0, :]


def _vecdot(x: np.ndarray, y: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    return _vecmat(x, y[..., None], None if out is None else out[..., None])[..., 0]


# NumPy 2.2 has both, and some env packages need an older one.
_VECMAT, _VECDOT = getattr(np, "vecmat", _vecmat), getattr(np, "vecdot", _vecdot)


@op
def mm(x: X, y: X) -> X:
    if x.tape.by_row:
        return bmm(x, y)
    # BLAS is slower on a transposed matrix. One that refreshed changes is worth a copy.
    return _dot(x, y.contiguous() if y.changes < x.changes else y)


@op
def bmm(x: X, y: X) -> X:
    if not x.tape.by_row:
        return x.tape.note("out", np.matmul, x.contiguous(), y.contiguous())
    if y.changes is not Changes.EACH_RUN:
        return x.tape.note("out", _VECMAT, x.contiguous(), y.contiguous()[..., None, :, :])
    # The batch's rows may be y's columns, so each entry of the result is a product of its own.
    columns = y.view(np.swapaxes, -1, -2).contiguous()[..., None, :, :]
    return x.tape.note("out", _VECDOT, x.contiguous()[..., None, :], columns)


@op
def linalg_solve_triangular(
    matrix: X, y: X, upper: bool, left: bool = True, unitriangular: bool = False
) -> X:
    """Substitution, one row of the solution at a time, for all matrices of a batch at once."""
    if not left:
        matrix, y = (each.view(np.swapaxes, -1, -2) for each in (matrix, y))
        solution = linalg_solve_triangular(matrix, y, not upper, True, unitriangular)
        return solution.view(np.swapaxes, -1, -2)
    n, rows = matrix.shape[-1], []
    for i in reversed(range(n)) if upper else range(n):
        row = y[..., i : i + 1, :]
        rows.append(row := row if unitriangular else row / matrix[..., i : i + 1, i : i + 1])
        y = y - (matrix[..., i : i + 1] * row)
    return cat(
        [row.expand((*y.shape[:-2], *row.shape[-2:])) for row in rows[:: -1 if upper else 1]], -2
    )


def _axes(x: X, axes: Axes) -> tuple[int, ...]:
    listed = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    return tuple(sorted(axis % x.ndim for axis in listed)) if x.ndim else ()


def _reduce(ufunc: np.ufunc, x: X, axes: Axes = None, keepdim: bool = False) -> X:
    axes, n = _axes(x, axes), _count(x, axes)
    shape = [1 if i in axes else k for i, k in enumerate(x.shape) if keepdim or i not in axes]
    if n == 1:
        return x.reshape(*shape)
    if ufunc is np.add and n and x.dtype.kind == "f" and not x.tape.by_row:
        ones = x.tape.constant(np.ones(n, x.dtype))  # a product with these is the quickest sum
        if axes[0] == x.ndim - len(axes):
            return _dot(x.reshape(-1, n).contiguous(), ones).reshape(*shape)
        if axes[-1] == len(axes) - 1:
            return _dot(ones, x.reshape(n, -1).contiguous()).reshape(*shape)
    if ufunc is np.add and x.tape.by_row:  # along other axes, the order depends on the shape
        last = tuple(range(x.ndim - len(axes), x.ndim))
        x, axes = x.view(np.moveaxis, axes, last), last
    return x.tape.note("out", ufunc.reduce, x.contiguous(), axes).reshape(*shape)


def _count(x: X, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in _axes(x, axes))


@op
def sum_(x: X, axes: Axes = None, keepdim: bool = False) -> X:
    return _reduce(np.add, x, axes, keepdim)


@op
def mean(x: X, axes: Axes = None, keepdim: bool = False) -> X:
    return sum_(x, axes, keepdim) / float(_count(x, axes))


@op
def var(x: X, axes: Axes = None, correction: float | None = None, keepdim: bool = False) -> X:
    centred, degrees = x - mean(x, axes, True), _count(x, axes) - (correction is None or correction)
    return sum_(centred * centred, axes, keepdim) / max(degrees, 0)


@op
def linalg_vector_norm(x: X, order: float = 2, axes: Axes = None, keepdim: bool = False) -> X:
    _require(order in (1, 2), f"a norm of order {order}")
    if order == 2 and x.ndim == 1 and not (keepdim or x.tape.by_row):
        return np.sqrt(_dot(x.contiguous(), x.contiguous()))
    return sum_(abs(x), axes, keepdim) if order == 1 else np.sqrt(sum_(x * x, axes, keepdim))


def _position(find: Any, x: X, axis: int | None = None, keepdim: bool = False) -> X:
    found = x.apply(find, axis)
    return found.reshape(*_reduce(np.maximum, x, axis, True).shape) if keepdim else found


def _extreme(ufunc: np.ufunc, find: Any, x: X, axis: int | None = None, keepdim: bool = False) -> X:
    extreme = _reduce(ufunc, x, axis, keepdim)
    return extreme if axis is None else (extreme, _position(find, x, axis, keepdim))


@op
def logsumexp(x: X, axes: Axes, keepdim: bool = False) -> X:
    limit = np.finfo(x.dtype).max  # an infinite shift would give nan
    shift = clamp(_reduce(np.maximum, x, axes, True), -limit, limit)
    logarithm = np.log(sum_(np.exp(x - shift), axes, keepdim))
    return logarithm + shift.reshape(*logarithm.shape)


@op
def _softmax(x: X, axis: int, _: bool) -> X:
    weights = np.exp(x - _reduce(np.maximum, x, axis, True))
    return weights / sum_(weights, axis, True)


@op
def _log_softmax(x: X, axis: int, _: bool) -> X:
    shifted = x - _reduce(np.maximum, x, axis, True)
    return shifted - np.log(sum_(np.exp(shifted), axis, True))


OPS |= {
    "addmm": lambda bias, x, y, beta=1, alpha=1: mm(x, y) * alpha + (bias * beta if beta else 0),
    "baddbmm": lambda bias, x, y, beta=1, alpha=1: bmm(x, y) * alpha + (bias * beta if beta else 0),
    "mv": lambda x, y: mm(x, y[:, None])[:, 0],
    "dot": lambda x, y: sum_(x * y),
    "vdot": lambda x, y: sum_(x * y),
    "std": lambda *args, **kwargs: np.sqrt(var(*args, **kwargs)),
    "amax": lambda x, *args: _reduce(np.maximum, x, *args),
    "amin": lambda x, *args: _reduce(np.minimum, x, *args),
    "any": lambda x, *args: _reduce(np.logical_or, x, *args),
    "all": lambda x, *args: _reduce(np.logical_and, x, *args),
    "argmax": lambda x, *args: _position(np.ndarray.argmax, x, *args),
    "argmin": lambda x, *args: _position(np.ndarray.argmin, x, *args),
    "max": lambda x, *args: _extreme(np.maximum, np.ndarray.argmax, x, *args),
    "min": lambda x, *args: _extreme(np.minimum, np.ndarray.argmin, x, *args),
    "cumsum": lambda x, axis: x.apply(np.cumsum, axis),
    "_softmax_backward_data": lambda grad, y, axis, _: y * (grad - sum_(grad * y, axis, True)),
    "_log_softmax_backward_data": lambda grad, y, axis, _: (
        grad - np.exp(y) * sum_(grad, axis, True)
    ),
}

# Shapes and indices


def _along(x: X, axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (axis % x.ndim), index)


@op
def slice_(x: X, axis: int = 0, start: X = None, stop: X = None, step: int = 1) -> X:
    return x[_along(x, axis, slice(start, stop, step))]


@op
def split_with_sizes(x: X, sizes: Sequence[int], axis: int = 0) -> X:
    return [slice_(x, axis, *ends) for ends in pairwise(accumulate(sizes, initial=0))]


@op
def split(x: X, size: int, axis: int = 0) -> X:
    return [slice_(x, axis, start, start + size) for start in range(0, x.shape[axis], size)]


@op
def cat(parts: Sequence[X], axis: int = 0) -> X:
    parts = [part for part in parts if part.array.size] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    whole = np.ascontiguousarray(np.concatenate([part.array for part in parts], axis))
    ends = list(accumulate(part.shape[axis] for part in parts[:-1]))
    places = [place_of(view, whole) for view in np.split(whole, ends, axis)]
    return parts[0].tape.assemble(whole.shape, parts, places)


@op
def joined_gradient(parts: Sequence[X]) -> X:
    """The parts in one vector. A program can be stopped there, and the vector be changed."""
    *starts, size = accumulate((part.array.size for part in parts), initial=0)
    places = [(*_whole(part.shape)[:2], start) for part, start in zip(parts, starts, strict=True)]
    vector = parts[0].tape.assemble([size], parts, places)
    vector.function, vector.changes = joined_gradient, Changes.EACH_RUN
    return vector


@op
def overwritten(x: X, place: Place, part: X, place_of_part: Place) -> X:
    """What `x` holds after a write of `part`, where both lie in the same memory."""
    size = max(
        offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        for shape, strides, offset in (place, place_of_part)
    )
    return x.tape.assemble([size], [x, part], [place, place_of_part]).view(at, place)


def _whole(shape: Sequence[int]) -> Place:
    return tuple(shape), tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), 0


def _place(part: X, shape: tuple[int, ...], view: Callable[[np.ndarray], np.ndarray]) -> X:
    """Zeros, with `part` in a view of them."""
    if part.array.size == math.prod(shape):
        return part.reshape(*shape)
    whole, zero = np.empty(shape, part.dtype), part.tape.constant(0, part.dtype)
    return part.tape.assemble(shape, [zero, part], [_whole(shape), place_of(view(whole), whole)])


@op
def select_backward(grad: X, shape: tuple[int, ...], axis: int, index: Any) -> X:
    return _place(grad, shape, lambda whole: whole[*_along(whole, axis, index), ...])


@op
def diagonal_backward(grad: X, shape: tuple[int, ...], *arguments: int) -> X:
    return _place(grad, shape, lambda whole: whole.diagonal(*arguments))


@op
def diag_embed(x: X, offset: int = 0, first: int = -2, second: int = -1) -> X:
    shape, n = list(x.shape[:-1]), x.shape[-1] + abs(offset)
    for axis in sorted(axis % (x.ndim + 1) for axis in (first, second)):
        shape.insert(axis, n)
    return diagonal_backward(x, tuple(shape), offset, first, second)


def _positions(x: X, axis: int, index: X) -> X:
    """Where `gather` reads and `scatter` writes, in the memory of a contiguous `x`."""
    x, index = (each.reshape(*each.shape or [1]) for each in (x, index.astype(np.int64)))
    is_within = index.view(np.ndarray.view, np.uint64) < x.shape[axis]  # a negative one is huge
    _check(is_within, f"an index is out of bounds for the size {x.shape[axis]}", IndexError)
    strides = list(_whole(x.shape)[1])
    stride, strides[axis] = strides[axis], 0
    others = np.tensordot(strides, np.indices(index.shape), 1)
    return (index * stride + index.tape.constant(others)).contiguous()


@op
def gather(x: X, axis: int, index: X, sparse_grad: bool = False) -> X:
    taken = x.tape.note("out", take, x.contiguous(), _positions(x, axis, index))
    return taken.reshape(*index.shape)


def _not_negative(index: np.ndarray) -> np.ndarray:
    if index.size and index.flat[index.argmin()] < 0:  # NumPy would count from the end
        raise IndexError(f"index {index.min()} is out of bounds")
    return index


def _read(x: np.ndarray, *indices: Any) -> np.ndarray:
    return x[indices]


def _written(x: np.ndarray, values: Any, adds: bool, *indices: Any) -> np.ndarray:
    x = x.copy()
    (np.add.at if adds else np.ndarray.__setitem__)(x, indices, values)  # type: ignore[operator]
    return x


def _indices(indices: Sequence[X]) -> list[Any]:
    return [slice(None) if index is None else index for index in indices]


@op
def index_put(x: X, indices: Sequence[X], values: X, accumulate: bool = False) -> X:
    masks = any(index is not None and index.dtype == bool for index in indices)
    _require(values.array.size == 1 or not masks, "writing several values through a mask")
    return x.apply(_written, values, accumulate, *_indices(indices))


def _scatter(x: X, axis: int, index: X, source: X, adds: bool) -> X:
    if hasattr(source, "tape"):
        source = source[tuple(map(slice, index.shape))]
    else:
        source = x.tape.constant(np.full(index.shape, source), x.dtype)
    return x.tape.note("out", put, x, _positions(x, axis, index), source.contiguous(), adds)


def _order(x: np.ndarray, axis: int, descending: bool) -> np.ndarray:
    """The order of a stable sort. A nan counts as the largest value, as in torch."""
    if not descending:
        return x.argsort(axis, "stable")
    return x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, "stable"), axis)


@op
def sort(x: X, dim: int = -1, descending: bool = False, stable: bool = False) -> X:
    order = x.apply(_order, dim, descending)
    return gather(x, dim, order), order


@op
def topk(x: X, k: int, axis: int = -1, largest: bool = True, is_sorted: bool = True) -> X:
    _require(is_sorted, "topk without sorting")
    return [slice_(each, axis, 0, k) for each in sort(x, axis, largest)]


@op
def embedding_dense_backward(grad: X, index: X, n: int, padding: int, by_frequency: bool) -> X:
    _require(padding < 0 and not by_frequency, "this kind of embedding")
    zeros = grad.tape.constant(np.zeros((n, grad.shape[-1]), grad.dtype))
    return index_put(zeros, [index], grad, True)


OPS |= dict.fromkeys(["alias", "detach", "clone", "_to_copy", "lift_fresh"], lambda x: x)
OPS |= {
    "view": lambda x, shape: x.reshape(*shape),
    "expand": lambda x, shape: x.expand(shape),
    "t": lambda x: x.transpose(),
    "transpose": lambda x, first, second: x.view(np.swapaxes, first, second),
    "permute": lambda x, axes: x.transpose(*axes),
    "flip": lambda x, axes: x.view(np.flip, axes),
    "repeat": lambda x, repeats: x.apply(np.tile, repeats),
    "select": lambda x, axis, index: x[_along(x, axis, index)],
    "unbind": lambda x, axis=0: [x[_along(x, axis, i)] for i in range(x.shape[axis])],
    "unsafe_split": split,
    "stack": lambda parts, axis=0: cat([x.view(np.expand_dims, axis) for x in parts], axis),
    "slice_backward": lambda grad, shape, axis, *ends: select_backward(
        grad, shape, axis, slice(*ends)
    ),
    "scatter": lambda x, axis, index, source: _scatter(x, axis, index, source, False),
    "scatter_add": lambda x, axis, index, source: _scatter(x, axis, index, source, True),
    "index": lambda x, indices: x.apply(_read, *_indices(indices)),
    "index_select": lambda x, axis, index: x.apply(np.take, index.apply(_not_negative), axis),
    "index_add": lambda x, axis, index, y, alpha=1: x.apply(
        _written, y * alpha, True, *_along(x, axis, index.apply(_not_negative))
    ),
    "tril": lambda x, diagonal=0: x.apply(np.tril, diagonal),
    "triu": lambda x, diagonal=0: x.apply(np.triu, diagonal),
    "diagonal": lambda x, offset=0, first=0, second=1: x.view(np.diagonal, offset, first, second),
    "embedding": lambda weight, index, *_: weight.apply(_read, index.apply(_not_negative)),
    "arange": np.arange,
}

# Layers


def _affine(x: X, weight: X, bias: X) -> X:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@op
def native_layer_norm(x: X, shape: Sequence[int], weight: X, bias: X, eps: float) -> X:
    axes = range(-len(shape), 0)
    centre, inverse_std = mean(x, axes, True), 1 / np.sqrt(var(x, axes, 0, True) + eps)
    return _affine((x - centre) * inverse_std, weight, bias), centre, inverse_std


@op
def native_layer_norm_backward(
    grad: X, x: X, shape: Sequence[int], centre: X, inverse_std: X, weight: X, *_: Any
) -> X:
    axes, normalized = range(-len(shape), 0), (x - centre) * inverse_std
    inner = _affine(grad, weight, None)
    inner = inner - mean(inner, axes, True) - normalized * mean(inner * normalized, axes, True)
    of_weight, of_bias = (sum_(each.reshape(-1, *shape), 0) for each in (grad * normalized, grad))
    return inner * inverse_std, of_weight, of_bias


def _by_channel(x: X, *vectors: X) -> tuple[list[int], list[X]]:
    """The axes that batch normalisation reduces, and the vectors in a shape that fits `x`."""
    shape = (-1, *[1] * (x.ndim - 2))
    return [0, *range(2, x.ndim)], [v if v is None else v.reshape(*shape) for v in vectors]


@op
def native_batch_norm(x: X, *args: Any) -> X:
    """In training mode, the new running statistics follow torch's three results."""
    *vectors, training, momentum, eps = args
    axes, (weight, bias, centre, variance) = _by_channel(x, *vectors)
    running = []
    if training:
        centre, variance, n = mean(x, axes, True), var(x, axes, 0, True), _count(x, axes)
        latest = zip(vectors[2:], (centre, variance * (n / (n - 1))), strict=True)
        running = [lerp(old, new.reshape(-1), momentum) for old, new in latest if old is not None]
    inverse_std = 1 / np.sqrt(variance + eps)
    y = _affine((x - centre) * inverse_std, weight, bias)
    return y, centre.reshape(-1), inverse_std.reshape(-1), *running


@op
def native_batch_norm_backward(grad: X, x: X, *args: Any) -> X:
    weight, running_mean, running_variance, centre, inverse_std, training, eps, _ = args
    if not training:
        centre, inverse_std = running_mean, 1 / np.sqrt(running_variance + eps)
    axes, (weight, centre, inverse_std) = _by_channel(x, weight, centre, inverse_std)
    normalized = (x - centre) * inverse_std
    of_weight, of_bias = sum_(grad * normalized, axes, True), sum_(grad, axes, True)
    if training:
        grad = grad - (of_bias + normalized * of_weight) / float(_count(x, axes))
    return grad * _affine(inverse_std, weight, None), of_weight.reshape(-1), of_bias.reshape(-1)


@op
def _weight_norm_interface(direction: X, length: X, axis: int = 0) -> X:
    norm = linalg_vector_norm(direction, 2, _other_axes(direction, axis), True)
    return direction * (length / norm), norm


@op
def _weight_norm_interface_backward(grad: X, direction: X, length: X, norm: X, axis: int) -> X:
    of_length = sum_(grad * direction, _other_axes(direction, axis), True) / norm
    return (grad - direction * (of_length / norm)) * (length / norm), of_length


def _other_axes(x: X, axis: int) -> list[int]:
    _require(x.ndim > 1, "weight normalisation of a vector")
    return [other for other in range(x.ndim) if other != axis]


def _padded(x: np.ndarray, pads: Sequence[int], fill: float) -> np.ndarray:
    return np.pad(x, [(0, 0), *((pad, pad) for pad in pads), (0, 0)], constant_values=fill)


def _windows(x: X, size: Any, stride: Any, pads: Any, dilation: Any, fill: float) -> X:
    """(N, channels, *sides) -> (N, *positions, *size, channels)"""
    n = x.ndim - 2
    size, stride, pads, dilation = (v * (n // len(v)) for v in (size, stride, pads, dilation))
    x = x.transpose(0, *range(2, 2 + n), 1).contiguous()
    x = x.apply(_padded, pads, fill) if any(pads) else x
    spans = [(k - 1) * gap + 1 for k, gap in zip(size, dilation, strict=True)]
    x = x.view(sliding_window_view, spans, tuple(range(1, 1 + n)))
    x = x[tuple(slice(None, None, step) for step in (1, *stride, 1, *dilation))]
    return x.view(np.moveaxis, 1 + n, -1)


@op
def convolution(x: X, weight: X, bias: X, stride: Any, pads: Any, dilation: Any, *args: Any) -> X:
    transposed, _, groups = args
    _require(x.tape.by_row, "learning through a convolution")
    _require(groups == 1 and not transposed, "a grouped or transposed convolution")
    windows = _windows(x, weight.shape[2:], stride, pads, dilation, 0)
    kernel = weight.view(np.moveaxis, (1, 0), (-2, -1)).reshape(-1, weight.shape[0])
    images = windows.reshape(x.shape[0], -1, kernel.shape[0]).contiguous()
    y = _affine(x.tape.note("out", np.matmul, images, kernel.contiguous()), None, bias)
    return y.reshape(*windows.shape[: x.ndim - 1], -1).view(np.moveaxis, -1, 1)


@op
def max_pool2d_with_indices(
    x: X, size: Any, stride: Any = (), pads: Any = (0,), dilation: Any = (1,), ceil: bool = False
) -> X:
    """Max pooling without the indices, which only the gradient needs."""
    _require(x.ndim == 4 and not ceil, "this kind of pooling")
    windows = _windows(x, size, stride or size, pads, dilation, -math.inf)
    return _reduce(np.maximum, windows, (3, 4)).view(np.moveaxis, -1, 1)


# Losses. A reduction is 0 for none, 1 for the mean and 2 for the sum.


def _reduced(losses: X, reduction: int) -> X:
    return losses if reduction == 0 else mean(losses) if reduction == 1 else sum_(losses)


def _spread(grad: X, x: X, reduction: int) -> X:
    return grad / x.array.size if reduction == 1 else grad


@op
def huber_loss(x: X, target: X, reduction: int = 1, delta: float = 1.0) -> X:
    slope = clamp(x - target, -delta, delta)
    return _reduced(slope * (x - target - slope * 0.5), reduction)


@op
def huber_loss_backward(grad: X, x: X, target: X, reduction: int, delta: float) -> X:
    return clamp(x - target, -delta, delta) * _spread(grad, x, reduction)


@op
def binary_cross_entropy_with_logits(
    x: X, target: X, weight: X = None, positive_weight: X = None, reduction: int = 1
) -> X:
    factor = 1 if positive_weight is None else (positive_weight - 1) * target + 1
    losses = (1 - target) * x + softplus(-x, threshold=40) * factor
    return _reduced(_affine(losses, weight, None), reduction)


@op
def binary_cross_entropy(x: X, target: X, weight: X = None, reduction: int = 1) -> X:
    for each in x, target:
        _check((each >= 0) & (each <= 1), "binary cross entropy takes numbers from 0 to 1")
    logs = np.maximum(np.log(x), -100), np.maximum(np.log1p(-x), -100)
    return _reduced(_affine((target - 1) * logs[1] - target * logs[0], weight, None), reduction)


@op
def binary_cross_entropy_backward(
    grad: X, x: X, target: X, weight: X = None, reduction: int = 1
) -> X:
    slope = (x - target) / np.maximum(x * (1 - x), 1e-12)
    return _affine(slope * _spread(grad, x, reduction), weight, None)


def _labels(x: X, target: X, weight: X, ignored: int) -> X:
    """Each row's weight, in the column of its class."""
    _require(x.ndim == 2 and weight is None, "a likelihood loss with weights")
    classes = where(target == ignored, 0, target)[:, None]
    counted = (target != ignored).astype(x.dtype)[:, None]
    return _scatter(x.tape.constant(np.zeros(x.shape, x.dtype)), 1, classes, counted, False)


@op
def nll_loss_forward(x: X, target: X, weight: X, reduction: int, ignored: int) -> X:
    labels = _labels(x, target, weight, ignored)
    losses, total = -sum_(_zero_unless(labels > 0, x), 1), sum_(labels)
    return sum_(losses) / total if reduction == 1 else _reduced(losses, reduction), total


@op
def nll_loss_backward(
    grad: X, x: X, target: X, weight: X, reduction: int, ignored: int, total: X
) -> X:
    grad = grad[:, None] if reduction == 0 else grad / total if reduction == 1 else grad
    return _labels(x, target, weight, ignored) * -grad


OPS |= {
    "mse_loss": lambda x, target, reduction=1: _reduced(pow_(x - target, 2), reduction),
    "mse_loss_backward": lambda grad, x, target, reduction: (
        (x - target) * (_spread(grad, x, reduction) * 2)
    ),
    "smooth_l1_loss": lambda x, target, reduction=1, beta=1.0: (
        huber_loss(x, target, reduction, beta) / beta
    ),
    "smooth_l1_loss_backward": lambda grad, x, target, reduction, beta: huber_loss_backward(
        grad / beta, x, target, reduction, beta
    ),
}
