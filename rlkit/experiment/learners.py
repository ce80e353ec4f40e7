"""Starting a run's learners on this machine, or joining those that torchrun has started.

The process that the user called is learner 0, and holds the run. The others call the same
experiment function, with what learner 0 tells them of the run.
"""

from __future__ import annotations

import itertools
import os
import pickle
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from rlkit.checks import InputError
from rlkit.experiment.launcher import Experiment, call_experiment, pack_launcher, unpack_launcher
from rlkit.logger.state import State, states
from rlkit.run.compilers import check_compiler
from rlkit.run.context import Context, activate
from rlkit.run.directory import VARIANT, FollowedDirectory
from rlkit.run.files import replace_file, write_json
from rlkit.run.learner_watch import Watch
from rlkit.run.learners import Learners
from rlkit.run.nested import Settings
from rlkit.run.platforms import (
    ONE_THREAD,
    has_process_groups,
    kill_group,
    start_python,
    with_variables,
)
from rlkit.run.signals import raising_on_sigterm

_PROGRAM = (
    "import sys; lifeline, *sys.path[:] = sys.argv[1:]; del sys.argv[1:];"
    "from rlkit.run.platforms import die_with_parent; die_with_parent(int(lifeline));"
    "from rlkit.experiment.learners import serve; serve(int(lifeline))"
)
_PLACE = "RLKIT_LEARNER"  # tells a new process its rank, the count and the store's file
_STORE = ".learners-"  # starts the name of the store's folder
_SECONDS_TO_EXIT = 5
_torchrun_calls = itertools.count()


# Every learner


def lead(watch: Watch, context: Context, fn: Experiment, variant: Settings) -> None:
    """As learner 0, tell the others of the run, and call the experiment function with them."""
    run, learners = context.directory, context.learners
    assert run is not None and learners.link is not None
    bare = replace(context, learners=Learners())
    messages = [
        pickle.dumps(replace(bare, directory=FollowedDirectory(run, rank, learners.count)))
        for rank in range(1, learners.count)
    ]
    with watch.sharing_failures():
        learners.link.swap("the run", [b"", *messages])
        del messages
        call_experiment(fn, variant)
        learners.broadcast(None, "the end of the experiment function")


def receive_run(learners: Learners) -> Context | Path:
    """As another learner, get the run's context; or only its path, if nothing is left to do."""
    assert learners.link is not None
    told = pickle.loads(learners.link.swap("the run", [b""] * learners.count)[0])
    return replace(told, learners=learners) if isinstance(told, Context) else told


def dismiss(learners: Learners, path: Path) -> None:
    """As learner 0, tell the others that the run in `path` has nothing left to do."""
    if learners.link is not None:
        learners.link.swap("the run", [pickle.dumps(path)] * learners.count)


def follow(context: Context, fn: Experiment, variant: Settings) -> None:
    """Call the experiment function as a learner other than 0.

    What it prints, and what a launcher writes to `get_snapshot_dir()`, goes to a folder of its own.
    """
    run, learners = context.directory, context.learners
    assert run is not None
    (folder := run.folder_of(learners.rank)).mkdir(parents=True, exist_ok=True)
    write_json(folder / VARIANT, run.variant)
    settings = run.metadata["settings"]
    check_compiler(settings["compiler"])
    mode, gap = settings["snapshot_mode"], settings["snapshot_gap"]
    states.append(State(console="none", snapshot_dir=folder, snapshot_mode=mode, snapshot_gap=gap))
    try:
        with (
            (folder / "output.log").open("a", buffering=1, encoding="utf-8") as output,
            redirect_stdout(output),
            redirect_stderr(output),
            activate(context, run.metadata["seed"]),
        ):
            call_experiment(fn, variant)
    finally:
        states.pop()
    learners.broadcast(None, "the end of the experiment function")


@contextmanager
def _joining(watch: Watch, learners: Learners) -> Iterator[None]:
    # So that "cuda" is this learner's GPU in a launcher's own code too.
    if learners.local_rank and learners.local_count <= torch.cuda.device_count():
        torch.cuda.set_device(learners.local_rank)
    with watch.watching():
        watch.connect()
        yield


# Learners that rlkit starts


@contextmanager
def starting_learners(
    learners: Learners, fn: Experiment, variant: Settings, run_dir: Path
) -> Iterator[Watch]:
    """Start learners 1 and up on this machine. None of them outlives the block."""
    if not has_process_groups():
        raise InputError("several learners need Linux or macOS; use n_learners=1")
    try:
        launcher = pack_launcher(fn, variant)
    except Exception as error:
        raise InputError(
            f"the function or its variant cannot be sent to the other learners ({error}); build "
            "such objects inside the function, or start the launcher with torchrun"
        ) from error
    children: list[subprocess.Popen[bytes]] = []
    with ExitStack() as stack:
        for leftover in run_dir.glob(f"{_STORE}*"):  # of an attempt that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        folder = tempfile.mkdtemp(prefix=_STORE, dir=run_dir)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.enter_context(_on_loopback())
        store = dist.FileStore(file := os.path.join(folder, "store"))
        for rank in range(1, learners.count):
            lifeline, writing = os.pipe()
            stack.callback(os.close, writing)
            environment = os.environ | ONE_THREAD | {_PLACE: f"{rank} {learners.count} {file}"}
            environment["RANK"] = str(rank)  # for the launcher, as under torchrun
            with open(lifeline, "rb"):
                children.append(start_python(_PROGRAM, [lifeline], sys.path, env=environment))
        stack.callback(_end, children, watch := Watch(learners, store, children))
        with _joining(watch, learners):
            learners.broadcast(launcher, "the launcher")
            yield watch


@contextmanager
def _on_loopback() -> Iterator[None]:
    name = "lo0" if sys.platform == "darwin" else "lo"
    wanted = {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
    with with_variables(wanted):
        yield


def _end(children: list[subprocess.Popen[bytes]], watch: Watch) -> None:
    deadline = time.monotonic() + _SECONDS_TO_EXIT * (watch.frozen_rank is None)
    try:
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(0, deadline - time.monotonic()))
    finally:
        for child in children:
            if child.returncode != 0:
                kill_group(child.pid)
                child.wait()


def serve(lifeline: int) -> None:
    """The program of a learner that rlkit has started. Learner 0 reports its errors."""
    os.set_inheritable(lifeline, False)
    rank, count, file = os.environ.pop(_PLACE).split(" ", 2)
    learners, parent = Learners(int(rank), int(count), int(rank)), os.getppid()
    watch = Watch(learners, dist.FileStore(file))
    try:
        with raising_on_sigterm(), _joining(watch, learners):
            fn, variant, cwd = unpack_launcher(learners.broadcast(b"", "the launcher"))
            os.chdir(cwd)
            context = receive_run(learners)
            assert isinstance(context, Context)
            follow(context, fn, variant)
    except BaseException:
        if watch.frozen_rank == 0:  # it can report nothing, and would hold the run for ever
            traceback.print_exc(0)
            os.kill(parent, signal.SIGKILL)
        sys.exit(1)


# Learners that torchrun has started


@contextmanager
def joining_torchrun(learners: Learners) -> Iterator[Watch]:
    store, _, _ = next(dist.rendezvous("env://"))
    store = dist.PrefixStore("rlkit", store)
    watch = Watch(learners, dist.PrefixStore(_agree_on_a_name(store, learners), store))
    with _joining(watch, learners):
        yield watch


def _agree_on_a_name(store: dist.Store, learners: Learners) -> str:
    """Find a new prefix for the store's keys, which may still hold those of earlier attempts."""
    name = secrets.token_hex(8)
    if learners.rank:
        store.set(f"question {learners.rank}", name)
        store.add(name := store.get(f"answer {name}").decode(), 1)
        return name
    deadline = time.monotonic() + learners.timeout
    while (n_joined := 1 + store.add(name, 0)) < learners.count:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {n_joined} of {learners.count} learners have begun the run")
        for key in (f"question {rank}" for rank in range(1, learners.count)):
            if store.check([key]):
                store.set(f"answer {store.get(key).decode()}", name)
        time.sleep(0.05)
    return name


class RestartNote:
    """Tells the processes that torchrun starts after a failure which run they were part of.

    It lies in torchrun's own folder for the job, above those of the attempts.
    """

    def __init__(self) -> None:
        error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
        name = f"rlkit_run_{next(_torchrun_calls)}_{os.environ['LOCAL_RANK']}"
        self._file = error_file.parents[2] / name if len(error_file.parents) > 2 else None

    def read(self, learners: Learners) -> Path | None:
        """The run's directory, if any learner remembers one."""
        own = Path(self._file.read_text()) if self._file and self._file.exists() else None
        return next(filter(None, learners.gather(own, "the run before a restart")), None)

    def write(self, path: Path) -> None:
        if self._file:
            replace_file(self._file, os.fsencode(path))
