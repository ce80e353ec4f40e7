"""The row that is being recorded."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from rlkit.checks import InputError, printable
from rlkit.logger.csv_output import Cell, CsvOutput
from rlkit.logger.state import state
from rlkit.logger.tensorboard import TensorBoardOutput
from rlkit.logger.text import log, with_line_starts, write_to_files
from rlkit.run.files import StrPath

Columns = list[tuple[str, Any]]  # an array or a tensor among them counts towards a mean


def _cell(key: str, value: Any) -> Cell:
    if hasattr(value, "item"):
        _check_size(key, value)
        value = value.item()
    if value is None:
        return math.nan
    for kind in (int, float, str):
        if isinstance(value, kind):
            return kind(value)
    raise InputError(f"column {key!r} takes a number or a string, not a {type(value).__name__}")


def _check_size(key: str, array: Any) -> None:
    if math.prod(array.shape) != 1:
        raise InputError(
            f"column {key!r} takes one number, not an array of shape {tuple(array.shape)}; "
            "record its mean, or use record_tabular_misc_stat"
        )


def record_tabular(key: str, value: Any) -> None:
    """Set a cell of the current row to a string, or to a Python, NumPy or torch scalar."""
    name = "".join(state().tabular_prefixes) + str(key)
    if (collected := state().collected) is None:
        record_columns([(name, _cell(name, value))])
    elif hasattr(value, "detach"):
        _check_size(name, value)
        collected.append((name, value.detach().clone()))
    else:
        collected.append((name, _cell(name, value)))


@contextmanager
def collecting() -> Iterator[Columns]:
    """What the block records goes into a list for `record_columns`, and tensors are not read."""
    outer, state().collected = state().collected, (columns := [])  # type: ignore[var-annotated]
    try:
        yield columns
    finally:
        state().collected = outer


def record_columns(columns: Columns) -> None:
    row, counts = state().row, state().counts
    for name, value in columns:
        if hasattr(value, "item"):
            _add_to_mean(row, counts, name, value.item())
        else:
            row[name] = value
            counts.pop(name, None)


def record_mean(key: str, value: Any) -> None:
    """The cell holds the mean of all the numbers or tensors that it is given for this row."""
    now = state()
    if hasattr(value, "detach") and now.collected is not None:
        return record_tabular(key, value)
    number = value.item() if hasattr(value, "item") else value
    _add_to_mean(now.row, now.counts, "".join(now.tabular_prefixes) + key, number)


def _add_to_mean(row: dict[str, Any], counts: dict[str, int], name: str, value: float) -> None:
    counts[name] = n = counts.get(name, 0) + 1 if name in row else 1
    if n == 1:
        row[name] = value
    elif value != (mean := row[name]):
        row[name] = mean * ((n - 1) / n) + value / n


def record_tabular_misc_stat(key: str, values: Any) -> None:
    """Record `<key>Average`, `Std`, `Median`, `Min` and `Max`: `nan` if there are no values."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().numpy()
    elif not isinstance(values, np.ndarray):
        values = [item.tolist() if hasattr(item, "tolist") else item for item in values]
    numbers = np.asarray(values, dtype=float)
    statistics: dict[str, Any] = {
        "Average": np.mean,
        "Std": np.std,
        "Median": np.median,
        "Min": np.min,
        "Max": np.max,
    }
    for name, statistic in statistics.items():
        record_tabular(f"{key}{name}", statistic(numbers) if numbers.size else math.nan)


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
    row, state().row, state().iteration = state().row, {}, object()
    if not row:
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
    function: Callable[[dict[str, Cell]], Any]

    def write(self, row: dict[str, Cell]) -> None:
        self.function(dict(row))


def _key(output: Any) -> Any:
    if callable(output):
        # Equal functions are one output, and need not be hashable.
        outputs = state().tabular_outputs.items()
        return next((key for key, added in outputs if added == _FunctionOutput(output)), object())
    if not isinstance(output, str | os.PathLike):
        raise InputError(f"a tabular output is a path or a function of the row, not {output!r}")
    return Path(output).expanduser().resolve()


def add_tabular_output(path: StrPath | Callable[[dict[str, Cell]], Any]) -> None:
    """Write every row from now on to a CSV file, after the rows that it already has; or, given a
    function, call that with each row as a dict."""
    key = _key(path)
    if callable(path):
        state().tabular_outputs[key] = _FunctionOutput(path)
    elif key not in state().tabular_outputs:
        key.parent.mkdir(parents=True, exist_ok=True)
        state().tabular_outputs[key] = CsvOutput(key)


def remove_tabular_output(path: StrPath | Callable[[dict[str, Cell]], Any]) -> None:
    """Stop giving rows to a file or a function that `add_tabular_output` was given."""
    if state().tabular_outputs.pop(_key(path), None) is None:
        raise InputError(f"{path} is not a tabular output")
