"""Stepping a vector env of tensors that resets its own rows, without waiting for its device.

`advance` takes a step, and queues only what the policy needs for the next. `settle` then reads and
checks the results of many steps at once.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from rlkit.arrays import any_true, copied, is_tensor, like, map_leaves, on_host
from rlkit.envs.adapters.checked import (
    count_rows,
    flat_rows,
    read_flags,
    read_outcomes,
)
from rlkit.envs.adapters.infos import copy_value
from rlkit.envs.adapters.simulator import simulator_in
from rlkit.envs.adapters.vector_env import VectorEnvBatch
from rlkit.envs.batch import Step
from rlkit.envs.spec import EnvSpec
from rlkit.envs.values import BadValue, check_finite, read_info
from rlkit.envs.wrappers.reward_reduction import RewardMetric
from rlkit.types import Array

_GYMNASIUMS_KEYS = {"final_observation": "final_obs", "_final_observation": "_final_obs"}


class PendingStep(NamedTuple):
    """A step of n rows whose results the host has not read.

    observations: what the policy sees next, (n, obs_dim).
    is_new: whether those begin an episode, (n,).
    last_observations: what followed the step within its episode, (n, obs_dim). Where an episode
        has ended and `has_last` is false, this is the observation before the step.
    results: all that `settle` needs on the host.
    """

    observations: Array
    is_new: Array
    last_observations: Array
    has_last: bool
    results: dict[str, Any]


class TensorEnvBatch(VectorEnvBatch):
    def __init__(self, env: VectorEnv, spec: EnvSpec, metric: RewardMetric = None) -> None:
        super().__init__(env, spec, metric)
        self.simulator = simulator_in(env)
        leaves = spec.observation_space.leaves()
        self._has_only_boxes = all(isinstance(leaf, spaces.Box) for leaf, _ in leaves)
        self._ended: Array | None = None  # at the last step, while that is not settled

    def advance(self, before: Array, actions: Array) -> PendingStep:
        """Take a step with flat `actions`, which the policy chose for the observations `before`."""
        observations, rewards, terminated, truncated, infos = self._step_env(actions)
        seen = flat_rows(self.spec.observation_space, observations, self.num_envs)
        ended = self._flags(terminated, "terminated", seen)
        ended = ended | self._flags(truncated, "truncated", seen)
        infos = {_GYMNASIUMS_KEYS.get(key, key): x for key, x in read_info(infos).items()}
        final = infos.pop("final_obs", None)
        results = {"outcomes": copy_value((rewards, terminated, truncated, infos), copied)}
        if self.mode is AutoresetMode.NEXT_STEP:
            restarted = like(seen, self.resets_itself) if self._ended is None else self._ended
            # A last observation may allow no action, so the one before it stands in.
            following, is_new, last = before.where(ended[:, None], seen), ended | restarted, seen
        else:
            following, is_new = seen, ended
            last = self._last_observations(final, before, seen, ended)
            if self._checks_finals and final is not None:
                n_moved = ((last != before).any(1) & ended).sum()
                results["finals"] = (last == seen).all(), n_moved
        self._ended, self.observations, self.first_observations = ended, seen, following
        results["sum"] = seen.sum() + last.sum() if seen.is_floating_point() else 0
        return PendingStep(following, is_new, last, final is not None, results)

    def _flags(self, given: Any, name: str, model: Array) -> Array:
        if not (is_tensor(given) and given.numel() == self.num_envs):
            given = read_flags(given, self.num_envs, name)
        return like(model, given).reshape(-1).bool()

    def _last_observations(self, final: Any, before: Array, seen: Array, ended: Array) -> Array:
        if final is None:
            return before.where(ended[:, None], seen)
        leaves: list[Any] = []
        map_leaves(leaves.append, final)
        is_whole = all(map(is_tensor, leaves)) and count_rows(final) == self.num_envs
        if is_whole and self._has_only_boxes:  # the other rows may hold anything
            with suppress(BadValue):
                final = flat_rows(self.spec.observation_space, final, self.num_envs)
                return final.where(ended[:, None], seen)
        last = copied(seen)
        if len(rows := on_host(ended).nonzero()[0]):
            last[rows] = like(last, self._final_observations(final, rows))
        return last

    def settle(self, pending: PendingStep, results: dict[str, Any]) -> Step:
        """Check the next pending step, whose `results` have been brought to the host."""
        self._ended = None
        if not np.isfinite(results["sum"]):
            check_finite(pending.last_observations)
            check_finite(pending.observations)
        infos = results["outcomes"][3]
        step = Step(
            pending.last_observations,
            *read_outcomes(self.num_envs, results["outcomes"], self._metric),
        )
        ended, is_next_step = step.terminated | step.truncated, self.mode is AutoresetMode.NEXT_STEP
        restarted = self.resets_itself if is_next_step and any_true(self.resets_itself) else None
        if (has_ended := any_true(ended)) and not self.simulator:
            self._check_mode(ended, pending.has_last)
        if restarted is not None:
            self._check_restarts(restarted, step.rewards)
        self.resets_itself = ended
        if has_ended and not is_next_step:
            step = step._replace(
                infos=self._final_reports(step.infos, infos.get("final_info"), ended)
            )
            if self._checks_finals and pending.has_last:
                self._check_finals(*results["finals"])
        return step._replace(restarted=restarted)
