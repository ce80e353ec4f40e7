"""Noticing state that a snapshot cannot reach, such as a counter in a function's closure.

Restoring it would be wrong as often as right: a closure also holds the launcher's settings, which
the next launch may change. So it is only compared with what it was when training started.
"""

import inspect
import io
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch

from rlkit.run.kinds import is_from_a_library
from rlkit.run.names import is_ours
from rlkit.run.pickling import Pickler

_MAX_BYTES = 2**24  # comparing more than this at every snapshot would slow training down
_Getter = Callable[[], Any]


def _variables(function: Any) -> Iterator[tuple[str, _Getter]]:
    """What a user's function can keep from call to call."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    yield from ((name, partial(getattr, cell, "cell_contents")) for name, cell in cells)
    yield "default arguments", lambda: (function.__defaults__, function.__kwdefaults__)
    yield "attributes", lambda: vars(function)
    if not is_from_a_library(function.__globals__.get("__name__", "")):
        for name in _names_in(function.__code__) & function.__globals__.keys():
            yield name, partial(function.__globals__.get, name)


def _class_variables(cls: type) -> Iterator[tuple[str, _Getter]]:
    """The methods of a user's class, and the attributes that its instances share."""
    for base in cls.__mro__:
        if not (is_ours(base) or is_from_a_library(base.__module__)):
            for name, value in list(vars(base).items()):
                is_data = not (hasattr(type(value), "__get__") or name.startswith(("__", "_abc_")))
                if is_data or isinstance(value, FunctionType | classmethod | staticmethod):
                    yield name, partial(getattr, base, name)


def _names_in(code: Any) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if inspect.iscode(constant))
    return set(code.co_names).union(*inner)


class _Fingerprinter(Pickler):
    """Its pickles are never opened. Two of them are equal if the value has not changed."""

    anchors: Mapping[int, str]

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, type) or id(obj) in self.anchors:
            return id(obj)  # Python itself adds caches to a class, so `add_code` looks into it
        if type(obj) is torch.Tensor:
            return obj.detach().cpu().numpy().tobytes()  # torch's own pickle holds an address
        return None


class Watch:
    """`anchors` has the path of each object that snapshots do hold, by its id."""

    def __init__(self, anchors: Mapping[int, str]) -> None:
        self._anchors = anchors
        self._watched: list[tuple[str, _Getter, int | None]] = []
        self._code: set[Any] = set()

    def add_code(self, path: str, code: Any) -> None:
        """Watch what a user's function or class keeps, and what the code that it uses keeps."""
        code = code.__func__ if inspect.ismethod(code) else code
        is_code = inspect.isfunction(code) or isinstance(code, type)
        if not is_code or is_ours(code) or code in self._code:
            return
        self._code.add(code)
        for name, get in _class_variables(code) if isinstance(code, type) else _variables(code):
            try:
                value = get()
            except ValueError:  # a closure's cell may still be empty
                value = None
            if not (isinstance(code, type) and inspect.isroutine(value)):
                self.add(f"{name} in {path}", get)
            if callable(value) and not is_from_a_library(getattr(value, "__module__", "")):
                self.add_code(path, value)

    def add(self, name: str, get: _Getter) -> None:
        self._watched.append((name, get, self._fingerprint(get)))

    def _fingerprint(self, get: _Getter) -> int | None:
        """None if there is no telling whether the value changes."""
        pickler = _Fingerprinter(stream := io.BytesIO())
        pickler.anchors = self._anchors
        with suppress(Exception):
            pickler.dump(get())
            if stream.tell() <= _MAX_BYTES:
                return zlib.crc32(stream.getvalue())
        return None

    def changed(self) -> list[str]:
        """The names of what has changed, or may have. Each is given once."""
        names = [
            name
            for name, get, first in self._watched
            if first is None or self._fingerprint(get) != first
        ]
        self._watched = [entry for entry in self._watched if entry[0] not in names]
        return names
