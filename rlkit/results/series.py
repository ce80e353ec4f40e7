"""One column of each run against another."""

from typing import NamedTuple

import numpy as np

from rlkit.checks import InputError, printable
from rlkit.results.cells import is_missing, is_number
from rlkit.results.columns import AXES, NothingYet, find_column, return_column, unknown
from rlkit.results.runs import Run, with_problems

_HUGE = 1e300  # sums of larger numbers would overflow


class Series(NamedTuple):
    x: np.ndarray  # ascending
    y: np.ndarray


def column_names(runs: list[Run]) -> list[str]:
    names = list(dict.fromkeys(name for run in runs for name in run.__rlkit_column_names__()))
    if not names:
        raise NothingYet(f"{runs[0].path} has no rows yet")
    return names


def choose_y(runs: list[Run], y: str | None) -> str:
    names = column_names(runs)
    if y is None:
        y = return_column(names) or "AverageReturn"
    if not isinstance(y, str):
        raise InputError(f"a column is named by a string, not by {y!r}")
    if find_column(y, names) is None and y != "Iteration":
        raise unknown("column", y, names)
    return y


def choose_x(runs: list[Run], x: str | None) -> str:
    """By default env steps, if every run counts them; rllab's do not."""
    if x is not None:
        return choose_y(runs, AXES.get(x, x))
    counted = all(find_column(AXES["steps"], run.progress) for run in runs if run.progress)
    return AXES["steps" if counted else "iteration"]


def numbers_of(run: Run, name: str) -> np.ndarray | None:
    """A numeric column; None if the run lacks it. A missing `Iteration` is the row numbers."""
    found = find_column(name, run.progress)
    if found is None:
        rows = max(map(len, run.progress.values()), default=0)
        return np.arange(rows, dtype=float) if name == "Iteration" and rows else None
    column = run.progress[found]
    if column.dtype.kind not in "fiub":
        words = (c for c in map(str, column) if not (is_number(c) or is_missing(c)))
        example = next(words, str(column[0]))[:40]
        raise InputError(f"the column {found!r} holds text, such as {example!r}")
    return column


def _series_of(run: Run, x: str, y: str) -> Series:
    """The rows in which x and y are finite. If rows share an x, as after rllab's resume, the
    last one counts."""
    numbers_of(run, "Iteration")  # refuses a row such as a spreadsheet's "Total"
    xs, ys = numbers_of(run, x), numbers_of(run, y)
    if xs is None or ys is None:
        raise NothingYet(f"no column {x if xs is None else y!r}" if run.progress else "no rows yet")
    finite = (abs(xs) < _HUGE) & (abs(ys) < _HUGE)
    if not finite.any():
        raise NothingYet(f"no row has numbers for both {x!r} and {y!r}")
    unique, last = np.unique(xs[finite][::-1], return_index=True)
    return Series(unique, ys[finite][::-1][last])


def numbers_or_none(run: Run, name: str) -> np.ndarray | None:
    """As `numbers_of`, but a column of text gives None instead of an error."""
    found = find_column(name, run.progress)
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
    elif not find_column("Iteration", run.progress):  # then they are only the rows' numbers
        iterations = steps
    order = iterations.argsort(kind="stable")
    iterations, steps = iterations[order], steps[order]
    return order[np.append((iterations[1:] != iterations[:-1]) | (steps[1:] != steps[:-1]), True)]


def breaks_off(run: Run, name: str, rows: np.ndarray) -> bool:
    """Whether a column's last number is followed by inf, or by more nan than any earlier one."""
    column, episodes = numbers_of(run, name), run.progress.get("NumTrajs")
    if column is None or not len(known := np.flatnonzero(abs(column[rows]) < _HUGE)):
        return False
    tail = rows[known[-1] + 1 :]
    if not np.isnan(column[tail]).all():
        return True
    if episodes is not None:  # a row in which no episode ended has no return
        tail = tail[episodes[tail] != 0]
    # The rows before the first number may be a warm-up, so they count only if there is no other.
    return bool(len(tail) > (np.diff(known).max() - 1 if len(known) > 1 else known[0]))


def all_series(runs: list[Run], x: str, y: str) -> dict[Run, Series]:
    series = {}
    by_reason: dict[str, list[str]] = {}
    may_come = True
    for run in runs:
        try:
            series[run] = _series_of(run, x, y)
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
    """Centred, so that it does not lag. Near the ends it covers the rows that there are."""
    if window == 1:
        return values
    kernel = np.ones(min(window, 2 * len(values)))
    centred = slice((len(kernel) - 1) // 2, (len(kernel) - 1) // 2 + len(values))
    return (np.convolve(values, kernel) / np.convolve(np.ones(len(values)), kernel))[centred]
