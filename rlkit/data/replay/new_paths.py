"""Reading the paths that a buffer is given: what it accepts, and the arrays that it makes of them.

Shapes are written with N for the steps of all the paths, and P for the paths.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rlkit.arrays import as_array, astype, concatenate, is_numeric, is_tensor, library_of, like
from rlkit.checks import InputError
from rlkit.data.paths import LAST_ROWS, SCORED, PathArrays, PathBatch
from rlkit.data.replay.frames import Member, check_stacks, checked_frames, newest_frames
from rlkit.data.replay.placement import (
    Checks,
    Device,
    cast,
    converted,
    dtype_of,
    placed,
    zeros_like_rows,
)
from rlkit.data.replay.ring import missing_like
from rlkit.data.replay.streams import streams_of
from rlkit.envs.spaces import FlatSpace
from rlkit.types import Array, Columns, Path

_REAL_COLUMNS = ("actions", "rewards")
REQUIRED_COLUMNS = (*_REAL_COLUMNS, "terminals")
_REQUIRED_KEYS = ("observations", *REQUIRED_COLUMNS, "last_observation")
_RESERVED_KEYS = ("next_observations", "discounts", "weights", "indices", "before")
_NOT_COLUMNS = {
    *("observations", "timesteps", "team_timesteps", "env_infos", "agent_infos"),
    *("truncated", "has_last_observation", "env_index", "agent_id", SCORED, *LAST_ROWS.values()),
}
_ZERO = np.zeros(1, int)


class NewPaths(NamedTuple):
    """Paths that have passed the checks. They share no memory with those that were given.

    The first three are where the buffer is, and the others are NumPy's.
    """

    columns: Columns  # each numeric key that has a value for every step, (N, ...)
    observations: Array  # single frames, (N, frame_dim)
    last_observations: Array  # (P, frame_dim)
    lengths: np.ndarray  # (P,)
    first_timesteps: np.ndarray  # (P,)
    has_ended: np.ndarray  # whether the episode terminated or was truncated, (P,)
    drops_last_step: np.ndarray  # whether it timed out, and what came next is unknown, (P,)
    streams: np.ndarray  # tells the env and the agent of each path, (P,)

    @staticmethod
    def join(parts: "Sequence[NewPaths]") -> "NewPaths":
        if len(parts) == 1:
            return parts[0]
        tables, *arrays = zip(*parts, strict=True)
        if differing := [name for table in tables for name in table.keys() ^ tables[0].keys()]:
            raise InputError(f"only some of the paths have {differing[0]!r} at each step")
        columns = {name: concatenate([table[name] for table in tables]) for name in tables[0]}
        return NewPaths(columns, *map(concatenate, arrays))

    def layout(self) -> list[tuple[str, Any, tuple[int, ...]]]:
        """The name, the dtype and one step's shape of each column."""
        return [(name, column.dtype, column.shape[1:]) for name, column in self.columns.items()]

    def next_observations(self) -> Array:
        """The frame that follows each step, (N, frame_dim)."""
        return _following(self.observations, self.last_observations, self.lengths.cumsum() - 1)


def read_paths(
    paths: PathBatch, members: list[Member], stack: int, space: FlatSpace | None, device: Device
) -> NewPaths:
    """Check and copy at least one path, for a buffer on `device` with actions in `space`, and with
    stacks of so many frames that consist of `members`."""
    arrays = paths.held_arrays
    groups = _joined_dicts(paths, space) if arrays is None else [arrays]
    return NewPaths.join([_checked(group, members, stack, space, device) for group in groups])


def _joined_dicts(paths: Iterable[Path], action_space: FlatSpace | None) -> list[PathArrays]:
    """Join each run of paths that have the same keys and shapes. Usually all of them do."""
    groups = []
    pairs = [(_arrays_of(path, action_space), path) for path in paths]
    for _, run in groupby(pairs, lambda pair: {k: v.shape[1:] for k, v in pair[0].items()}):
        tables, dicts = zip(*run, strict=True)
        steps = {key: np.concatenate([table[key] for table in tables]) for key in tables[0]}
        endings = {
            "last_observation": steps.pop("last_observation"),
            "truncated": np.array([bool(path.get("truncated")) for path in dicts]),
            "env_index": np.array([str(path.get("env_index", 0)) for path in dicts]),
            "agent_id": np.array([str(path.get("agent_id", "")) for path in dicts]),
        }
        if not all(has_last := [path.get("has_last_observation", True) for path in dicts]):
            endings["has_last_observation"] = np.array(has_last, bool)
        stops = np.array([len(table["observations"]) for table in tables]).cumsum()
        groups.append(PathArrays(steps, stops, endings))
    return groups


def _arrays_of(path: Path, action_space: FlatSpace | None) -> dict[str, np.ndarray]:
    """A path dict's last observation as one row, and its numeric entries with a row per step."""
    for key in _REQUIRED_KEYS:
        if key not in path:
            raise InputError(f"a path needs {key!r}")
    if not (n := len(path["observations"])):
        raise InputError("a path needs flat observations for at least one step")
    arrays = {
        "observations": as_array(path["observations"]),
        "last_observation": as_array(path["last_observation"])[None],
    }
    if "timesteps" in path:
        arrays["timesteps"] = as_array(path["timesteps"])[:1].repeat(n)  # only the first is read
    for key in _column_keys(tuple(path)):
        value = flat_actions(path[key], action_space) if key == "actions" else path[key]
        if (column := _per_step(value, n)) is not None:
            arrays[key] = column
    return arrays


def _per_step(value: Any, n: int) -> np.ndarray | None:
    """The value as an array, if it has numbers for each of n steps."""
    if not (isinstance(value, np.ndarray | list) or is_tensor(value)):
        return None
    array = as_array(value)
    return array if array.shape[:1] == (n,) and is_numeric(array) else None


@lru_cache(maxsize=64)
def _column_keys(keys: tuple[str, ...]) -> list[str]:
    """The keys of a path that are stored, provided that they have numbers for each step."""
    for key in keys:
        if key in _RESERVED_KEYS or key.startswith("frames "):
            raise InputError(f"the buffer uses the name {key!r} itself; rename that path key")
    return [key for key in keys if key not in _NOT_COLUMNS]


def _stored_dtype(key: str, dtype: np.dtype) -> DTypeLike:
    return np.float32 if dtype.kind == "f" or key in _REAL_COLUMNS else dtype


def _checked(
    arrays: PathArrays, members: list[Member], stack: int, space: FlatSpace | None, device: Device
) -> NewPaths:
    """Check paths of one layout. Tensors are read once."""
    (steps, stops, endings), checks = arrays, Checks()
    starts = np.concatenate([_ZERO, stops[:-1]])
    lengths, lacks_last = stops - starts, np.zeros(len(stops), bool)
    if "has_last_observation" in endings:
        lacks_last = as_array(endings["has_last_observation"]) == 0
    firsts, lasts, is_unknown = placed(device, starts, stops - 1, lacks_last)
    xp = library_of(firsts)
    if "timesteps" in steps:
        first_timesteps = cast(converted(device, steps["timesteps"])[firsts], int)
    else:
        first_timesteps = xp.zeros_like(firsts)

    obs = converted(device, steps["observations"])
    last = converted(device, endings["last_observation"])
    size, shapes = members[-1].stop, (obs.shape[1:], last.shape[1:])
    if stack > 1 and shapes == ((stack * size,),) * 2:
        is_first, precedes_unknown = (zeros_like_rows(is_unknown, len(obs)) for _ in range(2))
        is_first[firsts], precedes_unknown[lasts] = first_timesteps == 0, is_unknown
        check_stacks(obs, _following(obs, last, lasts), is_first, precedes_unknown, members, checks)
        obs, last = (newest_frames(stacks, members, stack) for stacks in (obs, last))
    elif shapes != ((size,), (size,)):
        raise InputError(
            f"a path needs flat observations of the shape (T, {size}), and a last_observation of "
            f"the shape ({size},), but this one has {tuple(obs[: lengths[0]].shape)} and "
            f"{tuple(shapes[1])}"
        )

    columns = _checked_columns(steps, space, device, checks)
    terminals = columns["terminals"]
    terminated = terminals[lasts]
    # Otherwise sums and stacks would cross the ending, or a column would broadcast in `discounts`.
    checks.require(
        terminals.ndim == 1 and xp.count_nonzero(terminals) == xp.count_nonzero(terminated),
        "a path's terminals must have the shape (T,), and only the last may be true; "
        "give each episode as a path of its own",
    )
    obs, last = checked_frames(obs, members, checks), checked_frames(last, members, checks)
    first_timesteps, terminated = checks.finish(first_timesteps, terminated)
    has_ended = np.logical_or(terminated, as_array(endings["truncated"]))
    drops, streams = lacks_last & (has_ended > terminated), streams_of(endings)
    return NewPaths(columns, obs, last, lengths, first_timesteps, has_ended, drops, streams)


def _checked_columns(
    steps: Columns, space: FlatSpace | None, device: Device, checks: Checks
) -> Columns:
    """Copies of the numeric columns, with real numbers as float32."""
    columns, message = {}, "a path's {} must be finite numbers, one entry for each step"
    for key in _column_keys(tuple(steps)):
        if isinstance(steps[key], dict):
            continue
        if (given := dtype_of(column := converted(device, steps[key]))).kind in "biuf":
            columns[key] = astype(column, dtype := _stored_dtype(key, given))
            if device and dtype in (np.uint16, np.uint32, np.uint64):
                raise InputError(f"torch cannot store {key!r} as {dtype}; make it int64")
            if given.kind == "f" and key in REQUIRED_COLUMNS:
                checks.require_finite(columns[key], message, key)
    for key in REQUIRED_COLUMNS:
        if key not in columns:
            raise InputError(message.format(key))
    actions = columns["actions"]
    if actions.ndim == 1 or (space is not None and actions.shape[1:] != (space.flat_dim,)):
        checks.finish()  # before the host makes them flat
        columns["actions"] = like(actions, flat_actions(actions, space))
    columns["terminals"] = cast(columns["terminals"], bool)
    check_discrete_actions(columns["actions"], space, checks)
    return columns


def flat_actions(actions: Any, space: FlatSpace | None) -> np.ndarray:
    """(N, action_dim), from actions that are flat already or in the env's own form."""
    try:
        array = as_array(actions)
        if space is not None and (array.shape[1:] != (space.flat_dim,) or not is_numeric(array)):
            return space.flatten_n(actions).astype(np.float32, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"a path's actions are not flat, nor the env's: {error}") from None
    if array.ndim == 1:
        raise InputError("a loaded buffer knows no env, so give it flat actions (T, size)")
    return array


def check_discrete_actions(actions: Array, space: FlatSpace | None, checks: Checks) -> None:
    """Refuse flat actions, (N, action_dim), whose discrete parts are neither one-hot nor bits."""
    message = "flat actions in {} must be one-hot, or else 0 or 1 as bits"
    for kind, columns in () if space is None else space.parts():
        if kind != "real":
            part = actions[:, columns]
            checks.require(part == cast(part, bool), message, space)
            checks.require(kind != "categorical" or part.sum(1) == 1, message, space)


def _following(rows: Array, last_rows: Array, lasts: Array) -> Array:
    """The row after each. `last_rows` come after those with the numbers `lasts`."""
    following = concatenate([rows[1:], last_rows[-1:]])
    following[lasts] = cast(last_rows, dtype_of(following))
    return following


def find_columns(paths: PathBatch, keys: Iterable[str]) -> Columns:
    """An example of each of these keys that some path has with numbers for each step."""
    arrays, found = paths.held_arrays, {}
    for key in keys:
        for table in paths if arrays is None else [arrays.steps]:
            column = _per_step(table.get(key), len(table["observations"]))
            if column is not None and key not in _RESERVED_KEYS:
                found[key] = column.astype(_stored_dtype(key, column.dtype), copy=False)
                break
    return found


def with_missing_columns(paths: PathBatch, examples: Columns) -> PathBatch:
    """The paths with all the keys of `examples`. A path that lacks one gets it as nan."""

    def missing(table: Columns) -> Columns:
        n = len(table["rewards"])
        return {key: missing_like(rows, n) for key, rows in examples.items() if key not in table}

    if not (examples and paths):
        return paths
    if (arrays := paths.held_arrays) is None:
        return PathBatch(missing(path) | path for path in paths)
    return paths.with_steps(**missing(arrays.steps))


def env_infos_of(paths: PathBatch) -> Columns:
    """The env's infos at each step, (N, ...). An entry is nan in the steps that lack it."""
    if paths.held_arrays is None:
        paths = PathBatch({"env_infos": {}} | path for path in paths)
    return paths.steps.get("env_infos", {})
