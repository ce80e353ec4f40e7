"""Stepping several envs once, and checking what they return."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlkit.checks import InputError
from rlkit.envs.spaces import Box
from rlkit.samplers.infos import copy_info, only_immutables

# Flat observations, and then rewards, terminations, truncations and infos, one for each env.
Outcome = tuple[np.ndarray, Sequence[float], Sequence[Any], Sequence[Any], Sequence[Any]]
_NO_INFO: dict[str, Any] = {}


def all_finite(array: np.ndarray) -> bool:
    return b"\0" not in np.isfinite(array).tobytes()  # a third of the cost of .all()


def write_observation(space: Any, flat: np.ndarray, observation: Any) -> None:
    space.write_flat(flat, observation)
    if not all_finite(flat):
        column = np.isfinite(flat).argmin()
        raise InputError(f"it is {flat[column]} in flat column {column}")


class Stepper:
    """Python code that runs between two simulator steps finds cold caches and is slow. So once
    the first step has shown that the envs share no buffer, all step before any result is read.

    `where(i)` describes the i-th of the envs that are being stepped, for error messages.
    """

    def __init__(self, space: Any, where: Callable[[int], str]) -> None:
        self._space, self._where = space, where
        self._together: bool | None = None if isinstance(space, Box) else False

    def step(self, steps: Sequence[Callable[[Any], Any]], actions: Any) -> Outcome:
        results: list[Any] = []
        if not self._together:
            outcome = self._read_each(
                len(steps), lambda i: self._step([steps[i]], [actions[i]], results)
            )
            if self._together is None:
                self._together = _share_nothing(results)
            return outcome
        self._step(steps, actions, results)
        if (quick := self._read_together(results)) is not None:
            return quick
        self._together = False
        return self._read_each(len(results), results.__getitem__)

    def _step(self, steps: Any, actions: Any, results: list[Any]) -> Any:
        """Adds to `results`, and returns the last."""
        try:
            for step, action in zip(steps, actions, strict=True):
                results.append(step(action))
        except Exception as error:
            error.add_note(f"It was raised by {self._where(len(results))}.")
            raise
        return results[-1]

    def _read_together(self, results: list[Any]) -> Outcome | None:
        """None if anything is out of the ordinary."""
        try:
            observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
            obs = np.array(observations, self._space.flat_dtype)
            numbers = list(map(float, rewards))
            usual = obs.shape[1:] == self._space.shape and all_finite(obs)
            if not (usual and math.isfinite(sum(numbers))):
                return None
            if not any(infos):
                infos = (_NO_INFO,) * len(infos)
            elif only_immutables(infos):
                infos = tuple(map(dict, infos))
            else:
                return None
        except (TypeError, ValueError):
            return None
        return obs.reshape(len(obs), -1), numbers, terminated, truncated, infos

    def _read_each(self, n: int, result_of: Callable[[int], Any]) -> Outcome:
        obs = np.empty((n, self._space.flat_dim), self._space.flat_dtype)
        rest = [self._read(index, result_of(index), obs[index]) for index in range(n)]
        rewards, terminated, truncated, infos = zip(*rest, strict=True)
        return obs, rewards, terminated, truncated, infos

    def _read(self, index: int, result: Any, flat: np.ndarray) -> tuple[float, Any, Any, Any]:
        if not (isinstance(result, tuple | list) and len(result) == 5):
            raise InputError(
                "the env's step must return (observation, reward, terminated, truncated, info)"
            )
        observation, reward, terminated, truncated, info = result
        try:
            write_observation(self._space, flat, observation)
        except (TypeError, ValueError) as error:
            raise InputError(f"bad observation from {self._where(index)}: {error}") from None
        try:
            number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
        except (TypeError, ValueError):
            where = self._where(index)
            hint = "; a vector needs a reward_metric" if np.ndim(reward) else ""
            message = f"bad reward from {where}: {reward!r} is not one number{hint}"
            raise InputError(message) from None
        if not math.isfinite(number):
            raise InputError(f"bad reward from {self._where(index)}: it is {number}")
        if info and not isinstance(info, dict):
            raise InputError(f"bad info from {self._where(index)}: {info!r} is not a dict")
        return number, terminated, truncated, copy_info(info) if info else _NO_INFO


def _share_nothing(results: list[Any]) -> bool:
    first, last = results[0], results[-1]
    if not isinstance(first[0], np.ndarray):
        return False
    return len(results) == 1 or not (first[4] is last[4] or np.may_share_memory(first[0], last[0]))
