"""Between a vector env's batched values and the sampler's flat rows."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.arrays import as_array, is_numeric, is_tensor
from rlkit.checks import InputError
from rlkit.envs.adapters.infos import copy_info
from rlkit.envs.values import BadValue

_FINAL = ("final_obs", "final_info")


def _members(space: Any) -> list[tuple[Any, Any, slice]]:
    """The key, the space and the flat columns of each member of a Dict or a Tuple."""
    members, start = [], 0
    pairs: Any = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    for key, member in pairs:
        members.append((key, member, slice(start, start := start + member.flat_dim)))
    return members


class BadRow(InputError):
    """One row of a batch does not fit its space."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


def write_rows(space: Any, flats: np.ndarray, batch: Any) -> None:
    """Write a batch of n observations into `flats`, (n, flat_dim)."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, member, columns in _members(space):
            if not member.flat_dim:  # text
                continue
            try:
                entry = batch[key]
            except (LookupError, TypeError):
                raise InputError(f"entry {key!r} is missing") from None
            try:
                write_rows(member, flats[:, columns], entry)
            except InputError as error:
                error.args = (f"in entry {key!r}, {error}",)
                raise
        return
    values = as_array(batch)
    is_regular = values.shape == (len(flats), *space.shape) and is_numeric(values)
    if not is_regular and (is_numeric(values) or values.shape[:1] != (len(flats),)):
        raise InputError(
            f"they have the shape {values.shape} and the dtype {values.dtype}, but {len(flats)} "
            f"rows of {space} need numbers of the shape {(len(flats), *space.shape)}"
        )
    may_not_fit = space.flat_dtype is np.uint8 and values.dtype != np.uint8
    if is_regular and isinstance(space, spaces.Box) and not may_not_fit:
        flats[:] = values.reshape(flats.shape)
        return
    for row, value in enumerate(values):
        try:
            space.write_flat(flats[row], value)
        except InputError as error:
            raise BadRow(row, str(error)) from None


def read_rows(given: Any, read: Callable[[Any], Any], describe: Callable[[int], str]) -> list[Any]:
    """What `read` makes of each row's value, by the rules for a single env."""
    rows = []
    for row, value in enumerate(given if isinstance(given, list | tuple) else as_array(given)):
        try:
            rows.append(read(value))
        except BadValue as error:
            raise error.located(describe(row)) from None
    return rows


def batched_actions(space: Any, flats: np.ndarray) -> Any:
    """What a vector env is given for flat actions (n, flat_dim), within the bounds."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return space.to_values(flats, clip=True)
    entries = {key: batched_actions(member, flats[:, at]) for key, member, at in _members(space)}
    return entries if isinstance(space, spaces.Dict) else tuple(entries.values())


def _first_array(batch: Any) -> Any:
    if isinstance(batch, dict | tuple):
        return _first_array(next(iter(batch.values() if isinstance(batch, dict) else batch), None))
    return batch


def _map_arrays(function: Callable[[Any], Any], batch: Any) -> Any:
    """The batch of a Dict or a Tuple space has an array for each member."""
    if isinstance(batch, dict):
        return {key: _map_arrays(function, entry) for key, entry in batch.items()}
    if isinstance(batch, tuple):
        return tuple(_map_arrays(function, entry) for entry in batch)
    return function(batch)


def count_rows(batch: Any) -> int | None:
    return len(array) if getattr(array := _first_array(batch), "ndim", 0) else None


def rows_of(batch: Any, rows: Any) -> Any:
    return _map_arrays(lambda array: as_array(array)[rows], batch)


def device_of(batch: Any) -> Any:
    """The device of a batch of torch tensors; None for NumPy's arrays."""
    return array.device if hasattr(array := _first_array(batch), "detach") else None


def as_tensors(batch: Any, device: Any) -> Any:
    return _map_arrays(partial(sys.modules["torch"].as_tensor, device=device), batch)


def infos_by_row(infos: dict[Any, Any], n: int) -> list[dict[Any, Any]]:
    """A dict for each row, as a single env gives it. `_key` says which rows have `key`."""
    rows: list[dict[Any, Any]] = [{} for _ in range(n)]
    for key, value in infos.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        if is_mask or key in _FINAL:
            continue
        mask = infos.get(f"_{key}")
        column = _by_row(value, n)
        for row in range(n) if mask is None else np.flatnonzero(as_array(mask)).tolist():
            rows[row][key] = column[row]
    return rows


def _by_row(value: Any, n: int) -> Any:
    """Copies, as an env may write into the same arrays at its next step."""
    if isinstance(value, dict):
        return infos_by_row(value, n)
    if is_tensor(value):
        value = as_array(value)
    if isinstance(value, np.ndarray) and value.shape[:1] == (n,) and value.dtype != object:
        return value.copy()
    is_batched = isinstance(value, list | tuple) or np.ndim(value) > 0
    items = value if is_batched and len(value) == n else [value] * n
    return list(copy_info(dict(enumerate(items))).values())


def final_infos(infos: dict[Any, Any], n: int) -> list[dict[Any, Any]] | None:
    """Under same-step autoreset, the infos of the episodes that ended; None if there are none."""
    final = infos.get("final_info")
    return None if final is None else [info or {} for info in _by_row(final, n)]
