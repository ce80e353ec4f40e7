"""What a recorded call does besides computing tensors, such as setting a buffer's priorities."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, ParamSpec

_Arguments = ParamSpec("_Arguments")


class _Now(threading.local):
    recorder: Any = None  # the `Recorder` that is listening
    steps: list[Any] | None = None  # those that the running marked function has taken so far


now = _Now()


def unrecorded() -> AbstractContextManager[None]:
    """A block that no recording sees, and no replay repeats."""
    return now.recorder.paused() if now.recorder else nullcontext()


def repeated_after_replay(function: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Keep a function out of a recording, and call it after each replay with that one's tensors.

    It must copy those that it keeps. A second call with the same values must change nothing, as a
    recorded call is replayed at once.
    """

    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        if now.recorder:
            now.recorder.after_replay(function, *args, **kwargs)
            now.recorder.has_lasting_effect = True
        with unrecorded():
            function(*args, **kwargs)

    return call
