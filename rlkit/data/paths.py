"""`PathBatch`: the experience of one batch, as arrays and as path dicts."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise, repeat
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from rlkit.arrays import arange_like, as_array, concatenate, like, map_leaves, on_host, repeated
from rlkit.checks import InputError
from rlkit.data.lazy_list import LazyList
from rlkit.envs.adapters.infos import concatenate_columns
from rlkit.types import Array, Columns, Path, PlainData

# For each key that has a row before every step, the key of the row that follows the last step.
LAST_ROWS = {"states": "last_state", "observations": "last_observation"}
_PER_STEP = ("actions", "rewards", "terminals", "timesteps", "old_log_prob")
_OPTIONAL = ("old_log_prob", "env_infos")  # a path that lacks one gets nan beside the others
_DEFAULTS = {"truncated": False, "env_index": 0, "path_id": -1}  # for paths that a user has made
# A dict's copy of its actions and their `old_log_prob`, which shows when only the actions change.
SCORED = "scored_actions"
# From its high bits to its low ones, a `path_id` tells the sampler, its batch, and the path there.
SAMPLER_SHIFT, BATCH_SHIFT = 50, 22


class PathArrays(NamedTuple):
    """P paths as arrays. `endings` has the keys of a path that hold one value, with P rows."""

    steps: Columns
    stops: np.ndarray
    endings: Columns


class Watch(Protocol):
    """What a batch needs of the `EditWatch` in edits.py."""

    def note_paths(self, paths: "PathBatch") -> None: ...


class PathBatch(LazyList, PlainData):
    """The paths of a batch. It is also a list of path dicts, which are made on first use.

    With N steps in P paths, it has these arrays. They are tensors if the env returns tensors.

    steps: a read-only dict of arrays with N rows, in the order of the paths and under their keys.
    lengths, terminated, truncated, env_indices: (P,).
    last_observations: (P, obs_dim).

    Once the dicts exist, each of these is joined from them when it is read, so it shows any edit.
    """

    watch: Watch | None = None  # once tensors have been made from this very batch
    _watched_source: "PathBatch | None" = None  # a watched batch whose arrays this one shares
    _parts: Sequence["PathBatch"] = ()  # the batches whose dicts a shared join will have
    # These three hold the batch for as long as there are no dicts.
    _steps: Columns
    _stops: np.ndarray
    _endings: dict[str, Array]  # the keys of a path that have one value, with a row for each path

    @classmethod
    def from_paths(cls, paths: Iterable[Path]) -> "PathBatch":
        """A batch that holds these very dicts. A `PathBatch` is returned as it is."""
        if isinstance(paths, PathBatch):
            return paths
        if isinstance(paths, Mapping) or not isinstance(paths, Iterable):
            raise InputError(f"expected a list of paths, not a {type(paths).__name__}")
        return cls(paths)

    @classmethod
    def from_arrays(cls, steps: Columns, lengths: np.ndarray, endings: dict[str, Array]) -> Self:
        """A batch of `steps`, (N, ...), in paths of these `lengths`, (P,).

        `endings` has a row for each path under `truncated`, `last_observation` and `env_index`.
        """
        return cls.from_held(PathArrays(steps, lengths.cumsum(), endings))

    @classmethod
    def from_held(cls, arrays: PathArrays) -> Self:
        """Make a batch that holds these arrays, without copying them."""
        batch = cls()
        batch._steps, batch._stops, batch._endings = arrays
        batch._hold_places(len(arrays.stops))
        return batch

    @classmethod
    def join(cls, batches: Sequence["PathBatch"]) -> "PathBatch":
        """The paths of all the batches. Unlike `+`, this makes no dicts where there are none."""
        batches = [batch for batch in batches if batch]
        if len(batches) == 1:
            return batches[0]
        if not batches or any(
            batch._has_dicts or batch._endings.keys() != batches[0]._endings.keys()
            for batch in batches
        ):
            return cls(path for batch in batches for path in batch)
        sizes = [batch.n_steps for batch in batches]
        return cls.from_arrays(
            concatenate_columns([batch._steps for batch in batches], sizes),
            np.concatenate([batch._host_lengths() for batch in batches]),
            map_leaves(lambda *parts: concatenate(parts), *[batch._endings for batch in batches]),
        )

    @classmethod
    def join_shared(cls, batches: Sequence["PathBatch"]) -> "PathBatch":
        """Like `join`, but a dict that is made later is also the one that its batch has."""
        joined = cls.join(batches)
        if not (joined._has_dicts or any(joined is batch for batch in batches)):
            joined._parts = batches
        return joined

    @property
    def steps(self) -> Mapping[str, Any]:
        return _JoinedSteps(list(self)) if self._has_dicts else _ReadOnlySteps(self._steps)

    @property
    def held_arrays(self) -> PathArrays | None:
        """The batch's own arrays, which must not be written to. None once it consists of dicts."""
        return None if self._has_dicts else PathArrays(self._steps, self._stops, self._endings)

    @property
    def n_steps(self) -> int:
        """N, the number of steps in all the paths."""
        return int(self.stops[-1]) if self else 0

    @property
    def lengths(self) -> Array:
        return self._like_steps(self._host_lengths())

    @property
    def stops(self) -> np.ndarray:
        """Where each path ends in `steps`, as the stop of a slice, (P,). This is always NumPy's."""
        return np.array(list(map(_length, self)), int).cumsum() if self._has_dicts else self._stops

    @property
    def path_index(self) -> Array:
        """The number of each step's path, (N,)."""
        numbers = (
            np.arange(len(self)) if self._has_dicts else arange_like(self._example(), len(self))
        )
        return repeated(numbers, self._host_lengths())

    @property
    def terminated(self) -> Array:
        return self.steps["terminals"][self.stops - 1] != 0 if self else np.zeros(0, bool)

    @property
    def truncated(self) -> Array:
        return self._ending("truncated") != 0

    @property
    def env_indices(self) -> Array:
        return self._ending("env_index")

    @property
    def path_ids(self) -> np.ndarray:
        """The number that a sampler gave each path, or -1, (P,). This is always NumPy's."""
        if self._has_dicts:
            return self._ending("path_id")
        return self._endings["path_id"] if "path_id" in self._endings else np.full(len(self), -1)

    @property
    def last_observations(self) -> Array:
        return self.last_rows("observations")

    def last_rows(self, key: str) -> Array:
        """The `observations` or the `states` that follow each path's last step, (P, dim)."""
        return self._ending(LAST_ROWS[key])

    def next_rows(self, key: str) -> Array:
        """The `observations` or the `states` that follow each step, (N, dim)."""
        rows = self.steps[key]
        following = concatenate([rows[1:], rows[:1]])
        following[self.stops - 1] = self.last_rows(key)
        return following

    def add_steps(self, **columns: Array) -> None:
        """Give every path its part of each array (N, ...), under that keyword."""
        n_steps = self.n_steps
        columns = {k: map_leaves(partial(_own_column, k, n_steps), v) for k, v in columns.items()}
        if self.watch or self._parts or ("actions" in columns and "old_log_prob" in self.steps):
            self._make_dicts()  # only they show which paths an edit has changed
        if not self._has_dicts:
            self._steps = self._steps | map_leaves(self._like_steps, columns)
            return
        columns = map_leaves(on_host, columns)
        if "old_log_prob" in columns:
            columns |= _scored(ChainMap(columns, self.steps))  # type: ignore[arg-type]
        for path, part in zip(self, _cut(columns, _slices(self.stops)), strict=True):
            path.update(part)

    def number_paths(self, first_id: int) -> None:
        """Give the paths consecutive numbers, as their `path_id`."""
        if self._has_dicts:
            for path_id, path in enumerate(self, first_id):
                path["path_id"] = path_id
        else:
            self._endings["path_id"] = np.arange(first_id, first_id + len(self))

    def with_steps(self, **columns: Array | None) -> "PathBatch":
        """Another batch, with these arrays (N, ...) added, and without the keys that are None.

        It shares the other arrays with this one.
        """

        def kept(entries: Columns) -> Columns:
            return {key: value for key, value in entries.items() if key not in dropped}

        dropped = {key for key, new in columns.items() if new is None}
        dropped |= {SCORED} if "old_log_prob" in dropped else set()
        if not self._has_dicts:
            batch = self.from_held(PathArrays(kept(self._steps), self._stops, self._endings))
        else:
            batch = type(self)(map(kept, self))
        batch.add_steps(**{key: new for key, new in columns.items() if new is not None})
        return self._sharing(batch)

    def split(self, counts: Iterable[int]) -> list["PathBatch"]:
        """Consecutive batches with so many paths each. They share their arrays with this one."""
        parts = _slices(np.cumsum(list(counts), dtype=int))
        if self._has_dicts:
            return [PathBatch(self[part]) for part in parts]
        edges = np.append(0, self.stops)
        steps = _cut(self._steps, [slice(edges[part.start], edges[part.stop]) for part in parts])
        lengths = np.split(self._host_lengths(), [part.stop for part in parts])[:-1]
        batches = map(self.from_arrays, steps, lengths, _cut(self._endings, parts))
        return list(map(self._sharing, batches))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"watch": None, "_watched_source": None, "_parts": ()}

    def to_plain_data(self) -> dict[str, Any]:
        return {"paths": list(self)}

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        return cls(plain["paths"])

    def _sharing(self, batch: "PathBatch") -> "PathBatch":
        batch._watched_source = self if self.watch else self._watched_source
        return batch

    def _host_lengths(self) -> np.ndarray:
        lengths = (stops := self.stops).copy()
        lengths[1:] -= stops[:-1]
        return lengths

    def _example(self) -> Array:
        """One of the arrays, whose kind and device the others have too."""
        return self._steps["observations" if "observations" in self._steps else "rewards"]

    def _like_steps(self, array: Array) -> Array:
        return array if self._has_dicts else like(self._example(), array)

    def _ending(self, key: str) -> Array:
        if not self._has_dicts and key in self._endings:
            return _read_only(self._like_steps(self._endings[key]))
        values = [path.get(key, _DEFAULTS.get(key)) for path in self]
        if any(value is None for value in values):
            raise InputError(f"a path needs {key!r}")
        return as_array(values)

    def _make_dicts(self) -> None:
        """Let a watch see the steps before anybody can edit them."""
        if not self._has_dicts:
            super()._make_dicts()
            if self.watch:
                self.watch.note_paths(self)
            if self._watched_source:
                self._watched_source._make_dicts()

    def _cut(self) -> list[Path]:
        paths = [path for part in self._parts for path in part] or self._views()
        del self._steps, self._stops, self._endings
        return paths

    def _views(self) -> list[Path]:
        is_on_host = isinstance(self._example(), np.ndarray)
        steps = self._steps if is_on_host else map_leaves(on_host, self._steps)
        paths = _cut(steps | _scored(steps), _slices(self._stops))
        for key, column in self._endings.items():
            values = on_host(column) if column.ndim > 1 else column.tolist()
            for path, value in zip(paths, values, strict=True):
                path[key] = value
        return paths


def _length(path: Path) -> int:
    for key in ("observations", "rewards", "states"):
        if key in path:
            return len(path[key])
    raise InputError("a path needs 'observations'")


def _scored(steps: Mapping[str, Any]) -> Columns:
    """The column `SCORED`, (N, action_dim + 1), if the steps have both of its parts."""
    if "old_log_prob" not in steps or "actions" not in steps:
        return {}
    n = len(steps["actions"])
    parts = [as_array(steps[key]).reshape(n, -1) for key in ("actions", "old_log_prob")]
    return {SCORED: np.concatenate(parts, 1, dtype=np.float32)}


def _without_stale_rows(log_prob: Array, path: Path) -> Array:
    """A path's `old_log_prob`, with nan for each action that has changed while that has not."""
    if SCORED not in path or "actions" not in path:
        return log_prob
    then, (now,) = as_array(path[SCORED]).astype(np.float32), _scored(path).values()
    if now[:, -1].tobytes() != then[:, -1].tobytes() or now.tobytes() == then.tobytes():
        return log_prob
    is_stale = now.shape != then.shape or (now[:, :-1] != then[:, :-1]).any(1)
    return np.where(is_stale, np.float32(np.nan), as_array(log_prob))


def _own_column(key: str, n_steps: int, column: Array) -> Array:
    """Check a new column. One that was read from `steps` is copied, as a path may be edited."""
    if not hasattr(column, "shape"):
        column = as_array(column)
    if column.shape[:1] != (n_steps,):
        raise InputError(
            f"{key!r} needs a row for each of {n_steps} steps, not the shape {tuple(column.shape)}"
        )
    is_read_only = isinstance(column, np.ndarray) and not column.flags.writeable
    return column.copy() if is_read_only else column


def _slices(stops: np.ndarray) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise([0, *stops.tolist()])]


def _cut(columns: Columns, slices: list[slice]) -> list[Columns]:
    """A dict of views for each slice."""
    if len(slices) == 1:  # as in each batch of an off-policy algorithm with one env
        (only,) = slices
        return [
            {k: _cut(v, slices)[0] if isinstance(v, dict) else v[only] for k, v in columns.items()}
        ]
    views = [
        _cut(column, slices) if isinstance(column, dict) else map(column.__getitem__, slices)
        for column in columns.values()
    ]
    rows = zip(*views, strict=True) if views else repeat((), len(slices))
    return list(map(dict, map(zip, repeat(tuple(columns)), rows)))


def _read_only(array: Array) -> Array:
    if isinstance(array, np.ndarray):  # a tensor has no such flag
        array = array.view()
        array.setflags(write=False)
    return array


class _ReadOnlySteps(Mapping[str, Any]):
    """The steps of a batch that is held as arrays."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    def __getitem__(self, key: str) -> Any:
        column = self._columns[key]
        return map_leaves(_read_only, column) if type(column) is dict else _read_only(column)

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


class _JoinedSteps(Mapping[str, Any]):
    """The steps of path dicts: each key that has a row for every step, joined when it is read."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths, self._lengths = paths, list(map(_length, paths))
        self._joined: Columns = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._joined:
            self._joined[key] = map_leaves(_read_only, self._join(key))
        return self._joined[key]

    def _join(self, key: str) -> Any:
        if key in (*LAST_ROWS.values(), SCORED, *_DEFAULTS):
            raise KeyError(key)
        parts = [
            _per_step(path.get(key), n) for path, n in zip(self._paths, self._lengths, strict=True)
        ]
        pieces = [{} if part is None else {key: part} for part in parts]
        if key in _PER_STEP and not all(pieces):
            for path, piece, n in zip(self._paths, pieces, self._lengths, strict=True):
                if key in path and not piece:
                    raise InputError(f"a path of {n} steps needs {n} rows of {key!r}")
        is_complete = all(pieces) or key in _OPTIONAL
        if key == "old_log_prob":
            pairs = zip(self._paths, pieces, strict=True)
            pieces = [
                piece and {key: _without_stale_rows(piece[key], path)} for path, piece in pairs
            ]
        if not (any(pieces) and is_complete):
            raise KeyError(key)
        return concatenate_columns(pieces, self._lengths)[key]

    def __iter__(self) -> Iterator[str]:
        for key in dict.fromkeys([*(self._paths[0] if self._paths else ()), *_OPTIONAL]):
            with suppress(KeyError):
                self[key]
            if key in self._joined:
                yield key

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _per_step(value: Any, n: int) -> Any:
    """A path's value as an array with n rows, or as a dict of those. None if it is neither."""
    if isinstance(value, np.ndarray):
        return value if value.ndim and len(value) == n else None
    if isinstance(value, dict):
        columns = {key: _per_step(entry, n) for key, entry in value.items()}
        return {key: column for key, column in columns.items() if column is not None}
    if not (isinstance(value, list | tuple) or getattr(value, "shape", None)) or len(value) != n:
        return None
    return as_array(value)
