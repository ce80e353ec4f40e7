"""The replay buffer that users see."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from rlkit.arrays import as_array, is_numeric
from rlkit.checks import InputError, check_float, check_int, check_limit
from rlkit.data.replay.archive import read_archive, write_archive
from rlkit.data.replay.frames import Member, check_frames, members_of, stacked, unstacked
from rlkit.data.replay.priorities import SumTree
from rlkit.data.replay.ring import START, UNKNOWN, Ring, Rows, missing_like
from rlkit.envs.recipe import as_spec
from rlkit.run.context import resolve_seed
from rlkit.run.files import StrPath
from rlkit.run.seeds import derive_generator

_MIN_PRIORITY = 1e-6
_CHUNK_NUMBERS = 2**24  # of observations that `steps_since` copies at once
_NOT_STEPS = ("observations", "last_observation", "timesteps", "team_timesteps")
_MADE_BY_SAMPLE = ("next_observations", "discounts", "weights", "indices", "before")


class Contents(NamedTuple):
    """What a buffer holds, for the code that saves or merges it. The ring is not a copy."""

    members: list[Member]
    ring: Ring
    weights: np.ndarray  # priority ** exponent of each row, oldest first; empty if it is uniform
    header: dict[str, Any]  # all of the state that is not an array


class ReplayBuffer:
    """The newest steps of the paths that it is given, from any number of envs.

    capacity: how many observations it holds. An episode of T steps has T + 1.
    n_step, discount: a sample sums the discounted rewards of up to this many steps.
    frame_stack: a sample's observation is this many of the env's, each of which is stored once.
    priority_exponent: 0 samples uniformly; above 0, by priority to this power.
    """

    # Its `state_dict` has these, so the crawl leaves them out of a subclass.
    _not_saved: tuple[str, ...] = ("_members", "_rng", "_ring", "_tree", "_top_weight", "_open")
    _action_space: Any = None  # a buffer that was loaded knows only the shape of its actions

    def __init__(
        self,
        env_spec: Any,
        capacity: int,
        *,
        n_step: int = 1,
        discount: float = 0.99,
        frame_stack: int = 1,
        priority_exponent: float = 0.0,
        seed: int | None = None,
    ) -> None:
        spec = as_spec(env_spec)
        members, self._action_space = members_of(spec.observation_space), spec.action_space
        self._set_up(members, capacity, n_step, discount, frame_stack, priority_exponent)
        self._rng = derive_generator(resolve_seed(seed, "replay"))

    def _set_up(
        self,
        members: Iterable[Any],
        capacity: int,
        n_step: int,
        discount: float,
        frame_stack: int,
        priority_exponent: float,
    ) -> None:
        self._members = [Member(*member) for member in members]
        self.frame_stack = check_int("frame_stack", frame_stack)
        self.capacity = check_int("capacity", capacity, at_least=self.frame_stack + 1)
        self.n_step = check_int("n_step", n_step)
        self.discount = check_float("discount", discount, 0, 1)
        self.priority_exponent = check_float("priority_exponent", priority_exponent, 0)
        frame_bytes = sum((m.stop - m.start) * np.dtype(m.dtype).itemsize for m in self._members)
        check_limit("the replay buffer's size in bytes", self.capacity * frame_bytes, "bytes")
        self.clear()

    def clear(self) -> None:
        self._ring = Ring(self.capacity, self.frame_stack)
        self._tree = SumTree(self.capacity) if self.priority_exponent else None
        self._top_weight = 1.0
        # For each env and agent whose episode was cut: its last row, and its next timestep.
        self._open: dict[str, list[int]] = {}

    def __len__(self) -> int:
        """The number of steps that can be sampled."""
        return self._ring.n_usable

    @property
    def nbytes(self) -> int:
        """The size of its arrays when it is full. It is known after the first path."""
        ring = self._ring
        arrays = [*ring.columns.values(), ring.after, ring.usable]
        return sum(a.nbytes for a in arrays) + (self._tree.nbytes if self._tree else 0)

    def add_paths(self, paths: Sequence[dict[str, Any]]) -> None:
        """Store the steps, with every numeric per-step key. A path that a batch cut is joined to
        the next one of the same env and agent. Paths may hold single frames or whole stacks, and
        their actions may be flat or in the env's own form."""
        if isinstance(paths, dict):
            raise InputError("add_paths takes a list of paths, not one path")
        pieces, stop, still_open = [], self._ring.stop, dict(self._open)
        read = [self._read(path) for path in paths]
        starts = list(map(_start_of, paths))
        counts = Counter(starts)
        added: dict[str, np.ndarray] = {}  # the last frames of the paths that this call left open
        doubled = set()  # streams with overlapping paths, such as a path and a relabelled copy
        for path, (frames, steps), (stream, timestep) in zip(paths, read, starts, strict=True):
            last, expected = still_open.pop(stream, (UNKNOWN, None))
            last_frame = added.pop(stream, None)
            goes_on = timestep == expected and counts[stream, timestep] == 1
            if not (goes_on and self._ends_with(last, last_frame, frames[0])):
                doubled.update([] if last_frame is None else [stream])
                blank = {name: np.zeros_like(column[:1]) for name, column in steps.items()}
                pieces.append(self._rows(frames[:1], blank, UNKNOWN if timestep else START, stop))
                last, stop = stop, stop + 1
            pieces.append(self._rows(frames[1:], steps, last, stop))
            stop += len(frames) - 1
            if not (steps["terminals"][-1] or path.get("truncated")):
                still_open[stream] = [stop - 1, timestep + len(frames) - 1]
                added[stream] = frames[-1]
        if pieces:
            # A path gains this key once an on-policy algorithm has learnt from it.
            self._append(self._ring.align(self._join(pieces), ["old_log_prob"]))
            self._open = {key: end for key, end in still_open.items() if key not in doubled}

    def _join(self, pieces: list[Rows]) -> Rows:
        if differing := [name for piece in pieces for name in piece.keys() ^ pieces[0].keys()]:
            raise InputError(f"only some of the paths have {differing[0]!r} at each step")
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    def _read(self, path: dict[str, Any]) -> tuple[np.ndarray, Rows]:
        """A path's T + 1 observations, and its other keys that have T entries."""
        for key in ("observations", "actions", "rewards", "terminals", "last_observation"):
            if key not in path:
                raise InputError(f"a path needs {key!r}")
        n, size = len(path["observations"]), self._members[-1].stop
        shapes = np.shape(path["observations"]), np.shape(path["last_observation"])
        is_stacked = shapes == ((n, self.frame_stack * size), (self.frame_stack * size,))
        if not (n and (is_stacked or shapes == ((n, size), (size,)))):
            raise InputError(
                f"a path needs flat observations of the shape (T, {size}), and a last_observation "
                f"of the shape ({size},), but this one has {shapes[0]} and {shapes[1]}"
            )
        path, steps = path | {"actions": self._flat_actions(path["actions"])}, {}
        for key in path:
            if key in _MADE_BY_SAMPLE or key.startswith("frames "):
                raise InputError(f"the buffer uses the name {key!r} itself; rename that path key")
            if key not in _NOT_STEPS and (column := _per_step(path, key)) is not None:
                steps[key] = column
        for key in ("actions", "rewards", "terminals"):
            if key not in steps or not np.isfinite(steps[key]).all():
                raise InputError(f"a path's {key} must be finite numbers, for each of {n} steps")
        steps["terminals"] = steps["terminals"].astype(bool)
        if steps["terminals"].ndim != 1 or steps["terminals"][:-1].any():
            # Sums and stacks would cross the ending, and a column would broadcast in `discounts`.
            raise InputError(
                f"a path's terminals must have the shape ({n},), and only the last may be true; "
                "give each episode as a path of its own"
            )
        frames = np.concatenate([path["observations"], [path["last_observation"]]])
        if is_stacked and self.frame_stack > 1:
            frames = unstacked(frames, self._members, self.frame_stack, not _start_of(path)[1])
        check_frames(frames, self._members)
        return frames, steps

    def _flat_actions(self, actions: Any) -> Any:
        """(T, action_dim), as a sampler gives them. Discrete ones become one-hot."""
        if (space := self._action_space) is None:
            if np.ndim(actions) == 1:
                raise InputError("a loaded buffer knows no env, so give it flat actions (T, size)")
            return actions
        try:
            array = as_array(actions)
            if array.shape[1:] != (space.flat_dim,) or not is_numeric(array):
                return space.flatten_n(actions)
        except (TypeError, ValueError) as error:
            raise InputError(f"a path's actions are not flat, nor the env's: {error}") from None
        for kind, columns in space.parts():
            part = array[:, columns]
            is_fraction = kind != "real" and (part != part.astype(bool)).any()
            if is_fraction or (kind == "categorical" and (part.sum(1) != 1).any()):
                raise InputError(f"flat actions in {space} must be one-hot, or else 0 or 1 as bits")
        return array

    def _rows(self, frames: np.ndarray, steps: Rows, before: int, serial: int) -> Rows:
        links = np.arange(serial - 1, serial - 1 + len(frames))
        links[0] = before
        return steps | {"before": links} | self._split(frames)

    def _split(self, frames: np.ndarray) -> Rows:
        return {
            f"frames {index}": frames[..., start:stop].astype(dtype, copy=False)
            for index, (start, stop, dtype) in enumerate(self._members)
        }

    def _ends_with(self, serial: int, unstored: np.ndarray | None, frame: np.ndarray) -> bool:
        """Whether the path whose last row is `serial` ends with this observation.

        `unstored` is that row's observation if the row is among those being added.
        """
        if unstored is not None:
            return np.array_equal(unstored, frame)
        return serial >= self._ring.first and all(
            np.array_equal(self._ring[name, np.array(serial)], member)
            for name, member in self._split(frame).items()
        )

    def _append(self, rows: Rows, weights: np.ndarray | None = None) -> None:
        ring, start = self._ring, self._ring.stop
        slots = ring.append(rows)
        if self._tree is not None:
            offsets = ring.serials(slots) - start
            new = self._top_weight if weights is None else weights[offsets.clip(0)]
            kept = np.where(offsets >= 0, new, self._tree.weights[slots])
            self._tree.set(slots, kept * ring.usable[slots])

    def sample(self, size: int, importance_exponent: float = 1.0) -> dict[str, np.ndarray]:
        """`size` steps, drawn with replacement. The target of one is
        `rewards + discounts * value(next_observations)`.

        `rewards` sums up to `n_step` steps, and `next_observations` follow the last of them.
        `terminals` says that the task ended there, and `discounts` is then 0. `weights` undo
        prioritised sampling, fully at `importance_exponent` 1, and the largest is 1. `indices`
        are for `update_priorities`.
        """
        size, ring = check_int("size", size), self._ring
        check_limit("size", size, "drawn_steps")
        check_float("importance_exponent", importance_exponent, 0)
        if not len(self):
            raise InputError("the replay buffer has no step to sample")
        if self._tree is None:
            slots, weights = self._draw_uniformly(size), np.ones(size)
        else:
            slots = self._tree.find((np.arange(size) + self._rng.random(size)) / size)
            drawn = self._tree.weights[slots]
            weights = (drawn.min() / drawn) ** importance_exponent
        return self._steps(ring.serials(slots)) | {"weights": weights.astype(np.float32)}

    def steps_since(self, mark: int) -> tuple[int, Iterator[dict[str, np.ndarray]]]:
        """A new mark, and the steps that were added since `mark`, in chunks that look like samples.

        The mark 0 gives every step.
        """
        ring = self._ring
        serials = np.arange(max(mark if mark <= ring.stop else 0, ring.first), ring.stop)
        serials = serials[ring.usable[serials % self.capacity]]
        size = max(1, _CHUNK_NUMBERS // (self.frame_stack * self._members[-1].stop))
        starts = range(0, len(serials), size)
        return ring.stop, (self._steps(serials[start : start + size]) for start in starts)

    def _draw_uniformly(self, size: int) -> np.ndarray:
        ring, slots = self._ring, np.zeros(0, int)
        while len(slots) < size:
            drawn = self._rng.integers(ring.first, ring.stop, 2 * size) % self.capacity
            slots = np.concatenate([slots, drawn[ring.usable.take(drawn)]])
        return slots[:size]

    def _path_keys(self) -> list[str]:
        """The columns that are stored as the paths had them."""
        return [name for name in self._ring.columns if name != "before" and name[:7] != "frames "]

    def _steps(self, serials: np.ndarray) -> dict[str, np.ndarray]:
        ring = self._ring
        steps = {name: ring[name, serials] for name in self._path_keys()}
        ends, discounts = serials, np.full(len(serials), self.discount, np.float32)
        for _ in range(self.n_step - 1):
            after = ring.after[ends % self.capacity]
            going = after >= 0
            ends = np.where(going, after, ends)
            steps["rewards"] += (ring["rewards", ends].T * (discounts * going)).T
            discounts[going] *= self.discount
        terminals = ring["terminals", ends]
        return steps | {
            "observations": self._observations(ring["before", serials]),
            "next_observations": self._observations(ends),
            "terminals": terminals,
            "discounts": discounts * ~terminals,
            "indices": serials,
        }

    def _observations(self, serials: np.ndarray) -> np.ndarray:
        stacks = self._ring.stacks(serials)
        return stacked([self._ring[f"frames {i}", stacks] for i in range(len(self._members))])

    def update_priorities(self, indices: Any, priorities: Any) -> None:
        """Set the sampled steps' priorities, such as their absolute TD errors. New steps get the
        highest so far. A step that has left the buffer is passed over, as all are if it is uniform.
        """
        if self._tree is None:
            return
        indices, priorities = (
            np.asarray(v.detach().cpu() if hasattr(v, "detach") else v)
            for v in (indices, priorities)
        )
        if (
            indices.shape != priorities.shape
            or not (np.isfinite(priorities) & (priorities >= 0)).all()
        ):
            raise InputError("each index needs one priority, which is finite and not negative")
        if indices.dtype.kind not in "iu":
            raise InputError("indices must be the whole numbers that sample gave")
        ring = self._ring
        held = (
            (indices >= ring.first) & (indices < ring.stop) & ring.usable[indices % self.capacity]
        )
        weights = (priorities[held].astype(float) + _MIN_PRIORITY) ** self.priority_exponent
        self._tree.set(indices[held] % self.capacity, weights)
        self._top_weight = float(weights.max(initial=self._top_weight))

    def merge(self, other: "ReplayBuffer") -> None:
        """Add all that another buffer holds, as the newest steps. It stays as it is."""
        contents = other.stored_contents()
        if contents.members != self._members:
            raise InputError("the buffers hold observations of different spaces")
        source = contents.ring
        if source.first == source.stop:
            return
        rows = source.rows(source.first, source.stop)
        before = rows["before"]
        self._flat_actions(rows["actions"][before >= 0])
        moved = np.where(before >= source.first, before - source.first + self._ring.stop, UNKNOWN)
        rows["before"], weights = np.where(before == START, START, moved), None
        if self._tree is not None and len(contents.weights):
            power = self.priority_exponent / other.priority_exponent
            weights = contents.weights**power
            self._top_weight = float(weights.max(initial=self._top_weight))
            weights[weights == 0] = self._top_weight  # usable here, if the stacks are shorter
        self._append(rows, weights)

    def conform_paths(
        self, paths: Sequence[dict[str, Any]], optional_keys: Sequence[str]
    ) -> list[dict[str, Any]]:
        """The paths, with the keys that the buffer has, which gains those of `optional_keys`.

        A key is nan in the steps that lack it.
        """
        ring, required = self._ring, ("actions", "rewards", "terminals")
        examples = {key: ring.columns[key] for key in self._path_keys() if key not in required}
        for key, path in product(optional_keys, paths):
            if key not in _MADE_BY_SAMPLE and (column := _per_step(path, key)) is not None:
                examples.setdefault(key, column)
        ring.align(examples, examples)
        return [
            {key: missing_like(like, len(path["rewards"])) for key, like in examples.items()} | path
            for path in paths
        ]

    def stored_contents(self) -> Contents:
        ring, weights = self._ring, np.zeros(0)
        if self._tree is not None:
            weights = self._tree.weights[np.arange(ring.first, ring.stop) % self.capacity]
        header = {
            "first": ring.first,
            "open": dict(self._open),
            "top_weight": self._top_weight,
            "rng": self._rng.bit_generator.state,
        }
        return Contents(self._members, ring, weights, header)

    def restore_contents(
        self, header: dict[str, Any], parts: Iterable[Rows], weights: np.ndarray
    ) -> None:
        """Replace the contents. `parts` hold the rows from the oldest to the newest.

        The header of a file from `save` has the settings too, which then take the place of
        `__init__`.
        """
        if "settings" in header:
            self._set_up(**header["settings"])
            self._rng = derive_generator(0)
        self.clear()
        ring = self._ring
        ring.first = ring.stop = header["first"]
        for rows in parts:
            if rows:  # a later part may have more columns
                ring.append(ring.align(rows, [*ring.columns, *rows]))
        if self._tree is not None:
            self._tree.set(np.arange(ring.first, ring.stop) % self.capacity, weights)
        self._open, self._top_weight = dict(header["open"]), header["top_weight"]
        self._rng.bit_generator.state = header["rng"]

    def state_dict(self) -> dict[str, Any]:
        _, ring, weights, header = self.stored_contents()
        return {"header": header, "rows": ring.rows(ring.first, ring.stop), "weights": weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restore_contents(state["header"], [state["rows"]], state["weights"])

    def save(self, path: StrPath) -> None:
        """Write the buffer to one file in NumPy's .npz format, with no pickle in it."""
        state = self.state_dict()
        names = ("capacity", "n_step", "discount", "frame_stack", "priority_exponent")
        settings = {name: getattr(self, name) for name in names} | {"members": self._members}
        arrays = state["rows"] | {"weights": state["weights"]}
        write_archive(Path(path).expanduser(), state["header"] | {"settings": settings}, arrays)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """The buffer that `save` wrote. It goes on to draw the same samples."""
        return cls._filled_from(cls.__new__(cls), path)

    def _filled_from(self, path: StrPath) -> Self:
        header, arrays = read_archive(Path(path).expanduser())
        if "settings" not in header:
            raise InputError(f"{path} is a part of a run's replay, which only a resume reads")
        weights = arrays.pop("weights")
        self.restore_contents(header, [arrays], weights)
        return self


def _start_of(path: dict[str, Any]) -> tuple[str, int]:
    """The env and agent that a path belongs to, and its first timestep."""
    timestep = int(path["timesteps"][0]) if "timesteps" in path else 0
    return f"{path.get('env_index', 0)} {path.get('agent_id', '')}", timestep


def _per_step(path: dict[str, Any], key: str) -> np.ndarray | None:
    """The key's values as a buffer stores them, if it has numbers for each step of the path."""
    value: Any = path.get(key)
    is_listed = isinstance(value, list) or getattr(value, "shape", None)
    if not is_listed or len(value) != len(path["observations"]):
        return None
    if not is_numeric(array := as_array(value)):
        return None
    is_real = array.dtype.kind == "f" or key in ("actions", "rewards")
    return array.astype(np.float32, copy=False) if is_real else array
