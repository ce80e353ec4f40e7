"""Checking what a user's own `EnvBatch` returns."""

import numpy as np

from rlkit.arrays import any_true, astype, clip, like
from rlkit.envs.adapters.infos import read_reports
from rlkit.envs.adapters.vector_values import flat_observations, read_flags, read_rewards
from rlkit.envs.batch import BatchWrapper, EnvBatch, ResetOptions, Step
from rlkit.envs.bounds import flat_bounds
from rlkit.envs.spaces import Box, flat_box
from rlkit.envs.values import BadValue, read_info, shown
from rlkit.run.seeds import derive_generator
from rlkit.types import Array


class CheckedBatch(BatchWrapper):
    """This seeds a user's batch, clips its actions, and checks and copies what it returns."""

    def __init__(self, inner: EnvBatch, has_reward_vectors: bool) -> None:
        super().__init__(inner)
        self._has_reward_vectors = has_reward_vectors
        self._rows = flat_box(inner.spec.observation_space)
        self._bounds = flat_bounds(inner.spec.action_space)
        self._is_integer = np.zeros(inner.spec.action_space.flat_dim, bool)  # of each column
        for leaf, columns in inner.spec.action_space.leaves():
            self._is_integer[columns] = isinstance(leaf, Box) and leaf.low.dtype.kind != "f"

    def reset(self, rows: np.ndarray, seed: int | None, options: ResetOptions) -> Array:
        if seed is not None:
            self.inner.np_random = derive_generator(seed, "batch")
        obs = flat_observations(self._rows, self.inner.reset(rows, seed, options), len(rows))
        if seed is not None:
            self._check_columns(obs)
        return obs

    def _check_columns(self, obs: Array) -> None:
        """Refuse observations whose discrete entries are not where the space has them."""
        entries = self.spec.observation_entries()
        for entry in entries:
            values = obs[:, entry.columns]
            if entry.kind in ("discrete", "mask") and ((values != 0) & (values != 1)).any():
                order = ", ".join(e.name for e in sorted(entries, key=lambda e: e.columns.start))
                raise BadValue(
                    "observation",
                    f"the flat columns of {entry.name!r} must be 0 or 1, as discrete values are "
                    f"one-hot; the entries lie in the order {order}",
                )

    def step(self, rows: np.ndarray, actions: Array) -> Step:
        actions = clip(actions, *self._bounds)
        if actions.itemsize != 4:  # as after `normalize`
            actions = astype(actions, np.float32)
        if any_true(self._is_integer):
            columns = like(actions, self._is_integer)
            actions[:, columns] = actions[:, columns].round()
        step, n = self.inner.step(rows, actions), len(rows)
        if not isinstance(step, Step):
            raise BadValue("result", f"step must return an rlkit.Step, not {shown(step)}")
        restarted = None if step.restarted is None else read_flags(step.restarted, n, "restarted")
        return Step(
            flat_observations(self._rows, step.observations, n),
            read_rewards(step.rewards, n, self._has_reward_vectors),
            read_flags(step.terminated, n, "terminated"),
            read_flags(step.truncated, n, "truncated"),
            read_reports(read_info(step.infos), n),
            restarted if restarted is not None and any_true(restarted) else None,
        )
