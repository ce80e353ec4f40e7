import os
import signal
from functools import partial
from pathlib import Path

import psutil
import pytest

from rlkit import (
    A3C,
    MLPBaseline,
    MLPPolicy,
    VectorizedSampler,
    load_progress,
    make_env,
    run_experiment,
)
from rlkit.samplers.backends import request_log
from rlkit.samplers.backends.processes import ProcessWorker
from rlkit.samplers.backends.worker import WorkerLost
from tests.faults import Fragile
from tests.helpers import assert_same, small, table
from tests.toy_envs import Forgetful, Walk
from tests.toy_vectors import vector_of


@pytest.fixture
def env(tmp_path):
    return make_env(Fragile, folder=str(tmp_path))


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_replaced_worker_has_its_shards_back(tmp_path, checkpoints, monkeypatch):
    monkeypatch.setattr(request_log.RequestLog, "is_long", lambda self: checkpoints)
    env = vector_of(partial(Fragile, tmp_path), n_shards=3)
    policy = MLPPolicy(env, (8,))

    def batches(disturb, **arguments):
        with VectorizedSampler(env, policy, 30, None, 6, False, seed=3, **arguments) as sampler:
            paths = [sampler.obtain_samples(0), sampler.call("add_wind", 0.3)]
            disturb()
            return [*paths, sampler.obtain_samples(1), sampler.obtain_samples(2)]

    disturbed = batches(Path("a.exit").touch, n_parallel=2, max_restarts=1)
    assert not Path("a.exit").exists()
    assert_same(disturbed, batches(lambda: None))


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_replaced_worker_has_its_episodes_tasks_and_calls_back(env, checkpoints, monkeypatch):
    monkeypatch.setattr(request_log.RequestLog, "is_long", lambda self: checkpoints)
    policy = MLPPolicy(env, (8,))

    def batches(disturb, **arguments):
        with VectorizedSampler(env, policy, 24, None, 4, False, seed=3, **arguments) as sampler:
            paths = [sampler.obtain_samples(0, reset_args=[0.1, -0.2])]
            sampler.call("add_wind", 0.3)
            paths.append(sampler.obtain_samples(1))
            disturb()
            return [*paths, sampler.obtain_samples(2), sampler.obtain_samples(3)]

    disturbed = batches(Path("a.exit").touch, n_parallel=2, max_restarts=1)
    assert not Path("a.exit").exists()
    assert_same(disturbed, batches(lambda: None))
    assert not psutil.Process().children()


def test_a_stuck_worker_and_one_that_dies_while_idle_change_no_digit(env):
    def disturb(algo, itr, row):
        if itr == 0:
            Path("a.sleep").touch()
        if itr == 1:
            os.kill(algo.sampler.call("pid")[0], signal.SIGKILL)

    def run(callbacks, **sampler_args):
        settings = {"env": env, "n_itr": 4, "whole_paths": False, "sampler_args": sampler_args}
        return run_experiment(lambda v: small(**settings).train(callbacks), seed=1)

    disturbed = run([disturb], max_restarts=2, timeout=2)
    assert table(disturbed) == table(run([]))
    log = (disturbed / "debug.log").read_text()
    assert "timeout of 2 seconds; replacing it (restart 1 of 2)" in log
    assert "killed by SIGKILL; replacing it (restart 2 of 2)" in log


def test_past_max_restarts_the_error_names_the_worker_and_the_cause(env):
    Path("a.exit").touch(), Path("b.exit").touch()
    message = r"worker 0 \(pid \d+, envs 0 to 2\) was killed by SIGKILL, .* max_restarts=1"
    with pytest.raises(RuntimeError, match=message):
        small(env=env, sampler_args={"max_restarts": 1}).train()
    assert not psutil.Process().children()


def test_a_frozen_worker_cannot_hold_the_parent_in_a_large_message():
    worker = ProcessWorker(0, range(1), b"", timeout=1)
    psutil.Process().children()[0].suspend()
    with pytest.raises(WorkerLost, match="stopped answering"):
        worker.send(bytes(10**7))
    worker.end(deadline=0)
    assert not psutil.Process().children()


def test_a_restart_that_does_not_replay_says_so():
    policy = MLPPolicy(Walk)
    env = make_env(Forgetful, stop_chance=0)
    with VectorizedSampler(env, policy, 7, 5, 1, False, max_restarts=1) as sampler:
        sampler.obtain_samples(0), sampler.obtain_samples(1), sampler.state_dict()
        psutil.Process().children()[0].kill()
        with pytest.warns(UserWarning, match=r"envs \[0\] did not replay .* restart is not exact"):
            assert sampler.obtain_samples(2)[0]["timesteps"][0] == 0


def test_a3c_goes_on_with_new_workers(env):
    def fn(variant):
        settings = {"n_itr": 2, "updates_per_itr": 2, "sampler_args": {"max_restarts": 1}}
        algo = small(A3C, env, baseline=MLPBaseline(env, (8,)), **settings)
        algo.train([lambda algo, itr, row: itr == 0 and Path("a.exit").touch()])

    run = run_experiment(fn)
    assert load_progress(run)["TotalEnvSteps"].tolist() == [120, 240]
    assert "killed by SIGKILL; starting the iteration again" in (run / "debug.log").read_text()
