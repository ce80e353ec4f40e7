"""The crawl, which finds whatever an algorithm, a callback or an env holds, without their help.

A resume builds every object again, by running the launcher. The objects that the crawl finds at
the start are therefore *tracked*: each has a path that is the same in the next process, and gets
its state back in place, so an optimizer still holds the policy's own weights. What appears later
is pickled, with paths in place of tracked objects. state.py does the saving and restoring.
"""

from __future__ import annotations

import copy
import marshal
import random
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np

from rlkit.checks import InputError
from rlkit.run.array_pickles import SharedMemory
from rlkit.run.object_contents import (
    CONTAINERS,
    ITEMS,
    SCALARS,
    WITH_STATE,
    Outline,
    SettingKey,
    is_users,
    kind_of,
    not_saved,
    outline_of,
    read_attributes,
    read_settings,
    read_state,
    referred_to_by,
    state_dict_owner,
)
from rlkit.run.pickling import Device, Reduced
from rlkit.run.stable_names import is_ours
from rlkit.run.stored_pickles import NAMED, TRACKED, Reference, StoredPickler, dump_stored

ObjectPath = tuple[str, ...]  # such as ("self", ".nets", "[0]")

_GLOBAL_GENERATORS = {id(getattr(draw, "__self__", 0)) for draw in (np.random.rand, random.random)}
_MANY_ITEMS = 64
_SMALL_BYTES = 2**16
_SEEN_INTO = ("types", "torch.utils.data")  # these modules' classes are as plain as a user's
_checksums: list[dict[object, int]] = []


@contextmanager
def standing_still() -> Iterator[None]:
    """Promise that no array changes in the block, so that one which envs share is read once."""
    _checksums.append({})
    try:
        yield
    finally:
        _checksums.pop()


@dataclass(slots=True, eq=False)
class Tracked:
    """An object, and what it held at the start.

    only_changes: a snapshot leaves out all of it that is still as it was.
    is_users: a snapshot holds even those of its numbers and strings that have not changed.
    mark: tells whether an array, a generator, a large table or an opaque object has changed.
    state: that of a small array or a generator, if a snapshot may leave it out.
    settings: those within its state, such as an optimizer's rates.
    outline: a tensor's shape, or the number of its hooks or a module's.
    restored: what a resume has put back. It stays saved, since the next launch may start otherwise.
    """

    value: Any
    kind: str
    path: ObjectPath
    only_changes: bool
    is_users: bool
    has_state_dict: bool = False
    skipped: Collection[str] = ()
    attributes: dict[str, Any] | None = None
    children: dict[str, Any] = field(default_factory=dict)
    mark: bytes | int | None = None
    state: Any = None
    restored: Collection[str] = ()
    outline: Outline | None = None
    settings: dict[SettingKey, object] | None = None

    def read(self) -> dict[str, Any]:
        """The attributes that the object has now."""
        found = read_attributes(self.kind, self.value)
        for name in self.skipped:
            found.pop(name, None)
        return found


class Crawl:
    """Tracks the objects that some named roots lead to. `objects` has them by their ids.

    An object that has a `state_dict` is saved by that, and one of an installed library is pickled
    whole. Of what a function or a class holds, only the changes are saved, so that the launcher's
    settings stay the launcher's.
    """

    only_changes = False

    def __init__(self) -> None:
        self.roots: dict[str, Any] = {}
        self.objects: dict[int, Tracked] = {}
        # The parts of a data set are not tracked. Here they are, with their holders and labels.
        self.in_tables: dict[int, tuple[object, object, str]] = {}

    def add(self, name: str, value: object, kind: str | None = None) -> None:
        """Track a root and all it holds. With a `kind`, its own `state_dict` is not called."""
        self.roots[name] = value
        self._add((name,), value, self.only_changes, True, kind)
        for tracked in self.objects.values():
            if tracked.kind == "opaque" and tracked.path[0] == name:
                tracked.mark = self.mark_of(tracked)

    def add_class(self, cls: type) -> None:
        """Track the attributes that a class's instances share, and the variables of its methods."""
        if f"class {cls.__qualname__}" not in self.roots:
            self.objects.pop(id(cls), None)  # it may have been met as a constant
            self.add(f"class {cls.__qualname__}", cls, "class")

    def unsaved(self) -> list[Tracked]:
        """List the objects that are neither seen into nor pickled, such as an open file."""
        return [a for a in self.objects.values() if a.kind == "opaque" and a.mark is None]

    def mark_of(self, tracked: Tracked) -> bytes | int | None:
        """A checksum that differs once the object's state does, or None if there is no telling."""
        value = tracked.value
        if tracked.kind == "array":
            if value.nbytes <= _SMALL_BYTES:
                return value.tobytes()
            known = _checksums[-1] if _checksums else {}
            if (place := (value.ctypes.data, value.shape, value.strides)) not in known:
                known[place] = zlib.crc32(np.ascontiguousarray(value).view(np.uint8).data)
            return known[place]
        with suppress(Exception):
            if tracked.kind in CONTAINERS or isinstance(value, np.random.Generator):
                return zlib.crc32(marshal.dumps(read_state(tracked.kind, value), 2))
            pickler = CrawlPickler(self, {id(value)}, WITH_STATE)
            return zlib.crc32(pickler.dumps(read_state(tracked.kind, value)))
        return None

    # What a crawl of envs does otherwise

    def kind_of(self, value: object) -> str:
        kind, cls = kind_of(value), type(value)
        is_foreign = not (is_users(cls.__module__) or is_ours(cls))
        is_foreign &= not f"{cls.__module__}.".startswith(tuple(f"{name}." for name in _SEEN_INTO))
        return "opaque" if kind == "object" and is_foreign else kind

    def is_covered(self, value: object, state_dict_owner: type) -> bool:
        """Whether an object's `state_dict` holds all, and not just what a base class has."""
        is_extended = is_users(type(value).__module__) and not is_users(state_dict_owner.__module__)
        return not (is_extended or kind_of(value) == "module")

    def not_saved(self, value: object) -> set[str]:
        return not_saved(value)

    def may_copy(self, value: object) -> bool:
        """Whether a pickled copy may take an object's place."""
        return True

    def misfit(self, error: InputError) -> None:
        """Handle saved state that does not fit its object, by default by refusing it."""
        raise error

    def _add(
        self,
        path: ObjectPath,
        value: Any,
        only_changes: bool,
        users: bool,
        given: str | None = None,
    ) -> None:
        if type(value) in SCALARS or id(value) in self.objects:
            return
        cls, kind = type(value), given or self.kind_of(value)
        if id(value) in _GLOBAL_GENERATORS or (kind == "array" and not value.flags.writeable):
            kind = "constant"
        elif kind == "array" and value.dtype.hasobject:
            kind = "opaque"
        elif kind == "value" or (kind == "tensor" and not value.is_leaf):
            for label, item in labelled(value):
                self._add((*path, label), item, only_changes, users)
            return
        if owner := None if given or kind == "constant" else state_dict_owner(cls):
            kind = "constant" if self.is_covered(value, owner) else kind
            kind = "object" if kind == "opaque" else kind
        only_changes |= kind in ("function", "class")
        if kind in ("object", "module") and not given:
            users = is_users(cls.__module__) or cls.__module__ == "types"
        tracked = Tracked(value, kind, path, only_changes, users and not only_changes, bool(owner))
        self.objects[id(value)] = tracked
        tracked.outline = outline_of(kind, value)
        if (owner or kind == "tensor") and not only_changes:
            tracked.settings = read_settings(value)
        if kind in WITH_STATE and only_changes:
            tracked.mark = self.mark_of(tracked)
            if getattr(value, "nbytes", 0) <= _SMALL_BYTES:
                tracked.state = copy.deepcopy(read_state(kind, value))
        elif kind not in ("constant", "opaque", *WITH_STATE):
            tracked.skipped = (
                self.not_saved(value) if hasattr(value, "__dict__") or kind == "object" else ()
            )
            tracked.attributes = attributes = tracked.read()
            items = attributes.get(ITEMS, ())
            if only_changes and len(items) >= _MANY_ITEMS:
                tracked.mark = self.mark_of(tracked)  # a data set is compared as a whole
            tracked.children = {f".{name}": v for name, v in attributes.items() if name != ITEMS}
            if tracked.mark is not None:
                self._add_to_table(value)
            elif not isinstance(value, set):
                tracked.children.update(labelled(items))
            for label, child in tracked.children.items():
                self._add((*path, label), child, only_changes, users)

    def _add_to_table(self, holder: Any) -> None:
        items = holder.values() if isinstance(holder, dict) else holder
        if not SCALARS.issuperset(map(type, items)):
            for label, item in labelled(holder):
                if isinstance(item, dict | list | tuple | set | np.ndarray):
                    self.in_tables[id(item)] = item, holder, label
                    self._add_to_table(() if isinstance(item, np.ndarray) else item)

    def path_in_table(self, value: object, changed: Collection[int]) -> ObjectPath | None:
        """The path to a part of a data set, or None if the set has changed and is stored whole."""
        if id(value) in self.objects:
            return None if id(value) in changed else self.objects[id(value)].path
        _, holder, label = self.in_tables[id(value)]
        path = self.path_in_table(holder, changed)
        return path and (*path, label)

    def child(self, value: object, label: str) -> Any:
        """Find what an object held under this part of a path at the start, or raise a KeyError."""
        tracked = self.objects.get(id(value))
        if tracked and tracked.mark is None:
            return tracked.children[label]
        return dict(labelled((tracked.attributes or {}).get(ITEMS) if tracked else value))[label]


def labelled(items: object) -> Iterable[tuple[str, Any]]:
    """The items of a dict, a list or a tuple, each with its part of a path."""
    if isinstance(items, dict):
        pairs = enumerate(items.items())
        return ((f"[{k!r}]" if type(k) in SCALARS else f"[#{i}]", v) for i, (k, v) in pairs)
    listed = items if isinstance(items, list | tuple) else ()
    return ((f"[{index}]", item) for index, item in enumerate(listed))


class CrawlPickler(StoredPickler):
    """Refers to tracked objects by their paths, but copies those of the `copied` ids or `kinds`."""

    def __init__(
        self,
        crawl: Crawl,
        copied: Collection[int],
        kinds: Collection[str],
        device: Device | None = None,
    ) -> None:
        super().__init__(device)
        self._crawl, self._objects, self._copied, self._kinds = crawl, crawl.objects, copied, kinds
        self._in_tables = {} if kinds else crawl.in_tables
        self._classes: dict[type, Reference] = {}
        if not kinds:
            self.memory = SharedMemory(tracked.value for tracked in crawl.objects.values())
        elif crawl.only_changes:  # a simulator's own `state_dict` may hold views
            self.memory = SharedMemory(())

    def persistent_id(self, obj: Any) -> Reference | None:
        if (tracked := self._objects.get(id(obj))) is None or tracked.kind in self._kinds:
            if id(obj) in self._in_tables and type(obj) is not tuple:
                path = self._crawl.path_in_table(obj, self._copied)
                return (TRACKED, path) if path else None
            if not isinstance(obj, NAMED):
                return None
        elif not (isinstance(obj, type) or (id(obj) in self._copied and tracked.kind == "opaque")):
            return TRACKED, tracked.path
        if isinstance(obj, type) and (obj.__module__ == "__main__" or "<" in obj.__qualname__):
            # The launcher will define it again, and `isinstance` must hold for that one.
            if obj not in self._classes:
                self._classes[obj] = "main", obj.__qualname__, dump_stored(obj)
            return self._classes[obj]
        return super().persistent_id(obj)

    def reducer_override(self, obj: object) -> Reduced:
        if not self._crawl.may_copy(obj):
            raise TypeError(f"a copy cannot stand in for a {type(obj).__name__}")
        return super().reducer_override(obj)


def users_classes(crawl: Crawl) -> dict[str, type]:
    """Find the user's classes that the crawl leads to, by those names that only one has.

    This finds a class that a function has defined, and the launcher's classes on a worker.
    """
    waiting = [tracked.value for tracked in crawl.objects.values()]
    waiting += [item for tracked in crawl.objects.values() for item in tracked.children.values()]
    seen: dict[int, object] = {}
    while waiting:
        value = waiting.pop()
        with suppress(Exception):  # a proxy need not let itself be read
            value = getattr(value, "fget", None) or getattr(value, "__func__", value)
        code = value if isinstance(value, type | FunctionType) else type(value)
        if id(code) not in seen and is_users(code.__module__):
            seen[id(code)] = code
            waiting += referred_to_by(code)
    classes = [code for code in seen.values() if isinstance(code, type)]
    names = [cls.__qualname__ for cls in classes]
    return {name: cls for name, cls in zip(names, classes, strict=True) if names.count(name) == 1}
