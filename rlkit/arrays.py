"""What rlkit does alike to NumPy's arrays and torch's tensors, alone or nested in dicts.

Workers import this module, so it uses torch only if the process has imported that already.
"""

import numbers
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from rlkit.types import Array


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf"


def as_array(value: Any) -> np.ndarray:
    """A NumPy array that may share memory with `value`. It is numeric if all the entries are."""
    if type(value) is np.ndarray and value.dtype.kind != "O":
        return value
    if is_tensor(value):
        tensor = value.detach().cpu()
        is_half = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16
        return np.asarray(tensor.float() if is_half else tensor)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # it is ragged, or holds tensors with gradients
        array = np.fromiter(value if isinstance(value, Iterable) else [value], object)
    if array.dtype != object:
        return array
    if not array.ndim:
        is_real = isinstance(item := array[()], numbers.Real | Decimal)
        return np.array(float(item)) if is_real else array
    entries = [as_array(entry) for entry in array]
    is_regular = len({entry.shape for entry in entries}) == 1
    return np.array(entries) if is_regular and all(map(is_numeric, entries)) else array


def on_host(array: Array) -> np.ndarray:
    """The array itself, or the values of a tensor as an array."""
    return array if isinstance(array, np.ndarray) else as_array(array)


def all_on_host(values: Any) -> Any:
    """Nested dicts, lists and tuples, with an array in place of each tensor.

    The host waits once for a GPU, whose tensors travel together as bytes.
    """
    arrays: dict[int, np.ndarray] = {}
    by_dtype: dict[object, list[Array]] = {}  # those on a GPU

    def sort(tensor: Array) -> None:
        if is_on_gpu(tensor):
            by_dtype.setdefault(tensor.dtype, []).append(tensor)
        else:
            arrays[id(tensor)] = as_array(tensor)

    _map_tensors(sort, values)
    if by_dtype:
        joined = [concatenate([x.detach().reshape(-1) for x in xs]) for xs in by_dtype.values()]
        sent = concatenate([x.view(sys.modules["torch"].uint8) for x in joined]).cpu()
        for tensors, part in zip(
            by_dtype.values(), sent.split([x.nbytes for x in joined]), strict=True
        ):
            pieces = part.clone().view(tensors[0].dtype).split([x.numel() for x in tensors])
            arrays |= {
                id(x): as_array(y).reshape(x.shape) for x, y in zip(tensors, pieces, strict=True)
            }
    return _map_tensors(lambda tensor: arrays[id(tensor)], values)


def _map_tensors(function: Callable[[Array], Any], values: Any) -> Any:
    if type(values) is dict:
        return {key: _map_tensors(function, value) for key, value in values.items()}
    if type(values) in (list, tuple):
        return type(values)([_map_tensors(function, value) for value in values])
    return function(values) if is_tensor(values) else values


def library_of(array: Array) -> Any:
    """NumPy or torch, for the functions that both have under one name."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def is_on_gpu(array: object) -> bool:
    return not getattr(array, "is_cpu", True)


def arange_like(model: Array, n: int) -> Array:
    """The numbers 0 to n - 1, as the kind that `model` is."""
    if isinstance(model, np.ndarray):
        return np.arange(n)
    return sys.modules["torch"].arange(n, device=model.device)


def repeated(values: Array, counts: np.ndarray) -> Array:
    """Each of the values (P,) so many times."""
    if isinstance(values, np.ndarray):
        return values.repeat(counts)
    return values.repeat_interleave(like(values, counts), output_size=int(counts.sum()))


def reduce_segments(
    columns: Mapping[str, Array], stops: np.ndarray, how: Literal["sum", "max"]
) -> dict[str, Array]:
    """The sum or the maximum (P,) of each float64 column (N,) in the segments that end at `stops`.

    A maximum disregards nans, and is nan if there is nothing else. No sum uses atomic additions, so
    a GPU repeats it exactly.
    """
    edges = np.concatenate([[0], stops])
    if not is_tensor(next(iter(columns.values()), None)):
        reduce = np.add.reduceat if how == "sum" else np.fmax.reduceat
        return {key: reduce(column, edges[:-1]) for key, column in columns.items()}
    torch = sys.modules["torch"]
    table = torch.stack(list(columns.values()), 1)
    table = table if how == "sum" else table.where(table == table, -np.inf)
    table = torch.segment_reduce(table, how, offsets=like(table, edges), unsafe=True)
    table = table if how == "sum" else table.where(table > -np.inf, np.nan)
    return dict(zip(columns, table.unbind(1), strict=True))


def like(model: Array, array: Array) -> Array:
    """`array` as the kind that `model` is: a NumPy array, or a tensor on the same device.

    An array of objects has no tensor form, and stays as it is.
    """
    if isinstance(model, np.ndarray):
        return on_host(array)
    if isinstance(array, np.ndarray):
        if not is_numeric(array):
            return array
        array = array if array.flags.writeable else array.copy()
    return sys.modules["torch"].as_tensor(array, device=model.device)


def constant_like(model: Array, array: np.ndarray) -> Array:
    """`like` for a small array that nobody writes to. Equal arrays are copied to a device once."""
    if isinstance(model, np.ndarray):
        return array
    held = _held(array.tobytes(), array.dtype, array.shape)
    held[0] = like(model, held[0])
    return held[0]


@lru_cache(maxsize=64)
def _held(values: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> list[Array]:
    return [np.frombuffer(values, dtype).reshape(shape)]


def copied(array: Array) -> Array:
    return array.copy() if isinstance(array, np.ndarray) else array.detach().clone()


def concatenate(parts: Sequence[Array], axis: int = 0) -> Array:
    """A new array or tensor, as the first part is."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts, axis)
    return sys.modules["torch"].cat([like(parts[0], part) for part in parts], axis)


def take(array: Array, rows: Array) -> Array:
    """A copy of the rows with these numbers. It is several times faster than `array[rows]`."""
    if isinstance(array, np.ndarray):
        return array.take(rows if isinstance(rows, np.ndarray) else as_array(rows), 0)
    return array.index_select(0, like(array, rows))


def all_finite(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return b"\0" not in np.isfinite(array).tobytes()  # a third of the cost of .all()
    return bool(array.isfinite().all())


def any_true(flags: np.ndarray) -> bool:
    return b"\1" in flags.tobytes()  # a tenth of the cost of .any()


def astype(array: Array, dtype: DTypeLike) -> Array:
    """A copy with one of NumPy's dtypes, or with torch's of the same name."""
    if isinstance(array, np.ndarray):
        return array.astype(dtype)
    return array.to(getattr(sys.modules["torch"], np.dtype(dtype).name), copy=True)


def clip(array: Array, low: np.ndarray, high: np.ndarray) -> Array:
    if isinstance(array, np.ndarray):
        return np.minimum(np.maximum(array, low), high)  # half the cost of .clip()
    return array.maximum(constant_like(array, low)).minimum(constant_like(array, high))


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to what nested dicts and tuples hold. Several trees must nest alike."""
    if type(first := trees[0]) is np.ndarray:  # the usual case, which the others are slow to see
        return function(*trees)
    if isinstance(first, Mapping):
        return {key: map_leaves(function, *[tree[key] for tree in trees]) for key in first}
    if isinstance(first, tuple):
        return tuple(map_leaves(function, *members) for members in zip(*trees, strict=True))
    return function(*trees)
