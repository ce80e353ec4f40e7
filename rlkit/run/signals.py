"""SIGTERM as an exception, so that a preempted process cleans up as it does after Ctrl-C."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Terminated(SystemExit):
    """Uncaught, it ends the program quietly, with the status that a shell gives to SIGTERM."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)

    def __str__(self) -> str:
        return "received SIGTERM"


def _terminate(*_: object) -> None:
    # A scheduler and a parent may each send the signal. The second must not cut the clean-up short.
    handled = sys.exception()
    while handled is not None:
        if isinstance(handled, Terminated):
            return
        handled = handled.__context__
    raise Terminated


def _may_set_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def keeping_sigterm_handler() -> Iterator[None]:
    """Whatever handler the block sets is taken away after it."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if before is not None and _may_set_handlers():
            signal.signal(signal.SIGTERM, before)


@contextmanager
def raising_on_sigterm() -> Iterator[None]:
    """A handler that the program has set for itself stays in force."""
    with keeping_sigterm_handler():
        if _may_set_handlers() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _terminate)
        yield


def describe_exit(code: int) -> str:
    """What became of a process, from its `returncode`."""
    if code >= 0:
        return f"died with exit code {code}"
    return f"was killed by {next((s.name for s in signal.Signals if s == -code), -code)}"
