"""A worker process: it answers requests for its envs until its parent goes away."""

import fcntl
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


def _die_with_parent(lifeline: int) -> None:
    """The parent holds the pipe's other end and never writes, so it closes when the parent dies."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)  # this worker, and whatever its envs have started

    threading.Thread(target=watch, daemon=True).start()
    # A thread cannot run while an env is stuck in C code that holds the interpreter. On Linux the
    # kernel can then do the same.
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _failure(error: BaseException) -> tuple[bytes | None, str]:
    pickled = None
    if isinstance(error, Exception):
        with suppress(Exception):
            pickled = dumps(error)
    return pickled, "".join(traceback.format_exception(error))


def serve(channel: int, lifeline: int) -> None:
    _die_with_parent(lifeline)
    for descriptor in (channel, lifeline):
        os.set_inheritable(descriptor, False)
    connection = Connection(channel)
    host, indices, registry = connection.recv()
    import_registry(registry)
    group = host(indices)

    def send(kind: str, content: Any) -> None:
        connection.send_bytes(dumps((kind, content)))

    def report(steps: int) -> None:
        if watched:
            send("progress", steps)

    with suppress(EOFError, ConnectionError):
        while True:
            request = connection.recv_bytes()
            try:
                name, seed, args, watched = pickle.loads(request)
                report(0)
                reply = dumps(("result", group.handle(name, seed, args, report)))
            except BaseException as error:
                reply = dumps(("error", _failure(error)))
            connection.send_bytes(reply)
    group.close()
