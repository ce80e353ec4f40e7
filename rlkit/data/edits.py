"""Finding what hooks have done to a batch of paths since its tensors were made."""

import weakref
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from rlkit.arrays import as_array, is_tensor
from rlkit.types import Path, SamplesData

ESTIMATES = ("advantages", "returns")
_NOT_OF_THE_STEPS = {*ESTIMATES, "old_log_prob", "scored_actions"}
_WITHIN = "\0"  # joins the key of a dict, such as `env_infos`, to those of its entries
Checksums = list[dict[str, int]]  # one for each key of each path


def checksums_of(paths: Iterable[Path]) -> Checksums:
    return list(map(_checksums, paths))


def _checksums(entries: Mapping[str, Any], prefix: str = "") -> dict[str, int]:
    checksums: dict[str, int] = {}
    for key, value in entries.items():
        if isinstance(value, Mapping):
            checksums |= _checksums(value, f"{prefix}{key}{_WITHIN}")
        else:
            is_plain = isinstance(value, int | str)
            checksums[f"{prefix}{key}"] = hash(value if is_plain else as_array(value).tobytes())
    return checksums


def _outermost(key: str) -> str:
    return key.partition(_WITHIN)[0]


class EditWatch:
    """Remembers a batch as it was when `samples_data` was made from it.

    Only a dict can be edited, so `checksums` is None for as long as the batch has none.
    """

    def __init__(self, itr: int, samples_data: SamplesData) -> None:
        self.itr, self.n_steps = itr, len(samples_data["path_index"])
        self.checksums: Checksums | None = None
        self._tensors: dict[str, tuple[weakref.ref[Any], int]] = {}
        self.note_tensors(samples_data)

    def note_tensors(self, tensors: SamplesData) -> None:
        """Remember these entries of `samples_data` as made from the paths."""
        for key, tensor in tensors.items():
            if is_tensor(tensor):  # torch counts a tensor's changes in `_version`
                self._tensors[key] = weakref.ref(tensor), tensor._version  # noqa: SLF001

    def edited_tensors(self, samples_data: SamplesData) -> set[str]:
        """The entries with a row for each step that a hook has added, replaced or written to."""

        def is_edited(key: str, value: Any) -> bool:
            if key not in self._tensors:
                has_rows = getattr(value, "shape", ())[:1] == (self.n_steps,)
                return has_rows and key != "next_observations"
            made, version = self._tensors[key]
            return getattr(value, "_version", None) != version or value is not made()

        return {key for key, value in samples_data.items() if is_edited(key, value)}

    @property
    def keys(self) -> set[str]:
        """The keys that the paths had."""
        return set().union(*self.checksums or ())

    def edited_keys(self, now: Checksums, columns: Container[str]) -> set[str]:
        """The keys of the paths that differ at any place. Reordering alone changes none.

        A new key counts only if it is among `columns`, those that have a row for each step.
        """
        before, old = self.checksums or [], self.keys
        keys = {key for key in set().union(*now) if key in old or _outermost(key) in columns}
        if now == before or Counter(_values(before, keys)) == Counter(_values(now, keys)):
            return set()
        edited = {key for key in keys if _values(before, [key]) != _values(now, [key])}
        return edited | set(map(_outermost, edited))

    def of_intact_paths(self, now: Checksums, parts: Sequence[Any]) -> list[Any]:
        """Given a part for each path as it was, that of each path now, or None if it differs."""
        keys = self.keys - _NOT_OF_THE_STEPS
        known = dict(zip(_values(self.checksums or [], keys), parts, strict=True))
        return list(map(known.get, _values(now, keys)))

    def outdated(self, now: Checksums, key: str) -> list[bool]:
        """Whether each path lacks an estimate, or has one that was made for other steps."""
        before = self.checksums or []
        keys = self.keys - _NOT_OF_THE_STEPS | {key}
        estimates, intact = {each.get(key) for each in before}, set(_values(before, keys))
        return [
            key not in each or (each[key] in estimates and values not in intact)
            for each, values in zip(now, _values(now, keys), strict=True)
        ]


def _values(checksums: Checksums, keys: Iterable[str]) -> list[tuple[int | None, ...]]:
    return [tuple(map(each.get, keys)) for each in checksums]
