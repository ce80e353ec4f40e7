"""One run of a sweep or a search in a process of its own, here or on a node of a Ray cluster."""

import atexit
import os
import pickle
import platform
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from rlkit.logger.relay import Relay, Sender
from rlkit.run.nested import Settings
from rlkit.run.platforms import kill_group, start_python, terminate_main_thread
from rlkit.run.signals import describe_exit

OUTPUT = "output.log"
POLL_SECONDS = 0.1
GRACE_SECONDS = 20  # for a run that is told to stop, before it is killed

_PROGRAM = (
    "import sys; channel, *sys.path[:] = sys.argv[1:]; del sys.argv[1:];"
    "from rlkit.experiment.sweep_processes import serve; serve(int(channel))"
)


@dataclass
class RunRequest:
    """All that another process needs to start or resume one run."""

    directory: Path
    launcher: bytes
    options: Settings  # of run_experiment
    gpus: float = 0  # what it reserves on Ray, which then hides the other GPUs from it
    sys_path: list[str] = field(default_factory=lambda: list(map(os.path.abspath, sys.path)))
    command: list[str] = field(default_factory=lambda: sys.orig_argv)
    senders: list[Sender] = field(default_factory=list)  # to the outputs of the processes above it
    scorer: object = None  # for a run of a search


def serve(channel: int) -> None:
    """Receive a request over the channel and run it. This is the program of a run's process."""
    os.set_inheritable(channel, False)
    connection = Connection(channel)
    request = connection.recv()

    def stop_with_parent() -> None:
        connection.poll(None)  # nothing more is sent, so this waits for the parent's end to close
        terminate_main_thread()
        time.sleep(GRACE_SECONDS)
        kill_group()

    threading.Thread(target=stop_with_parent, daemon=True).start()
    # With the parent gone, nobody else would end what the run has started.
    atexit.register(lambda: kill_group() if connection.poll() else None)
    # Importing torch takes seconds, for which the parent should not wait with its message.
    from rlkit.experiment.launcher import unpack_launcher
    from rlkit.experiment.runs import run_experiment
    from rlkit.run.context import current
    from rlkit.run.directory import describe_error, is_pruning

    sys.orig_argv, current().scorer = request.command, request.scorer
    try:
        fn, variant, cwd = unpack_launcher(request.launcher)
        os.chdir(cwd)
        for sender in request.senders:
            sender.add_outputs()
        run_experiment(fn, variant, log_dir=request.directory, resume=True, **request.options)
    except Exception as error:
        with suppress(OSError):  # on a full disk, the summary must still give the cause
            if not is_pruning(error):
                traceback.print_exc()
        connection.send(" ".join(describe_error(error).split())[:500])
        sys.exit(1)


def _open_relay(request: RunRequest) -> Relay:
    """Have the run's rows and lines sent to the outputs that this process's logger has."""
    request.directory.mkdir(exist_ok=True)
    relay = Relay(request.directory)
    request.senders.append(relay.sender)
    return relay


class LocalProcess:
    def __init__(self, request: RunRequest) -> None:
        self.failure: str | None = None
        self.has_died = False  # whether it has failed without an error of its own
        self._relay = _open_relay(request)
        self._connection, theirs = Pipe()
        with theirs, (request.directory / OUTPUT).open("ab") as output:
            self._process = start_python(
                _PROGRAM, [theirs.fileno()], request.sys_path, stdout=output, stderr=output
            )
        with suppress(OSError):  # `is_done` will tell of its death
            self._connection.send_bytes(pickle.dumps(request))

    def is_done(self) -> bool:
        is_running = self._process.poll() is None
        self._relay.deliver()
        if is_running:
            return False
        if self._process.returncode:
            self.failure = f"its process {describe_exit(self._process.returncode)}"
            self.has_died = True
            with suppress(EOFError, OSError):
                if self._connection.poll():
                    self.failure, self.has_died = self._connection.recv(), False
        self.end(deadline=0)
        return True

    def stop(self) -> None:
        self._process.terminate()

    def end(self, deadline: float) -> None:
        if self._connection.closed:
            return  # its process group's id may be another's by now
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        kill_group(self._process.pid)  # with what it started, such as a simulator
        self._process.wait()
        self._connection.close()
        self._relay.close()


def _run_on_node(request: RunRequest) -> str | None:
    if not request.directory.parent.is_dir():
        return f"the node {platform.node()} does not share the sweep's directory"
    return run_to_end(request)


def run_to_end(request: RunRequest) -> str | None:
    """Wait for a run in a process on this machine, and return its failure, if any."""
    local = LocalProcess(request)
    try:
        while not local.is_done():
            time.sleep(POLL_SECONDS)
    finally:  # ray.cancel raises KeyboardInterrupt here
        end_all([local])
    return local.failure


class RayTask:
    """A run on a Ray cluster. If its node dies, Ray starts it on another, where it resumes."""

    def __init__(self, request: RunRequest) -> None:
        self.failure: str | None = None
        self._ray = sys.modules["ray"]
        self._relay = _open_relay(request)
        n_cpus = request.options["n_parallel"] * request.options["n_learners"]
        needs = {"num_cpus": n_cpus, "num_gpus": request.gpus}
        task = self._ray.remote(**needs, max_retries=3)(_run_on_node)
        self._result = task.remote(request)

    def is_done(self) -> bool:
        is_running = not self._ray.wait([self._result], timeout=0)[0]
        self._relay.deliver()
        if is_running:
            return False
        self._relay.close()
        try:
            self.failure = self._ray.get(self._result)
        except self._ray.exceptions.RayError as error:
            self.failure = f"{type(error).__name__}: {str(error).strip().splitlines()[-1]}"
        return True

    def stop(self) -> None:
        self._ray.cancel(self._result)

    def end(self, deadline: float) -> None:
        self._ray.wait([self._result], timeout=max(0, deadline - time.monotonic()))
        self._relay.close()


def end_all(processes: Collection[LocalProcess | RayTask]) -> None:
    """Tell the runs to stop, and kill those that have not after the time of grace."""
    for process in processes:
        process.stop()
    deadline = time.monotonic() + GRACE_SECONDS
    for process in processes:
        process.end(deadline)
