"""The replay buffer that users see.

`add_paths` checks paths (new_paths.py), joins them to the episodes that they continue (links.py),
and appends their rows to a ring (ring.py). `sample` follows the ring's links. The same code
serves NumPy's arrays and tensors on a device (placement.py).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from rlkit import types
from rlkit.arrays import is_tensor, library_of, like, on_host, take
from rlkit.checks import InputError, check_float, check_int, check_limit
from rlkit.data.paths import PathBatch
from rlkit.data.replay.archive import read_archive, write_archive
from rlkit.data.replay.frames import Member, members_of, stacked
from rlkit.data.replay.links import link_paths
from rlkit.data.replay.new_paths import (
    REQUIRED_COLUMNS,
    NewPaths,
    check_discrete_actions,
    find_columns,
    flat_actions,
    read_paths,
    with_missing_columns,
)
from rlkit.data.replay.placement import Checks, cast, converted, dtype_of, placed
from rlkit.data.replay.priorities import SumTree
from rlkit.data.replay.ring import START, UNKNOWN, Ring
from rlkit.data.replay.streams import OpenEpisodes
from rlkit.envs.recipe import as_spec
from rlkit.envs.spaces import FlatSpace
from rlkit.run.context import resolve_seed
from rlkit.run.files import StrPath
from rlkit.run.seeds import derive_generator
from rlkit.tracing.effects import repeated_after_replay
from rlkit.types import Array, Columns, EnvLike

_MIN_PRIORITY = 1e-6
_BAD_PRIORITIES = "each index needs one priority, which is finite and not negative"
_CHUNK_STEPS, _CHUNK_NUMBERS = 2**17, 2**24  # the most observations that `steps_since` copies


@dataclass
class _Queue:
    """Checked paths that wait to enter the ring, where many at once cost little more than one.

    They have the layout of the paths that entered it last, so the ring cannot refuse them.
    """

    layout: object
    calls: list[NewPaths] = field(default_factory=list)  # what each call of `add_paths` brought
    n_bytes: int = 0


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

    Once it is given a `PathBatch` of tensors, it keeps its steps and priorities on their device,
    and its samples are tensors there.
    """

    # Its `state_dict` has these, so the crawl leaves them out of a subclass.
    _not_saved: tuple[str, ...] = ("_members", "_rng", "_ring", "_tree", "_top_weight", "_open")
    _not_saved += ("_queue", "_were_priorities_valid")
    _action_space: FlatSpace | None = None  # a loaded buffer knows only the shape of its actions
    _queue: _Queue | None = None  # each public method that reads the ring first calls `_flush`
    _max_queued_bytes = 2**14  # of observations
    _were_priorities_valid: Array = True  # on a GPU, a tensor that the next batch's arrival reads

    def __init__(
        self,
        env_spec: EnvLike,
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
        members: Iterable[tuple[int, int, str]],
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
        self._top_weight: Array = 1.0
        self._open = OpenEpisodes.from_dict({})
        self._queue, self._were_priorities_valid = None, True

    def __len__(self) -> int:
        """The number of steps that can be sampled."""
        self._flush()
        return self._ring.n_usable

    @property
    def nbytes(self) -> int:
        """The size of its arrays when it is full. It is known after the first path."""
        ring = self._ring
        arrays = [*ring.columns.values(), ring.after, ring.usable]
        return sum(a.nbytes for a in arrays) + (self._tree.nbytes if self._tree else 0)

    # Storing

    def add_paths(self, paths: Sequence[types.Path]) -> None:
        """Store the steps, with every numeric per-step key. A path that a batch cut is joined to
        the next one of the same env and agent. Paths may hold single frames or whole stacks, and
        their actions may be flat or in the env's own form."""
        if isinstance(paths, dict):
            raise InputError("add_paths takes a list of paths, not one path")
        if not (batch := PathBatch.from_paths(paths)):
            return
        self._refuse_earlier_priorities()
        self._move_beside(batch)
        new = self._read(batch)
        layout, queue = new.layout(), self._queue
        if queue is None or queue.layout != layout:
            self._flush()
            self._store([new])
            self._queue = _Queue(layout)
        else:
            queue.calls.append(new)
            queue.n_bytes += new.observations.nbytes
            if queue.n_bytes > self._max_queued_bytes:
                self._flush()

    def _move_beside(self, paths: PathBatch) -> None:
        """Move to the device of these paths, if they are held as tensors."""
        arrays = paths.held_arrays
        obs: Array = arrays and arrays.steps.get("observations")
        if is_tensor(obs) and obs.device != self._ring.device:
            self._flush()
            self._refuse_earlier_priorities()
            self._ring.move_to(obs.device)
            if self._tree is not None:
                self._tree.move_to(obs.device)
                (self._top_weight,) = placed(obs.device, np.array(float(self._top_weight)))

    def _read(self, paths: PathBatch) -> NewPaths:
        space, device = self._action_space, self._ring.device
        return read_paths(paths, self._members, self.frame_stack, space, device)

    def _flush(self) -> None:
        """Store the paths that wait. When this happens makes no difference to the contents."""
        queue, self._queue = self._queue, None
        if queue is not None and queue.calls:
            self._store(queue.calls)

    def _store(self, calls: list[NewPaths]) -> None:
        rows, still_open = link_paths(calls, self._ring, self._open, self._members)
        self._append(rows)
        self._open = still_open

    def _append(self, rows: Columns, weights: np.ndarray | None = None) -> None:
        ring, start = self._ring, self._ring.stop
        slots = ring.append(ring.align(rows, ["old_log_prob"]))  # only some paths have that key
        if self._tree is not None:
            # Of these slots, only new ones are usable.
            if weights is None:
                slots, usable = placed(ring.device, slots, ring.usable[slots])
                self._tree.set(slots, usable * self._top_weight)
            else:
                weights = weights[(ring.serials(slots) - start).clip(0)] * ring.usable[slots]
                self._tree.set(*placed(ring.device, slots, weights))

    def merge(self, other: "ReplayBuffer") -> None:
        """Add all that another buffer holds, as the newest steps. It stays as it is."""
        self._flush()
        contents = other.stored_contents()
        if contents.members != self._members:
            raise InputError("the buffers hold observations of different spaces")
        source = contents.ring
        if source.first == source.stop:
            return
        rows = source.rows(source.first, source.stop)
        before = rows["before"]
        space = self._action_space
        check_discrete_actions(flat_actions(rows["actions"][before >= 0], space), space, Checks())
        moved = np.where(before >= source.first, before - source.first + self._ring.stop, UNKNOWN)
        rows["before"], weights = np.where(before == START, START, moved), None
        if self._tree is not None and len(contents.weights):
            power = self.priority_exponent / other.priority_exponent
            weights = contents.weights**power
            top = np.array(weights.max(initial=float(self._top_weight)))
            weights[weights == 0] = top  # usable here, if the stacks are shorter
            (self._top_weight,) = placed(self._ring.device, top)
        self._append(rows, weights)

    def conform_paths(self, paths: Sequence[types.Path], optional_keys: Sequence[str]) -> PathBatch:
        """The paths with every key that the buffer stores, so that `add_paths` accepts them.

        The buffer first gains those of `optional_keys` that a path has. A key is nan in the steps
        that lack it. The given paths stay as they are.
        """
        self._flush()
        ring, batch = self._ring, PathBatch.from_paths(paths)
        keys = [key for key in self._path_keys() if key not in REQUIRED_COLUMNS]
        if not (keys or optional_keys):
            return batch
        examples = {key: ring.columns[key] for key in keys}
        examples |= find_columns(batch, [key for key in optional_keys if key not in examples])
        ring.align(examples, examples)
        return with_missing_columns(batch, examples)

    # Sampling

    def sample(self, size: int, importance_exponent: float = 1.0) -> Columns:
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
        if self._tree is not None:
            return next(self._samples_by_priority(1, size, importance_exponent))
        self._refuse_if_empty()
        (serials,) = placed(ring.device, self._draw_uniformly(size))
        xp = library_of(serials)
        return self._steps(serials) | {"weights": xp.ones_like(serials, dtype=xp.float32)}

    def _samples_by_priority(self, n: int, size: int, exponent: float) -> Iterator[Columns]:
        """n samples. Each goes by the priorities of its moment, but all need only one upload."""
        self._refuse_if_empty()
        shares = (np.arange(size) + self._rng.random((n, size))) / size
        for each in placed(self._ring.device, shares)[0]:
            self._refuse_if_empty()  # the caller may have changed the buffer
            assert self._tree is not None
            slots = self._tree.find(like(self._tree.weights, each))
            drawn = take(self._tree.weights, slots)
            weights = cast((drawn.min() / drawn) ** exponent, np.float32)
            yield self._steps(self._ring.serials(slots)) | {"weights": weights}

    def _least_chance(self, indices: Array) -> Array:
        """The smallest chance that a draw by priority has of giving one of these steps."""
        assert self._tree is not None
        slots = converted(self._ring.device, indices) % self.capacity
        return take(self._tree.weights, slots).min() / self._tree.total

    def _refuse_if_empty(self) -> None:
        if not len(self):
            raise InputError("the replay buffer has no step to sample")

    def steps_since(self, mark: int) -> tuple[int, Iterator[Columns]]:
        """A new mark, and the steps that were added since `mark`, in chunks that look like samples.

        The mark 0 gives every step.
        """
        self._flush()
        ring = self._ring
        start = max(mark if mark <= ring.stop else 0, ring.first)
        return ring.stop, self._steps_between(start, ring.stop)

    def to_paths(self) -> Iterator[types.Path]:
        """Yield each stored episode as a path, with the rewards that are learned from.

        One that has not terminated counts as truncated. If the buffer has lost an episode's
        beginning, its `timesteps` count from 1.
        """
        self._flush()
        ring = self._ring
        serials = np.arange(ring.first, ring.stop)
        serials = serials[ring.usable[serials % self.capacity]]
        for first in serials[~np.isin(ring["before", serials], serials)].tolist():
            rows = [int(ring["before", first]), first]
            while (following := ring.after[rows[-1] % self.capacity]) >= 0:
                rows.append(int(following))
            (episode,) = placed(ring.device, np.array(rows))
            path = {name: on_host(ring[name, episode[1:]]) for name in self._path_keys()}
            obs = on_host(self._observations(episode))
            yield path | {
                "observations": obs[:-1],
                "last_observation": obs[-1],
                "timesteps": np.arange(len(obs) - 1) + (ring["before", rows[0]] != START),
                "truncated": not path["terminals"][-1],
            }

    def _steps_between(self, start: int, stop: int) -> Iterator[Columns]:
        serials = np.arange(start, stop)
        serials = serials[self._ring.usable[serials % self.capacity]]
        size = max(1, _CHUNK_NUMBERS // (self.frame_stack * self._members[-1].stop))
        size = min(size, _CHUNK_STEPS)
        for first in range(0, len(serials), size):
            yield self._steps(*placed(self._ring.device, serials[first : first + size]))

    def _draw_uniformly(self, size: int) -> np.ndarray:
        """The serial numbers of so many steps."""
        ring, serials = self._ring, np.zeros(0, int)
        while len(serials) < size:
            drawn = self._rng.integers(ring.first, ring.stop, 2 * size)
            serials = np.concatenate([serials, drawn[ring.usable.take(drawn % self.capacity)]])
        return serials[:size]

    def _path_keys(self) -> list[str]:
        """The names of the columns that are stored as the paths had them."""
        return [name for name in self._ring.columns if name != "before" and name[:7] != "frames "]

    def _steps(self, serials: Array) -> Columns:
        """The steps with these serial numbers, which are on the buffer's device."""
        ring, xp = self._ring, library_of(serials)
        steps = {name: ring[name, serials] for name in self._path_keys()}
        ends, discounts = serials, xp.full_like(serials, self.discount, dtype=xp.float32)
        for _ in range(self.n_step - 1):
            after = ring.following(ends)
            going = after >= 0
            ends = xp.where(going, after, ends)
            rewards = ring["rewards", ends]
            steps["rewards"] += rewards * (discounts * going).reshape(-1, *[1] * (rewards.ndim - 1))
            discounts = xp.where(going, discounts * self.discount, discounts)
        terminals = ring["terminals", ends]
        return steps | {
            "observations": self._observations(ring.previous(serials)),
            "next_observations": self._observations(ends),
            "terminals": terminals,
            "discounts": discounts * ~terminals,
            "indices": serials,
        }

    def _observations(self, serials: Array) -> Array:
        ring = self._ring
        stacks, numbers = ring.stacks(serials).reshape(-1), range(len(self._members))
        return stacked([ring[f"frames {i}", stacks] for i in numbers], self.frame_stack)

    def update_priorities(self, indices: Array, priorities: Array) -> None:
        """Set the sampled steps' priorities, such as their absolute TD errors. New steps get the
        highest so far. A step that has left the buffer is passed over, as all are if it is uniform.

        On a GPU, a call with a nan or a negative priority sets none, and the next `add_paths` or
        `save` raises the error.
        """
        if self.priority_exponent:
            self._set_priorities(indices, priorities)

    @repeated_after_replay
    def _set_priorities(self, indices: Array, priorities: Array) -> None:
        assert self._tree is not None
        self._flush()
        ring, tree = self._ring, self._tree
        indices, priorities = converted(ring.device, indices), converted(ring.device, priorities)
        if indices.shape != priorities.shape:
            raise InputError(_BAD_PRIORITIES)
        if dtype_of(indices).kind not in "iu":
            raise InputError("indices must be the whole numbers that sample gave")
        indices, priorities = cast(indices.ravel(), int), cast(priorities.ravel(), float)
        are_valid = ((priorities >= 0) & (priorities < np.inf)).all()
        self._were_priorities_valid = are_valid & self._were_priorities_valid
        if ring.device is None or ring.device.type == "cpu":
            self._refuse_earlier_priorities()
        slots = indices % self.capacity
        # The usable steps are those with a weight.
        held = (indices >= ring.first) & (indices < ring.stop) & (take(tree.weights, slots) > 0)
        held &= are_valid
        weights = (priorities + _MIN_PRIORITY) ** self.priority_exponent
        tree.set(slots, weights := library_of(held).where(held, weights, 0), held)
        if len(weights):
            self._top_weight = library_of(held).maximum(weights.max(), self._top_weight)

    def _refuse_earlier_priorities(self) -> None:
        were_valid, self._were_priorities_valid = self._were_priorities_valid, True
        if not were_valid:
            raise InputError(_BAD_PRIORITIES)

    # Saving

    def stored_contents(self) -> Contents:
        """What the buffer holds, without a copy. `restore_contents` takes it back."""
        self._flush()
        self._refuse_earlier_priorities()
        ring, weights = self._ring, np.zeros(0)
        if self._tree is not None:
            weights = on_host(self._tree.weights)[np.arange(ring.first, ring.stop) % self.capacity]
        header = {
            "first": ring.first,
            "open": self._open.to_dict(),
            "top_weight": float(self._top_weight),
            "rng": self._rng.bit_generator.state,
        }
        return Contents(self._members, ring, weights, header)

    def restore_contents(
        self, header: dict[str, Any], parts: Iterable[Columns], weights: np.ndarray
    ) -> None:
        """Replace the contents. `parts` hold the rows from the oldest to the newest.

        The header of a file from `save` has the settings too, which then take the place of
        `__init__`. One with `n_given` continues that many rows, which the buffer holds already.
        """
        if "settings" in header:
            self._set_up(**header["settings"])
            self._rng = derive_generator(0)
        given = self._ring
        self.clear()
        self._ring.first = self._ring.stop = header["first"]
        ring = self._ring = given if "n_given" in header else self._ring
        for rows in parts:
            if rows:  # a later part may have more columns
                ring.append(ring.align(rows, [*ring.columns, *rows]))
        if self._tree is not None:
            self._tree.set(np.arange(ring.first, ring.stop) % self.capacity, weights)
        self._open, self._top_weight = OpenEpisodes.from_dict(header["open"]), header["top_weight"]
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

    def __getstate__(self) -> dict[str, Any]:
        self._flush()
        self._refuse_earlier_priorities()
        return vars(self) | {"_open": self._open.to_dict(), "_top_weight": float(self._top_weight)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _open=OpenEpisodes.from_dict(state["_open"]))
