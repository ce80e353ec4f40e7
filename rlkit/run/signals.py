"""SIGTERM as an exception, so that a preempted process cleans up as it does after Ctrl-C."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext


class Terminated(SystemExit):
    """SIGTERM has come. Uncaught, this ends the program quietly, with the shell's status for it."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)

    def __str__(self) -> str:
        return "received SIGTERM"

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Terminated, ()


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
def keeping_handler(number: int) -> Iterator[None]:
    """Put the signal's present handler back after the block."""
    before = signal.getsignal(number)
    try:
        yield
    finally:
        if before is not None and _may_set_handlers():
            signal.signal(number, before)


@contextmanager
def handling(number: int | None, handler: Callable[..., None]) -> Iterator[None]:
    """Handle a signal in the block, unless the program has its own handler or it is None."""
    with nullcontext() if number is None else keeping_handler(number):
        if number and _may_set_handlers() and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, handler)
        yield


def raising_on_sigterm() -> AbstractContextManager[None]:
    return handling(signal.SIGTERM, _terminate)


@contextmanager
def noticing_signals(descriptor: int) -> Iterator[None]:
    """Write each signal's number to a pipe as it comes, unless the program has such a pipe."""
    before = signal.set_wakeup_fd(descriptor) if _may_set_handlers() else None
    if before not in (None, -1):
        signal.set_wakeup_fd(before)
    try:
        yield
    finally:
        if before == -1:
            signal.set_wakeup_fd(before)


def ending_error(number: int) -> BaseException | None:
    """What the signal's handler is going to raise, if it is Python's own or rlkit's."""
    handler = signal.getsignal(number) if number else None
    if handler is _terminate:
        return Terminated()
    return KeyboardInterrupt() if handler is signal.default_int_handler else None


def describe_exit(code: int) -> str:
    """What became of a process, from its `returncode`."""
    if code >= 0:
        return f"died with exit code {code}"
    return f"was killed by {next((s.name for s in signal.Signals if s == -code), -code)}"
