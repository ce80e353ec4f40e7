"""Runs with several learners. A process takes seconds to start, so each run proves much."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import rlkit
from rlkit import load_progress, logger, resume_experiment, run_experiment
from rlkit.cli.main import main
from rlkit.run.context import Context, activate
from rlkit.run.learners import Learners
from tests.fake_gpu import fake_gpus
from tests.helpers import ENVIRONMENT, small, table
from tests.loopback import _own_network
from tests.toy_envs import Walk
from tests.toy_learners import FAULT, build, listening_addresses, noisy

LAUNCHER = "-m", "tests.toy_learners"
needs_namespaces = pytest.mark.skipif(not _own_network(), reason="no network namespaces")


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("uninterrupted")):
        return table(run_experiment(noisy, seed=1, n_learners=2, console="none"))


def metadata_of(run_dir):
    return json.loads(Path(run_dir, "metadata.json").read_text())


def is_gone(rank):
    pid, deadline = int(Path(f"pid_{rank}").read_text()), time.monotonic() + 10
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


class SlowToEvaluate(Walk):
    def step(self, action):
        time.sleep(0.03)
        return super().step(action)


def test_two_learners_with_unequal_shares_make_the_run_of_one(capfd):
    def experiment(variant):
        policy = rlkit.MLPPolicy(rlkit.make_env(Walk).spec, (8,))
        if logger.get_snapshot_dir().name == "learner_1":
            policy.set_param_values(policy.get_param_values() + 1)  # as from an unseeded draw
        env = rlkit.make_env(SlowToEvaluate, stop_chance=0)
        algo = build(policy=policy, eval_env=env, eval_episodes=2, eval_interval=4)
        learners = algo.learners

        def callback(algo, itr, row):
            learners.timeout = 1  # an evaluation takes nearly twice as long
            assert len(set(map(repr, learners.gather(row)))) == 1
            assert listening_addresses() == ({"127.0.0.1"} if learners.count > 1 else set())
            if learners.rank:
                logger.text.warn("only learner 1 has seen this")
            return itr == 3 and learners.rank == learners.count - 1

        print("printed once")
        algo.train([callback])

    with pytest.warns(UserWarning, match="only learner 1"):
        two = run_experiment(experiment, seed=1, n_learners=2)
    printed = capfd.readouterr().out
    assert printed.count("printed once") == 1 and printed.count("TotalEnvSteps") == 4
    one = run_experiment(experiment, seed=1)
    ours, theirs = load_progress(two), load_progress(one)
    assert list(ours) == list(theirs) and list(ours["DifferentDraws"]) == [2] * 4
    for name in set(ours) - {"DifferentDraws", "ExplainedVariance", "Perplexity"}:
        if "Time" not in name:
            np.testing.assert_allclose(ours[name], theirs[name], 1e-4, 1e-6, err_msg=name)
    for file in "params.pt", "best.pt":
        weights = [
            rlkit.load_snapshot(run / file)["policy"].get_param_values() for run in (one, two)
        ]
        np.testing.assert_allclose(*weights, atol=1e-5)
    assert not list(two.glob("*/*.pt")) and len(rlkit.load_runs(two)) == 1


def test_each_kind_of_failure_ends_the_run_and_a_resume_is_exact(uninterrupted, monkeypatch):
    failures = [
        ("raise 1 1", ZeroDivisionError, "(?s)as told.*raised in learner 1.*fail_as_told"),
        ("SIGKILL 1 2", RuntimeError, "learner 1 was killed by SIGKILL"),
        ("hang 0 3", RuntimeError, "(?s)learner 0 has made no progress.*time.sleep"),
        ("SIGSTOP 1 4", RuntimeError, "learner 1 has not answered for 1 seconds"),
        ("drift 1 5", ValueError, r"self\.policy\.\S+ differs between learners 0 and 1"),
    ]
    for itr, (fault, kind, message) in enumerate(failures, 1):
        monkeypatch.setenv(FAULT, fault)
        with pytest.raises(kind, match=message) as raised:
            run_experiment(noisy, seed=1, log_dir="run", resume=True, n_learners=2)
        assert is_gone(1) and rlkit.load_snapshot("run")["itr"] == itr - 1
        assert metadata_of("run")["status"] == "failed"
        assert metadata_of("run")["error"].startswith(type(raised.value).__name__)
    monkeypatch.delenv(FAULT)
    assert main(["resume", "run", "--trusted"]) == 0
    assert table("run") == uninterrupted and is_gone(1)


def test_ctrl_c_ends_a_wait_and_other_numbers_of_learners_go_on(uninterrupted, monkeypatch):
    def interrupted(variant):
        def wait_or_press(algo, itr, row):
            if itr == 2 and algo.learners.count == 2:
                if algo.learners.rank:
                    time.sleep(1000)
                threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()

        build(noise=0.5, whole_paths=False, n_itr=3).train([wait_or_press])

    with pytest.raises(KeyboardInterrupt):
        run_experiment(interrupted, log_dir="run", seed=1, n_learners=2)
    assert metadata_of("run")["status"] == "interrupted"
    with pytest.warns(UserWarning, match="was 2 and is now 1, so this resume is not exact"):
        resume_experiment("run", n_learners=1, trusted=True)
    with pytest.warns(UserWarning, match="was 1 and is now 3"):
        resume_experiment("run", n_learners=3, n_itr=4, trusted=True)
    progress = load_progress("run")
    assert table("run")[:3] == uninterrupted[:3]
    assert list(progress["TotalEnvSteps"]) == [60, 120, 180, 240]
    assert list(progress["DifferentDraws"]) == [2, 2, 1, 3]


@pytest.mark.parametrize("fault", ["SIGKILL 0 1", "SIGSTOP 0 1"])
def test_no_process_is_left_when_learner_0_is_killed_or_frozen(fault):
    command = [sys.executable, *LAUNCHER, "--start-them"]
    environment = ENVIRONMENT | {FAULT: fault, "TMPDIR": os.getcwd()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
    assert done.returncode == -signal.SIGKILL and is_gone(1)
    assert ("learner 0 has not answered" in done.stderr) == ("SIGSTOP" in fault)
    assert rlkit.load_snapshot("run")["itr"] == 0


def torchrun(address, *flags):
    static = "--rdzv-backend=static", f"--master-addr={address}", f"--local-addr={address}"
    return [sys.executable, "-m", "torch.distributed.run", *static, *flags, *LAUNCHER]


def only_run():
    (run_dir,) = Path("data/experiment").resolve().iterdir()
    assert [Path(f"returned_{rank}").read_text() for rank in range(2)] == [str(run_dir)] * 2
    return run_dir


@needs_namespaces  # torchrun's store listens on every interface
def test_torchrun_restarts_a_run_whose_learner_was_killed(uninterrupted):
    command = torchrun("127.0.0.1", "--nproc-per-node=2", "--max-restarts=1")
    environment = ENVIRONMENT | {FAULT: "SIGKILL 1 3", "TMPDIR": os.getcwd()}
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    subprocess.run([*_own_network(), *command], env=environment, check=True, timeout=200)
    assert table(only_run()) == uninterrupted
    assert "Loaded the snapshot of iteration 2" in (only_run() / "debug.log").read_text()


@contextmanager
def two_hosts():
    """The starts of commands that run in two new network namespaces, joined only to each other."""

    def new_host(start):
        holder = [*start, "sh", "-c", "ip link set lo up && echo && exec cat"]
        process = subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(process).stdout.readline()
        user = ["-U", "--preserve-credentials"] * ("-rn" in _own_network())
        return process.pid, ["nsenter", "-t", str(process.pid), "-n", *user]

    with ExitStack() as stack:
        _, first = new_host(_own_network())
        pid, second = new_host([*first, "unshare", "-n"])
        cable = f"ip link add wire0 type veth peer name wire1 netns {pid}"
        if subprocess.run([*first, *cable.split()]).returncode:
            pytest.skip("no virtual cables")
        for n, host in enumerate([first, second]):
            setup = f"ip addr add 10.9.0.{n + 1}/24 dev wire{n} && ip link set wire{n} up"
            subprocess.run([*host, "sh", "-c", setup], check=True)
        yield first, second


@needs_namespaces
def test_two_hosts_make_the_run_of_two_local_learners(uninterrupted):
    with two_hosts() as hosts, ExitStack() as stack:
        agents = []
        for n, host in enumerate(hosts):
            command = [*host, *torchrun("10.9.0.1", "--nnodes=2", f"--node-rank={n}")]
            environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": f"wire{n}", "TMPDIR": os.getcwd()}
            agents.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(agents[-1].terminate)
        assert [agent.wait(200) for agent in agents] == [0, 0]
    assert table(only_run()) == uninterrupted


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a3c", "CartPole-v1"], "A3C cannot be trained by several learners"),
        (["me-trpo", "Pendulum-v1"], "METRPO cannot be trained by several learners"),
        (["vpg", "CartPole-v1", "--n-envs", "1"], "n_envs is 1; raise it to n_learners"),
    ],
)
def test_what_cannot_be_shared_is_refused_before_the_run_begins(arguments, message, capsys):
    assert main(["train", *arguments, "--n-learners", "2"]) == 2
    assert message in capsys.readouterr().err and not Path("data").exists()


def test_each_learner_takes_the_gpu_of_its_rank_on_its_machine():
    with fake_gpus(2), activate(Context(learners=Learners(3, 4, 1, 2)), seed=0):
        assert small(device="cuda", n_envs=4).device == torch.device("cuda", 1)
        with pytest.raises(ValueError, match="must be 'cuda', not 'cuda:0'"):
            small(device="cuda:0", n_envs=4)
    with (
        fake_gpus(2),
        activate(Context(learners=Learners(0, 3)), seed=0),
        pytest.raises(ValueError, match="3 learners needs a GPU of its own, but torch sees 2"),
    ):
        small(device="cuda")
