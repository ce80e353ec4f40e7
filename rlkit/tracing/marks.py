"""Which code may be recorded: the mark, and the one rule that reads it."""

import inspect
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from rlkit.tracing import code_names

# The mark is a constant in the function's code, so a running frame shows it and a pickle keeps it.
_MARK = "rlkit.traceable"
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "typing_extensions", "gymnasium"}
# The code of these reads only its arguments, or does plumbing for the code that calls it.
_TRUSTED = {"rlkit", "torch", "numpy", "abc", "contextlib", "functools", "importlib", "typing"}


class Untraceable(Exception):
    """A call cannot be replayed, and the message says why."""


class Unmarked(Untraceable):
    """Code of the user's ran that lacks `@traceable`."""


class TryAgain(Untraceable):
    """This call cannot be replayed, but the next may well be."""


def refuse_tracing(reason: str) -> None:
    """Does nothing, but a recording that gets here is given up for this reason."""


def mark(function: Any) -> bool:
    """Mark the Python functions in a callable. Returns whether it has any."""
    layers = _layers(function)
    for layer in layers:
        if _MARK not in (constants := layer.__code__.co_consts):
            layer.__code__ = layer.__code__.replace(co_consts=(*constants, _MARK))
    return bool(layers)


def _layers(function: Any) -> list[Any]:
    """The Python functions in a callable, from its outermost decorator inwards."""
    own = [function] if inspect.isfunction(function) else []
    for name in ("__func__", "func", "fget", "__wrapped__"):
        if callable(inner := getattr(function, name, None)):
            return own + _layers(inner)
    return own


def is_marked(function: Any) -> bool:
    call = getattr(function, "forward", type(function).__call__)
    return any(_MARK in layer.__code__.co_consts for layer in _layers(function) or _layers(call))


@lru_cache(maxsize=4096)
def author_of(module: str | None) -> str:
    """Whose code a module holds: "rlkit", "library" or "user"."""
    package = str(module).partition(".")[0]
    is_pythons = package.startswith("namedtuple_") or module == code_names.__name__
    if package in _LIBRARIES or is_pythons:  # a namedtuple's `__new__`, or a stand-in for `getattr`
        return "library"
    return "rlkit" if package == "rlkit" else "user"


def author_at(frame: FrameType) -> str:
    return author_of(frame.f_globals.get("__name__"))


@lru_cache(maxsize=4096)
def is_trusted(module: str | None) -> bool:
    """Whether guards need not follow the globals of this module's code."""
    return str(module).partition(".")[0] in _TRUSTED and module != code_names.__name__


def is_trusted_at(frame: FrameType | None) -> bool:
    """Whether a frame runs trusted code. Any other library's code counts as that of its caller."""
    while frame and not is_trusted(frame.f_globals.get("__name__")):
        if author_at(frame) == "user":
            return False
        frame = frame.f_back
    return True


def lacks_mark(frame: FrameType) -> bool:
    """Whether a function that is about to run needs the mark, and does not have it.

    A user's function is covered if a user's function called it, as that one has passed this rule.
    It needs a mark of its own if rlkit called it, or torch did as the `forward` of a module.
    """
    if author_at(frame) != "user" or _MARK in frame.f_code.co_consts:
        return False
    caller = frame.f_back
    while caller and author_at(caller) == "library" and caller.f_code.co_name != "_call_impl":
        caller = caller.f_back
    return caller is None or author_at(caller) != "user"


def is_covered(frame: FrameType | None) -> bool:
    """Whether a frame runs a marked function, or a user's that such a function has called."""
    while frame and _MARK not in frame.f_code.co_consts:
        if author_at(frame) == "rlkit":
            return False
        frame = frame.f_back
    return frame is not None


def describe(code: CodeType) -> str:
    return f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno})"
