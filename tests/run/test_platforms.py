"""Windows, macOS, Slurm and GPUs, as far as they can be imitated on Linux."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rlkit import run_experiment, run_sweep, train
from rlkit.experiment import sweep_resources
from rlkit.run import platforms
from tests.helpers import ROOT, python, wait_for, write_script

WITHOUT_UNIX = """
    import io, os, signal, socket, sys

    # These have code of their own for Windows, which cannot run here.
    import filelock, gymnasium, matplotlib.figure, psutil, torch._dynamo

    sys.modules.update(dict.fromkeys("fcntl grp pty pwd resource termios tty".split()))
    for module, names in (
        (os, "fork getpgrp getuid killpg sched_getaffinity setsid uname O_ASYNC"),
        (signal, "SIGALRM SIGHUP SIGKILL SIGPIPE SIGUSR1 alarm pthread_kill"),
        (socket, "AF_UNIX"),
    ):
        for name in names.split():
            delattr(module, name)
    os.cpu_count = lambda: 4
    sys.stdout = io.TextIOWrapper(sys.stdout.buffer, "cp1252")

    def refuse_to_move_open_files(event, arguments):
        if event in ("os.rename", "os.remove"):
            paths = {os.path.abspath(path) for path in arguments[:2] if isinstance(path, str)}
            if paths & {file.path for file in psutil.Process().open_files()}:
                raise PermissionError(f"{paths} is open")

    sys.addaudithook(refuse_to_move_open_files)
    from rlkit.cli.main import main

    for command, status in {
        "train dqn CartPole-v1 --n-itr 1 --batches-per-itr 2 --warmup-steps 100 --log-dir 走": 0,
        "resume 走 --n-itr 2 --console line": 0,
        "eval 走 --episodes 1": 0,
        "plot 走 -o curve.png": 0,
        "resume 走 --n-itr 3 --n-parallel 2": 2,
        "sweep vpg CartPole-v1": 2,
    }.items():
        sys.stderr = errors = io.StringIO()
        try:
            found = main(command.split())
        finally:
            sys.stderr = sys.__stderr__
        assert found == status, (command, errors.getvalue())
        assert ("Linux or macOS" in errors.getvalue()) == (status == 2), errors.getvalue()
"""


def test_a_run_with_resume_and_plots_needs_nothing_of_unix():
    python(write_script(WITHOUT_UNIX))
    assert Path("curve.png").exists() and not Path("data").exists()


@pytest.mark.parametrize(("before", "after"), [(None, "1"), ("4", "4")])
def test_on_macos_accelerate_gets_one_thread_unless_the_user_chose(before, after, monkeypatch):
    environment = {} if before is None else {"VECLIB_MAXIMUM_THREADS": before}
    monkeypatch.setattr(platforms, "sys", SimpleNamespace(platform="darwin", modules={}))
    monkeypatch.setattr(platforms, "os", SimpleNamespace(environ=environment))
    platforms.limit_accelerate_threads()
    assert environment == {"VECLIB_MAXIMUM_THREADS": after}


def test_importing_rlkit_limits_accelerate_before_numpy_is_loaded():
    program = """if True:
        import os, subprocess, sys
        os.environ.pop("VECLIB_MAXIMUM_THREADS", None)
        sys.platform = "darwin"

        def stop_at_numpy(event, arguments):
            if event == "import" and arguments[0] == "numpy":
                print(os.environ.get("VECLIB_MAXIMUM_THREADS"), flush=True)
                os._exit(0)

        sys.addaudithook(stop_at_numpy)
        import rlkit
    """
    assert python("-c", program) == "1\n"


def test_on_macos_a_run_warns_if_numpy_was_loaded_with_no_limit(monkeypatch):
    monkeypatch.setattr(platforms, "sys", SimpleNamespace(**vars(sys) | {"platform": "darwin"}))
    monkeypatch.delenv("VECLIB_MAXIMUM_THREADS", raising=False)
    platforms.limit_accelerate_threads()
    with pytest.warns(UserWarning, match="set VECLIB_MAXIMUM_THREADS=1"):
        run_experiment(len)


STAND_INS = {
    # It takes a moment to stop, as a run does, and a job that is requeued before then is wrong.
    "rlkit": """
        trap 'sleep 0.1; echo stopped >>events; exit 143' TERM
        touch started
        while [ ! -e ends ]; do sleep 0.02; done
        exit 3
    """,
    "scontrol": 'echo "$@" >>events',
}


@pytest.mark.parametrize(("page", "job"), [("experiments.md", "17"), ("sweeps.md", "15_2")])
@pytest.mark.parametrize("event", ["time limit", "preemption", "end"])
def test_the_slurm_scripts_requeue_at_the_time_limit_alone(page, job, event):
    script, *_ = re.findall(r"```sh\n(#!.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    warning = signal.Signals["SIG" + re.search(r"#SBATCH .*--signal=B:(\w+)@\d+", script)[1]]
    for name, body in STAND_INS.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "17", "SLURM_ARRAY_JOB_ID": "15", "SLURM_ARRAY_TASK_ID": "2"}
    environment = slurm | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    Path("events").touch()
    with subprocess.Popen(["bash", "-c", script], env=environment) as shell:
        try:
            wait_for(Path("started").exists, seconds=20)
            if event != "end":
                shell.send_signal(warning if event == "time limit" else signal.SIGTERM)
                shell.wait(20)
        finally:
            Path("ends").touch()
    expected = {"time limit": ["stopped", f"requeue {job}"], "preemption": ["stopped"], "end": []}
    assert Path("events").read_text().splitlines() == expected[event]
    assert event != "end" or shell.returncode == 3


@pytest.fixture
def reserved(monkeypatch):
    """What each task reserves, on a Ray that runs nothing and has two GPUs on its second node."""
    found = []

    def remote(num_cpus, num_gpus, max_retries):
        found.append(num_gpus)
        return lambda function: SimpleNamespace(remote=lambda request: None)

    ray = SimpleNamespace(
        is_initialized=lambda: True,
        nodes=lambda: [
            {"Alive": True, "Resources": r} for r in ({"CPU": 16}, {"CPU": 8, "GPU": 2})
        ],
        available_resources=lambda: {"CPU": 24, "GPU": 2},
        remote=remote,
        wait=lambda results, timeout: (results, []),
        get=lambda result: None,
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr("rlkit.experiment.sweeps.POLL_SECONDS", 0)
    return found


@pytest.mark.parametrize(("gpus_per_run", "share"), [(None, 1), (0.25, 0.25)])
def test_on_ray_a_cuda_run_reserves_a_gpu_though_this_machine_has_none(
    gpus_per_run, share, reserved
):
    variants = {"algo": ["vpg"], "env": ["CartPole-v1"], "device": ["cuda", "cpu"]}
    run_sweep(train, variants, backend="ray", gpus_per_run=gpus_per_run)
    assert reserved == [share, 0]


@pytest.mark.parametrize(("n_parallel", "share", "n_runs"), [(1, 1, 2), (1, 0.3, 6), (4, 0.1, 2)])
def test_the_gpus_and_their_nodes_cpus_limit_the_runs_at_once(n_parallel, share, n_runs, reserved):
    assert sweep_resources.room_on_ray(n_parallel, {share}) == n_runs


@pytest.mark.parametrize(
    ("device", "options", "message"),
    [
        ("cuda", {"n_parallel": 12}, "no node of the Ray cluster has one"),
        ("cuda:1", {}, "sees only the GPU that it is given"),
        ("cuda", {"gpus_per_run": 1.5}, "gpus_per_run must be"),
        ("cuda", {"gpus_per_run": 0.5, "backend": "process"}, "needs backend='ray'"),
    ],
)
def test_a_gpu_that_cannot_be_reserved_is_refused(device, options, message, reserved):
    with pytest.raises(ValueError, match=message):
        run_sweep(print, [{"device": device}], **{"backend": "ray"} | options)
    assert not list(Path().iterdir())
