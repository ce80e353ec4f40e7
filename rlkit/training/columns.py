"""The columns that every algorithm records, and one row for the many updates of an iteration."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from time import perf_counter
from typing import Any, Self

import numpy as np
import torch
from torch.distributions import Distribution

from rlkit import logger
from rlkit.arrays import all_on_host, is_on_gpu, map_leaves
from rlkit.checks import suggestion
from rlkit.data.advantages import explained_variance, variance
from rlkit.data.edits import ESTIMATES
from rlkit.data.episodes import Episodes
from rlkit.data.paths import PathBatch
from rlkit.data.teams import OUTCOMES
from rlkit.envs.tasks.rl2 import FIRST_RETURN, LAST_RETURN
from rlkit.logger.csv_output import Row
from rlkit.logger.state import state as logger_state
from rlkit.logger.table import read_cells, record_columns
from rlkit.networks.distributions import entropy, gaussian_std
from rlkit.run.context import current
from rlkit.types import Columns, Episode, SamplesData

_SUMMED = ("ExecTime", "OptimizeTime")  # the endings of the columns that a merged row adds up


def record_episodes(
    episodes: Episodes, log_infos: Sequence[str] = (), tasks: Iterable[str] = ()
) -> None:
    """Record the statistics of the episodes' returns, and of the sums of the `log_infos`.

    Each task has columns of its own. Those that `tasks` names have them even without an episode.
    """
    totals, n = episodes.totals, len(episodes)
    returns = totals["return"]
    logger.record_tabular("AverageReturn", _mean(returns))
    logger.record_tabular("StdReturn", returns.std() if n else math.nan)
    logger.record_tabular("MaxReturn", returns.max() if n else math.nan)
    logger.record_tabular("MinReturn", returns.min() if n else math.nan)
    logger.record_tabular("AverageDiscountedReturn", _mean(totals["discounted_return"]))
    logger.record_tabular("AveragePathLength", _mean(totals["length"]))
    logger.record_tabular("NumTrajs", n)
    for agent, of_agent in totals.get("agent_returns", {}).items() if n else ():
        if "seat" in totals:  # in the other games, the opponent had this seat
            of_agent = returns[totals["seat"] == list(totals["agent_returns"]).index(agent)]
        logger.record_tabular(f"AverageReturn/{agent}", _mean(_known(of_agent)))
    for outcome in OUTCOMES if "seat" in totals else ():
        logger.record_tabular(f"{outcome.title()}Rate", _mean(totals[outcome]))
    for column, key in ("First", FIRST_RETURN), ("Last", LAST_RETURN):
        if key in totals and len(of_trials := _known(totals[key])):
            logger.record_tabular(f"Average{column}EpisodeReturn", _mean(of_trials))
    if "success" in totals and len(successes := _known(totals["success"])):
        logger.record_tabular("SuccessRate", successes.sum() / n)
    for key in log_infos:
        sums = totals["info_sums"].get(key, returns[:0])
        if n and not len(sums):
            hint = suggestion(key, totals["info_sums"])
            warnings.warn(f"log_infos: the env reported no number {key!r}{hint}", stacklevel=2)
        logger.record_tabular_misc_stat(key, np.where(sums == sums, sums, 0))
    if tasks or "task" in totals:
        _record_each_task(totals, tasks)


def _record_each_task(totals: Columns, tasks: Iterable[str]) -> None:
    """A task's name goes before a prefix such as "Eval", as in `NAME/EvalAverageReturn`."""
    outer, slash, prefix = "".join(logger_state().tabular_prefixes).rpartition("/")
    names = totals.get("task", np.zeros(0, str))
    for name in dict.fromkeys([*tasks, *names.tolist()]):
        for column, key in ("AverageReturn", "return"), ("SuccessRate", "success"):
            if key in totals:
                mean = _mean(np.nan_to_num(totals[key][names == name]))
                record_columns([(f"{outer}{slash}{name}/{prefix}{column}", mean, False)])


def _mean(values: np.ndarray) -> float:
    return float(values.sum() / len(values)) if len(values) else math.nan


def _known(values: np.ndarray) -> np.ndarray:
    """The values without the nans, which mark the episodes that lack one."""
    return values[values == values]


def record_task_episodes(by_task: list[Sequence[Episode]], log_infos: Sequence[str]) -> float:
    """Record the episodes' columns over each task's mean episode. Returns the mean return."""
    if (learners := current().learners).are_pooling:
        own = [Episodes.join([episodes]).totals for episodes in by_task]
        by_task = list(map(Episodes.from_totals, chain(*learners.gather(own, "tasks' episodes"))))
    counts = np.array([len(episodes) for episodes in by_task if len(episodes)])

    def task_means(column: np.ndarray) -> np.ndarray:
        known = np.where(column == column, column, 0.0)
        return np.add.reduceat(known, counts.cumsum() - counts) / counts if len(counts) else known

    means = map_leaves(task_means, Episodes.join(by_task).totals)
    record_episodes(Episodes.from_totals(means), log_infos)
    logger.record_tabular("NumTrajs", sum(map(len, by_task)))
    return _mean(means["return"])


@torch.no_grad()
def batch_columns(samples_data: SamplesData, dist: Distribution | None) -> dict[str, float]:
    """Measure how well the baseline predicted the batch, and how random the policy's `dist` is."""
    steps = PathBatch.from_paths(samples_data["paths"]).steps
    measures = {key: variance(steps[key]) for key in ESTIMATES}
    if dist is not None:
        mean_entropy = entropy(dist, samples_data["actions"]).mean()
        measures.update(Entropy=mean_entropy, Perplexity=mean_entropy.double().exp())
        if (std := gaussian_std(dist)) is not None:
            measures["AveragePolicyStd"] = std.mean()
    if is_on_gpu(samples_data["actions"]):
        measures = all_on_host(measures)
    columns = {name: float(value) for name, value in measures.items()}
    if current().learners.are_pooling:
        columns = _of_all_learners(columns, steps)
    explained = explained_variance(columns.pop("advantages"), columns.pop("returns"))
    return {"ExplainedVariance": explained} | columns


def _of_all_learners(own: dict[str, float], steps: Mapping[str, Any]) -> dict[str, float]:
    """Pool the measures of `batch_columns`. A variance also has that of the learners' means."""
    told = len(steps["returns"]), [*own.values()], [float(steps[key].mean()) for key in ESTIMATES]
    rows, measures, means = zip(*current().learners.gather(told, "a batch's columns"), strict=True)
    pooled = dict(zip(own, np.average(measures, 0, rows).tolist(), strict=True))
    between = np.average((means - np.average(means, 0, rows)) ** 2, 0, rows)
    pooled |= {key: pooled[key] + float(more) for key, more in zip(ESTIMATES, between, strict=True)}
    if "Entropy" in pooled:
        pooled["Perplexity"] = torch.tensor(pooled["Entropy"], dtype=torch.float64).exp().item()
    return pooled


class MergedRow:
    """One row for the many updates of an iteration, recorded at the end of a `with` block.

    It has the total of each time, the mean of every other column over all that was recorded for
    it, and the statistics of all `episodes`. With `is_needed` false, updates record as usual.
    """

    def __init__(
        self, log_infos: Sequence[str], is_needed: bool = True, tasks: Iterable[str] = ()
    ) -> None:
        self.log_infos, self.is_needed, self.tasks = log_infos, is_needed, tasks
        self.rows: list[Row] = []
        self._counts: dict[int, dict[str, int]] = {}  # the numbers in each mean, by its row's place
        self.episodes: list[Sequence[Episode]] = []  # those of each batch

    def __enter__(self) -> Self:
        self._outer = logger_state().row, logger_state().counts
        return self

    def repeat(self, n: int) -> Iterator[int]:
        """Count as `range(n)` does. What each pass of the loop records becomes one of `rows`."""
        state = logger_state()
        outer = state.row, state.counts
        for index in range(n):
            if self.is_needed:
                state.row, state.counts = {}, {}
                self._counts[len(self.rows)] = state.counts
                self.rows.append(state.row)
            yield index
        state.row, state.counts = outer

    def add(self, row: Row, times: int) -> None:
        """Add what `recorded_apart` has collected for so many updates."""
        self.rows += [row] * times

    def __exit__(self, error_class: type | None, *_: object) -> None:
        logger_state().row, logger_state().counts = self._outer
        if self.is_needed and error_class is None:
            read_cells(*self.rows)
            for column in dict.fromkeys(column for row in self.rows for column in row):
                values = [row[column] for row in self.rows if column in row]
                for place, counts in self._counts.items():
                    if counts.get(column, 1) > 1:
                        values += [self.rows[place][column]] * (counts[column] - 1)
                logger.record_tabular(column, _merged(column, [v for v in values if v == v]))
            record_episodes(Episodes.join(self.episodes), self.log_infos, self.tasks)


def _merged(column: str, values: list[Any]) -> Any:
    if any(isinstance(value, str) for value in values):
        return values[-1]
    if column.endswith(_SUMMED):
        return float(sum(values))
    if len(set(values)) == 1:
        return float(values[0])  # the mean of a constant could differ from it in the last digit
    return float(np.mean(values)) if values else math.nan


def share_times(row: Row, n_workers: int) -> Row:
    """Divide a row's times among workers that ran at once, so that totals are wall-clock times."""
    return {key: float(v) / n_workers if key.endswith(_SUMMED) else v for key, v in row.items()}


@contextmanager
def recorded_apart() -> Iterator[Row]:
    """Collect what the block records in the dict that this gives, not in the current row."""
    state = logger_state()
    outer, state.row, state.counts = (state.row, state.counts), {}, {}
    try:
        yield state.row
    finally:
        state.row, state.counts = outer


@contextmanager
def timed(column: str) -> Iterator[None]:
    """Record the seconds that the block takes."""
    start = perf_counter()
    yield
    logger.record_tabular(column, perf_counter() - start)
