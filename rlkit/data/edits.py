"""Following what hooks do to the paths after `samples_data` has been made from them.

There is one rule: when the update begins, the tensors are those of `samples_data["paths"]`. If
these paths differ from those that the tensors were made of, the tensors are made again. What a hook
has put into `samples_data` itself stays, and its rows move with their steps.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from torch.utils.weak import WeakIdKeyDictionary

from rlkit.arrays import as_array, is_tensor, on_host, take
from rlkit.checks import InputError
from rlkit.data.paths import SCORED, PathBatch
from rlkit.run.context import current
from rlkit.types import Path, SamplesData

ESTIMATES = ("advantages", "returns")
Key = tuple[str, ...]  # that of an entry, after those of the dicts that it lies in
Checksums = list[dict[Key, int]]  # one for each entry of each path
_DERIVED = {(key,) for key in (*ESTIMATES, "old_log_prob", SCORED)}
_LEARNED_FROM = {(key,) for key in (*ESTIMATES, "rewards")}
# A hook may copy `samples_data` or replace its paths, so its watch is found by its `path_index`.
_watches = WeakIdKeyDictionary()


def _leaves(entries: Mapping[str, Any], outer: Key = ()) -> dict[Key, Any]:
    leaves: dict[Key, Any] = {}
    for key, value in entries.items():
        if isinstance(value, dict):
            leaves |= _leaves(value, (*outer, key))
        else:
            leaves[*outer, key] = value
    return leaves


def _checksums(paths: Iterable[Path]) -> Checksums:
    def checksum(value: Any) -> int:
        return hash(value if isinstance(value, int | str) else as_array(value).tobytes())

    return [{key: checksum(value) for key, value in _leaves(path).items()} for path in paths]


def _values(checksums: Checksums, keys: Iterable[Key]) -> list[tuple[int | None, ...]]:
    return [tuple(map(each.get, keys)) for each in checksums]


def _version(key: Key, tensor: Any) -> object:
    """torch counts a tensor's changes, but not those that are made through `.numpy()`."""
    is_read = key in _LEARNED_FROM and tensor.is_cpu
    return tensor._version, is_read and hash(as_array(tensor).tobytes())  # noqa: SLF001


class EditWatch:
    """The paths and the tensors of a `samples_data`, as they were when it was made.

    Only a dict can be edited, so the `arrays` stand in for `checksums` until there are dicts.
    """

    def __init__(self, itr: int, samples_data: SamplesData) -> None:
        paths = samples_data["paths"]
        self.itr, self.stops, self.rewards = itr, paths.stops, samples_data["rewards"]
        self.has_ended = False
        self._held: list[tuple[Key, Any, object]] = []  # the paths' tensors and their versions
        self._made: dict[tuple[Key, int], tuple[weakref.ref[Any], object]] = {}
        self.note_tensors(samples_data)
        self.note_paths(paths)

    def note_paths(self, paths: PathBatch) -> None:
        """Remember the paths as they are now. They call this again when they make their dicts."""
        self.refuse_writes()
        self.arrays, paths.watch = paths.held_arrays, self
        self.checksums = [] if self.arrays else _checksums(paths)
        has_tensors = self.arrays and is_tensor(self.arrays.steps.get("rewards"))
        leaves = _leaves(self.arrays.steps) if self.arrays and has_tensors else {}
        self._held = [(key, x, _version((), x)) for key, x in leaves.items() if is_tensor(x)]

    def refuse_writes(self) -> None:
        """Refuse writes to the tensors of `paths.steps`, as NumPy does to its read-only arrays."""
        for key, tensor, version in self._held:
            if _version((), tensor) != version:
                raise InputError(
                    f"paths.steps is read-only, but its {key[-1]!r} has been written to; give the "
                    f"new values to paths.add_steps({key[0]}=...)"
                )

    def note_tensors(self, tensors: SamplesData) -> None:
        """Remember these entries of `samples_data` as made from the paths."""
        for key, tensor in _leaves(tensors).items():
            if is_tensor(tensor):
                self._made[key, id(tensor)] = weakref.ref(tensor), _version(key, tensor)

    def has_made(self, key: Key, value: Any) -> bool:
        """Whether an entry of `samples_data` is as it was made from the paths."""
        made = self._made.get((key, id(value)))
        return made is not None and made[0]() is value and made[1] == _version(key, value)


def start_watch(itr: int, samples_data: SamplesData) -> None:
    """Remember a new `samples_data` and its paths, for `follow_edits`."""
    _watches[samples_data["path_index"]] = EditWatch(itr, samples_data)


def end_watch(paths: PathBatch) -> None:
    """Stop watching paths that are to be processed anew, which is no edit."""
    if isinstance(paths.watch, EditWatch):
        paths.watch.has_ended, paths.watch = True, None


def watch_of(samples_data: SamplesData) -> EditWatch | None:
    """The watch of these very rows, or else that of the paths."""
    path_index = samples_data.get("path_index")
    watch = _watches.get(path_index) if is_tensor(path_index) else None
    if watch is None or watch.has_ended:
        return getattr(samples_data.get("paths"), "watch", None)
    return watch


class Edits:
    """How some paths differ from those that a watch remembers.

    sources: for each path, the number of the earlier one that had the same steps, or None.
    rows: each step's earlier row, (N,), or None if that is not known for all of them.
    """

    def __init__(self, watch: EditWatch, paths: PathBatch) -> None:
        self.watch, self.paths, self._now = watch, paths, _checksums(paths)
        held = watch.arrays
        self._before = _checksums(PathBatch.from_held(held)) if held else watch.checksums
        old_keys, keys = set().union(*self._before), set().union(*self._now)
        self._keys, self._added = keys & old_keys, keys - old_keys
        before, now = self._both(self._keys - _DERIVED)
        numbers = {steps: number for number, steps in enumerate(before)}
        self.sources = [
            number if before[number : number + 1] == [steps] else numbers.get(steps)
            for number, steps in enumerate(now)
        ]
        places_before, places = self._both([("path_id",), ("timesteps",)])
        self.rows: np.ndarray | None = None
        if None not in self.sources:
            lengths = np.diff(paths.stops, prepend=0)
            shifts = (watch.stops[np.array(self.sources)] - paths.stops).repeat(lengths)
            self.rows = np.arange(paths.n_steps) + shifts
        elif places == places_before and np.array_equal(paths.stops, watch.stops):
            self.rows = np.arange(paths.n_steps)
        in_place = np.arange(watch.stops[-1])
        self.have_moved = self.rows is None or not np.array_equal(self.rows, in_place)

    def _both(self, keys: Iterable[Key]) -> list[list[tuple[int | None, ...]]]:
        return [_values(checksums, keys) for checksums in (self._before, self._now)]

    def __bool__(self) -> bool:
        """Whether the tensors would differ. A new key counts if it has a row for each step."""
        before, now = self._both(self._keys)
        return before != now or any(key[0] in self.paths.steps for key in self._added)

    def exceed_reordering(self, keys: Iterable[Key] | None = None) -> bool:
        """Whether the paths differ in more than their order, under these keys or under any."""
        before, now = self._both(keys or self._keys)
        return Counter(before) != Counter(now)

    def change_returns(self) -> bool:
        """Whether a baseline has other returns to be fitted to."""
        return self.exceed_reordering([("returns",)]) or any(self.outdated("returns"))

    def shaped_rewards(self) -> list[np.ndarray | None]:
        """The rewards that each path has been given to learn from, or None if it has changed."""
        parts = np.split(on_host(self.watch.rewards), self.watch.stops[:-1])
        return [None if source is None else parts[source] for source in self.sources]

    def set_by_hook(self, estimate: str) -> list[bool]:
        """Whether each path's `advantages` or `returns` are a hook's own."""
        before, now = self._both([(estimate,)])
        known = {*before, (None,)}  # a path whose steps have changed may have any earlier one's
        return [
            value not in (known if source is None else (before[source], (None,)))
            for source, value in zip(self.sources, now, strict=True)
        ]

    def outdated(self, estimate: str) -> list[bool]:
        """Whether each path lacks an estimate, or has one that was made for other steps."""
        before, now = self._both([(estimate,)])
        return [
            not is_own and (source is None or value != before[source])
            for is_own, source, value in zip(
                self.set_by_hook(estimate), self.sources, now, strict=True
            )
        ]


def follow_edits(
    samples_data: SamplesData, process: Callable[[Edits], SamplesData]
) -> Edits | None:
    """Bring `samples_data` up to date with its paths, of which `process` makes new tensors.

    Returns the edits if there were any to follow. If one learner has some, all make new tensors, as
    advantages are normalised over all of them.
    """
    paths, watch = samples_data.get("paths"), watch_of(samples_data)
    if paths is None or watch is None or "path_index" not in samples_data:
        return None
    watch.refuse_writes()
    edits, are_untouched = None, bool(watch.arrays) and watch is getattr(paths, "watch", None)
    if not are_untouched:
        if not (paths := PathBatch.from_paths(paths)):
            raise InputError("a hook has dropped all the paths, so there is nothing to learn from")
        edits = Edits(watch, paths)
    is_due = edits is not None and bool(edits) and not _has_own_rows(samples_data, edits)
    if not current().learners.any(is_due):
        return None
    edits = Edits(watch, paths) if edits is None else edits
    if not is_due and _has_own_rows(samples_data, edits):
        raise _mismatch("path_index")
    paths.watch = None
    new = process(edits)
    if "unedited" in samples_data:  # PPO estimates these again, unless a hook has set them
        keys = [key for key in samples_data["unedited"] if not any(edits.set_by_hook(key))]
        new["unedited"] = {key: new[key].clone() for key in keys}
    old = {key: value for key, value in samples_data.items() if key != "unedited"}
    merged = _with_own_entries(new, old, edits)
    samples_data.clear()
    samples_data.update(merged)
    start_watch(watch.itr, new)
    return edits


def _has_own_rows(samples_data: SamplesData, edits: Edits) -> bool:
    """Whether a hook has picked the rows of the tensors itself. They then stay as they are."""
    keys = ("path_index", "observations") if edits.have_moved else ("path_index",)
    own = [key for key in keys if not edits.watch.has_made((key,), samples_data.get(key))]
    do_match = edits.have_moved and len(samples_data["observations"]) == edits.paths.n_steps
    if own and edits.exceed_reordering() and not do_match:
        raise _mismatch(own[0])
    return bool(own)


def _with_own_entries(
    new: SamplesData, old: SamplesData, edits: Edits, outer: Key = ()
) -> SamplesData:
    """The `new` tensors, with the entries that a hook has added to the `old` ones, or changed."""
    merged, watch = dict(new), edits.watch
    for key, value in old.items():
        if type(value) is dict:
            merged[key] = _with_own_entries(new.get(key, {}), value, edits, (*outer, key))
        elif watch.has_made((*outer, key), value) and (key in new or edits.rows is None):
            continue
        elif not edits.have_moved or getattr(value, "shape", ())[:1] != (watch.stops[-1],):
            merged[key] = value
        elif edits.rows is None:
            raise _mismatch(key)
        else:
            merged[key] = take(value, edits.rows)
    return merged


def _mismatch(key: str) -> InputError:
    return InputError(
        f"hooks have edited both the paths and {key!r} in samples_data, whose rows no longer "
        "match; edit the paths before the base class's process_samples"
    )
