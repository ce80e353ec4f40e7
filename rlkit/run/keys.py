"""The keys under which attributes are stored.

A public attribute, or a user's, goes by its name. Each of rlkit's classes lists its other
attributes in `_keys`, so that they can be renamed without affecting a stored run.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rlkit._checks import InputError
from rlkit.run.names import is_ours

MARK = "@"  # starts a stored key of ours, which no attribute of a user's can then collide with


@dataclass(frozen=True)
class Keys:
    """The mappings go from a key, which never changes, to the attribute's present name.

    saved: what training may change. A resume restores it.
    fixed: what a resume builds again. Only a pickle of the whole object holds it.
    transient: names of what is never stored. The class has a default for each.
    """

    saved: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[str, str] = field(default_factory=dict)
    transient: tuple[str, ...] = ()


def keys_of(cls: type) -> Keys:
    """Those of the class and its bases together, with the mark before each key."""
    declared = [vars(base)["_keys"] for base in cls.__mro__ if _declares_keys(base)]
    return Keys(
        {MARK + key: name for keys in declared for key, name in keys.saved.items()},
        {MARK + key: name for keys in declared for key, name in keys.fixed.items()},
        tuple(name for keys in declared for name in keys.transient),
    )


def _declares_keys(cls: type) -> bool:
    return "_keys" in vars(cls) and is_ours(cls)


def has_keys(cls: type) -> bool:
    return any(map(_declares_keys, cls.__mro__))


def by_key(cls: type, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """An instance's attributes as they are stored, without the transient ones."""
    keys = keys_of(cls)
    key_of = {name: key for key, name in {**keys.saved, **keys.fixed}.items()}
    return {
        key_of.get(name, name): value
        for name, value in attributes.items()
        if name not in keys.transient
    }


def by_name(cls: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `by_key`."""
    keys = keys_of(cls)
    name_of = {**keys.saved, **keys.fixed}
    for key in stored:
        if isinstance(key, str) and key.startswith(MARK) and key not in name_of:
            raise InputError(f"the saved {key[1:]!r} has no place in a {cls.__name__}")
    return {name_of.get(key, key): value for key, value in stored.items()}


def not_saved(value: Any) -> set[str]:
    """The keys that a resume leaves as the launcher made them."""
    names = set(keys_of(type(value)).fixed)
    for namespace in (*map(vars, type(value).__mro__), getattr(value, "__dict__", {})):
        for listing in ("not_saved", "_not_saved"):
            listed = namespace.get(listing)
            if isinstance(listed, str | tuple | list | set | frozenset):
                names.update([listed] if isinstance(listed, str) else map(str, listed))
    return names | set(by_key(type(value), dict.fromkeys(names))) | {"not_saved"}
