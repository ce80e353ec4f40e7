"""One column of each run against another."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from rlkit.checks import InputError, printable
from rlkit.results.columns import (
    AXES,
    VAGUE_STEP_NAMES,
    NothingYet,
    find_column,
    is_same_name,
    listing,
    return_column,
    unknown,
)
from rlkit.results.csv_numbers import is_missing, is_number
from rlkit.results.progress import PROGRESS
from rlkit.results.runs import Run, with_problems

HUGE = 1e300  # sums of larger numbers would overflow


class Series(NamedTuple):
    x: np.ndarray  # ascending
    y: np.ndarray

    def final(self, window: int = 1) -> float:
        return float(self.y[-window:].mean())

    def best(self, window: int = 1, minimize: bool = False) -> float:
        """The best mean of `window` rows in a row."""
        means = np.lib.stride_tricks.sliding_window_view(self.y, min(window, len(self.y))).mean(1)
        return float(means.min() if minimize else means.max())


def column_names(runs: list[Run]) -> list[str]:
    names = list(dict.fromkeys(name for run in runs for name in run.column_names()))
    if not names:
        raise NothingYet(f"{runs[0].path} has no rows yet")
    return names


def choose_y(runs: list[Run], y: str | None) -> str:
    names = column_names(runs)
    if y is None:
        y = return_column(names) or "AverageReturn"
    if find_column(y, names) is None and y != "Iteration":
        raise unknown("column", y, names)
    return y


def choose_x(runs: list[Run], x: str | None, ys: list[str]) -> str:
    """Name the column of the x axis: by default env steps, if every drawn run counts them."""
    if x is None:
        drawn = [run for run in runs if any(name_in(run, y) for y in ys)] or runs
        counted = all(name_in(run, AXES["steps"]) for run in drawn if run.progress)
        return AXES["steps" if counted else "iteration"]
    # A word such as `steps` is an axis, or else the name of a column.
    is_axis = x in AXES and any(name_in(run, AXES[x]) for run in runs)
    return choose_y(
        runs, x if not is_axis and find_column(x, column_names(runs)) else AXES.get(x, x)
    )


def name_in(run: Run, name: str) -> str | None:
    """What the run's log calls a column. A vague name counts env steps only if it keeps rising."""
    found = find_column(name, run.progress)
    if found is None or is_same_name(found, name):
        return found
    if any(is_same_name(found, vague) for vague in VAGUE_STEP_NAMES):
        column = run.progress[found]
        if column.dtype.kind not in "fiu" or (np.diff(column) <= 0).any():
            return None
    return found


def numbers_of(run: Run, name: str) -> np.ndarray | None:
    """A numeric column; None if the run lacks it. A missing `Iteration` is the row numbers."""
    found = name_in(run, name)
    if found is None:
        rows = max(map(len, run.progress.values()), default=0)
        return np.arange(rows, dtype=float) if name == "Iteration" and rows else None
    column = run.progress[found]
    if column.dtype.kind not in "fiub":
        words = (c for c in map(str, column) if not (is_number(c) or is_missing(c)))
        example = next(words, str(column[0]))[:40]
        raise InputError(f"the column {found!r} holds text, such as {example!r}")
    return column


def total(run: Run, name: str) -> float:
    """How far a counting column got; nan if the run has none."""
    with suppress(InputError):
        if (column := numbers_of(run, name)) is not None and np.isfinite(column).any():
            return float(column[np.isfinite(column)].max())
    return math.nan


def series_of(run: Run, x: str, y: str) -> Series:
    """The rows in which x and y are finite. If rows share an x, as after rllab's resume, the
    last one counts."""
    numbers_of(run, "Iteration")  # refuses a row such as a spreadsheet's "Total"
    xs, ys = numbers_of(run, x), numbers_of(run, y)
    names = run.column_names()
    if not names and run.status == "finished":
        raise InputError(f"it has finished, but its {PROGRESS} is missing or empty")
    if not names or any(not len(column) for column in run.progress.values()):
        raise NothingYet("no rows yet")
    if xs is None or ys is None:
        raise NothingYet(f"no column {y if ys is None else x!r}; its columns are {listing(names)}")
    finite = (abs(xs) < HUGE) & (abs(ys) < HUGE)
    if not finite.any():
        raise NothingYet(f"no row has numbers for both {x!r} and {y!r}")
    xs, ys = xs[finite], ys[finite]
    if (xs[1:] > xs[:-1]).all():
        return Series(xs, ys)
    unique, last = np.unique(xs[::-1], return_index=True)
    return Series(unique, ys[::-1][last])


def numbers_or_none(run: Run, name: str) -> np.ndarray | None:
    """A run's column of numbers, or None if it lacks the column or has text in it."""
    found = name_in(run, name)
    return None if found and run.progress[found].dtype.kind in "UO" else numbers_of(run, name)


def in_order(run: Run) -> np.ndarray:
    """The rows' indices by iteration, as a spreadsheet may have sorted them by something else.

    If rows share an iteration and a step count, as after rllab's resume, the last one counts.
    """
    iterations = numbers_of(run, "Iteration")
    if iterations is None or not len(iterations):
        return np.arange(0)
    steps = numbers_or_none(run, AXES["steps"])
    if steps is None:
        steps = iterations
    elif not name_in(run, "Iteration"):  # then they are only the rows' numbers
        iterations = steps
    order = iterations.argsort(kind="stable")
    iterations, steps = iterations[order], steps[order]
    return order[np.append((iterations[1:] != iterations[:-1]) | (steps[1:] != steps[:-1]), True)]


def all_series(runs: list[Run], x: str, y: str) -> dict[Run, Series]:
    series = {}
    by_reason: dict[str, list[str]] = {}
    may_come = True
    for run in runs:
        try:
            series[run] = series_of(run, x, y)
        except InputError as error:
            by_reason.setdefault(str(error), []).append(str(run.path))
            may_come &= isinstance(error, NothingYet)
    problems = []
    for reason, paths in by_reason.items():
        more = f" and {len(paths) - 5} more" if len(paths) > 5 else ""
        problems.append(f"{', '.join(paths[:5])}{more}: {reason}")
    if not series and may_come:
        raise NothingYet(printable(problems[0]))
    with_problems(list(series), problems)
    return series


def moving_mean(values: np.ndarray, window: int) -> np.ndarray:
    """Average over a centred window, which near the ends covers the rows that there are."""
    if window == 1:
        return values
    kernel = np.ones(min(window, 2 * len(values)))
    centred = slice((len(kernel) - 1) // 2, (len(kernel) - 1) // 2 + len(values))
    return (np.convolve(values, kernel) / np.convolve(np.ones(len(values)), kernel))[centred]
