"""The back ends with workers: sending them requests, watching them, and replacing them."""

import os
import pickle
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlkit import logger
from rlkit.actors.remote import Question, act_together, asked_actors
from rlkit.checks import InputError
from rlkit.envs.copies.spares import close_spares
from rlkit.envs.registry import export_registry
from rlkit.envs.values import name_envs
from rlkit.run.pickling import dumps
from rlkit.samplers.backends.group import EnvGroup, warn_of_lost_episodes
from rlkit.samplers.backends.processes import ProcessWorker
from rlkit.samplers.backends.ray_actors import RayWorker
from rlkit.samplers.backends.request_log import RequestLog
from rlkit.samplers.backends.worker import WorkerError, WorkerLost
from rlkit.samplers.loop import Report

_IMPORT_SECONDS = 60  # opening a request may import torch, which the timeout is not meant for
_CHECK_SECONDS = 0.2


class Worker(Protocol):
    """The parent's end of a worker. Where the worker is gone, a method raises `WorkerLost`."""

    where: str

    def __init__(self, number: int, indices: range, setup: bytes, timeout: float) -> None: ...

    @staticmethod
    def room_for(n_workers: int) -> Any:
        """A context in which that many workers are started."""

    @staticmethod
    def publish(message: bytes) -> Any:
        """The message in the form in which `send` takes it, for any number of workers."""

    @staticmethod
    def wait(workers: Collection[Any], seconds: float) -> list[Any]:
        """The workers that have something to `receive`."""

    def send(self, message: Any) -> None: ...

    def send_actions(self, message: bytes) -> None:
        """Answer its question."""

    def receive(self) -> tuple[str, Any]:
        """A result, an error, a question, or the steps so far."""

    def check(self, watched: bool) -> int | None:
        """Check that a silent worker is alive. Returns its step count if it has made progress."""

    def dismiss(self) -> None:
        """Ask it to close its envs."""

    def end(self, deadline: float) -> None: ...


@dataclass(eq=False)
class _Assignment:
    """A share of the envs, and the worker that holds it now."""

    number: int
    indices: range
    worker: Worker
    restarts: int = 0
    # The requests that it has yet to answer. All but the last bring a new worker up to date.
    pending: list[Any] = field(default_factory=list)
    question: Question | None = None  # while it waits for this process to act
    restoring: bool = False
    deadline: float = 0.0

    @property
    def name(self) -> str:
        return f"worker {self.number} ({self.worker.where}, {name_envs(self.indices)})"


class WorkerPool:
    """Each worker holds a run of neighbouring envs. A request is one message each way.

    If the policy acts in this process, the workers also ask for their actions at every step. They
    are answered together, once each has either asked or finished.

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
        close_spares()  # a simulator may allow only one live copy
        self._timeout = timeout or float("inf")
        self._max_restarts = max_restarts
        self._request_log = RequestLog() if max_restarts else None
        self._owner = os.getpid()
        self._kind = RayWorker if backend == "ray" else ProcessWorker
        self._setup = pickle.dumps((host, export_registry()))
        self._assignments: list[_Assignment] = []
        edges = [number * n_envs // n_workers for number in range(n_workers + 1)]
        try:
            with self._kind.room_for(n_workers):
                for number in range(n_workers):
                    share = range(*edges[number : number + 2])
                    self._assignments.append(_Assignment(number, share, self._start(number, share)))
        except BaseException:
            self.close(wait=False)
            raise

    def _start(self, number: int, indices: range) -> Worker:
        return self._kind(number, indices, self._setup, self._timeout + _IMPORT_SECONDS)

    def request(self, name: str, seed: int, *args: Any, report: Report | None = None) -> list[Any]:
        """Every worker's answer. They also report progress if a bar or a timeout needs it."""
        message = self._pack(name, seed, args, report)
        results = self.exchange(message, report)
        if self._request_log is None:
            return results
        if name == "get_states":
            self._request_log.begin_again(results)
        else:
            self._request_log.add(name, seed, args, message)
            # A batch that this process acted for cannot be repeated once the weights have changed.
            if asked_actors or self._request_log.is_long():
                self.request("get_states", seed)
        return results

    def _is_watched(self, report: Report | None) -> bool:
        return report is not None or self._timeout < float("inf")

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

    def exchange(self, message: bytes, report: Report | None = None) -> list[Any]:
        """Send a packed request to every worker, and wait for their results."""
        published = self._kind.publish(message)
        for assignment in self._assignments:
            assignment.pending = [published]
            self._send_next(assignment)
        results: dict[_Assignment, Any] = {}
        steps: dict[_Assignment, int] = {}
        next_check = time.monotonic() + _CHECK_SECONDS
        while unfinished := [each for each in self._assignments if each.pending]:
            if not (busy := {each.worker: each for each in unfinished if each.question is None}):
                self._act_for(unfinished)
                continue
            ready = self._kind.wait(busy, _CHECK_SECONDS)
            now = time.monotonic()
            if check_all := now > next_check:
                next_check = now + _CHECK_SECONDS
            for worker in busy if check_all else ready:
                assignment = busy[worker]
                try:
                    kind, content = (
                        worker.receive() if worker in ready else self._check(assignment, report)
                    )
                except WorkerLost as loss:
                    self._replace(assignment, str(loss))
                    continue
                if kind == "error":
                    raise _rebuilt(assignment.name, *content)
                if kind == "result":
                    results[assignment] = content
                    self._answered(assignment, content)
                elif kind == "question":
                    assignment.question = content
                elif content is not None:
                    assignment.deadline = time.monotonic() + self._timeout
                    steps[assignment] = content
                    if report:
                        report(sum(steps.values()))
        return [results[assignment] for assignment in self._assignments]

    def _act_for(self, waiting: list[_Assignment]) -> None:
        answers = act_together([each.question for each in waiting if each.question])
        for assignment, actions in zip(waiting, answers, strict=True):
            assignment.question, assignment.deadline = None, time.monotonic() + self._timeout
            try:
                assignment.worker.send_actions(pickle.dumps(actions))
            except WorkerLost as loss:
                self._replace(assignment, str(loss))

    def _check(self, assignment: _Assignment, report: Report | None) -> tuple[str, Any]:
        steps = assignment.worker.check(self._is_watched(report))
        late = steps is None and time.monotonic() > assignment.deadline
        if late and not self._kind.wait([assignment.worker], 0):
            raise WorkerLost(f"made no step within the timeout of {self._timeout:g} seconds")
        return "progress", steps

    def _send_next(self, assignment: _Assignment) -> None:
        try:
            assignment.worker.send(assignment.pending[0])
        except WorkerLost as loss:
            self._replace(assignment, str(loss))
        assignment.deadline = time.monotonic() + self._timeout + _IMPORT_SECONDS

    def _answered(self, assignment: _Assignment, result: Any) -> None:
        del assignment.pending[0]
        if assignment.restoring:
            assignment.restoring = False
            warn_of_lost_episodes(result, "restart")
        if assignment.pending:
            self._send_next(assignment)

    def _replace(self, assignment: _Assignment, cause: str) -> None:
        loss = f"{assignment.name} {cause}"
        if self._request_log is None:
            raise WorkerError(loss) from None
        if assignment.restarts == self._max_restarts:
            raise WorkerError(
                f"{loss}, and has used up max_restarts={assignment.restarts}"
            ) from None
        assignment.restarts += 1
        logger.log(f"{loss}; replacing it (restart {assignment.restarts} of {self._max_restarts})")
        begun = time.monotonic()
        # In this order, a CPU that is reserved on Ray is not given up in between.
        lost = assignment.worker
        assignment.worker = self._start(assignment.number, assignment.indices)
        lost.end(deadline=0)
        for other in self._assignments:  # the restart must not count against their timeouts
            other.deadline += time.monotonic() - begun
        history = self._request_log.history(assignment.number, assignment.indices, self._pack)
        assignment.pending = [*map(self._kind.publish, history), assignment.pending[-1]]
        assignment.restoring = bool(history)
        self._send_next(assignment)

    def close(self, wait: bool = True) -> None:
        """End the workers. With `wait` they get a moment to close their envs."""
        assignments, self._assignments = self._assignments, []
        if os.getpid() != self._owner:
            return  # in a fork of the process that owns them
        for assignment in assignments:
            assignment.worker.dismiss()
        deadline = time.monotonic() + (5 if wait else 0)
        for assignment in assignments:
            assignment.worker.end(deadline)


def _rebuilt(name: str, pickled: bytes | None, trace: str) -> BaseException:
    note = f"In {name}:\n{trace.rstrip()}"
    with suppress(Exception):
        error = pickle.loads(pickled or b"")
        error.add_note(note)
        return error
    return WorkerError(note)
