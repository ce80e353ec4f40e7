"""Noticing that something which a recorded call read has changed since.

search.py finds what the call can read, and adds it here. `hold` runs before every replay, so each
kind of guard is kept as columns, which are compared without a loop in Python.
"""

from collections.abc import Callable, Iterable, Mapping, Sized
from itertools import chain
from operator import call, getitem, is_
from typing import Any

import torch

from rlkit.tracing.watchable import PLAIN

_END = (object(),)  # follows each container's contents, so that a change of its length shows


class Guards:
    """What a recorded call read, and the values that it found there.

    `tensors` has every tensor that was found, by its id. A program reads their values anew.
    """

    def __init__(self) -> None:
        self.tensors: dict[int, torch.Tensor] = {}
        self.texts: set[str] = set()  # the names and strings that the call may use as keys
        self._items: tuple[list[Any], ...] = [], [], []  # namespaces, names, values
        self._kept_items: set[tuple[int, str]] = set()
        self._attributes: tuple[list[Any], ...] = [], [], []  # objects, names, values
        self._results: tuple[list[Any], ...] = [], [], []  # functions, results, descriptions
        self._contents: tuple[list[Any], ...] = [], []  # live iterables, and all that they held
        self._empty: list[Any] = []
        # Namespaces, their sizes, their newest keys, their keys, and the names looked up in them.
        self._namespaces: tuple[list[Any], ...] = [], [], [], [], []
        self._filled: list[Any] = []  # the keys of those that are not empty

    def keep_item(self, namespace: Mapping[str, Any], name: str) -> Any:
        """Watch `namespace[name]`, and return it. The value that is kept first counts."""
        if (key := (id(namespace), name)) not in self._kept_items:
            self._kept_items.add(key)
            _append(self._items, namespace, name, namespace[name])
        return namespace[name]

    def keep_attribute(self, owner: object, name: str) -> Any:
        """Watch an attribute that is not in a namespace, such as a slot, and return it."""
        _append(self._attributes, owner, name, value := getattr(owner, name))
        return value

    def keep_result(self, read: Callable[[], Any], description: str) -> None:
        """Watch the result of `read()`, by equality. It is called before each replay."""
        _append(self._results, read, read(), description)

    def keep_contents(self, iterable: Iterable[Any]) -> list[Any]:
        """Watch the entries of a container or a dict's view, in their order, and return them."""
        entries = list(iterable)
        self._contents[0].extend([iterable, _END])
        self._contents[1].extend([*entries, *_END])
        return entries

    def keep_empty(self, container: Sized) -> None:
        self._empty.append(container)

    def keep_absent(self, namespace: Mapping[str, Any], keys: set[str], names: set[str]) -> None:
        """Watch that a namespace which had `keys` gains none of `names`, which may still grow."""
        _append(self._namespaces, namespace, -1, None, keys, names)

    def hold(self) -> bool:
        """Whether everything is as it was when it was kept."""
        (functions, results, _), (iterables, entries) = self._results, self._contents
        try:
            return (
                not any(self._empty)
                and list(map(call, functions)) == results
                and _same(getitem, *self._items)
                and _same(getattr, *self._attributes)
                and (
                    all(map(is_, chain.from_iterable(iterables), entries))
                    or all(map(_is_same, chain.from_iterable(iterables), entries))
                )
                and self._new_name() is None
            )
        except (LookupError, AttributeError, ValueError):
            return False

    def changed(self) -> str:
        """Describe what keeps the guards from holding, for a message."""
        for namespace, name, value in zip(*self._items, strict=True):
            if name not in namespace or not _is_same(namespace[name], value):
                return repr(name)
        if name := self._new_name():
            return repr(name)
        for read, result, description in zip(*self._results, strict=True):
            if read() != result:
                return description
        return "a list, a dict or a variable"

    def _new_name(self) -> str | None:
        """A watched name that a namespace has gained, or None.

        A new key always comes last, so most calls need only look at sizes and last keys.
        """
        namespaces, sizes, newest, *keys_and_names = self._namespaces
        if (
            list(map(len, namespaces)) != sizes
            or list(map(next, map(reversed, self._filled))) != newest
        ):
            for namespace, keys, names in zip(namespaces, *keys_and_names, strict=True):
                if new := (namespace.keys() & names) - keys:
                    return min(new)
            self._filled = [namespace.keys() for namespace in namespaces if namespace]
            sizes[:], newest[:] = map(len, namespaces), map(next, map(reversed, self._filled))
        return None


def _append(columns: tuple[list[Any], ...], *entries: Any) -> None:
    any(map(list.append, columns, entries))


def _same(
    look_up: Callable[..., Any], owners: list[Any], names: list[str], kept: list[Any]
) -> bool:
    """Whether the names still hold these values. Most are the very same objects."""
    return all(map(is_, map(look_up, owners, names), kept)) or all(
        map(_is_same, map(look_up, owners, names), kept)
    )


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in PLAIN and a == b)
