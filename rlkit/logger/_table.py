"""The row that is being recorded."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from rlkit._checks import InputError
from rlkit.logger._csv import Cell, CsvOutput
from rlkit.logger._state import state
from rlkit.logger._text import log
from rlkit.run.files import StrPath


def _cell(key: str, value: Any) -> Cell:
    if hasattr(value, "item"):
        if math.prod(value.shape) != 1:
            raise InputError(
                f"column {key!r} takes one number, not an array of shape {tuple(value.shape)}; "
                "record its mean, or use record_tabular_misc_stat"
            )
        value = value.item()
    if value is None:
        return math.nan
    for kind in (int, float, str):
        if isinstance(value, kind):
            return kind(value)
    raise InputError(f"column {key!r} takes a number or a string, not a {type(value).__name__}")


def record_tabular(key: str, value: Any) -> None:
    """Set a cell of the current row to a string, or to a Python, NumPy or torch scalar."""
    name = "".join(state().tabular_prefixes) + str(key)
    state().row[name] = _cell(name, value)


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
    state().tabular_prefixes.append(str(key))


def pop_tabular_prefix() -> None:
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
    row, state().row = state().row, {}
    if not row:
        return
    for output in state().tabular_outputs.values():
        output.write(row)
    cells = [(key, f"{v:.6g}" if isinstance(v, float) else str(v)) for key, v in row.items()]
    log(tabulate(cells, disable_numparse=True, colalign=("left", "right")), with_prefix)


def add_tabular_output(path: StrPath) -> None:
    """Write every row from now on to a CSV file, after the rows that it already has."""
    file = Path(path).resolve()
    if file not in state().tabular_outputs:
        file.parent.mkdir(parents=True, exist_ok=True)
        state().tabular_outputs[file] = CsvOutput(file)


def remove_tabular_output(path: StrPath) -> None:
    if state().tabular_outputs.pop(Path(path).resolve(), None) is None:
        raise InputError(f"{path} is not a tabular output")
