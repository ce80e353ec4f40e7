"""A list of gymnasium envs as an `EnvBatch`: stepping each once, and checking what they return."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from rlkit.arrays import all_finite
from rlkit.envs.adapters.infos import copy_info, only_immutables
from rlkit.envs.batch import ResetOptions, Step
from rlkit.envs.copies.held import BatchStart, HeldEnvs
from rlkit.envs.copies.single import EnvCopy
from rlkit.envs.layers import env_method
from rlkit.envs.spaces import Box, env_actions
from rlkit.envs.values import (
    BadValue,
    check_step,
    read_flag,
    read_info,
    read_reward,
    write_observation,
)

_Result = tuple[Any, ...]  # what an env's `step` returned


class EnvList(HeldEnvs):
    """Python code that runs between two simulator steps finds cold caches and is slow. So once
    a step of all has shown that the envs share no buffer, all step before any result is read."""

    can_pause, rows_per_stream = True, 1

    def __init__(self, copies: list[EnvCopy]) -> None:
        super().__init__(copies[0].spec, len(copies))
        self.copies, self.indices = copies, range(copies[0].index, copies[-1].index + 1)
        self._space = self.spec.observation_space
        self._dtype = np.dtype(self._space.flat_dtype)
        self._together: bool | None = None if isinstance(self._space, Box) else False
        self._usual_dtypes = "B" if self._space.flat_dtype is np.uint8 else "?bBhHiIlLqQefd"
        self._rows, self._shape = np.zeros(0, int), self._space.shape

    def begin(self, start: BatchStart) -> None:
        self._describe, self._may_be_cut = start.describe, start.may_be_cut
        self._actions: list[np.ndarray] = []  # (num_envs, action_dim) for each step so far
        goes_on = start.goes_on.tolist()
        for row in start.rows.tolist():
            env_copy = self.copies[row]
            env_copy.learners.take(start.learned, start.is_evaluation)
            if start.tasks is not None:
                env_copy.set_task(start.tasks[row], start.seed)
            env_copy.begin(start.seed, goes_on[row])

    def end(self, timesteps: np.ndarray) -> None:
        actions = np.array(self._actions)
        for row, timestep in enumerate(timesteps.tolist()):
            if timestep >= 0:
                self.copies[row].cut(timestep, actions[:, row])

    def reset(self, rows: np.ndarray, seed: int | None, options: ResetOptions) -> np.ndarray:
        obs = np.empty((len(rows), self._space.flat_dim), self._space.flat_dtype)
        step = len(self._actions) if self._may_be_cut else None
        for place, row in enumerate(rows.tolist()):
            env_copy = self.copies[row]
            try:
                first = env_copy.reset(options[place] if options else None, step)
                write_observation(self._space, obs[place], first)
            except BadValue as error:
                raise error.located(f"the reset of env {env_copy.index}") from None
            except Exception as error:
                error.add_note(f"It was raised in the reset of env {env_copy.index}.")
                raise
        return obs

    def states(self, rows: np.ndarray) -> Any:
        """They are read one by one, because the envs may share a buffer."""
        return (env_method(self.copies[row].env, "state")() for row in rows)

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Step:
        if rows is not self._rows:
            self._rows, copies = rows, [self.copies[row] for row in rows]
            self._steps = [
                (own.around(env_copy.env.step), own.bits if own.may_draw else None)
                for env_copy in copies
                for own in [env_copy.globals]
            ]
            self._all_false, self._no_flags = (False,) * len(rows), (np.zeros(len(rows), bool),) * 2
        if self._may_be_cut:
            self._actions.append(actions)
        given = env_actions(self.spec.action_space, actions)
        results: list[_Result] = []
        if not self._together:
            step = self._read_each(rows, lambda i: self._step(given[i : i + 1], results))
            if self._together is None and len(rows) == self.num_envs:
                self._together = _share_nothing(results)
            return step
        self._step(given, results)
        if (quick := self._read_together(results)) is not None:
            return quick
        self._together = False
        return self._read_each(rows, results.__getitem__)

    def _step(self, actions: Sequence[Any], results: list[_Result]) -> _Result:
        """Step the next envs, one for each action. Adds to `results`, and returns the last."""
        outer_bits = get_bit_generator()
        steps = self._steps[len(results) :] if results else self._steps
        try:
            for (step, bits), action in zip(steps, actions):  # noqa: B905  (a keyword slows zip)
                if bits is not None:
                    set_bit_generator(bits)
                results.append(step(action))
        except BadValue as error:  # from one of rlkit's wrappers
            raise error.located(self._describe(self._rows[len(results)])) from None
        except Exception as error:
            error.add_note(f"It was raised by {self._describe(self._rows[len(results)])}.")
            raise
        finally:
            if get_bit_generator() is not outer_bits:
                set_bit_generator(outer_bits)
        return results[-1]

    def _read_together(self, results: list[_Result]) -> Step | None:
        """Read all the results with a few calls. None if anything is out of the ordinary."""
        try:
            observations, numbers, terminated, truncated, infos = zip(*results, strict=True)
            obs, rewards, has_infos = np.array(observations), np.array(numbers), any(infos)
            if not (
                obs.shape[1:] == self._shape
                and obs.dtype.char in self._usual_dtypes
                and rewards.ndim == 1
                and rewards.dtype.kind in "fib"
                and (not has_infos or only_immutables(infos))
            ):
                return None
            flags: tuple[np.ndarray, ...] = self._no_flags
            if not terminated == truncated == self._all_false:
                both = np.array((terminated, truncated))
                if both.ndim != 2 or both.dtype.kind not in "bi":
                    return None
                flags = tuple(both.astype(bool, copy=False))
        except (TypeError, ValueError, RuntimeError):
            return None
        if obs.ndim != 2 or obs.dtype != self._dtype:
            obs = obs.astype(self._dtype, copy=False).reshape(len(obs), -1)
        if not (all_finite(obs) and math.isfinite(sum(rewards.tolist()))):
            return None
        return Step(obs, rewards, flags[0], flags[1], list(map(dict, infos)) if has_infos else None)

    def _read_each(self, rows: np.ndarray, result_of: Callable[[int], _Result]) -> Step:
        obs = np.empty((len(rows), self._space.flat_dim), self._space.flat_dtype)
        rest = [self._read(row, result_of(i), obs[i]) for i, row in enumerate(rows.tolist())]
        rewards, terminated, truncated, infos = zip(*rest, strict=True)
        return Step(obs, np.array(rewards), np.array(terminated), np.array(truncated), list(infos))

    def _read(self, row: int, result: _Result, flat: np.ndarray) -> tuple[float, bool, bool, dict]:
        try:
            observation, reward, terminated, truncated, info = check_step(result)
            write_observation(self._space, flat, observation)
            if not (type(terminated) is type(truncated) is bool):
                terminated = read_flag("terminated", terminated)
                truncated = read_flag("truncated", truncated)
            return read_reward(reward), terminated, truncated, copy_info(read_info(info))
        except BadValue as error:
            raise error.located(self._describe(row)) from None


def _share_nothing(results: Sequence[_Result]) -> bool:
    first, last = results[0], results[-1]
    if not isinstance(first[0], np.ndarray):
        return False
    return len(results) == 1 or not (first[4] is last[4] or np.may_share_memory(first[0], last[0]))
