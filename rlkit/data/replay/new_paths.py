"""Reading the paths that a buffer is given: what it accepts, and the arrays that it makes of them.

Shapes are written with N for the steps of all the paths, and P for the paths.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, groupby, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rlkit.arrays import all_finite, as_array, is_numeric, is_tensor
from rlkit.checks import InputError
from rlkit.data.paths import LAST_ROWS, SCORED, PathArrays, PathBatch
from rlkit.data.replay.frames import Member, check_stacks, checked_frames, newest_frames
from rlkit.data.replay.ring import missing_like
from rlkit.envs.spaces import FlatSpace
from rlkit.types import Columns, Path

_REAL_COLUMNS = ("actions", "rewards")
REQUIRED_COLUMNS = (*_REAL_COLUMNS, "terminals")
_REQUIRED_KEYS = ("observations", *REQUIRED_COLUMNS, "last_observation")
_RESERVED_KEYS = ("next_observations", "discounts", "weights", "indices", "before")
_NOT_COLUMNS = {
    *("observations", "timesteps", "team_timesteps", "env_infos", "agent_infos"),
    *("truncated", "env_index", "agent_id", SCORED, *LAST_ROWS.values()),
}
_ZERO = np.zeros(1, int)
_stream_name = "{} {}".format  # of an env's index and an agent's id


class NewPaths(NamedTuple):
    """Paths that have passed the checks. They share no memory with those that were given."""

    columns: Columns  # each numeric key that has a value for every step, (N, ...)
    observations: np.ndarray  # single frames, (N, frame_dim)
    last_observations: np.ndarray  # (P, frame_dim)
    lengths: np.ndarray  # (P,)
    first_timesteps: np.ndarray  # (P,)
    has_ended: np.ndarray  # whether the episode terminated or was truncated, (P,)
    streams: list[str]  # names the env and the agent of each path

    @staticmethod
    def join(parts: "Sequence[NewPaths]") -> "NewPaths":
        if len(parts) == 1:
            return parts[0]
        tables, *arrays, streams = zip(*parts, strict=True)
        if differing := [name for table in tables for name in table.keys() ^ tables[0].keys()]:
            raise InputError(f"only some of the paths have {differing[0]!r} at each step")
        columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        joined = columns, *map(np.concatenate, arrays), list(chain.from_iterable(streams))
        return NewPaths._make(joined)

    def layout(self) -> list[tuple[str, np.dtype, tuple[int, ...]]]:
        """The name, the dtype and one step's shape of each column."""
        return [(name, column.dtype, column.shape[1:]) for name, column in self.columns.items()]

    def next_observations(self) -> np.ndarray:
        """The frame that follows each step, (N, frame_dim)."""
        return _following(self.observations, self.last_observations, self.lengths)


def read_paths(
    paths: PathBatch, members: list[Member], frame_stack: int, action_space: FlatSpace | None
) -> NewPaths:
    """Check and copy at least one path, for a buffer whose frames consist of `members`."""
    arrays = paths.held_arrays
    groups = _joined_dicts(paths, action_space) if arrays is None else [arrays]
    return NewPaths.join([_checked(group, members, frame_stack, action_space) for group in groups])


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


def _stored_dtype(key: str, column: np.ndarray) -> DTypeLike:
    return np.float32 if column.dtype.kind == "f" or key in _REAL_COLUMNS else column.dtype


def _checked(
    arrays: PathArrays, members: list[Member], frame_stack: int, action_space: FlatSpace | None
) -> NewPaths:
    steps, stops, endings = arrays
    starts = np.concatenate([_ZERO, stops[:-1]])
    lengths = stops - starts
    if "timesteps" in steps:
        first_timesteps = as_array(steps["timesteps"])[starts].astype(int, copy=False)
    else:
        first_timesteps = np.zeros_like(lengths)

    obs, last = as_array(steps["observations"]), as_array(endings["last_observation"])
    size, shapes = members[-1].stop, (obs.shape[1:], last.shape[1:])
    if frame_stack > 1 and shapes == ((frame_stack * size,),) * 2:
        first_stacks = obs[starts[first_timesteps == 0]]
        check_stacks(obs, _following(obs, last, lengths), first_stacks, members, frame_stack)
        obs, last = (newest_frames(stacks, members, frame_stack) for stacks in (obs, last))
    elif shapes != ((size,), (size,)):
        raise InputError(
            f"a path needs flat observations of the shape (T, {size}), and a last_observation of "
            f"the shape ({size},), but this one has {obs[: lengths[0]].shape} and {shapes[1]}"
        )

    columns = _checked_columns(steps, action_space)
    terminals = columns["terminals"]
    terminated = terminals[stops - 1]
    if terminals.ndim != 1 or np.count_nonzero(terminals) != np.count_nonzero(terminated):
        # Sums and stacks would cross the ending, and a column would broadcast in `discounts`.
        raise InputError(
            "a path's terminals must have the shape (T,), and only the last may be true; "
            "give each episode as a path of its own"
        )
    agents = endings["agent_id"].tolist() if "agent_id" in endings else repeat("")
    return NewPaths(
        columns,
        checked_frames(obs, members),
        checked_frames(last, members),
        lengths,
        first_timesteps,
        np.logical_or(terminated, as_array(endings["truncated"])),
        list(map(_stream_name, endings["env_index"].tolist(), agents)),
    )


def _checked_columns(steps: Columns, space: FlatSpace | None) -> Columns:
    """Copies of the numeric columns, with real numbers as float32."""
    columns = {}
    for key in _column_keys(tuple(steps)):
        if not isinstance(steps[key], dict) and is_numeric(column := as_array(steps[key])):
            columns[key] = column.astype(_stored_dtype(key, column))
    for key in REQUIRED_COLUMNS:
        if key not in columns or not all_finite(columns[key]):
            raise InputError(f"a path's {key} must be finite numbers, one entry for each step")
    columns["actions"] = flat_actions(columns["actions"], space)
    columns["terminals"] = columns["terminals"].astype(bool, copy=False)
    check_discrete_actions(columns["actions"], space)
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


def check_discrete_actions(actions: np.ndarray, space: FlatSpace | None) -> None:
    """Refuse flat actions, (N, action_dim), whose discrete parts are neither one-hot nor bits."""
    for kind, columns in () if space is None else space.parts():
        if kind != "real":
            part = actions[:, columns]
            is_fraction = (part != part.astype(bool)).any()
            if is_fraction or (kind == "categorical" and (part.sum(1) != 1).any()):
                raise InputError(f"flat actions in {space} must be one-hot, or else 0 or 1 as bits")


def _following(rows: np.ndarray, last_rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    following = np.concatenate([rows[1:], last_rows[-1:]])
    following[lengths.cumsum() - 1] = last_rows
    return following


def find_columns(paths: PathBatch, keys: Iterable[str]) -> Columns:
    """An example of each of these keys that some path has with numbers for each step."""
    arrays, found = paths.held_arrays, {}
    for key in keys:
        for table in paths if arrays is None else [arrays.steps]:
            column = _per_step(table.get(key), len(table["observations"]))
            if column is not None and key not in _RESERVED_KEYS:
                found[key] = column.astype(_stored_dtype(key, column), copy=False)
                break
    return found


def with_missing_columns(paths: PathBatch, examples: Columns) -> PathBatch:
    """The paths with all the keys of `examples`. A path that lacks one gets it as nan."""

    def missing(table: Columns) -> Columns:
        n = len(table["rewards"])
        return {key: missing_like(like, n) for key, like in examples.items() if key not in table}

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
