"""All that differs between Linux, macOS and Windows.

A run in one process needs nothing of Unix. Workers and sweeps need its process groups and its
inherited file descriptors. This module imports no NumPy, because it must be able to act before
NumPy is loaded.
"""

import errno
import io
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

# Accelerate is the BLAS of NumPy on macOS. It heeds this variable, and not threadpoolctl.
ACCELERATE_THREADS = "VECLIB_MAXIMUM_THREADS"
ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMEXPR")}
ONE_THREAD[ACCELERATE_THREADS] = "1"

HANGUP: int | None = getattr(signal, "SIGHUP", None)  # what a terminal sends when it closes


def limit_accelerate_threads() -> None:
    """Limit macOS's BLAS to one thread, which is possible only before NumPy is imported."""
    if sys.platform == "darwin" and "numpy" not in sys.modules:
        os.environ.setdefault(ACCELERATE_THREADS, "1")


def has_unlimited_accelerate() -> bool:
    return sys.platform == "darwin" and ACCELERATE_THREADS not in os.environ


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_display() -> bool:
    if sys.platform in ("darwin", "win32"):
        return "SSH_CONNECTION" not in os.environ
    return bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def escape_unencodable_output() -> None:
    """Escape the characters that stdout cannot encode, as when it is redirected on Windows."""
    stream = sys.stdout
    if isinstance(stream, io.TextIOWrapper) and not stream.encoding.lower().startswith("utf"):
        stream.reconfigure(errors="backslashreplace")


def is_reader_gone(error: OSError) -> bool:
    """Whether a write failed because the pipe or the terminal has closed."""
    if sys.platform == "win32" and error.errno == errno.EINVAL:
        return True
    return error.errno in (errno.EPIPE, errno.EIO, errno.ECONNRESET)


def has_process_groups() -> bool:
    """Whether this system has process groups, which the functions below need."""
    return hasattr(os, "killpg")


def start_python(
    program: str, descriptors: Sequence[int], sys_path: Sequence[str], **options: Any
) -> subprocess.Popen[bytes]:
    """Start an interpreter that inherits the descriptors, with those and `sys_path` as argv.

    It leads a process group of its own, so Ctrl-C reaches only the parent, which then ends it.
    """
    return subprocess.Popen(
        [sys.executable, "-u", "-c", program, *map(str, (*descriptors, *sys_path))],
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,
        **options,
    )


def kill_group(leader: int = 0) -> None:
    """Kill a process of `start_python` and all that it has started. 0 means this process."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def terminate_main_thread() -> None:
    """Send the main thread SIGTERM, which also ends a system call that it waits in."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def die_with_parent(lifeline: int) -> None:
    """Kill this process group once the pipe closes, whose other end only the parent holds."""

    def watch() -> None:
        os.read(lifeline, 1)
        kill_group()

    threading.Thread(target=watch, daemon=True).start()
    # A thread cannot run while an env is stuck in C code that holds the interpreter. On Linux the
    # kernel can then do the same.
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


@contextmanager
def with_variables(changes: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables in the block, and then put back what they were."""
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            os.environ.pop(name, None)
        os.environ.update(before)
