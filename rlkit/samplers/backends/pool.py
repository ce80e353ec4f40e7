"""The back ends with workers: sending them requests, watching them, and replacing them."""

import os
import pickle
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlkit import logger
from rlkit.checks import InputError
from rlkit.envs.registry import export_registry
from rlkit.run.pickling import dumps
from rlkit.samplers.backends.group import EnvGroup, warn_of_lost_episodes
from rlkit.samplers.backends.journal import Journal
from rlkit.samplers.backends.processes import ProcessWorker
from rlkit.samplers.backends.ray_actors import RayWorker
from rlkit.samplers.backends.worker import WorkerError, WorkerLost
from rlkit.samplers.loop import Report

_IMPORT_SECONDS = 60  # opening a request may import torch, which the timeout is not meant for
_CHECK_SECONDS = 0.2


class Worker(Protocol):
    """The parent's end of a worker. Where the worker is gone, a method raises `WorkerLost`."""

    where: str

    @staticmethod
    def publish(message: bytes) -> Any:
        """The message in the form in which `send` takes it, for any number of workers."""

    @staticmethod
    def wait(workers: Collection[Any], seconds: float) -> list[Any]:
        """Those that have something to `receive`."""

    def send(self, message: Any) -> None: ...

    def receive(self) -> tuple[str, Any]:
        """A result, an error, or the steps so far."""

    def check(self, watched: bool) -> int | None:
        """Look at a silent worker. The steps so far, if it turns out to have gone on."""

    def dismiss(self) -> None:
        """Ask it to close its envs."""

    def end(self, deadline: float) -> None: ...


@dataclass(eq=False)
class _Post:
    """A share of the envs, and the worker that holds it now."""

    number: int
    indices: range
    worker: Worker
    restarts: int = 0
    # The requests that it has yet to answer. All but the last bring a new worker up to date.
    owed: list[Any] = field(default_factory=list)
    restoring: bool = False
    deadline: float = 0.0

    @property
    def name(self) -> str:
        envs = f"envs {self.indices[0]} to {self.indices[-1]}"
        return f"worker {self.number} ({self.worker.where}, {envs})"


class WorkerPool:
    """Each worker holds a run of neighbouring envs. A request is one message each way.

    `host(indices)` makes the object that handles requests in a worker. With `max_restarts` that
    must be an `EnvGroup`, and the first request `build`.
    """

    def __init__(
        self,
        n_envs: int,
        n_workers: int,
        timeout: float | None,
        host: type = EnvGroup,
        backend: str = "process",
        max_restarts: int = 0,
    ) -> None:
        self._patience = timeout or float("inf")
        self._max_restarts = max_restarts
        self._journal = Journal() if max_restarts else None
        self._owner = os.getpid()
        self._kind = RayWorker if backend == "ray" else ProcessWorker
        self._setup = pickle.dumps((host, export_registry()))
        self._posts: list[_Post] = []
        edges = [number * n_envs // n_workers for number in range(n_workers + 1)]
        try:
            with self._kind.room_for(n_workers):
                for number in range(n_workers):
                    share = range(*edges[number : number + 2])
                    self._posts.append(_Post(number, share, self._start(number, share)))
        except BaseException:
            self.close(wait=False)
            raise

    def _start(self, number: int, indices: range) -> Worker:
        return self._kind(number, indices, self._setup, self._patience + _IMPORT_SECONDS)

    def request(self, name: str, seed: int, *args: Any, report: Report | None = None) -> list[Any]:
        """Every worker's answer. They also report progress if a bar or a timeout needs it."""
        message = self._pack(name, seed, args, report)
        results = self._exchange(message, report)
        if self._journal is None:
            return results
        if name == "get_states":
            self._journal.begin_again(results)
        else:
            self._journal.add(name, seed, args, message)
            if self._journal.is_long():
                self.request("get_states", seed)
        return results

    def _is_watched(self, report: Report | None) -> bool:
        return report is not None or self._patience < float("inf")

    def _pack(
        self, name: str, seed: int, args: tuple[Any, ...], report: Report | None = None
    ) -> bytes:
        try:
            return dumps((name, seed, args, self._is_watched(report)))
        except Exception as error:
            raise InputError(
                f"the env or the policy cannot be sent to worker processes ({error}); "
                "make it picklable, or use n_parallel=1"
            ) from error

    def _exchange(self, message: bytes, report: Report | None = None) -> list[Any]:
        published = self._kind.publish(message)
        for post in self._posts:
            post.owed = [published]
            self._send_next(post)
        results: dict[_Post, Any] = {}
        steps: dict[_Post, int] = {}
        next_check = time.monotonic() + _CHECK_SECONDS
        while busy := {post.worker: post for post in self._posts if post.owed}:
            ready = self._kind.wait(busy, _CHECK_SECONDS)
            now = time.monotonic()
            if check_all := now > next_check:
                next_check = now + _CHECK_SECONDS
            for worker in busy if check_all else ready:
                post = busy[worker]
                try:
                    kind, content = worker.receive() if worker in ready else self._ask(post, report)
                except WorkerLost as loss:
                    self._replace(post, str(loss))
                    continue
                if kind == "error":
                    raise _rebuilt(post.name, *content)
                if kind == "result":
                    results[post] = content
                    self._answered(post, content)
                elif content is not None:
                    post.deadline, steps[post] = time.monotonic() + self._patience, content
                    if report:
                        report(sum(steps.values()))
        return [results[post] for post in self._posts]

    def _ask(self, post: _Post, report: Report | None) -> tuple[str, Any]:
        steps = post.worker.check(self._is_watched(report))
        late = steps is None and time.monotonic() > post.deadline
        if late and not self._kind.wait([post.worker], 0):
            raise WorkerLost(f"made no step within the timeout of {self._patience:g} seconds")
        return "progress", steps

    def _send_next(self, post: _Post) -> None:
        try:
            post.worker.send(post.owed[0])
        except WorkerLost as loss:
            self._replace(post, str(loss))
        post.deadline = time.monotonic() + self._patience + _IMPORT_SECONDS

    def _answered(self, post: _Post, result: Any) -> None:
        del post.owed[0]
        if post.restoring:
            post.restoring = False
            warn_of_lost_episodes(result, "restart")
        if post.owed:
            self._send_next(post)

    def _replace(self, post: _Post, cause: str) -> None:
        loss = f"{post.name} {cause}"
        if self._journal is None:
            raise WorkerError(loss) from None
        if post.restarts == self._max_restarts:
            raise WorkerError(f"{loss}, and has used up max_restarts={post.restarts}") from None
        post.restarts += 1
        logger.log(f"{loss}; replacing it (restart {post.restarts} of {self._max_restarts})")
        begun = time.monotonic()
        # In this order, a CPU that is reserved on Ray is not given up in between.
        lost, post.worker = post.worker, self._start(post.number, post.indices)
        lost.end(deadline=0)
        for other in self._posts:  # nobody listened to them meanwhile
            other.deadline += time.monotonic() - begun
        history = self._journal.history(post.number, post.indices, self._pack)
        post.owed = [*map(self._kind.publish, history), post.owed[-1]]
        post.restoring = bool(history)
        self._send_next(post)

    def close(self, wait: bool = True) -> None:
        """End the workers. With `wait` they get a moment to close their envs."""
        posts, self._posts = self._posts, []
        if os.getpid() != self._owner:
            return  # in a fork of the process that owns them
        for post in posts:
            post.worker.dismiss()
        deadline = time.monotonic() + (5 if wait else 0)
        for post in posts:
            post.worker.end(deadline)


def _rebuilt(name: str, pickled: bytes | None, trace: str) -> BaseException:
    note = f"In {name}:\n{trace.rstrip()}"
    with suppress(Exception):
        error = pickle.loads(pickled or b"")
        error.add_note(note)
        return error
    return WorkerError(note)
