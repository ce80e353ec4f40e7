"""The columns that every algorithm records."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from rlkit import logger
from rlkit.checks import suggestion
from rlkit.logger.state import state as logger_state
from rlkit.types import Episode

_TIMES = ("ExecTime", "OptimizeTime")


def _over(statistic: Callable[[Any], Any], values: Sequence[float]) -> float:
    return float(statistic(values)) if len(values) else math.nan


def record_episodes(episodes: list[Episode], log_infos: Sequence[str] = ()) -> None:
    returns = [episode["return"] for episode in episodes]
    logger.record_tabular("AverageReturn", _over(np.mean, returns))
    logger.record_tabular("StdReturn", _over(np.std, returns))
    logger.record_tabular("MaxReturn", _over(np.max, returns))
    logger.record_tabular("MinReturn", _over(np.min, returns))
    for column, key in ("DiscountedReturn", "discounted_return"), ("PathLength", "length"):
        logger.record_tabular(f"Average{column}", _over(np.mean, [e[key] for e in episodes]))
    logger.record_tabular("NumTrajs", len(episodes))
    for agent in episodes[0].get("agent_returns", ()) if episodes else ():
        own = [episode["agent_returns"][agent] for episode in episodes]
        logger.record_tabular(f"AverageReturn/{agent}", np.mean(own))
    if any("success" in episode for episode in episodes):
        logger.record_tabular("SuccessRate", np.mean([e.get("success", 0) for e in episodes]))
    known = {key for episode in episodes for key in episode["info_sums"]}
    for key in log_infos:
        if episodes and key not in known:
            hint = suggestion(key, known)
            warnings.warn(f"log_infos: the env reported no number {key!r}{hint}", stacklevel=2)
        sums = [episode["info_sums"].get(key, 0.0) for episode in episodes if key in known]
        logger.record_tabular_misc_stat(key, sums)


def record_task_episodes(by_task: list[list[Episode]], log_infos: Sequence[str]) -> float:
    """The same columns, over each task's mean episode. Returns the mean return."""

    def mean(entries: list[dict[str, Any]]) -> dict[str, Any]:
        keys = dict.fromkeys(key for entry in entries for key in entry)
        return {
            key: (mean if key == "info_sums" else np.mean)([entry.get(key, 0) for entry in entries])
            for key in keys
        }

    means = [mean(episodes) for episodes in by_task]
    record_episodes(means, log_infos)
    logger.record_tabular("NumTrajs", sum(map(len, by_task)))
    return float(np.mean([episode["return"] for episode in means]))


@contextmanager
def recorded_apart(rows: list[dict[str, Any]]) -> Iterator[None]:
    """What the block records becomes a new entry of `rows`, and not a part of the current row."""
    state = logger_state()
    outer, state.row, state.counts = (state.row, state.counts), {}, {}
    rows.append(state.row)
    try:
        yield
    finally:
        state.row, state.counts = outer


def merge_rows(
    rows: list[dict[str, Any]],
    episodes: list[Episode],
    log_infos: Sequence[str],
    n_workers: int = 1,
) -> None:
    """Record one row for many updates: a worker's total of each time, and the mean of the rest."""
    for column in dict.fromkeys(column for row in rows for column in row):
        values = [row[column] for row in rows if column in row and row[column] == row[column]]
        if any(isinstance(value, str) for value in values):
            logger.record_tabular(column, values[-1])
        elif column.endswith(_TIMES):
            logger.record_tabular(column, sum(values) / n_workers)
        else:  # a constant keeps its last digit
            logger.record_tabular(
                column, _over(np.mean, values[: 1 if len(set(values)) == 1 else None])
            )
    record_episodes(episodes, log_infos)


def explained_variance(predicted: np.ndarray, target: np.ndarray) -> float:
    """1 - Var(target - predicted) / Var(target); for a constant target, 1 or 0."""
    if np.isclose(target.var(), 0, atol=1e-20):
        return float(np.isclose(predicted.var(), 0, atol=1e-20))
    return float(1 - (target - predicted).var() / target.var())
