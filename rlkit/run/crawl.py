"""The crawl, which finds whatever an algorithm, a callback or an env holds, without their help.

A resume builds every object again, by running the launcher. The objects that the crawl finds at
the start are therefore *anchors*: each has a path that is the same in the next process, and gets
its state back in place, so an optimizer still holds the policy's own weights. What appears later
is pickled, with its references to anchors kept as paths. state.py does the saving and restoring.
"""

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
from rlkit.run.stable_names import is_ours
from rlkit.run.stored_pickles import NAMED, StoredPickler, dump_stored

Path = tuple[str, ...]  # such as ("self", ".nets", "[0]")

_GLOBAL_GENERATORS = {id(getattr(draw, "__self__", 0)) for draw in (np.random.rand, random.random)}
_MANY_ITEMS = 64
_SMALL_BYTES = 2**16
_SEEN_INTO = ("types", "torch.utils.data")  # these modules' classes are as plain as a user's
_checksums: list[dict[Any, int]] = []


@contextmanager
def standing_still() -> Iterator[None]:
    """No array changes within the block, so one that several envs share is read once."""
    _checksums.append({})
    try:
        yield
    finally:
        _checksums.pop()


@dataclass(slots=True, eq=False)
class Anchor:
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
    path: Path
    only_changes: bool
    is_users: bool
    has_state_dict: bool = False
    skipped: Collection[str] = ()
    attributes: dict[str, Any] | None = None
    children: dict[str, Any] = field(default_factory=dict)
    mark: Any = None
    state: Any = None
    restored: Collection[str] = ()
    outline: Any = None
    settings: Any = None

    def read(self) -> dict[str, Any]:
        """The attributes that it has now."""
        found = read_attributes(self.kind, self.value)
        for name in self.skipped:
            found.pop(name, None)
        return found


class Crawl:
    """The anchors that some named roots lead to, by their ids.

    An object that has a `state_dict` is saved by that, and one of an installed library is pickled
    whole. Of what a function or a class holds, only the changes are saved, so that the launcher's
    settings stay the launcher's.
    """

    only_changes = False

    def __init__(self) -> None:
        self.roots: dict[str, Any] = {}
        self.anchors: dict[int, Anchor] = {}
        # A data set has no anchors within. Here are its parts, with their holders and labels.
        self.in_tables: dict[int, tuple[Any, Any, str]] = {}

    def add(self, name: str, value: Any, kind: str | None = None) -> None:
        """With `kind`, it is taken to be that, and its own `state_dict` is not called."""
        self.roots[name] = value
        self._add((name,), value, self.only_changes, True, kind)
        for anchor in self.anchors.values():
            if anchor.kind == "opaque" and anchor.path[0] == name:
                anchor.mark = self.mark_of(anchor)

    def add_class(self, cls: type) -> None:
        """Add the attributes that its instances share, and the variables of its methods."""
        if f"class {cls.__qualname__}" not in self.roots:
            self.anchors.pop(id(cls), None)  # it may have been met as a constant
            self.add(f"class {cls.__qualname__}", cls, "class")

    def unsaved(self) -> list[Anchor]:
        """Those that are neither seen into nor pickled, such as an open file."""
        return [a for a in self.anchors.values() if a.kind == "opaque" and a.mark is None]

    def mark_of(self, anchor: Anchor) -> Any:
        """Something small that differs once its state does. None if there is no telling."""
        value = anchor.value
        if anchor.kind == "array":
            if value.nbytes <= _SMALL_BYTES:
                return value.tobytes()
            known = _checksums[-1] if _checksums else {}
            if (place := (value.ctypes.data, value.shape, value.strides)) not in known:
                known[place] = zlib.crc32(np.ascontiguousarray(value).view(np.uint8).data)
            return known[place]
        with suppress(Exception):
            if anchor.kind in CONTAINERS or isinstance(value, np.random.Generator):
                return zlib.crc32(marshal.dumps(read_state(anchor.kind, value), 2))
            pickler = AnchorPickler(self, {id(value)}, WITH_STATE)
            return zlib.crc32(pickler.dumps(read_state(anchor.kind, value)))
        return None

    # What a crawl of envs does otherwise

    def kind_of(self, value: Any) -> str:
        kind, cls = kind_of(value), type(value)
        is_foreign = not (is_users(cls.__module__) or is_ours(cls))
        is_foreign &= not f"{cls.__module__}.".startswith(tuple(f"{name}." for name in _SEEN_INTO))
        return "opaque" if kind == "object" and is_foreign else kind

    def is_covered(self, value: Any, state_dict_owner: type) -> bool:
        """Whether its `state_dict` holds all. An inherited one lacks what a subclass has added."""
        is_extended = is_users(type(value).__module__) and not is_users(state_dict_owner.__module__)
        return not (is_extended or kind_of(value) == "module")

    def not_saved(self, value: Any) -> set[str]:
        return not_saved(value)

    def may_copy(self, value: Any) -> bool:
        """Whether a pickle of it may take its place."""
        return True

    def misfit(self, error: InputError) -> None:
        """What to do about saved state that does not fit."""
        raise error

    def _add(
        self, path: Path, value: Any, only_changes: bool, users: bool, given: str | None = None
    ) -> None:
        if type(value) in SCALARS or id(value) in self.anchors:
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
        anchor = Anchor(value, kind, path, only_changes, users and not only_changes, bool(owner))
        self.anchors[id(value)] = anchor
        anchor.outline = outline_of(kind, value)
        if (owner or kind == "tensor") and not only_changes:
            anchor.settings = read_settings(value)
        if kind in WITH_STATE and only_changes:
            anchor.mark = self.mark_of(anchor)
            if getattr(value, "nbytes", 0) <= _SMALL_BYTES:
                anchor.state = copy.deepcopy(read_state(kind, value))
        elif kind not in ("constant", "opaque", *WITH_STATE):
            anchor.skipped = (
                self.not_saved(value) if hasattr(value, "__dict__") or kind == "object" else ()
            )
            anchor.attributes = attributes = anchor.read()
            items = attributes.get(ITEMS, ())
            if only_changes and len(items) >= _MANY_ITEMS:
                anchor.mark = self.mark_of(anchor)  # a data set is compared as a whole
            anchor.children = {f".{name}": v for name, v in attributes.items() if name != ITEMS}
            if anchor.mark is not None:
                self._add_to_table(value)
            elif not isinstance(value, set):
                anchor.children.update(labelled(items))
            for label, child in anchor.children.items():
                self._add((*path, label), child, only_changes, users)

    def _add_to_table(self, holder: Any) -> None:
        items = holder.values() if isinstance(holder, dict) else holder
        if not SCALARS.issuperset(map(type, items)):
            for label, item in labelled(holder):
                if isinstance(item, dict | list | tuple | set | np.ndarray):
                    self.in_tables[id(item)] = item, holder, label
                    self._add_to_table(() if isinstance(item, np.ndarray) else item)

    def path_in_table(self, value: Any, changed: Collection[int]) -> Path | None:
        """None if the table has changed, since it is then stored with all its parts."""
        if id(value) in self.anchors:
            return None if id(value) in changed else self.anchors[id(value)].path
        _, holder, label = self.in_tables[id(value)]
        path = self.path_in_table(holder, changed)
        return path and (*path, label)

    def child(self, value: Any, label: str) -> Any:
        """What it held under this part of a path at the start. A KeyError if nothing."""
        anchor = self.anchors.get(id(value))
        if anchor and anchor.mark is None:
            return anchor.children[label]
        return dict(labelled((anchor.attributes or {}).get(ITEMS) if anchor else value))[label]


def labelled(items: Any) -> Iterable[tuple[str, Any]]:
    """The items of a dict, a list or a tuple, each with its part of a path."""
    if isinstance(items, dict):
        pairs = enumerate(items.items())
        return ((f"[{k!r}]" if type(k) in SCALARS else f"[#{i}]", v) for i, (k, v) in pairs)
    is_sequence = isinstance(items, list | tuple)
    return ((f"[{index}]", item) for index, item in enumerate(items if is_sequence else ()))


class AnchorPickler(StoredPickler):
    """It refers to anchors by their paths, apart from those of the `copied` ids or kinds."""

    def __init__(
        self, crawl: Crawl, copied: Collection[int], kinds: Collection[str], device: Any = None
    ) -> None:
        super().__init__(device)
        self._crawl, self._anchors, self._copied, self._kinds = crawl, crawl.anchors, copied, kinds
        self._in_tables = {} if kinds else crawl.in_tables
        self._classes: dict[type, Any] = {}
        if not kinds:
            self.memory = SharedMemory(anchor.value for anchor in crawl.anchors.values())
        elif crawl.only_changes:  # a simulator's own `state_dict` may hold views
            self.memory = SharedMemory(())

    def persistent_id(self, obj: Any) -> Any:
        if (anchor := self._anchors.get(id(obj))) is None or anchor.kind in self._kinds:
            if id(obj) in self._in_tables and type(obj) is not tuple:
                path = self._crawl.path_in_table(obj, self._copied)
                return path and ("anchor", path)
            if not isinstance(obj, NAMED):
                return None
        elif not (isinstance(obj, type) or (id(obj) in self._copied and anchor.kind == "opaque")):
            return "anchor", anchor.path
        if isinstance(obj, type) and (obj.__module__ == "__main__" or "<" in obj.__qualname__):
            # The launcher will define it again, and `isinstance` must hold for that one.
            if obj not in self._classes:
                self._classes[obj] = "main", obj.__qualname__, dump_stored(obj)
            return self._classes[obj]
        return super().persistent_id(obj)

    def reducer_override(self, obj: Any) -> Any:
        if not self._crawl.may_copy(obj):
            raise TypeError(f"a copy cannot stand in for a {type(obj).__name__}")
        return super().reducer_override(obj)


def users_classes(crawl: Crawl) -> dict[str, type]:
    """The classes that the anchors and their code lead to, by those names that only one has.

    This finds a class that a function has defined, and the launcher's classes on a worker.
    """
    waiting = [anchor.value for anchor in crawl.anchors.values()]
    waiting += [item for anchor in crawl.anchors.values() for item in anchor.children.values()]
    seen: dict[int, Any] = {}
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
