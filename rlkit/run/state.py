"""Saving what a crawl has found as plain data, and putting that back.

An object's entry has its `state`, as of an array, or its `state_dict`; the attributes that have
`changed` since the start, of which some are `new`; those that were `deleted`, or `lost` because no
pickle can hold them; and the user's numbers and strings that were `kept` as they were.
`first` has the settings that its state held at the start.
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from operator import is_
from typing import Any

from rlkit.checks import InputError
from rlkit.run.crawl import Crawl, CrawlPickler, ObjectPath, Tracked, users_classes
from rlkit.run.migrations.crawls import upgrade_entries
from rlkit.run.object_contents import (
    CONTAINERS,
    ITEMS,
    SCALARS,
    WITH_STATE,
    kind_of,
    no_place,
    outline_of,
    read_settings,
    read_state,
    write_attribute,
    write_setting,
    write_state,
)
from rlkit.run.pickling import Device
from rlkit.run.stored_pickles import Destination, load_stored

SavedObject = dict[str, Any]
_ABSENT = object()


def capture(crawl: Crawl, device: Device | None = None) -> dict[str, Any]:
    """Save the state of all that the crawl tracks, as plain data.

    Its `roots` are those that have state, and `lost` names what training made and no pickle can
    hold. Tensors on `device` will go to the device of the run that resumes.
    """
    objects = crawl.objects.values()
    marked = (tracked for tracked in objects if tracked.mark is not None)
    moved = {id(tracked.value) for tracked in marked if tracked.mark != crawl.mark_of(tracked)}
    copied = {key for key in moved if crawl.objects[key].kind == "opaque"}
    states: dict[ObjectPath, SavedObject] = {}
    links: dict[ObjectPath, SavedObject] = {}
    lost: list[str] = []
    for tracked in objects:
        kind, value = tracked.kind, tracked.value
        if tracked.has_state_dict:
            states[tracked.path] = {"state_dict": value.state_dict()}
        elif kind in WITH_STATE and (
            tracked.mark is None or tracked.restored or id(value) in moved
        ):
            states[tracked.path] = {"kind": kind, "state": read_state(kind, value)}
        if tracked.settings:
            states[tracked.path]["first"] = tracked.settings
        if tracked.attributes is not None and (
            entry := _entry(tracked, id(value) in moved, copied)
        ):
            links[tracked.path] = entry
        if (
            tracked.outline is not None
            and (now := outline_of(kind, value) or ()) != tracked.outline
        ):
            if now[0] > tracked.outline[0]:
                lost.append(f"the new hooks of {''.join(tracked.path)}")
            if now[1:] != tracked.outline[1:] and tracked.path in states:
                states[tracked.path]["is_resized"] = True
    pickler = partial(CrawlPickler, crawl, moved)
    return {
        # A state is a copy of the data that it refers to, whereas attributes keep their identity.
        "states": _pickled(states, lost, partial(pickler, (*WITH_STATE, *CONTAINERS))),
        "links": _pickled(links, lost, partial(pickler, (), device)),
        "roots": sorted({path[0] for path in (*states, *links)}),
        "lost": lost,
    }


def _entry(tracked: Tracked, has_moved: bool, copied: set[int]) -> SavedObject:
    first, now = tracked.attributes or {}, tracked.read()
    changed, kept = {}, {}
    for name, item in now.items():
        before = first.get(name, _ABSENT)
        is_same = item is before or (
            _same_items(item, before) and not has_moved if name == ITEMS else _equal(item, before)
        )
        if not is_same or name in tracked.restored or (copied and _holds(item, copied)):
            changed[name] = item
        elif (
            tracked.is_users
            and tracked.kind != "callable"
            and name != "device"
            and _is_plain(item, name == ITEMS)
        ):
            kept[name] = item
    entry: SavedObject = {"kept": kept} if kept else {}
    if changed or len(now) != len(first):
        entry["changed"], entry["new"] = changed, [name for name in changed if name not in first]
        entry["deleted"] = [name for name in first if name not in now]
        if tracked.kind == "module":
            entry.update(kind="module", state=read_state("module", tracked.value))
    return entry


def _equal(now: object, before: object) -> bool:
    return type(now) in SCALARS and type(now) is type(before) and now == before


def _same_items(now: Any, before: Any) -> bool:
    if len(now) != len(before) or not all(map(is_, now, before)):
        return False
    return not isinstance(now, dict) or all(map(is_, now.values(), before.values()))


def _members(value: Any) -> Iterable[object]:
    return (*value, *value.values()) if isinstance(value, dict) else value


def _holds(value: object, ids: set[int]) -> bool:
    if id(value) in ids or not isinstance(value, tuple | list | dict):
        return id(value) in ids
    return any(id(v) in ids or (type(v) is tuple and _holds(v, ids)) for v in _members(value))


def _is_plain(value: object, is_items: bool = False) -> bool:
    if is_items or type(value) is tuple:
        return all(map(_is_plain, _members(value)))
    return type(value) in SCALARS


def _pickled(
    entries: dict[ObjectPath, SavedObject], lost: list[str], new_pickler: Callable[[], CrawlPickler]
) -> dict[str, Any]:
    """Pickle the entries. Whatever cannot be pickled is taken out, and named in `lost`."""
    if not entries:
        return {"data": pickle.dumps({}), "buffers": []}
    with suppress(Exception):
        return new_pickler().dump_apart(entries)
    for path, entry in entries.items():
        values = entry.get("changed", entry)
        for name in list(values):
            try:
                new_pickler().dump_apart(values[name])
            except Exception:
                label = f".{name}" if values is not entry and name != ITEMS else ""
                lost.append(describe((*path, label), values.pop(name)))
                entry.setdefault("lost", []).append(name)
    return new_pickler().dump_apart(entries)


def describe(path: ObjectPath, value: object) -> str:
    return f"{''.join(path)} (a {type(value).__name__})"


def restore(
    crawl: Crawl,
    saved: Mapping[str, Any],
    device: Device = "cpu",
    without: Collection[str] = (),
    only_changes: bool = False,
) -> dict[str, tuple[object, object]]:
    """Bring every tracked object back to what `capture` gave.

    Returns the user's attributes that training had not changed but the launcher has, each with its
    saved value and its new one.

    without: the roots whose saved state is left unused.
    only_changes: whatever training had not changed stays as the launcher has now made it.
    """

    def find(path: ObjectPath) -> object:
        return _ABSENT if path[0] in without else _find(crawl, path)

    entries: Iterable[tuple[str, Any, SavedObject]] | None = upgrade_entries(
        saved, crawl, without, device
    )
    if entries is None:
        classes = cache(partial(users_classes, crawl))
        states = load_stored(destination=Destination("cpu", find, classes), **saved["states"])
        links = load_stored(destination=Destination(device, find, classes), **saved["links"])
        # Arrays come first, so that a `load_state_dict` finds its views of them filled.
        pairs = *sorted(states.items(), key=lambda pair: "state_dict" in pair[1]), *links.items()
        entries = [("".join(path), find(path), entry) for path, entry in pairs]
        _refuse_unsaved_weights(crawl, {id(value) for _, value, _ in entries}, states)
        _undo_changes(crawl, {id(value): entry for _, value, entry in entries})
    edited = {}
    for name, value, entry in entries:
        if value is _ABSENT:
            continue
        tracked = crawl.objects.get(id(value)) or Tracked(value, kind_of(value), (), False, False)
        for key, saved_value in entry.get("kept", {}).items():
            new = (tracked.attributes or {}).get(key, saved_value)
            if _is_plain(new, key == ITEMS) and repr(new) != repr(saved_value):
                edited[name if key == ITEMS else f"{name}.{key}"] = saved_value, new
        try:
            _write(name, tracked, entry | {"kept": {}} if only_changes else entry)
        except InputError as error:
            crawl.misfit(error)
        if only_changes and tracked.settings:
            for key, setting in read_settings(value).items():
                if key in tracked.settings and setting == entry.get("first", {}).get(key):
                    write_setting(value, key, tracked.settings[key])
    return edited


def _find(crawl: Crawl, path: ObjectPath) -> object:
    value = crawl.roots.get(path[0], _ABSENT)
    for depth, label in enumerate(path[1:], 2):
        if id(value) in crawl.objects and label[1:] in crawl.objects[id(value)].skipped:
            return _ABSENT
        try:
            value = crawl.child(value, label)
        except KeyError:
            raise no_place("".join(path[:depth])) from None
    if id(value) not in crawl.objects and id(value) not in crawl.in_tables:
        raise no_place("".join(path))
    return value


def _refuse_unsaved_weights(crawl: Crawl, saved: set[int], paths: Collection[ObjectPath]) -> None:
    """Refuse a saved network that lacks some weights. A wholly new one starts afresh."""
    modules = {tracked.path for tracked in crawl.objects.values() if tracked.kind == "module"}
    modules &= {path[:depth] for path in paths for depth in range(len(path))}
    for key, tracked in crawl.objects.items():
        is_missing = tracked.kind == "tensor" and not tracked.only_changes and key not in saved
        if is_missing and any(
            tracked.path[:depth] in modules for depth in range(len(tracked.path))
        ):
            raise InputError(f"cannot resume: the snapshot has no {''.join(tracked.path)}")


def _undo_changes(crawl: Crawl, entries: dict[int, SavedObject]) -> None:
    """Put whatever the snapshot leaves out back to how it was at the start."""
    for key, tracked in crawl.objects.items():
        tracked.restored = ()
        if tracked.state is not None and key not in entries:
            write_state(tracked.kind, tracked.value, copy.deepcopy(tracked.state))
        elif tracked.attributes is not None:
            entry, first = _entry(tracked, False, set()), tracked.attributes
            for name in (*entry.get("changed", ()), *entry.get("deleted", ())):
                if name in entries.get(key, {}).get("lost", ()):
                    continue
                if name in first:
                    write_attribute(tracked.kind, tracked.value, name, first[name])
                elif crawl.only_changes and tracked.kind == "object":
                    object.__delattr__(tracked.value, name)


def _write(path: str, tracked: Tracked, entry: SavedObject) -> None:
    kind, value, first = tracked.kind, tracked.value, tracked.attributes or {}
    attributes = entry.get("kept", {}) | entry.get("changed", {})
    attributes = {name: item for name, item in attributes.items() if name not in tracked.skipped}
    if entry.get("kind", kind) != kind:
        raise no_place(path)
    for name in attributes.keys() - first.keys() - set(entry.get("new", ())):
        if not hasattr(value, name):
            raise no_place(path if name == ITEMS else f"{path}.{name}")
    try:
        if "state_dict" in entry:
            value.load_state_dict(entry["state_dict"])
        if entry.get("is_resized") and tracked.outline and tracked.outline[1] is not None:
            value.data = value.new_empty(entry["state"][0].shape)
        if "state" in entry:
            write_state(kind, value, entry["state"])
        for name, item in attributes.items():
            write_attribute(kind, value, name, item)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise InputError(f"cannot restore {path} from the snapshot: {cause}") from error
    for name in first.keys() & entry.get("deleted", ()):
        with suppress(AttributeError):
            delattr(value, name)
    first.update({name: item for name, item in entry.get("kept", {}).items() if name in first})
    tracked.restored = {*entry.get("changed", ()), *entry.keys() & {"state"}}
