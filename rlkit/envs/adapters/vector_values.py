"""Reading and checking the batched values of a vector env, whether NumPy's or torch's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.arrays import (
    all_finite,
    as_array,
    astype,
    concatenate,
    is_numeric,
    is_tensor,
    like,
    map_leaves,
)
from rlkit.envs.spaces import FlatSpace, NestedSpace, Space
from rlkit.envs.values import BadValue, Value, check_finite, read_flag, read_reward
from rlkit.types import Array


def flat_observations(space: FlatSpace, batch: Value, n: int) -> Array:
    """A new array (n, flat_dim) of a batch of n observations. It is a tensor if they are."""
    return check_finite(_flat_rows(space, batch, n))


def _flat_rows(space: Space, batch: Value, n: int) -> Array:
    if isinstance(space, NestedSpace):
        parts = list(_flat_members(space, batch, n))
        model = next(filter(is_tensor, parts), parts[0])
        return concatenate([like(model, astype(part, space.flat_dtype)) for part in parts], 1)
    shape, is_box = (n, *space.shape), isinstance(space, spaces.Box)
    if is_tensor(batch):
        fits = space.flat_dtype is not np.uint8 or str(batch.dtype) == "torch.uint8"
        if is_box and fits and batch.shape == shape:
            return astype(batch.detach().reshape(n, -1), space.flat_dtype)
        return like(batch, _flat_rows(space, as_array(batch), n))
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
    flats = np.empty((n, space.flat_dim), space.flat_dtype)
    for row, value in enumerate(values):
        try:
            space.write_flat(flats[row], value)
        except ValueError as error:
            raise BadValue("observation", str(error), row) from None
    return flats


def _flat_members(space: NestedSpace, batch: Value, n: int) -> Iterator[Array]:
    for key, member, _ in space.members:
        if member.flat_dim:  # text has no columns
            try:
                entry = batch[key]
            except (LookupError, TypeError):
                raise BadValue("observations", f"entry {key!r} is missing") from None
            try:
                yield _flat_rows(member, entry, n)
            except BadValue as error:
                raise BadValue(error.what, f"in entry {key!r}, {error.cause}", error.row) from None


def batched_actions(space: FlatSpace, flats: Array) -> Value:
    """What a vector env is given for flat actions (n, flat_dim), within the bounds."""
    if not isinstance(space, NestedSpace):
        return space.to_values(flats, clip=True)
    entries = {key: batched_actions(member, flats[:, at]) for key, member, at in space.members}
    return entries if isinstance(space, spaces.Dict) else tuple(entries.values())


def read_rewards(given: Array, n: int, are_vectors: bool = False) -> np.ndarray:
    """A new array of floats: (n,), or with `are_vectors` (n, ...)."""
    array = _column(given, n, "rewards")
    if are_vectors and is_numeric(array):
        return array.astype(float)
    if array.size == n and is_numeric(array) and all_finite(array):
        return array.astype(float).ravel()
    return _read_each(given, read_reward)


def read_flags(given: Array, n: int, name: str) -> np.ndarray:
    """A new array of bools, (n,)."""
    array = _column(given, n, f"{name} flags")
    kind = array.dtype.kind
    is_whole = kind in "biu" or (kind == "f" and ((array == 0) | (array == 1)).all())
    if array.size == n and is_whole:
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
