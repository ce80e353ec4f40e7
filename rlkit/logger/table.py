"""The row that is being recorded.

`record_tabular` and `record_mean` set its cells. `dump_tabular` hands it to every output, which in
a run is the `Progress` of progress.py, and begins the next.

To read a tensor on a GPU, the host must wait for it. Such a value therefore stays there, as an
`Unread` cell, until `read_cells` fetches all of them at once.
"""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from rlkit.checks import InputError, printable
from rlkit.logger.csv_output import CsvOutput
from rlkit.logger.state import Cell, Recorded, Requirement, Row, State, Unread, state, states
from rlkit.logger.tensorboard import TensorBoardOutput
from rlkit.logger.text import log, with_line_starts, write_to_files
from rlkit.run.context import current
from rlkit.run.files import StrPath
from rlkit.types import Array

RowFunction = Callable[[Row], object]
_ADDED_UP_AT_ONCE = 256  # of a cell's numbers on a GPU


def record_tabular(key: str, value: Any) -> None:
    """Set a cell of the current row to a string, or to a Python, NumPy or torch scalar."""
    now = states[-1]  # this runs for every batch, so a plain number takes no further call
    name = "".join(now.tabular_prefixes) + str(key)
    if now.collected is None and type(value) in (float, int):
        now.row[name] = value
        now.counts.pop(name, None)
    else:
        is_kept = now.collected is not None or getattr(value, "is_cuda", False)
        record_columns([(name, (_collected if is_kept else _cell)(name, value), False)])


def record_mean(key: str, value: Any) -> None:
    """Count a Python, NumPy or torch scalar towards a cell of the current row.

    The cell holds the mean of all that it is given for this row, such as a loss for each minibatch.
    """
    now = states[-1]
    name = "".join(now.tabular_prefixes) + str(key)
    if hasattr(value, "detach") and (now.collected is not None or value.is_cuda):
        return record_columns([(name, _collected(name, value), True)])
    number = value.item() if hasattr(value, "item") and not value.ndim else value
    if type(number) is not float and isinstance(number := _cell(name, number), str):
        raise InputError(f"column {name!r} is a mean, so it takes a number, not {value!r}")
    if now.collected is not None:
        return now.collected.append((name, number, True))
    _add_to_mean(now, name, number)


def require_later(condition: Array, message: str) -> None:
    """Have the next `read_cells` raise this error, unless a 0-d tensor on a GPU is true."""
    record_columns([(Requirement(message), condition, True)])


def read_cells(*rows: Row) -> None:
    """Put numbers in place of these rows' `Unread` cells, and raise what `require_later` has kept.

    The host reads once for each dtype, however many rows there are.
    """
    requirements, state().requirements = state().requirements, {}
    cells = [
        (row, name, cell)
        for row in {id(row): row for row in (requirements, *rows)}.values()
        for name, cell in row.items()
        if type(cell) is Unread
    ]
    numbers = iter(_as_numbers([value for *_, cell in cells for value, _ in cell]))
    for row, name, cell in cells:
        n = 0
        for _, times in cell:
            n, value = n + times, next(numbers)
            row[name] = value if n == times else _next_mean(row[name], value, times, n)
    for message, share in requirements.items():
        if share < 1:
            raise InputError(str(message))


def _as_numbers(values: list[Any]) -> list[Any]:
    """The values, with a Python number for each 0-d tensor."""
    numbers, places = list(values), dict[object, list[int]]()
    for index, value in enumerate(values):
        if hasattr(value, "detach"):
            places.setdefault((value.device, value.dtype), []).append(index)
    for indices in places.values():
        read = sys.modules["torch"].stack([values[index] for index in indices]).tolist()
        for index, number in zip(indices, read, strict=True):
            numbers[index] = number
    return numbers


def _collected(name: str, value: Any) -> Any:
    if not hasattr(value, "detach"):
        return _cell(name, value)
    _check_size(name, value)
    return value.detach().clone()


def _cell(name: str, value: Any) -> Cell:
    if hasattr(value, "item"):
        if value.ndim:
            _check_size(name, value)
        value = value.item()
    if value is None:
        return math.nan
    for cls in (float, int, str):
        if isinstance(value, cls):
            return cls(value)
    raise InputError(f"column {name!r} takes a number or a string, not a {type(value).__name__}")


def _check_size(name: str, array: Array) -> None:
    if math.prod(array.shape) != 1:
        raise InputError(
            f"column {name!r} takes one number, not an array of shape {tuple(array.shape)}; "
            "record its mean, or use record_tabular_misc_stat"
        )


def _add_to_mean(now: State, name: str, value: float, times: int = 1) -> None:
    now.counts[name] = n = now.counts.get(name, 0) + times if name in now.row else times
    if n == times:
        now.row[name] = value
    elif type(cell := now.row[name]) is Unread:
        cell.append((value, times))
    else:
        now.row[name] = _next_mean(cell, value, times, n)


def _next_mean(mean: Any, value: float, times: int, n: int) -> Any:
    """The mean of n numbers, of which the last so many have this value."""
    return mean if value == float(mean) else float(mean) * ((n - times) / n) + value * times / n


def _add_unread(now: State, name: str, tensor: Array, is_mean: bool, times: int) -> None:
    if type(name) is Requirement:
        return _append(now.requirements.setdefault(name, Unread()), tensor, times)
    n = now.counts.pop(name, 0) * (is_mean and name in now.row)
    if not (n and type(now.row[name]) is Unread):
        now.row[name] = Unread([(now.row[name], n)] if n else [])
    _append(now.row[name], tensor, times)
    if is_mean:
        now.counts[name] = n + times


def _append(cell: Unread, tensor: Array, times: int) -> None:
    cell.append((tensor.clone().reshape(()), times))  # a replay overwrites its tensors
    last = cell[-_ADDED_UP_AT_ONCE:] if len(cell) >= _ADDED_UP_AT_ONCE else ()
    if last and all(n == 1 and hasattr(value, "detach") for value, n in last):
        mean = sys.modules["torch"].stack([value for value, _ in last]).double().mean()
        cell[-len(last) :] = [(mean, len(last))]


@contextmanager
def collecting() -> Iterator[Recorded]:
    """Keep what the block records in a list for `record_columns`, without reading its tensors."""
    recorded: Recorded = []
    outer, state().collected = state().collected, recorded
    try:
        yield recorded
    finally:
        state().collected = outer


def record_columns(recorded: Recorded, times: int = 1) -> None:
    """Record what `collecting` kept. A value counts so many times towards a mean."""
    now = states[-1]
    if now.collected is not None:
        return now.collected.extend(recorded * times)
    for name, value, is_mean in recorded:
        if getattr(value, "is_cuda", False):
            _add_unread(now, name, value, is_mean, times)
            continue
        cell = value.item() if hasattr(value, "item") else value
        if is_mean:
            _add_to_mean(now, name, cell, times)
        else:
            now.row[name] = cell
            now.counts.pop(name, None)


class Statistic(float):
    """A cell that keeps the values which it is a `function` of, so that learners can pool it."""

    function: Callable[[np.ndarray], float]
    values: np.ndarray


def record_tabular_misc_stat(key: str, values: Any) -> None:
    """Record `<key>Average`, `Std`, `Median`, `Min` and `Max`: `nan` if there are no values."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().numpy()
    elif not isinstance(values, np.ndarray):
        values = [item.tolist() if hasattr(item, "tolist") else item for item in values]
    numbers = np.asarray(values, dtype=float)
    statistics: dict[str, Callable[[np.ndarray], float]] = {
        "Average": np.mean,
        "Std": np.std,
        "Median": np.median,
        "Min": np.min,
        "Max": np.max,
    }
    for name, statistic in statistics.items():
        record_tabular(f"{key}{name}", statistic(numbers) if numbers.size else math.nan)
        if current().learners.are_pooling and state().collected is None:
            column = "".join(state().tabular_prefixes) + f"{key}{name}"
            state().row[column] = cell = Statistic(state().row[column])
            cell.function, cell.values = statistic, numbers.flatten()


def push_tabular_prefix(key: str) -> None:
    """Start the name of every recorded column with `key`, until `pop_tabular_prefix` is called."""
    state().tabular_prefixes.append(str(key))


def pop_tabular_prefix() -> None:
    """Undo the last `push_tabular_prefix`."""
    state().tabular_prefixes.pop()


@contextmanager
def tabular_prefix(key: str) -> Iterator[None]:
    """Start the names of the columns recorded in the block with `key`."""
    push_tabular_prefix(key)
    try:
        yield
    finally:
        pop_tabular_prefix()


def dump_tabular(with_prefix: bool = False) -> None:
    """Write the row to every tabular output, print it, and begin the next."""
    if collected := state().collected:  # within a call that is being recorded
        state().collected = None
        record_columns(collected)
        collected.clear()
        state().collected = collected
    read_cells(state().row)
    row, state().row, state().iteration = state().row, {}, object()
    if not row or current().learners.rank:  # learner 0 writes it
        return
    # The CSV files come first, so that an error in another output does not cost them the row.
    outputs, others = state().tabular_outputs.values(), (_FunctionOutput, TensorBoardOutput)
    for output in sorted(outputs, key=lambda output: isinstance(output, others)):
        output.write(row)
    cells = [
        (printable(key), f"{v:.6g}" if isinstance(v, float) else printable(str(v)))
        for key, v in row.items()
    ]
    table = tabulate(cells, disable_numparse=True, colalign=("left", "right"))
    if state().console == "table":
        log(table, with_prefix)
    else:
        write_to_files(with_line_starts(table, with_prefix))


@dataclass
class _FunctionOutput:
    function: RowFunction

    def write(self, row: Row) -> None:
        self.function(dict(row))


def _key(output: StrPath | RowFunction) -> object:
    if callable(output):
        # Equal functions are one output, and need not be hashable.
        outputs = state().tabular_outputs.items()
        return next((key for key, added in outputs if added == _FunctionOutput(output)), object())
    if not isinstance(output, str | os.PathLike):
        raise InputError(f"a tabular output is a path or a function of the row, not {output!r}")
    return Path(output).expanduser().resolve()


def add_tabular_output(path: StrPath | RowFunction) -> None:
    """Write every row from now on to a CSV file, after the rows that it already has; or, given a
    function, call that with each row as a dict."""
    key = _key(path)
    if callable(path):
        state().tabular_outputs[key] = _FunctionOutput(path)
    elif isinstance(key, Path) and key not in state().tabular_outputs:
        key.parent.mkdir(parents=True, exist_ok=True)
        state().tabular_outputs[key] = CsvOutput(key)


def remove_tabular_output(path: StrPath | RowFunction) -> None:
    """Stop giving rows to a file or a function that `add_tabular_output` was given."""
    if state().tabular_outputs.pop(_key(path), None) is None:
        raise InputError(f"{path} is not a tabular output")
