"""An iteration's row of progress.csv."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any, Self

import numpy as np

from rlkit import logger
from rlkit.logger.state import state as logger_state
from rlkit.training.columns import record_episodes
from rlkit.types import Episode

Callback = Callable[[Any, int, dict[str, Any]], Any]
Row = dict[str, Any]
_SUMMED = ("ExecTime", "OptimizeTime")


class ProgressRow:
    """Begins and finishes each iteration's row, and keeps the run's clock across resumes."""

    started_at = 0.0

    def __init__(self) -> None:
        self.seconds = 0.0  # of training, until `started_at`

    def begin(self, itr: int, env_steps: int) -> None:
        self.started_at = perf_counter()
        # Traced code is recorded anew in each iteration, so that a resumed run does the same.
        logger_state().iteration = object()
        logger.record_tabular("Iteration", itr)
        logger.record_tabular("TotalEnvSteps", env_steps)  # to fix the column's place in the row

    def call_back(self, callbacks: Sequence[Callback], algo: Any, itr: int) -> bool:
        """Record the times, and call each callback. True if one of them asks to stop."""
        elapsed = perf_counter() - self.started_at
        logger.record_tabular("Time", self.seconds + elapsed)
        logger.record_tabular("ItrTime", elapsed)
        answers = [bool(callback(algo, itr, dict(logger_state().row))) for callback in callbacks]
        return any(answers)

    def update_clock(self) -> None:
        now = perf_counter()
        self.seconds, self.started_at = self.seconds + now - self.started_at, now

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seconds = state["seconds"]


class MergedRow:
    """One row for the many updates of an iteration, recorded at the end of a `with` block.

    It has the total of each time, the mean of every other column over the updates that recorded
    it, and the statistics of all `episodes`. With `is_needed` false, updates record as usual.
    """

    def __init__(self, log_infos: Sequence[str], is_needed: bool = True) -> None:
        self.log_infos, self.is_needed = log_infos, is_needed
        self.rows: list[Row] = []
        self.episodes: list[Episode] = []

    def __enter__(self) -> Self:
        self._outer = logger_state().row, logger_state().counts
        return self

    def repeat(self, n: int) -> Iterator[int]:
        """Like `range(n)`. What each turn of the loop records becomes an entry of `rows`."""
        state = logger_state()
        outer = state.row, state.counts
        for turn in range(n):
            if self.is_needed:
                state.row, state.counts = {}, {}
                self.rows.append(state.row)
            yield turn
        state.row, state.counts = outer

    def __exit__(self, error_class: Any, *_: object) -> None:
        logger_state().row, logger_state().counts = self._outer
        if self.is_needed and error_class is None:
            for column in dict.fromkeys(column for row in self.rows for column in row):
                values = [row[column] for row in self.rows if column in row]
                logger.record_tabular(column, _merged(column, [v for v in values if v == v]))
            record_episodes(self.episodes, self.log_infos)


def _merged(column: str, values: list[Any]) -> Any:
    if any(isinstance(value, str) for value in values):
        return values[-1]
    if column.endswith(_SUMMED):
        return float(sum(values))
    if len(set(values)) == 1:
        return float(values[0])  # the mean of a constant could differ from it in the last digit
    return float(np.mean(values)) if values else math.nan


def share_times(row: Row, n_workers: int) -> Row:
    """For a row of one of several workers that ran at once, so that totals are wall-clock times."""
    return {key: v / n_workers if key.endswith(_SUMMED) else v for key, v in row.items()}


@contextmanager
def recorded_apart() -> Iterator[Row]:
    """What the block records goes into the dict that this gives, and not into the current row."""
    state = logger_state()
    outer, state.row, state.counts = (state.row, state.counts), {}, {}
    try:
        yield state.row
    finally:
        state.row, state.counts = outer


@contextmanager
def timed(column: str) -> Iterator[None]:
    start = perf_counter()
    yield
    logger.record_tabular(column, perf_counter() - start)
