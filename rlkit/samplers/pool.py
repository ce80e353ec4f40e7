"""The back end with worker processes."""

import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from typing import Any

from rlkit._checks import InputError
from rlkit.envs.registry import export_registry
from rlkit.run.pickling import dumps
from rlkit.samplers.group import EnvGroup
from rlkit.samplers.loop import Report

_THREAD_VARIABLES = ("OMP", "OPENBLAS", "MKL", "NUMEXPR")
_IMPORT_SECONDS = 60  # opening a request may import torch, which the timeout is not meant for

# A fresh interpreter: a fork can hang after torch has used threads, and multiprocessing's spawn
# would run the launcher again.
_PROGRAM = (
    "import sys; channel, lifeline, *sys.path[:] = sys.argv[1:]; del sys.argv[1:];"
    "from rlkit.samplers.worker import serve; serve(int(channel), int(lifeline))"
)


class WorkerError(RuntimeError):
    """A worker died or stopped answering, or its exception could not be rebuilt here."""


class _Worker:
    def __init__(self, number: int, indices: range) -> None:
        self.connection, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        threads = {f"{name}_NUM_THREADS": "1" for name in _THREAD_VARIABLES}
        try:
            descriptors = theirs.fileno(), lifeline
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, *map(str, (*descriptors, *sys.path))],
                env=os.environ | threads | {"VECLIB_MAXIMUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the parent, which then ends its workers
            )
        finally:
            theirs.close()
            os.close(lifeline)
        self.name = f"worker {number} (pid {self.process.pid}, envs {indices[0]} to {indices[-1]})"

    def send(self, message: bytes) -> None:
        try:
            self.connection.send_bytes(message)
        except OSError:
            raise self.death() from None

    def receive(self) -> tuple[str, Any]:
        try:
            message = self.connection.recv_bytes()
        except (EOFError, OSError):
            raise self.death() from None
        kind, content = pickle.loads(message)
        if kind == "error":
            raise self._rebuilt(*content)
        return kind, content

    def _rebuilt(self, pickled: bytes | None, trace: str) -> BaseException:
        note = f"In {self.name}:\n{trace.rstrip()}"
        with suppress(Exception):
            error = pickle.loads(pickled or b"")
            error.add_note(note)
            return error
        return WorkerError(note)

    def death(self) -> WorkerError:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        code = self.process.returncode
        if code is not None and code < 0:
            return WorkerError(f"{self.name} was killed by {signal.Signals(-code).name}")
        return WorkerError(f"{self.name} died with exit code {code}")

    def end(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(max(0, deadline - time.monotonic()))
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        os.close(self._lifeline)


class WorkerPool:
    """Each worker holds a run of neighbouring envs. A request is one message each way.

    `host(indices)` makes the object that handles requests in a worker.
    """

    def __init__(
        self, n_envs: int, n_workers: int, timeout: float | None, host: type = EnvGroup
    ) -> None:
        if os.name != "posix":
            raise InputError("worker processes need Linux or macOS; use n_parallel=1")
        self._timeout = timeout
        self._owner = os.getpid()
        self._workers: list[_Worker] = []
        edges = [number * n_envs // n_workers for number in range(n_workers + 1)]
        shares = [range(*edges[number : number + 2]) for number in range(n_workers)]
        try:
            for number, share in enumerate(shares):
                self._workers.append(_Worker(number, share))
            registry = export_registry()
            for worker, share in zip(self._workers, shares, strict=True):
                worker.send(pickle.dumps((host, share, registry)))
        except BaseException:
            self.close(wait=False)
            raise

    def request(self, name: str, seed: int, *args: Any, report: Report | None = None) -> list[Any]:
        """Every worker's answer. They also report progress if a bar or a timeout needs it."""
        try:
            message = dumps((name, seed, args, bool(report or self._timeout)))
        except Exception as error:
            raise InputError(
                f"the env or the policy cannot be sent to worker processes ({error}); "
                "make it picklable, or use n_parallel=1"
            ) from error
        for worker in self._workers:
            worker.send(message)
        patience = self._timeout or float("inf")
        deadlines = dict.fromkeys(self._workers, time.monotonic() + patience + _IMPORT_SECONDS)
        results, steps = {}, {}
        while deadlines:
            ready = wait([worker.connection for worker in deadlines], timeout=0.2)
            for worker in list(deadlines):
                if worker.connection in ready:
                    kind, content = worker.receive()
                    if kind == "result":
                        results[worker] = content
                        del deadlines[worker]
                        continue
                    deadlines[worker], steps[worker] = time.monotonic() + patience, content
                    if report:
                        report(sum(steps.values()))
                elif worker.connection.poll():
                    continue
                elif worker.process.poll() is not None:  # a child of its env holds the pipe open
                    raise worker.death()
                elif time.monotonic() > deadlines[worker]:
                    raise WorkerError(
                        f"{worker.name} made no step within the timeout of {patience:g} seconds"
                    )
        return [results[worker] for worker in self._workers]

    def close(self, wait: bool = True) -> None:
        """End the workers. With `wait` they get a moment to close their envs."""
        workers, self._workers = self._workers, []
        if os.getpid() != self._owner:
            return  # in a fork of the process that owns them
        for worker in workers:
            worker.connection.close()
        deadline = time.monotonic() + (5 if wait else 0)
        for worker in workers:
            worker.end(deadline)
