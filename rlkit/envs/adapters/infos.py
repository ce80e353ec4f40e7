"""Info dicts as columns. A number that is missing at a step is nan; anything else is None."""

import copy
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, chain, repeat
from types import MappingProxyType
from typing import Any

import numpy as np

from rlkit.arrays import as_array, concatenate, is_numeric, is_tensor, like, map_leaves, on_host
from rlkit.run.pickling import dumps
from rlkit.types import Array, Columns

# The infos of one step of a batch. Under the keys that lead to an entry, each pair has the numbers
# of some rows and their values. A later pair overrides an earlier one.
Reports = dict[tuple[Any, ...], list[tuple[np.ndarray, np.ndarray]]]
_NUMBERS = (bool, int, float, np.bool_, np.float32, np.float64, np.int32, np.int64)
_IMMUTABLE = frozenset({*_NUMBERS, str, type(None)})


def copy_info(info: Mapping[Any, Any]) -> dict[Any, Any]:
    """An env may write into the same dict and the same arrays at its next step."""
    if _IMMUTABLE.issuperset(map(type, info.values())):
        return dict(info)
    return {key: copy_value(value) for key, value in info.items()}


def _copy_to_host(tensor: Array) -> Any:
    return as_array(tensor).copy()[()]


def copy_value(value: Any, copy_tensor: Callable[[Array], Any] = _copy_to_host) -> Any:
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, np.ndarray):
        return value.copy()
    try:
        if is_tensor(value):
            return copy_tensor(value)
        if type(value) in (dict, MappingProxyType):
            return {key: copy_value(entry, copy_tensor) for key, entry in value.items()}
        if type(value) in (list, tuple):
            return type(value)([copy_value(entry, copy_tensor) for entry in value])
        return copy.deepcopy(value)
    except Exception:
        return value  # a handle, such as a lock or a file


def _objects(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def _numeric(values: Sequence[Any]) -> np.ndarray | None:
    if not isinstance(values[0], int | float | np.generic | np.ndarray | list | tuple):
        return None
    try:
        array = np.array(values)
    except (ValueError, TypeError):
        return None
    return array if is_numeric(array) else None


def stack_infos(infos: Sequence[dict[Any, Any]]) -> Columns:
    """A column for each key. No object is made for a step, so no garbage collection starts."""
    keys = dict.fromkeys(chain.from_iterable(infos))
    return {key: _stacked(list(map(dict.get, infos, repeat(key)))) for key in keys}


def _stacked(values: list[Any]) -> Any:
    """The column of one value for each step, in which None is a gap. Dicts give columns."""
    if (numbers := _numeric(values)) is not None:
        return numbers
    steps = [step for step, value in enumerate(values) if value is not None]
    present = [values[step] for step in steps]
    if present and all(isinstance(value, dict) for value in present):
        return stack_infos([value or {} for value in values])
    if not present or (numbers := _numeric(present)) is None:
        return _objects(values)
    return _gathered([numbers], np.array(steps), len(values))


def _gathered(parts: Sequence[np.ndarray], places: np.ndarray, n: int) -> Any:
    """A column of n rows, with the parts' rows in their `places` and gaps elsewhere.

    The place -1 drops a row, and of two rows with one place the later stays.
    """
    are_numbers = all(map(is_numeric, parts)) and len({part.shape[1:] for part in parts}) == 1
    values = np.concatenate(parts) if are_numbers else _objects([*chain(*parts)])
    is_gap = np.ones(n + 1, bool)  # the spare last row takes what is dropped
    is_gap[places] = False
    if are_numbers and not is_gap[:n].any():
        column = np.empty((n + 1, *values.shape[1:]), values.dtype)
    else:
        column = np.full((n + 1, *values.shape[1:]), math.nan if are_numbers else None)
    column[places] = values
    return column[:n] if are_numbers else _stacked(column[:n].tolist())


def read_reports(infos: Any, n: int, is_wanted: np.ndarray | None = None) -> Reports:
    """Copy the infos of a step of n rows, or only those of the rows that are wanted.

    They are a dict of columns, in which `_key` says which rows have `key`; or a dict for each row.
    """
    reports: Reports = {}
    if not isinstance(infos, Mapping):
        for row in range(n) if is_wanted is None else is_wanted.nonzero()[0]:
            for key, value in copy_info(infos[row] or {}).items():
                reports.setdefault((key,), []).append((np.array([row]), _objects([value])))
        return reports
    for key, value in infos.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        if is_mask or key in ("final_obs", "_final_obs", "final_info"):
            continue
        has_key = is_wanted
        if (mask := infos.get(f"_{key}")) is not None:
            has_key = (as_array(mask) != 0) & (True if is_wanted is None else is_wanted)
        if isinstance(value, dict):
            within = read_reports(value, n, has_key)
            reports |= {(key, *inner): entries for inner, entries in within.items()}
        else:
            rows = np.arange(n) if has_key is None else has_key.nonzero()[0]
            reports[key,] = [(rows, _rows_of_column(value, n, rows))]
    return reports


def _rows_of_column(value: Any, n: int, rows: np.ndarray) -> np.ndarray:
    """A value that is not a column of n entries stands for every row."""
    is_listed = isinstance(value, list | tuple) and len(value) == n
    if is_tensor(value) or isinstance(value, (np.ndarray, *_NUMBERS)):
        array = value if isinstance(value, np.ndarray) else as_array(value)
        is_listed = array.shape[:1] == (n,)
        if is_numeric(array):
            return array[rows] if is_listed else array[None].repeat(len(rows), 0)
    return _objects([copy_value(value[row] if is_listed else value) for row in rows])


def join_reports(steps: Sequence[Reports], sizes: Sequence[int], order: np.ndarray) -> Columns:
    """The columns of the steps' infos, with the rows that `order` picks from those of all steps."""
    places = np.full(sum(sizes), -1)
    places[order] = np.arange(len(order))
    by_key: Reports = {}
    for offset, reports in zip(accumulate(sizes, initial=0), steps, strict=False):
        for key, entries in reports.items():
            by_key.setdefault(key, []).extend((places[rows + offset], x) for rows, x in entries)
    columns: Columns = {}
    for (*outer, name), entries in by_key.items():
        rows, parts = zip(*entries, strict=True)
        if (kept := np.concatenate(rows)).max(initial=-1) >= 0:
            holder = columns
            for key in outer:
                if not isinstance(holder.get(key), dict):
                    holder[key] = {}
                holder = holder[key]
            holder[name] = _gathered(parts, kept, len(order))
    return columns


def concatenate_columns(pieces: Sequence[Columns], lengths: Sequence[int]) -> Columns:
    """Join pieces of these lengths, which need not have the same keys."""
    if len(pieces) == 1:
        return pieces[0]
    keys = dict.fromkeys(chain.from_iterable(pieces))
    return {key: _concatenated([piece.get(key) for piece in pieces], lengths) for key in keys}


def _concatenated(parts: list[Any], lengths: Sequence[int]) -> Any:
    """One column of the parts, each of which is an array, a dict of columns, or None for a gap."""
    if all(part is None or isinstance(part, dict) for part in parts):
        return concatenate_columns([part or {} for part in parts], lengths)
    with suppress(ValueError, TypeError, RuntimeError):  # usually all are numbers of one shape
        if is_tensor(parts[0]):
            return concatenate(parts)
        if is_numeric(column := np.concatenate(parts)):
            return column
    places = np.repeat([part is not None for part in parts], lengths).nonzero()[0]
    present = [
        _objects([take_rows(part, step) for step in range(n)])
        if isinstance(part, dict)
        else on_host(part)
        for part, n in zip(parts, lengths, strict=True)
        if part is not None
    ]
    column, tensors = _gathered(present, places, sum(lengths)), [*filter(is_tensor, parts)]
    return like(tensors[0], column) if tensors else column


def drop_unpicklable(columns: Columns) -> set[str]:
    """Remove the entries that cannot be sent to another process, and return their keys."""
    dropped: set[str] = set()
    for key, column in list(columns.items()):
        if isinstance(column, dict):
            dropped |= drop_unpicklable(column)
        elif column.dtype == object and not _IMMUTABLE.issuperset(map(type, column)):
            try:
                pickle.loads(dumps(column))
            except Exception:
                del columns[key]
                dropped.add(str(key))
    return dropped


def take_rows(columns: Columns, rows: Any) -> Columns:
    return map_leaves(lambda column: column[rows], columns)
