"""The keys under which attributes are stored.

A public attribute, or a user's, goes by its name. Each of rlkit's classes lists its other
attributes in `__rlkit_keys__`, so that they can be renamed without affecting a stored run.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from rlkit.checks import InputError
from rlkit.run.names import is_ours

MARK = "@"  # starts a stored key of ours, which no attribute of a user's can then collide with


@dataclass(frozen=True)
class Keys:
    """The mappings go from a key, which never changes, to the attribute's present name.

    saved: what training may change. A resume restores it.
    fixed: what a resume builds again. Only a pickle of the whole object holds it.
    transient: names of what is never stored. The class has a default for each.
    parts: the class of each attribute that is a part. Its keys are stored as the holder's own, so
        that state can move into a part, or out of it, without affecting a stored run.
    """

    saved: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[str, str] = field(default_factory=dict)
    transient: tuple[str, ...] = ()
    parts: Mapping[str, type] = field(default_factory=dict)


@lru_cache(maxsize=1024)
def keys_of(cls: Any) -> Keys:
    """Those of the class, its bases and its parts together, with the mark before each key.

    A part's attribute is named `part.attribute`.
    """
    saved: dict[str, str] = {}
    fixed: dict[str, str] = {}
    transient: list[str] = []
    parts: dict[str, type] = {}
    for keys in (vars(base)["__rlkit_keys__"] for base in cls.__mro__ if _declares_keys(base)):
        saved |= {MARK + key: name for key, name in keys.saved.items()}
        fixed |= {MARK + key: name for key, name in keys.fixed.items()}
        transient += keys.transient
        parts |= keys.parts
    for part, part_class in parts.items():
        keys = keys_of(part_class)
        saved |= {key: f"{part}.{name}" for key, name in keys.saved.items()}
        fixed |= {key: f"{part}.{name}" for key, name in keys.fixed.items()}
        transient += [f"{part}.{name}" for name in keys.transient]
    return Keys(saved, fixed, tuple(transient), parts)


def _declares_keys(cls: type) -> bool:
    return "__rlkit_keys__" in vars(cls) and is_ours(cls)


def has_keys(cls: type) -> bool:
    return any(map(_declares_keys, cls.__mro__))


def by_key(cls: type, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """An instance's attributes as they are stored, without the transient ones."""
    keys = keys_of(cls)
    key_of = {name: key for key, name in {**keys.saved, **keys.fixed}.items()}
    flat = {name: value for name, value in attributes.items() if name not in keys.parts}
    for part in filter(attributes.get, keys.parts):
        flat |= {f"{part}.{name}": value for name, value in vars(attributes[part]).items()}
    return {key_of.get(name, name): v for name, v in flat.items() if name not in keys.transient}


def by_name(cls: type, stored: Mapping[str, Any], live: Any = None) -> dict[str, Any]:
    """The reverse of `by_key`. The parts of a `live` instance are written to; else they are new."""
    keys = keys_of(cls)
    name_of = {**keys.saved, **keys.fixed}
    new: dict[str, Any] = {name: object.__new__(part) for name, part in keys.parts.items()}
    attributes = new if live is None else {}
    for key, value in stored.items():
        if isinstance(key, str) and key.startswith(MARK) and key not in name_of:
            raise InputError(f"the saved {key[1:]!r} has no place in a {cls.__name__}")
        part, _, name = name_of.get(key, "").rpartition(".")
        if part:
            vars(getattr(live, part, new[part]))[name] = value
        else:
            attributes[name or key] = value
    return attributes


def not_saved(value: Any) -> set[str]:
    """The keys that a resume leaves as the launcher made them."""
    names = set(keys_of(value.__class__).fixed)
    for namespace in (*map(vars, type(value).__mro__), getattr(value, "__dict__", {})):
        for listing in ("not_saved", "_not_saved"):
            listed = namespace.get(listing)
            if isinstance(listed, str | tuple | list | set | frozenset):
                names.update([listed] if isinstance(listed, str) else map(str, listed))
    return names | set(by_key(type(value), dict.fromkeys(names))) | {"not_saved"}
