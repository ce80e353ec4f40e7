"""Playing episodes for their totals alone, in memory that does not grow with their length."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rlkit.data.episodes import EpisodeTracker
from rlkit.data.teams import split_by_agent
from rlkit.envs.recipe import EnvRecipe
from rlkit.samplers.paths import build_paths
from rlkit.samplers.trace import Trace
from rlkit.types import EnvBatch, Episode, Step

# Five minutes of play without a reward end an Atari game, as in SABER (Toromanoff et al., 2019).
# A greedy policy may never serve Breakout's ball, and would then idle for all 30 minutes.
ATARI_PATIENCE = 4_500


def bytes_per_step(env: EnvRecipe) -> int:
    """Roughly what a step of one env takes in a path."""
    observations, actions = env.observation_space, env.action_space
    obs_bytes = observations.flat_dim * np.dtype(observations.flat_dtype).itemsize
    return (len(env.agents) or 1) * (obs_bytes + 12 * actions.flat_dim + 17)


def steps_per_trace(env: EnvRecipe) -> int:
    """It depends on the env alone, so that sums are rounded alike for any number of workers."""
    return max(16, min(1024, 2**19 // bytes_per_step(env)))


def add_up(traces: Iterable[Trace], env: EnvRecipe, discount: float) -> list[Episode]:
    """The episodes in consecutive traces, in env order."""
    tracker = EpisodeTracker()
    episodes: list[Episode] = []
    for trace in traces:
        paths = build_paths([trace])
        episodes += tracker.add(
            split_by_agent(paths, env.agents) if env.agents else paths, discount, env
        )
    return sorted(episodes, key=lambda episode: episode["env_index"])


class EndsWhenStuck:
    """An `EnvBatch` that truncates an episode after `patience` steps in a row with no reward."""

    def __init__(self, batch: EnvBatch, patience: int) -> None:
        self._batch, self._patience = batch, patience
        self._waited = np.zeros(len(batch.indices), int)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def reset(self, rows: list[int], seeds: list[int | None], options: list[Any]) -> np.ndarray:
        self._waited[rows] = 0
        return self._batch.reset(rows, seeds, options)

    def step(self, rows: list[int], actions: np.ndarray) -> Step:
        step = self._batch.step(rows, actions)
        self._waited[rows] = waited = np.where(step.rewards, 0, self._waited[rows] + 1)
        is_stuck = waited >= self._patience
        ended = sorted({*step.ended, *np.flatnonzero(is_stuck).tolist()})
        return step._replace(truncated=np.logical_or(step.truncated, is_stuck), ended=ended)
