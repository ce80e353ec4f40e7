"""A worker's side: it answers requests for its envs until its parent goes away."""

import os
import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from rlkit.actors.remote import Actions, Question, ask_learner
from rlkit.envs.registry import import_registry
from rlkit.run.pickling import dumps
from rlkit.run.platforms import die_with_parent
from rlkit.run.terminal import outliving_the_terminal
from rlkit.samplers.loop import Report


class WorkerError(RuntimeError):
    """A worker died or stopped answering, or its exception could not be rebuilt here."""


class WorkerLost(Exception):
    """Its message says what became of the worker, and follows the worker's name."""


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


def answer(host: Any, request: bytes, tell: Report, ask: Callable[[Question], Actions]) -> bytes:
    """The reply to a request. If the parent watches, `tell` gets the steps so far. `ask` has the
    parent act."""
    ask_learner.set(ask)
    try:
        name, seed, args, watched = pickle.loads(request)
        report = tell if watched else lambda steps: None
        report(0)
        return dumps(("result", host.handle(name, seed, args, report)))
    except BaseException as error:
        return dumps(("error", _failure(error)))


def serve(channel: int, lifeline: int) -> None:
    """The program of a worker process."""
    die_with_parent(lifeline)
    for descriptor in (channel, lifeline):
        os.set_inheritable(descriptor, False)
    connection = Connection(channel)
    try:
        host = open_host(*connection.recv())
    except EOFError:
        return

    def tell(n_steps: int) -> None:
        connection.send(("progress", n_steps))

    def ask(question: Question) -> Actions:
        connection.send(("question", question))
        return connection.recv()

    with suppress(EOFError, ConnectionError), outliving_the_terminal():
        while True:
            request = connection.recv_bytes()
            connection.send_bytes(answer(host, request, tell, ask))
    host.close()
