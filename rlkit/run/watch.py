"""Noticing state that a snapshot cannot reach, such as a counter in a function's closure.

Restoring it would be wrong as often as right: a closure also holds the launcher's settings, which
the next launch may change. So it is only compared with what it was when training started.
"""

import inspect
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from rlkit.run.kinds import is_from_a_library
from rlkit.run.names import is_ours
from rlkit.run.stored import dump_stored

_MOST_BYTES = 2**24  # comparing more than this at every snapshot would slow training down
_Getter = Callable[[], Any]


def _variables(function: Any) -> Iterator[tuple[str, _Getter]]:
    """What a user's function can keep from call to call."""
    if not inspect.isfunction(function) or is_ours(function):
        return
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    yield from ((name, partial(getattr, cell, "cell_contents")) for name, cell in cells)
    yield "default arguments", lambda: (function.__defaults__, function.__kwdefaults__)
    yield "attributes", lambda: vars(function)
    if not is_from_a_library(function.__globals__.get("__name__", "")):
        for name in _names_in(function.__code__) & function.__globals__.keys():
            yield name, partial(function.__globals__.get, name)


def _names_in(code: Any) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if inspect.iscode(constant))
    return set(code.co_names).union(*inner)


class Watch:
    """`anchors` has the path of each object that snapshots do hold, by its id."""

    def __init__(self, anchors: Mapping[int, str]) -> None:
        self._anchors = anchors
        self._watched: dict[str, tuple[_Getter, int | None]] = {}

    def add_function(self, path: str, function: Any) -> None:
        for name, get in _variables(getattr(function, "__func__", function)):
            self.add(f"{name} in {path}", get)

    def add(self, name: str, get: _Getter) -> None:
        self._watched[name] = get, self._fingerprint(get)

    def _fingerprint(self, get: _Getter) -> int | None:
        """None if there is no telling whether the value changes."""
        with suppress(Exception):
            if len(pickled := dump_stored(get(), self._anchors)) <= _MOST_BYTES:
                return zlib.crc32(pickled)
        return None

    def changed(self) -> list[str]:
        """The names of what has changed, or may have. Each is given once."""
        names = [
            name
            for name, (get, first) in self._watched.items()
            if first is None or self._fingerprint(get) != first
        ]
        for name in names:
            del self._watched[name]
        return names
