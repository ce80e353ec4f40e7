"""Bringing the rewards of several tasks to one scale, so that no task drowns another."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlkit.arrays import astype, like, on_host
from rlkit.run.context import current
from rlkit.types import Array


class RewardScales:
    """The root mean square of all the rewards that each task has given.

    The standard deviation would not do, since a task may give the same reward at every step.
    `columns` are those of the one-hot task in flat observations.
    """

    def __init__(self, columns: slice) -> None:
        self.columns = columns
        self.sums = np.zeros((2, columns.stop - columns.start))  # of the steps, and of the squares

    def update(self, batches: Iterable[Mapping[str, Any]]) -> None:
        """Add batches of `observations` (N, obs_dim) and `rewards` (N,). All learners must."""
        new = np.zeros_like(self.sums)
        for steps in batches:
            tasks, rewards = self._tasks(steps["observations"]), on_host(steps["rewards"]).ravel()
            for sums, values in zip(new, (None, np.square(rewards, dtype=float)), strict=True):
                sums += np.bincount(tasks, values, len(sums))
        self.sums = self.sums + current().learners.sum(new)

    def scaled(self, observations: Array, rewards: Array) -> Array:
        """The rewards (N,), each over its task's scale. That is 1 while a task has given none."""
        counts, squares = self.sums
        scales = np.where(squares > 0, np.sqrt(squares / counts.clip(1)), 1)
        divisors = like(rewards, scales[self._tasks(observations)])
        return astype(rewards.reshape(-1) / divisors, np.float32)

    def _tasks(self, observations: Array) -> np.ndarray:
        return on_host(observations[:, self.columns]).argmax(1)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"sums": self.sums}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self.sums = state["sums"]
