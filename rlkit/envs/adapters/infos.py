"""Info dicts as columns. A number that is missing at a step is nan; anything else is None."""

import copy
import math
import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, chain, repeat
from types import MappingProxyType
from typing import Any

import numpy as np

from rlkit.arrays import as_array, concatenate, is_numeric, is_tensor, like, map_leaves
from rlkit.run.pickling import dumps
from rlkit.types import Columns

# The infos of one step of a batch. Under the keys that lead to an entry, each pair has the numbers
# of some rows and their values. A later pair overrides an earlier one.
Reports = dict[tuple[Any, ...], list[tuple[np.ndarray, np.ndarray]]]
_NUMBERS = (bool, int, float, np.bool_, np.float32, np.float64, np.int32, np.int64)
_IMMUTABLE = frozenset({*_NUMBERS, str, type(None)})


def copy_info(info: Mapping[Any, Any]) -> dict[Any, Any]:
    """An env may write into the same dict and the same arrays at its next step."""
    if _IMMUTABLE.issuperset(map(type, info.values())):
        return dict(info)
    return {key: _copy(value) for key, value in info.items()}


def only_immutables(infos: Iterable[dict[Any, Any]]) -> bool:
    return _IMMUTABLE.issuperset(map(type, chain.from_iterable(map(dict.values, infos))))


def _copy(value: Any) -> Any:
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, np.ndarray):
        return value.copy()
    try:
        if is_tensor(value):
            return as_array(value).copy()[()]
        if type(value) in (dict, MappingProxyType):
            return copy_info(value)
        if type(value) in (list, tuple):
            return type(value)(map(_copy, value))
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


def _by_key(infos: Sequence[dict[Any, Any]]) -> Iterable[tuple[Any, Sequence[Any]]]:
    """Each key with its values. No object is made for a step, so no garbage collection starts."""
    for key in dict.fromkeys(chain.from_iterable(infos)):
        yield key, list(map(dict.get, infos, repeat(key)))


def stack_infos(infos: Sequence[dict[Any, Any]]) -> Columns:
    columns: Columns = {}
    for key, values in _by_key(infos):
        if (numbers := _numeric(values)) is not None:
            columns[key] = numbers
            continue
        steps = [step for step, value in enumerate(values) if value is not None]
        present = [values[step] for step in steps]
        if present and all(isinstance(value, dict) for value in present):
            columns[key] = stack_infos([value or {} for value in values])
        elif not present or (numbers := _numeric(present)) is None:
            columns[key] = _objects(values)
        else:
            columns[key] = np.full((len(values), *numbers.shape[1:]), math.nan)
            columns[key][steps] = numbers
    return columns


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
        if is_mask or key in ("final_obs", "final_info"):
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
    return _objects([_copy(value[row] if is_listed else value) for row in rows])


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
        if (column := _scattered(entries, len(order))) is not None:
            holder = columns
            for key in outer:
                if not isinstance(holder.get(key), dict):
                    holder[key] = {}
                holder = holder[key]
            holder[name] = column
    return columns


def _scattered(entries: list[tuple[np.ndarray, np.ndarray]], n: int) -> Any:
    """A column with the values in their places. The place -1 drops one. None if none is left."""
    all_places, parts = zip(*entries, strict=True)
    places = np.concatenate(all_places)
    if not (is_kept := places >= 0).any():
        return None
    if all(map(is_numeric, parts)) and len({part.shape[1:] for part in parts}) == 1:
        values, is_reported = np.concatenate(parts)[is_kept], np.zeros(n, bool)
        is_reported[places[is_kept]] = True
        column = np.empty((n, *values.shape[1:]), values.dtype if is_reported.all() else float)
        if column.dtype.kind == "f":
            column[:] = math.nan
        column[places[is_kept]] = values
        return column
    objects = np.full(n, None)
    objects[places[is_kept]] = _objects([value for part in parts for value in part])[is_kept]
    return stack_infos([{0: value} for value in objects])[0]


def concatenate_columns(pieces: Sequence[Columns], lengths: Sequence[int]) -> Columns:
    """Join pieces that need not have the same keys."""
    if len(pieces) == 1:
        return pieces[0]
    joined: Columns = {}
    for key in dict.fromkeys(chain.from_iterable(pieces)):
        parts: list[Any] = [piece.get(key) for piece in pieces]
        if all(type(part) is dict for part in parts):
            joined[key] = concatenate_columns(parts, lengths)
            continue
        with suppress(ValueError, TypeError, RuntimeError):  # usually all are numbers of one shape
            joined[key] = concatenate(parts) if is_tensor(parts[0]) else np.concatenate(parts)
        if _is_numeric(joined.get(key)) or is_tensor(joined.get(key)):
            continue
        if tensor := next(([part] for part in parts if is_tensor(part)), None):
            on_the_host = [{} if part is None else {key: as_array(part)} for part in parts]
            joined[key] = like(tensor[0], concatenate_columns(on_the_host, lengths)[key])
            continue
        parts = [None if _is_blank(part) else part for part in parts]
        present = [part for part in parts if part is not None]
        if present and all(isinstance(part, dict) for part in present):
            joined[key] = concatenate_columns([part or {} for part in parts], lengths)
            continue
        shapes = {part.shape[1:] if _is_numeric(part) else None for part in present}
        shape = shapes.pop() if len(shapes) == 1 else None
        joined[key] = np.concatenate(
            [_filled(part, n, shape) for part, n in zip(parts, lengths, strict=True)]
        )
    return joined


def _is_numeric(column: Any) -> bool:
    return isinstance(column, np.ndarray) and is_numeric(column)


def _is_blank(column: Any) -> bool:
    if isinstance(column, np.ndarray) and column.dtype == object:
        return all(value is None for value in column)
    return False


def _filled(part: Any, n: int, shape: tuple[int, ...] | None) -> np.ndarray:
    if shape is not None:
        return np.full((n, *shape), math.nan) if part is None else part
    if isinstance(part, dict):
        return _objects([take_rows(part, step) for step in range(n)])
    return _objects([None] * n if part is None else part)


def drop_unpicklable(columns: Columns) -> set[str]:
    """Remove the entries that cannot be sent to another process, and return their keys."""
    dropped: set[str] = set()
    for key, column in list(columns.items()):
        if isinstance(column, dict):
            dropped |= drop_unpicklable(column)
        elif (
            isinstance(column, np.ndarray)
            and column.dtype == object
            and not _IMMUTABLE.issuperset(map(type, column))
        ):
            try:
                pickle.loads(dumps(column))
            except Exception:
                del columns[key]
                dropped.add(str(key))
    return dropped


def take_rows(columns: Columns, rows: Any) -> Columns:
    return map_leaves(lambda column: column[rows], columns)
