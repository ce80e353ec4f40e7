"""Workers that are processes on this machine."""

import math
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from rlkit.checks import InputError
from rlkit.run.platforms import ONE_THREAD, has_process_groups, kill_group, start_python
from rlkit.run.signals import describe_exit
from rlkit.samplers.backends.worker import WorkerLost

# A fresh interpreter: a fork can hang after torch has used threads, and multiprocessing's spawn
# would run the launcher again.
_PROGRAM = (
    "import sys; channel, lifeline, *sys.path[:] = sys.argv[1:]; del sys.argv[1:];"
    "from rlkit.samplers.backends.worker import serve; serve(int(channel), int(lifeline))"
)


class ProcessWorker:
    @staticmethod
    def room_for(n_workers: int) -> AbstractContextManager[None]:
        if not has_process_groups():
            raise InputError(
                "worker processes need Linux or macOS; use n_parallel=1 with no timeout or "
                "max_restarts, and any algorithm but A3C"
            )
        return nullcontext()

    def __init__(self, number: int, indices: range, setup: bytes, timeout: float) -> None:
        ours, theirs = socket.socketpair()
        if timeout < math.inf:  # or a frozen worker would hold the parent in mid-message
            limit = struct.pack("ll", math.ceil(timeout), 0)
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                ours.setsockopt(socket.SOL_SOCKET, option, limit)
        for end in (ours, theirs):
            end.setblocking(True)  # whatever default timeout the program has set
        self.connection = Connection(ours.detach())
        lifeline, writing = os.pipe()
        self._lifeline = os.fdopen(writing, "wb")
        try:
            descriptors = theirs.fileno(), lifeline
            self._process = start_python(
                _PROGRAM, descriptors, sys.path, env=os.environ | ONE_THREAD
            )
        finally:
            theirs.close()
            os.close(lifeline)
        self.where = f"pid {self._process.pid}"
        # It goes with the first request: a write may wait, and workers should start together.
        self._unsent = [pickle.dumps((indices, setup))]

    @staticmethod
    def publish(message: bytes) -> bytes:
        return message

    @staticmethod
    def wait(workers: Collection[Any], seconds: float) -> list[Any]:
        by_connection = {worker.connection: worker for worker in workers}
        return [by_connection[ready] for ready in wait(list(by_connection), seconds)]

    def send(self, message: bytes) -> None:
        messages, self._unsent = [*self._unsent, message], []
        try:
            for each in messages:
                self.connection.send_bytes(each)
        except OSError:
            raise self._death() from None

    send_actions = send

    def receive(self) -> tuple[str, Any]:
        try:
            message = self.connection.recv_bytes()
        except (EOFError, OSError):
            raise self._death() from None
        return pickle.loads(message)

    def check(self, watched: bool) -> None:
        # A child of its env may hold the pipe open.
        if self._process.poll() is not None and not self.connection.poll():
            raise self._death()

    def _death(self) -> WorkerLost:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        if self._process.returncode is None:
            return WorkerLost("stopped answering")
        if self._process.returncode == -signal.SIGTERM:
            time.sleep(1)  # a scheduler signals a job's processes in turn, and ours may be next
        return WorkerLost(describe_exit(self._process.returncode))

    def dismiss(self) -> None:
        self.connection.close()

    def end(self, deadline: float) -> None:
        self.dismiss()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        if self._process.returncode != 0 and not self._lifeline.closed:
            kill_group(self._process.pid)
            self._process.wait()
        self._lifeline.close()
