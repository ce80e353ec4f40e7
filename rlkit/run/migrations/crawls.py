"""What formats 1 and 2 saved of an algorithm or an env, as the entries that state.py writes back.

Their paths are text, and do not always say whether an attribute is rlkit's or a subclass's. So
they are followed through the live objects, and this runs only when the state is restored.
"""

import inspect
import io
import random
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle

from rlkit.run.crawl import Crawl, labelled, users_classes
from rlkit.run.migrations.attributes import places
from rlkit.run.migrations.episodes import upgrade_running_episodes
from rlkit.run.migrations.pickles import upgrade_pickle
from rlkit.run.object_contents import (
    CONTAINERS,
    ITEMS,
    SCALARS,
    kind_of,
    no_place,
    not_saved,
    read_attributes,
    write_attribute,
)
from rlkit.run.stable_names import stable_name
from rlkit.run.stored_pickles import Destination, load_stored
from rlkit.run.trust import refuse_code

Entries = Iterator[tuple[str, Any, dict[str, Any]]]  # a path, the live object, and its entry
_GIVEN_UP = object()


def saved_roots(saved: Mapping[str, Any]) -> list[str]:
    """The names of an algorithm's roots that have state."""
    if "roots" in saved:
        return saved["roots"]
    return sorted({re.split(r"[.\[]", path)[0] for path in saved["states"]})


def upgrade_entries(
    saved: Mapping[str, Any], crawl: Crawl, without: Collection[str], device: Any
) -> Entries | None:
    """None for today's format."""
    if "links" in saved:
        return None
    if "states" in saved:
        return iter(list(_Algorithm(saved, crawl, without, device).entries()))
    layers = crawl.layers  # type: ignore[attr-defined]
    return _of_vector_env(saved, layers) if "attributes" in saved else _of_env(saved, layers)


# An algorithm and its callbacks


class _Algorithm:
    def __init__(
        self,
        saved: Mapping[str, Any],
        crawl: Crawl,
        without: Collection[str],
        device: Any,
    ) -> None:
        self._version, self._states = saved.get("format_version", 1), saved["states"]
        self._roots = {name: getattr(root, "__self__", root) for name, root in crawl.roots.items()}
        self._roots |= dict.fromkeys(without, _GIVEN_UP)
        self._device, self._objects = device, {}
        classes = cache(partial(users_classes, crawl))
        if saved["objects"]:
            pickled = upgrade_pickle(saved["objects"], self._version)
            self._objects = load_stored(pickled, Destination(device, self._find, classes))

    def _children(self, value: Any) -> dict[str, Any]:
        kind = kind_of(value)
        if isinstance(value, partial):
            given = (*enumerate(value.args), *value.keywords.items())
            function = getattr(value.func, "__self__", value.func)
            return {".func": function} | {f"[{key!r}]": item for key, item in given}
        attributes = {} if kind == "value" else read_attributes(kind, value)
        found = dict(labelled(attributes.pop(ITEMS, value)))
        found |= {f".{name}": item for name, item in attributes.items()}
        found |= {f".{name}": _GIVEN_UP for name in _left_out(value)}
        for key, place in places(type(value), self._version, True).items():
            with suppress(AttributeError):
                found[f".{key}"] = attrgetter(place)(value) if place else _GIVEN_UP
        return found

    def _find(self, path: str) -> Any:
        value, children, rest = None, self._roots, path
        while rest and value is not _GIVEN_UP:
            fitting = [k for k in children if f"{rest}.".startswith((f"{k}.", f"{k}["))]
            if not fitting:
                raise no_place(path.removesuffix(rest) + re.split(r"(?<=.)[.\[]", rest)[0])
            value, rest = children[label := max(fitting, key=len)], rest.removeprefix(label)
            children = self._children(value) if rest and value is not _GIVEN_UP else {}
        return value

    def _decoded(self, data: Any) -> Any:
        """A KeyError for an object that could not be pickled."""
        from rlkit.run.plain_data import Decoder  # imports torch, which a worker may do without

        algorithm = self

        class OldDecoder(Decoder):
            def decode_node(self, kind: str, data: dict[str, Any]) -> Any:
                match kind:
                    case "anchor":
                        return algorithm._find(data["path"])
                    case "on device":
                        return data["data"].to(algorithm._device)
                    case "object":
                        return algorithm._objects[data["index"]]
                    case "encoded":
                        return data["data"]
                    case "pickle" | "part":
                        refuse_code(f"a {kind}")
                return super().decode_node(kind, data)

        return OldDecoder(trusted=True).decode(data)

    def entries(self) -> Entries:
        for path, entry in self._states.items():
            if (value := self._find(path)) is _GIVEN_UP:
                continue
            if self._version == 1:
                entry = _as_format_2(entry, value)
            with suppress(KeyError):
                yield from self._of_state(path, value, entry["kind"], self._decoded(entry["state"]))
            attributes = {}
            for key, item in entry.get("attributes", {}).items():
                with suppress(KeyError):
                    attributes[key] = self._decoded(item)
            yield from self._of_attributes(path, value, attributes, entry.get("initial", ()))
            yield path, value, {"deleted": entry.get("deleted", ())}

    def _of_state(self, path: str, value: Any, kind: str, state: Any) -> Entries:
        if kind == "stateful":
            yield path, value, {"state_dict": state}
        elif kind == "module":
            if kind_of(value) != "module":
                raise no_place(path)
            yield path, value, {"state_dict": state["state_dict"]}
            parts = dict((*value.named_modules(), *value.named_parameters()))
            for name, switches in state["switches"].items():
                if (part := parts.get(name)) is None:
                    raise no_place(f"{path}.{name}")
                if "requires_grad" in switches and kind_of(part) == "tensor":
                    yield path, part, {"state": (part.data, None, switches["requires_grad"])}
                else:
                    yield from self._of_attributes(f"{path}.{name}", part, switches, ())
        elif kind in CONTAINERS:
            if kind_of(value) != kind:
                raise no_place(path)
            if re.search(r"[@_]episodes\.@?running$", path):
                state = upgrade_running_episodes(state)
            yield path, value, {"changed": {ITEMS: state}, "new": [ITEMS]}
        elif kind == "tensor":
            yield path, value, {"kind": kind, "state": (state, None, value.requires_grad)}
        elif kind != "object":
            yield path, value, {"kind": kind.rpartition(" ")[2], "state": state}

    def _of_attributes(
        self, path: str, value: Any, attributes: dict[str, Any], initial: Collection[str]
    ) -> Entries:
        """Nothing says which ones training changed, so a constructor's arguments count as kept."""
        known, skipped = places(type(value), self._version, True), _left_out(value)
        arguments = {
            name
            for base in type(value).__mro__
            if path == "self" and inspect.isfunction(vars(base).get("__init__"))
            for name in inspect.signature(vars(base)["__init__"]).parameters
        }
        for key, item in attributes.items():
            if (place := known.get(key, key)) is None or key in skipped or item is _GIVEN_UP:
                continue
            part, _, name = place.rpartition(".") if key in known else ("", "", key)
            if stable_name(type(value)) == "EpisodeTracker" and item is not value.running:
                item = upgrade_running_episodes(item)
            is_kept = name in arguments and type(item) in (*SCALARS, tuple)
            new = [name] if key in known or key not in initial else []
            entry = {"kept" if is_kept else "changed": {name: item}, "new": new}
            yield path, getattr(value, part) if part else value, entry


def _left_out(value: Any) -> set[str]:
    """Besides `not_saved`, the private attributes of torch's own layers, which were stored then."""
    hidden = (
        vars(value).keys() - read_attributes("module", value).keys()
        if kind_of(value) == "module"
        else ()
    )
    return not_saved(value).union(hidden)


def _as_format_2(state: Any, value: Any) -> dict[str, Any]:
    """Format 1 has no kinds, and keeps an object's attributes among its state."""
    kind = kind_of(value)
    if kind == "module" and "switches" in state:
        attributes = dict(state)
        state = {key: attributes.pop(key) for key in ("state_dict", "switches")}
        return {"kind": kind, "state": state, "attributes": attributes}
    saves_itself = (
        hasattr(type(value), "load_state_dict") and stable_name(type(value)) != "EpisodeTracker"
    )
    if saves_itself and "TrainingLoop" not in map(stable_name, type(value).__mro__):
        return {"kind": "stateful", "state": state}
    if kind in ("object", "module"):
        return {"kind": "object", "state": None, "attributes": state}
    return {"kind": kind, "state": state}


# Envs


def _of_env(saved: Mapping[str, Any], layers: list[Any]) -> Entries:
    """`layers` go from the inside out. A team gave the `state_dict` of the env within it."""
    remembering = []
    for layer in layers[::-1]:
        if stable_name(type(layer)) == "Team":
            remembering.append(layer.inner_envs()[0])
            break
        if hasattr(type(layer), "state_dict"):
            remembering.append(layer)
    for layer, memory in zip(remembering, saved["memory"], strict=True):
        if memory is not None or hasattr(layer, "load_state_dict"):
            yield type(layer).__name__, layer, {"state_dict": memory}
    yield from _of_generators(saved["generators"], layers)


def _of_generators(states: Mapping[str, Any], layers: list[Any]) -> Entries:
    """A path has the number of a layer, keys after dots, and a space's members in brackets."""
    for path, state in states.items():
        number, *keys = re.split(r"[.\[]", path.replace("]", ""))
        members: Any = {}
        value = layers[int(number)]
        for key in keys:
            members = value.spaces if isinstance(value, spaces.Dict | spaces.Tuple) else value
            members = (
                members
                if isinstance(members, dict | list | tuple)
                else getattr(members, "__dict__", {})
            )
            pairs = members.items() if isinstance(members, dict) else enumerate(members)
            place, value = next((pair for pair in pairs if str(pair[0]) == key), (None, None))
        if isinstance(value, spaces.Space):
            value = value.np_random
        elif value is not None and (other := _other_generator(value, state)):
            value = members[place] = other
        if value is not None:
            yield path, value, {"state": state}


def _other_generator(live: Any, state: Any) -> Any:
    """A new one for the state, if the env had put one of another kind in the place of `live`."""
    if isinstance(state, dict):
        bits = getattr(np.random, state["bit_generator"])
        fits = isinstance(live, np.random.Generator) and type(live.bit_generator) is bits
        return (
            None
            if fits or not issubclass(bits, np.random.BitGenerator)
            else np.random.Generator(bits())
        )
    kind = np.random.RandomState if isinstance(state[0], str) else random.Random
    return None if not isinstance(state, tuple) or isinstance(live, kind) else kind()


def _of_vector_env(saved: Mapping[str, Any], layers: list[Any]) -> Entries:
    """A layer without a `state_dict` has a pickle of its attributes, which is put back here."""
    own = [layer for layer in layers if hasattr(type(layer), "load_state_dict")]
    for layer, memory in zip(own, saved["memory"], strict=True):
        yield type(layer).__name__, layer, {"state_dict": memory}
    if (pickled := saved["attributes"]) is not None:
        parts = {f"layer {depth}": layer for depth, layer in enumerate(layers)}
        for depth, layer in enumerate(layers):
            parts |= {f"{name} of layer {depth}": item for name, item in vars(layer).items()}
        for memory, layouts in load_stored(pickled["blocks"]):
            for name, (shape, dtype, offset, strides) in layouts.items():
                parts[name] = np.ndarray(shape, dtype, memory, offset, strides)
        if pickled["tensors"]:
            refuse_code("a pickle of tensors")
            parts |= sys.modules["torch"].load(io.BytesIO(pickled["tensors"]), weights_only=False)
        states = load_stored(pickled["value"], Destination(find_tracked=parts.__getitem__))
        for layer, state in zip([x for x in layers if x not in own], states, strict=True):
            if hasattr(layer, "__setstate__") and not isinstance(layer, EzPickle):
                layer.__setstate__(state)
            else:
                attributes = (state[0] or {}) | state[1] if isinstance(state, tuple) else state
                for name, item in (attributes or {}).items():
                    write_attribute("object", layer, name, item)
    for layer, generators in zip(layers, saved["generators"], strict=True):
        yield from _of_generators(generators, [layer])
