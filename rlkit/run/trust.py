"""What stands in for code, and for the names of code, in a file that is opened without trust."""

import os
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from rlkit.checks import InputError

_ADVICE = "if you trust the file, pass trusted=True (--trusted on the command line)"


class Sealed:
    """Stands in for a user's own object."""

    def __init__(self, type_name: str) -> None:
        self.message = (
            f"this {type_name} is stored as a pickle, which can run code when it is opened; "
            + _ADVICE
        )

    def __repr__(self) -> str:
        return f"<sealed: {self.message!r}>"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(vars(self).get("message", name))


class UntrustedText(str):
    """A stored string of the form `module:Name`. It is ordinary text, but makes no env."""


def mark_untrusted(text: str) -> str:
    """Whatever stands before a colon may be imported, unless it is an absolute path."""
    return UntrustedText(text) if ":" in text and not os.path.isabs(text) else text


def map_text(function: Callable[[str], str], data: Any) -> Any:
    """A copy of plain data, with `function` applied to each string in it."""
    if isinstance(data, str):
        return function(data)
    if isinstance(data, dict):
        return type(data)(map_text(function, pair) for pair in data.items())
    if type(data) in (list, tuple, set):
        return type(data)(map_text(function, item) for item in data)
    return data


def refuse_untrusted(value: Any) -> None:
    """Call this on whatever is about to name an env or to be passed to one."""
    if isinstance(value, UntrustedText):
        raise InputError(f"the stored text {value!r} names a module to import; {_ADVICE}")
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value.flat)
    if isinstance(value, dict | list | tuple | set | deque):
        for item in value.items() if isinstance(value, dict) else value:
            refuse_untrusted(item)
