"""A list of gymnasium envs as an `EnvBatch`: stepping each once, and checking what they return."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from operator import or_
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from rlkit.arrays import all_finite
from rlkit.envs.adapters.infos import copy_info, only_immutables
from rlkit.envs.adapters.slot import EnvSlot
from rlkit.envs.spaces import Box, env_actions
from rlkit.envs.states import StateReader
from rlkit.envs.values import (
    USUAL_FLAGS,
    USUAL_REWARDS,
    BadValue,
    check_step,
    read_flag,
    read_info,
    read_reward,
    write_observation,
)
from rlkit.types import Cut, Step

_NO_INFO: dict[str, Any] = {}


class EnvList:
    """Python code that runs between two simulator steps finds cold caches and is slow. So once
    the first step has shown that the envs share no buffer, all step before any result is read."""

    can_pause = True

    def __init__(self, slots: list[EnvSlot]) -> None:
        self.slots, self.spec = slots, slots[0].spec
        self.indices = range(slots[0].index, slots[-1].index + 1)
        self._space = self.spec.observation_space
        self._together: bool | None = None if isinstance(self._space, Box) else False
        self._usual_dtypes = "B" if self._space.flat_dtype is np.uint8 else "?bBhHiIlLqQefd"
        self._rows: list[int] = []

    def begin(self, job: Any, describe: Callable[[int], str]) -> list[Cut | None]:
        self._describe, self._may_be_cut = describe, job.until == "step"
        cuts = []
        for slot in self.slots:
            slot.learners.take(job.learned, job.is_evaluation)
            takes_part = job.quotas[slot.index] > 0
            if takes_part and job.tasks is not None:
                slot.set_task(job.tasks[slot.index], job.seed)
            cuts.append(slot.running if takes_part and job.until != "episodes" else None)
            if takes_part:
                slot.turn.take(slot, goes_on=cuts[-1] is not None)
            slot.running = None if takes_part else slot.running
        return cuts

    def reset(self, rows: list[int], seeds: list[int | None], options: list[Any]) -> np.ndarray:
        obs = np.empty((len(rows), self._space.flat_dim), self._space.flat_dtype)
        for flat, row, seed, its_options in zip(obs, rows, seeds, options, strict=True):
            slot = self.slots[row]
            try:
                write_observation(
                    self._space, flat, slot.reset(seed, its_options, self._may_be_cut)
                )
            except BadValue as error:
                raise error.located(f"the reset of env {slot.index}") from None
            except Exception as error:
                error.add_note(f"It was raised in the reset of env {slot.index}.")
                raise
        return obs

    def first_timesteps(self, rows: list[int]) -> Sequence[int]:
        return ()

    def state_reader(self, space: Any, describe: Callable[[int], str]) -> StateReader:
        return StateReader([slot.env for slot in self.slots], space, describe)

    def cut(self, row: int, cut: Cut, actions: np.ndarray, resets: list[int]) -> None:
        self.slots[row].cut(cut, actions, resets)

    def step(self, rows: list[int], actions: np.ndarray) -> Step:
        if rows is not self._rows:
            self._rows, slots = rows, [self.slots[row] for row in rows]
            self._steps = [
                (slot.globals.around(slot.env.step), slot.globals.bits) for slot in slots
            ]
        given = env_actions(self.spec.action_space, actions)
        results: list[Any] = []
        if not self._together:
            step = self._read_each(lambda i: self._step([self._steps[i]], [given[i]], results))
            if self._together is None:
                self._together = _share_nothing(results)
            return step
        self._step(self._steps, given, results)
        if (quick := self._read_together(results)) is not None:
            return quick
        self._together = False
        return self._read_each(results.__getitem__)

    def _step(self, steps: Any, actions: Any, results: list[Any]) -> Any:
        """Adds to `results`, and returns the last."""
        outer_bits = get_bit_generator()
        try:
            # An env's StopIteration would quietly end a `map`.
            for (step, bits), action in zip(steps, actions, strict=True):
                set_bit_generator(bits)
                results.append(step(action))
        except BadValue as error:  # from one of rlkit's wrappers
            raise error.located(self._describe(self._rows[len(results)])) from None
        except Exception as error:
            error.add_note(f"It was raised by {self._describe(self._rows[len(results)])}.")
            raise
        finally:
            set_bit_generator(outer_bits)
        return results[-1]

    def _read_together(self, results: list[Any]) -> Step | None:
        """None if anything is out of the ordinary."""
        try:
            observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
            obs, has_infos = np.array(observations), any(infos)
            if not (
                USUAL_REWARDS.issuperset(map(type, rewards))
                and USUAL_FLAGS.issuperset(map(type, terminated + truncated))
                and (not has_infos or only_immutables(infos))
                and obs.shape[1:] == self._space.shape
                and obs.dtype.char in self._usual_dtypes
            ):
                return None
        except (TypeError, ValueError, RuntimeError):
            return None
        obs, numbers = obs.astype(self._space.flat_dtype, copy=False), list(map(float, rewards))
        if not (all_finite(obs) and math.isfinite(sum(numbers))):
            return None
        copies = list(map(dict, infos)) if has_infos else None
        ended = _ended(terminated, truncated)
        return Step(obs.reshape(len(obs), -1), numbers, terminated, truncated, copies, ended)

    def _read_each(self, result_of: Callable[[int], Any]) -> Step:
        obs = np.empty((len(self._rows), self._space.flat_dim), self._space.flat_dtype)
        rest = [self._read(row, result_of(i), obs[i]) for i, row in enumerate(self._rows)]
        rewards, terminated, truncated, infos = zip(*rest, strict=True)
        return Step(obs, rewards, terminated, truncated, infos, _ended(terminated, truncated))

    def _read(self, row: int, result: Any, flat: np.ndarray) -> tuple[float, Any, Any, Any]:
        try:
            observation, reward, terminated, truncated, info = check_step(result)
            write_observation(self._space, flat, observation)
            if not (type(terminated) is type(truncated) is bool):
                terminated = read_flag("terminated", terminated)
                truncated = read_flag("truncated", truncated)
            reward, info = read_reward(reward), read_info(info)
        except BadValue as error:
            raise error.located(self._describe(row)) from None
        return reward, terminated, truncated, copy_info(info) if info else _NO_INFO


def _share_nothing(results: list[Any]) -> bool:
    first, last = results[0], results[-1]
    if not isinstance(first[0], np.ndarray):
        return False
    return len(results) == 1 or not (first[4] is last[4] or np.may_share_memory(first[0], last[0]))


def _ended(terminated: Sequence[Any], truncated: Sequence[Any]) -> Sequence[int]:
    if not (any(terminated) or any(truncated)):
        return ()
    flags = map(or_, map(bool, terminated), map(bool, truncated))
    return list(compress(range(len(terminated)), flags))
