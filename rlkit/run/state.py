"""Saving and restoring whatever an algorithm and its callbacks hold, without their help.

A resume builds every object again, by running the launcher. The objects that exist when training
starts are therefore *anchors*: each has a path of keys that is the same in the next process, and
gets its state back in place, so an optimizer still holds the policy's own weights. What appears
later is stored by value, with its references to anchors kept as paths.
"""

import inspect
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from rlkit.checks import InputError
from rlkit.run.keys import MARK, not_saved
from rlkit.run.kinds import (
    WITH_ATTRIBUTES,
    attributes_of,
    extends_its_kind,
    is_only_attributes,
    kind_of,
    read_attributes,
    read_state,
    write_attributes,
    write_state,
)
from rlkit.run.migrations import FORMAT_VERSION
from rlkit.run.migrations.format_1 import upgrade_attributes
from rlkit.run.plain import SCALARS, Encoded
from rlkit.run.references import StateDecoder, StateEncoder, pickled_by_path
from rlkit.run.watch import Watch


def _children(path: str, kind: str | None, value: Any) -> Iterator[tuple[str, Any]]:
    if kind in WITH_ATTRIBUTES:
        yield from ((f"{path}.{key}", item) for key, item in read_attributes(value).items())
    elif kind == "dict":
        for index, (key, item) in enumerate(value.items()):
            yield f"{path}[{key!r}]" if type(key) in SCALARS else f"{path}[#{index}]", item
    elif isinstance(value, list | tuple | deque):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))


def callback_key(callback: Any) -> str:
    """The name that its state is stored under. A partial's includes that of its function."""
    if isinstance(callback, partial):
        return f"partial({callback_key(callback.func)})"
    return getattr(callback, "__name__", type(callback).__name__)


def _root(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def _no_place(path: str) -> InputError:
    return InputError(
        f"cannot resume: the snapshot holds {path}, which the launcher no longer builds. Build it "
        "again under that name; or, to go on without it, list its attribute in `not_saved`"
    )


class LiveState:
    """The state of `owner`, of its callbacks and of all that they hold.

    Make it when training starts. `warn` is told once of anything that is not saved or restored.
    """

    def __init__(
        self, owner: Any, callbacks: Mapping[str, Any], warn: Callable[[str], None]
    ) -> None:
        self._anchors: dict[str, tuple[str, Any]] = {}
        self._paths: dict[int, str] = {}
        self._initial: dict[str, list[str]] = {}  # the attributes that each object starts with
        self._reported: set[str] = set()
        self._callbacks, self._warn = list(callbacks), warn
        self._add("self", owner, "object")
        for path, callback in callbacks.items():
            holder = getattr(callback, "__self__", callback)
            self._add(path, holder, kind_of(holder))
        unsaved = [pair for item in callbacks.items() for pair in self._add_callable(*item)]
        self._add_extensions()
        self._pickled_paths = pickled_by_path(self._paths, self._anchors)
        self._watch = Watch(self._pickled_paths)
        routines = [(p, v) for p, (_, v) in self._anchors.items() if inspect.isroutine(v)]
        for path, value in [*unsaved, *routines]:
            if inspect.isroutine(value) or isinstance(value, type):
                self._watch.add_code(path, value)
            elif id(value) not in self._paths:
                self._watch.add(path, partial(lambda held: held, value))

    def _add(self, path: str, value: Any, kind: str | None) -> None:
        if id(value) in self._paths:
            return
        if kind is not None:
            self._paths[id(value)] = path
            self._anchors[path] = kind, value
        if kind in WITH_ATTRIBUTES:
            self._initial[path] = list(read_attributes(value))
        for child_path, child in _children(path, kind, value):
            if type(child) not in SCALARS:
                self._add(child_path, child, kind_of(child))
        if kind == "module":
            # Its state_dict holds their numbers, but other objects may refer to them.
            for name, tensor in (*value.named_parameters(), *value.named_buffers()):
                self._add(f"{path}.{name}", tensor, "constant")
            for name, module in value.named_modules():
                is_stock = type(module).__module__.startswith(("torch.", "rlkit."))
                self._add(f"{path}.{name}", module, "constant" if is_stock else "object")

    def _add_extensions(self) -> None:
        """Add the attributes of users' subclasses of lists, optimizers and the like.

        They come last, so that an object that is also held elsewhere keeps that other path.
        """
        while found := [
            (path, attributes_of(kind, value) or {})
            for path, (kind, value) in self._anchors.items()
            if path not in self._initial and extends_its_kind(kind, value)
        ]:
            for path, attributes in found:
                self._initial[path] = list(attributes)
                for key, item in attributes.items():
                    self._add(f"{path}.{key}", item, kind_of(item))

    def _add_callable(self, path: str, callback: Any) -> Iterator[tuple[str, Any]]:
        """Make anchors of what a callback holds, and yield the parts that can only be watched."""
        if isinstance(callback, partial):
            yield from self._add_callable(f"{path}.func", callback.func)
            for name, value in (*enumerate(callback.args), *callback.keywords.items()):
                self._add_held(f"{path}[{name!r}]", value)
                yield f"{path}[{name!r}]", value
        elif inspect.isfunction(callback):
            yield path, callback
        else:
            holder = getattr(callback, "__self__", callback)
            self._add_held(path, holder)
            yield path, holder
            yield path, holder if isinstance(holder, type) else type(holder)
            yield path, callback if inspect.isroutine(callback) else callback.__call__

    def _add_held(self, path: str, value: Any) -> None:
        """No attribute holds it, so even an object with slots must be restored in place."""
        slotted = "object" if is_only_attributes(value, slots=True) else None
        self._add(path, value, kind_of(value) or slotted)

    def capture(self, device: torch.device) -> Encoded:
        encoder = StateEncoder(self._paths, self._pickled_paths, device)
        states: dict[str, Any] = {}
        for path, (kind, value) in self._anchors.items():
            if kind == "constant":
                continue
            state = encoder.entry(path, read_state(kind, value), kind in ("dict", "collection"))
            states[path] = {"kind": kind, "state": state}
            if (attributes := attributes_of(kind, value)) is not None:
                encoded = {k: encoder.entry(f"{path}.{k}", item) for k, item in attributes.items()}
                initial = self._initial.get(path, [])
                gone = [key for key in initial if key not in encoded and not hasattr(value, key)]
                states[path].update(attributes=encoded, initial=initial, deleted=gone)
        objects, lost = encoder.pickled_objects()
        if news := sorted({*lost, *self._watch.changed()} - self._reported):
            self._reported.update(news)
            self._warn(
                f"snapshots cannot hold {', '.join(news)}: a resume will start that afresh. If it "
                "affects training, keep it in an attribute that can be pickled, or override "
                "state_dict and load_state_dict; if not, list an attribute in `not_saved`"
            )
        return Encoded(format_version=FORMAT_VERSION, states=states, objects=objects)

    def restore(self, saved: Mapping[str, Any], device: torch.device) -> None:
        saved = upgrade_attributes(saved, self._anchors)
        states = self._placed(saved["states"])
        decoder = StateDecoder(self._find, saved["objects"], device)
        for path, entry in states.items():
            kind, value = self._anchors[path]
            try:
                for state in decoder.entries({path: entry["state"]}).values():
                    write_state(kind, value, state)
                if "attributes" in entry:
                    write_attributes(value, decoder.entries(entry["attributes"]))
                for name in entry.get("deleted", ()):
                    if not name.startswith(MARK) and name in read_attributes(value):
                        object.__delattr__(value, name)
            except Exception as error:
                cause = " ".join(str(error).split())
                raise InputError(f"cannot restore {path} from the snapshot: {cause}") from error

    def _find(self, path: str) -> Any:
        if path not in self._anchors:
            raise _no_place(path)
        return self._anchors[path][1]

    def _placed(self, states: Mapping[str, Any]) -> dict[str, Any]:
        """The saved states that are to be restored. One that has no place is an error."""
        placed, given_up = {}, self._removed_callbacks(states)
        for path, entry in states.items():  # a parent comes before its children
            if any(f"{path}.".startswith((f"{start}.", f"{start}[")) for start in given_up):
                continue
            kind, value = self._anchors.get(path, (None, None))
            if kind is None or kind != entry["kind"]:
                raise _no_place(path)
            if "attributes" in entry:
                skipped = not_saved(value)
                given_up += [f"{path}.{key}" for key in skipped & entry["attributes"].keys()]
                attributes = {k: v for k, v in entry["attributes"].items() if k not in skipped}
                # What training made is not there yet. What was there from the start must be.
                for key in sorted(attributes.keys() & entry["initial"]):
                    if not (key.startswith(MARK) or hasattr(value, key)):
                        raise _no_place(f"{path}.{key}")
                entry = entry | {"attributes": attributes}
            placed[path] = entry
        return placed

    def _removed_callbacks(self, states: Mapping[str, Any]) -> list[str]:
        """Taking a callback off the list is the way to go on with a run that it stopped. But if
        another that holds state has come instead, it may be the same one under a new name."""
        saved = {_root(path) for path in states}
        live = {_root(path) for path, (kind, _) in self._anchors.items() if kind != "constant"}
        removed = sorted(saved - {"self", *self._callbacks})
        if removed and (added := sorted(live - saved)):
            raise InputError(
                f"cannot resume: the snapshot holds the state of {removed[0]}, but the launcher "
                f"now has {added[0]}. If it is the same, give it its old name; if not, resume "
                "for an iteration with neither, and then add the new one"
            )
        for name in removed:
            self._warn(f"{name} is no longer passed to train(), so its saved state is not used")
        return removed
