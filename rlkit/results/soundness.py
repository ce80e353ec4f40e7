"""Whether a seed is sound. `compare`, `plot` and the report page all go by this one rule."""

import math
from collections.abc import Container
from contextlib import suppress
from enum import IntEnum
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from rlkit.checks import InputError
from rlkit.results.columns import AXES, return_column
from rlkit.results.groups import Grouping, env_of, partition
from rlkit.results.runs import Run, is_unfinished
from rlkit.results.series import HUGE, column_names, in_order, numbers_of, total

_SHORT = 0.8  # the share of its longest sibling's length below which a seed has stopped early
# A blow-up ends so many times lower, or higher, than other runs go. Luck explains more of a rise.
_FALL, _RISE = 100, 1000
_GROWTH = 1000  # how many times the usual first value a run may count as when it judges others
_SMALL = 10  # the least size that a run counts as, since any value is many times one near 0
_OF_TASKS = ("AverageReturn", "SuccessRate")


class Standing(IntEnum):
    """A group has the worst standing of its runs, and ranks below all groups with a better one."""

    SOUND = 0
    INCOMPLETE = 1
    UNSOUND = 2


class Verdict(NamedTuple):
    standing: Standing
    note: str  # follows a number of runs, as in "2 blown up"


class Judge:
    """Judges each run by its status, its length, its returns and the column that is shown."""

    def __init__(self, runs: list[Run]) -> None:
        self._runs = runs
        # Siblings are the seeds of one setting in one env, however the user groups them.
        self._short = {run for group in Grouping(runs).groups() for run in _short(group.runs)}
        returns = return_column(column_names(runs)) or "AverageReturn"
        self._diverged = cache(partial(_diverged, runs))
        self._in_returns = self._diverged(returns)

    def verdicts(self, y: str, with_value: Container[Run]) -> dict[Run, Verdict]:
        diverged = self._in_returns | self._diverged(y)

        def verdict(run: Run) -> Verdict:
            unfinished = f"unfinished ({run.status})" if is_unfinished(run) else ""
            if run.status == "failed":
                return Verdict(Standing.UNSOUND, "failed")
            if run in diverged:
                return Verdict(Standing.UNSOUND, diverged[run])
            if run.status == "pruned":
                return Verdict(Standing.INCOMPLETE, "pruned")
            if run not in with_value:
                return Verdict(Standing.UNSOUND, "without a value")
            if run in self._short:
                note = f"{unfinished} and behind" if unfinished else "stopped early"
                return Verdict(Standing.UNSOUND, note)
            return Verdict(Standing.INCOMPLETE if unfinished else Standing.SOUND, unfinished)

        return {run: verdict(run) for run in self._runs}


def _short(siblings: list[Run]) -> list[Run]:
    """Find the seeds that stop well before the longest one."""
    iterations = {run: n + 1 for run in siblings if (n := total(run, "Iteration")) >= 0}
    steps = {run: n for run in iterations if (n := total(run, AXES["steps"])) > 0}
    lengths = steps if len(steps) == len(iterations) else iterations
    if not lengths:
        return []
    longest = max(lengths, key=lengths.__getitem__)
    # Where an iteration is a number of episodes, equal budgets take unequal numbers of steps.
    return [
        run
        for run, length in lengths.items()
        if length < _SHORT * lengths[longest] and iterations[run] != iterations[longest]
    ]


def _diverged(runs: list[Run], name: str) -> dict[Run, str]:
    """Find the runs in which a column has gone nan or blown up, with a note for each."""
    notes, numbers = {}, {}
    for run in runs:
        with suppress(InputError):  # a column of text, which is reported where it is needed
            if (column := numbers_of(run, name)) is not None and name not in AXES.values():
                values = column[rows := in_order(run)]
                if len(known := values[abs(values) < HUGE]):
                    numbers[run] = known
                    if _breaks_off(values, _has_episodes(run, name, column)[rows]):
                        notes[run] = "ending in nan or inf"
    for env_runs in partition(numbers, env_of):
        blown_up = _blown_up([numbers[run] for run in env_runs])
        notes = {env_runs[index]: "blown up" for index in blown_up} | notes
    return notes


def _has_episodes(run: Run, name: str, column: np.ndarray) -> np.ndarray:
    """Mark the rows in which episodes ended, as `EvalNumTrajs` counts them for `EvalMaxReturn`."""
    for end in reversed(range(len(name))):
        counts = run.progress.get(name[:end] + "NumTrajs")
        if counts is not None and counts.dtype.kind in "fiu":
            # A task has no count of its own, and a nan of its episodes shows in the whole return.
            return (
                ~np.isnan(column) if "/" in name[end:] and name.endswith(_OF_TASKS) else counts > 0
            )
    return np.full(len(column), True)


def _breaks_off(values: np.ndarray, has_episodes: np.ndarray) -> bool:
    """Whether the last number is followed by inf, or by more nan than any earlier number is."""
    if has_episodes[~np.isnan(values)].all():  # then the other rows are empty for want of episodes
        values = values[has_episodes]
    known = np.flatnonzero(abs(values) < HUGE)
    tail = values[known[-1] + 1 :]
    if not np.isnan(tail).all():
        return True
    # The rows before the first number may be a warm-up, so they count only if there is no other.
    return bool(len(tail) > (np.diff(known).max() - 1 if len(known) > 1 else known[0]))


def _blown_up(columns: list[np.ndarray]) -> list[int]:
    """Find the runs of an env whose last tenth lies orders of magnitude beyond the others."""
    start = max(_SMALL, np.quantile([abs(values[0]) for values in columns], 0.5, method="lower"))
    # The limit keeps runs that all blow up from vouching for each other. Zeros give no scale.
    peaks = np.array([abs(values).max() for values in columns])
    sizes, found = peaks.clip(_SMALL, _GROWTH * start), []
    for index, values in enumerate(columns):
        others = np.sort(np.delete(sizes, index)[np.delete(peaks, index) > 0])
        usual, most = others[[len(others) // 4, -1]] if len(others) else [_GROWTH * start] * 2
        end = values[-math.ceil(len(values) / 10) :]
        if end.min() < -_FALL * usual or end.max() > _RISE * most:
            found.append(index)
    return found
