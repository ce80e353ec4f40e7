"""Playing episodes for their totals alone, in memory that does not grow with their length."""

import numpy as np

from rlkit.data.episodes import Episodes, EpisodeTracker
from rlkit.data.teams import split_by_agent
from rlkit.data.turns import split_by_turns
from rlkit.envs.batch import BatchWrapper, EnvBatch, ResetOptions, Step
from rlkit.envs.copies.held import Job
from rlkit.envs.recipe import EnvRecipe
from rlkit.samplers.loop import Report, StepLoop
from rlkit.types import Array, Columns

# Five minutes of play without a reward end an Atari game, as in SABER (Toromanoff et al., 2019).
# A greedy policy may never serve Breakout's ball, and would then idle for all 30 minutes.
ATARI_PATIENCE = 4_500


def bytes_per_step(env: EnvRecipe) -> int:
    """Roughly what a step of one env takes in a path."""
    observations, actions = env.observation_space, env.action_space
    obs_bytes = observations.flat_dim * np.dtype(observations.flat_dtype).itemsize
    return (len(env.agents) or 1) * (obs_bytes + 12 * actions.flat_dim + 17)


def steps_per_piece(env: EnvRecipe) -> int:
    """This depends on the env alone, so that sums are rounded alike for any number of workers."""
    return max(16, min(1024, 2**19 // bytes_per_step(env)))


def play(loop: StepLoop, job: Job, discount: float, env: EnvRecipe, report: Report) -> Episodes:
    """The job's episodes, in the order of the envs."""
    stepped = EndsWhenStuck(loop.envs, ATARI_PATIENCE) if env.origin.atari else None
    tracker, episodes = EpisodeTracker(), []
    held: Columns = {}
    for paths in loop.run(job, report, steps_per_piece(env), stepped):
        if env.takes_turns:
            paths, held = split_by_turns(paths, held, env.agents)
        elif env.agents:
            paths = split_by_agent(paths, env.agents)
        episodes.append(tracker.add(paths, discount, env))
    return Episodes.join(episodes).in_env_order()


class EndsWhenStuck(BatchWrapper):
    """Truncates an episode after `patience` steps in a row with no reward."""

    def __init__(self, inner: EnvBatch, patience: int) -> None:
        super().__init__(inner)
        self._patience, self._waited = patience, np.zeros(inner.num_envs, int)

    def reset(self, rows: np.ndarray, seed: int | None, options: ResetOptions) -> Array:
        self._waited[rows] = 0
        return self.inner.reset(rows, seed, options)

    def step(self, rows: np.ndarray, actions: Array) -> Step:
        step = self.inner.step(rows, actions)
        self._waited[rows] = waited = np.where(step.rewards, 0, self._waited[rows] + 1)
        return step._replace(truncated=step.truncated | (waited >= self._patience))
