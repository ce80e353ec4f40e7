"""A worker's side: it answers requests for its envs until its parent goes away."""

import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from rlkit.envs.registry import import_registry
from rlkit.run.pickling import dumps
from rlkit.run.terminal import outliving_the_terminal
from rlkit.samplers.loop import Report

ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMEXPR")}
ONE_THREAD["VECLIB_MAXIMUM_THREADS"] = "1"


class WorkerError(RuntimeError):
    """A worker died or stopped answering, or its exception could not be rebuilt here."""


class WorkerLost(Exception):
    """Its message says what became of the worker, and follows the worker's name."""


def _die_with_parent(lifeline: int) -> None:
    """The parent holds the pipe's other end and never writes, so it closes when the parent dies."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)  # this worker, and whatever its envs have started

    threading.Thread(target=watch, daemon=True).start()
    # A thread cannot run while an env is stuck in C code that holds the interpreter. On Linux the
    # kernel can then do the same.
    if sys.platform == "linux":
        import fcntl  # Windows, where a run in one process works, has no such module

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _failure(error: BaseException) -> tuple[bytes | None, str]:
    pickled = None
    if isinstance(error, Exception):
        with suppress(Exception):
            pickled = dumps(error)
    return pickled, "".join(traceback.format_exception(error))


def open_host(indices: range, setup: bytes) -> Any:
    host, registry = pickle.loads(setup)
    import_registry(registry)
    return host(indices)


def answer(host: Any, request: bytes, tell: Report) -> bytes:
    """The reply to a request. If the parent watches, `tell` gets the steps so far."""
    try:
        name, seed, args, watched = pickle.loads(request)
        report = tell if watched else lambda steps: None
        report(0)
        return dumps(("result", host.handle(name, seed, args, report)))
    except BaseException as error:
        return dumps(("error", _failure(error)))


def serve(channel: int, lifeline: int) -> None:
    """The program of a worker process."""
    _die_with_parent(lifeline)
    for descriptor in (channel, lifeline):
        os.set_inheritable(descriptor, False)
    connection = Connection(channel)
    try:
        host = open_host(*connection.recv())
    except EOFError:
        return
    with suppress(EOFError, ConnectionError), outliving_the_terminal():
        while True:
            request = connection.recv_bytes()
            connection.send_bytes(answer(host, request, lambda n: connection.send(("progress", n))))
    host.close()
