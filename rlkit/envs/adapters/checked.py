"""Reading and checking what a vector env or a user's `EnvBatch` returns, as arrays or tensors."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.arrays import (
    all_finite,
    any_true,
    as_array,
    astype,
    clip,
    concatenate,
    is_numeric,
    is_tensor,
    like,
    map_leaves,
)
from rlkit.envs.adapters.infos import Reports, read_reports
from rlkit.envs.batch import BatchWrapper, EnvBatch, ResetOptions, Step
from rlkit.envs.bounds import flat_bounds
from rlkit.envs.spaces import Box, FlatSpace, NestedSpace, Space, flat_box
from rlkit.envs.values import (
    BadValue,
    Value,
    check_finite,
    read_flag,
    read_info,
    read_reward,
    shown,
    write_observation,
)
from rlkit.envs.wrappers.reward_reduction import RewardMetric, reduced
from rlkit.run.seeds import derive_generator
from rlkit.types import Array


class CheckedBatch(BatchWrapper):
    """This seeds a user's batch, clips its actions, and checks and copies what it returns."""

    def __init__(self, inner: EnvBatch, metric: RewardMetric) -> None:
        super().__init__(inner)
        self._metric, self._rows = metric, flat_box(inner.spec.observation_space)
        self._bounds = np.array(flat_bounds(inner.spec.action_space), np.float32)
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
        read = read_step(self._rows, n, step, self._metric)
        restarted = None if step.restarted is None else read_flags(step.restarted, n, "restarted")
        has_restarts = restarted is not None and any_true(restarted)
        return read._replace(restarted=restarted) if has_restarts else read


def flat_observations(space: FlatSpace, batch: Value, n: int) -> Array:
    """A new array (n, flat_dim) of n observations. It is a tensor if they are.

    They are one batch, as a vector env gives it, or an iterator, each of whose items is copied
    before the next is asked for.
    """
    is_lazy = hasattr(batch, "__next__")
    return _flat_each(space, batch, n) if is_lazy else check_finite(flat_rows(space, batch, n))


def _flat_each(space: FlatSpace, values: Iterable[Value], n: int) -> np.ndarray:
    flats: np.ndarray = np.empty((n, space.flat_dim), space.flat_dtype)
    for row, value in enumerate(values):
        write_observation(space, flats[row], value, row)
    return flats


def flat_rows(space: Space, batch: Value, n: int) -> Array:
    """The same for one batch, which is not checked for nan."""
    if isinstance(space, NestedSpace):
        parts = space.map_entries(lambda x, entry, _: flat_rows(x, entry, n), batch, "observations")
        model = next(filter(is_tensor, parts), parts[0])
        return concatenate([like(model, astype(part, space.flat_dtype)) for part in parts], 1)
    shape, is_box = (n, *space.shape), isinstance(space, spaces.Box)
    if is_tensor(batch):
        fits = space.flat_dtype is not np.uint8 or str(batch.dtype) == "torch.uint8"
        are_bits = isinstance(space, spaces.MultiBinary) and str(batch.dtype) == "torch.bool"
        if ((is_box and fits) or are_bits) and batch.shape == shape:
            return astype(batch.detach().reshape(n, -1), space.flat_dtype)
        return like(batch, flat_rows(space, as_array(batch), n))
    values = as_array(batch)
    if values.shape == shape and is_numeric(values):
        if (flats := space.flatten_regular(values.reshape(n, -1))) is not None:
            return flats
    elif is_numeric(values) or values.shape[:1] != (n,):
        raise BadValue(
            "observations",
            f"they have the shape {values.shape} and the dtype {values.dtype}, but {n} rows of "
            f"{space} need numbers of the shape {shape}",
        )
    return _flat_each(space, values, n)


def read_step(space: FlatSpace, n: int, given: Sequence[Any], metric: RewardMetric) -> Step:
    """Check and copy the five values of a step of n rows. A `metric` reduces each row's rewards."""
    return Step(flat_observations(space, given[0], n), *read_outcomes(n, given[1:5], metric))


def read_outcomes(
    n: int, given: Sequence[Any], metric: RewardMetric
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Reports]:
    """The same for the four values that follow the observations."""
    rewards, terminated, truncated, infos = given
    reports = read_reports(infos, n) if (infos := read_info(infos)) else {}
    if metric is not None:
        rewards, added = reduced(metric, _column(rewards, n, "rewards"))
        reports |= read_reports(added, n)
    flags = read_flags(terminated, n, "terminated"), read_flags(truncated, n, "truncated")
    return read_rewards(rewards, n), *flags, reports


def read_rewards(given: Array, n: int) -> np.ndarray:
    """A new array of floats, (n,)."""
    array = _column(given, n, "rewards")
    is_plain = array.size == n and is_numeric(array) and all_finite(array)
    return array.astype(float).ravel() if is_plain else _read_each(given, read_reward)


def read_flags(given: Array, n: int, name: str) -> np.ndarray:
    """A new array of bools, (n,)."""
    array = _column(given, n, f"{name} flags")
    kind = array.dtype.kind
    if array.size == n and (kind in "biu" or (kind == "f" and ((array == 0) | (array == 1)).all())):
        return array.astype(bool).ravel()
    return _read_each(given, partial(read_flag, name))


def _column(given: Array, n: int, what: str) -> np.ndarray:
    array = as_array(given)
    if array.shape[:1] != (n,):
        raise BadValue(
            what,
            f"they have the shape {array.shape} and the dtype {array.dtype}, but must be one "
            f"number for each of {n} rows",
        )
    return array


def _read_each(given: Array, read: Callable[[Any], float]) -> np.ndarray:
    """What `read` makes of each row's value, by the rules for a single env."""
    rows = []
    for row, value in enumerate(given if isinstance(given, list | tuple) else as_array(given)):
        try:
            rows.append(read(value))
        except BadValue as error:
            raise BadValue(error.what, error.cause, row) from None
    return np.array(rows)


def count_rows(batch: Value) -> int | None:
    """The length of a batch's first array. None if that is not an array."""
    while isinstance(batch, dict | tuple):
        batch = next(iter(batch.values() if isinstance(batch, dict) else batch), None)
    return len(batch) if getattr(batch, "ndim", 0) else None


def rows_of(batch: Value, rows: Any) -> Value:
    return map_leaves(lambda array: as_array(array)[rows], batch)
