"""A list of gymnasium envs as an `EnvBatch`: stepping each once, and checking what they return."""

import math
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from rlkit.arrays import is_numeric
from rlkit.envs.adapters.checked import read_rewards
from rlkit.envs.adapters.infos import copy_info
from rlkit.envs.batch import ResetOptions, Step
from rlkit.envs.copies.held import Describe, HeldEnvs, Job
from rlkit.envs.copies.single import EnvCopy
from rlkit.envs.layers import env_method
from rlkit.envs.spaces import Box, env_actions
from rlkit.envs.values import (
    USUAL_REWARDS,
    BadValue,
    Value,
    check_finite,
    check_step,
    read_flag,
    read_info,
    read_reward,
    write_observation,
)

_NO_INFO: dict[Any, Any] = {}


class EnvList(HeldEnvs):
    """What an env returns is copied before the next one steps, since they may share a buffer."""

    can_pause, rows_per_stream = True, 1

    def __init__(self, copies: list[EnvCopy]) -> None:
        super().__init__(copies[0].spec, len(copies))
        self.copies, self.indices = copies, range(copies[0].index, copies[-1].index + 1)
        self._space = space = self.spec.observation_space
        self._rows = np.zeros(0, int)
        # An observation of this shape and dtype needs only to be copied.
        self._shape = space.shape if isinstance(space, Box) else None
        self._dtype = np.dtype(float if str(space.dtype) == "float64" else space.flat_dtype)

    def begin(self, job: Job, rows: np.ndarray, goes_on: np.ndarray, describe: Describe) -> None:
        self._describe, self._may_be_cut = describe, job.until == "step"
        self._actions: list[np.ndarray] = []  # (num_envs, action_dim) for each step so far
        for row, it_goes_on in zip(rows.tolist(), goes_on[rows].tolist(), strict=True):
            self.copies[row].begin(job, it_goes_on)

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
        """Code that runs between two simulators finds cold caches, so usual values cost no call."""
        if rows is not self._rows:
            self._rows, self._no_flags = (
                rows,
                (np.zeros(len(rows), bool), np.zeros(len(rows), bool)),
            )
            copies = enumerate(self.copies[row] for row in rows)
            self._steps = [(place, *x.globals.around(x.env.step)) for place, x in copies]
        if self._may_be_cut:
            self._actions.append(actions)
        given, n = env_actions(self.spec.action_space, actions), len(rows)
        shape, dtype, array, flags = self._shape, self._dtype, np.ndarray, self._no_flags
        data, rewards, infos = [b""] * n, [0.0] * n, [_NO_INFO] * n
        outer_bits, place = get_bit_generator(), 0
        try:
            for (place, step, bits), action in zip(self._steps, given):  # noqa: B905  (it is slow)
                if bits is not None:
                    set_bit_generator(bits)
                result = step(action)
                try:
                    seen, reward, terminated, truncated, info = result
                except (TypeError, ValueError):
                    check_step(result)
                    raise
                if not (type(seen) is array and seen.dtype is dtype and seen.shape == shape):
                    seen = self._flat(seen)
                data[place] = seen.tobytes()
                rewards[place] = reward if type(reward) in USUAL_REWARDS else read_reward(reward)
                if terminated is not False or truncated is not False:
                    ending = read_flag("terminated", terminated), read_flag("truncated", truncated)
                    if True in ending:
                        flags = flags[0].copy(), flags[1].copy()
                        flags[0][place], flags[1][place] = ending
                if type(info) is not dict or info:
                    infos[place] = copy_info(read_info(info))
            obs = np.ndarray((n, self._space.flat_dim), dtype, bytearray().join(data))
            obs = check_finite(obs.astype(self._space.flat_dtype, copy=False))
            if not math.isfinite(sum((numbers := np.array(rewards, float)).tolist())):
                read_rewards(numbers, n)  # which names the row
            return Step(obs, numbers, flags[0], flags[1], infos if any(infos) else None)
        except BadValue as error:
            row = rows[place if error.row is None else error.row]
            raise error.located(self._describe(row)) from None
        except Exception as error:
            error.add_note(f"It was raised by {self._describe(rows[place])}.")
            raise
        finally:
            if get_bit_generator() is not outer_bits:
                set_bit_generator(outer_bits)

    def _flat(self, seen: Value) -> np.ndarray:
        is_array = type(seen) is np.ndarray and seen.shape == self._shape
        if is_array and self._dtype.kind == "f" and is_numeric(seen):
            return seen.astype(self._dtype)
        write_observation(self._space, flat := np.empty(self._space.flat_dim, self._dtype), seen)
        return flat
