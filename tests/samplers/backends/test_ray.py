"""Real Ray. The functions that take `cluster` run in the process that is connected to it."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest

from rlkit import (
    DQN,
    PPO,
    MLPQPolicy,
    RandomPolicy,
    VectorizedSampler,
    load_progress,
    logger,
    make_env,
    resume_experiment,
    run_experiment,
    run_sweep,
)
from tests.algos.test_vector_envs import ALGORITHMS as ON_VECTOR_ENVS
from tests.faults import Fragile
from tests.helpers import assert_same, is_alive, sample, small, small_maml, table, wait_for
from tests.loopback import python_on_loopback, ray_cluster
from tests.samplers.test_acting_on_a_gpu import disturbed_batches
from tests.toy_envs import Faulty, Walk


@pytest.fixture(scope="module")
def on_ray():
    with ray_cluster() as call:
        yield call


def small_dqn():
    sizes = {"n_itr": 3, "batch_size": 12, "batches_per_itr": 3, "warmup_steps": 24, "n_envs": 3}
    return DQN("CartPole-v1", MLPQPolicy("CartPole-v1", (8,)), **sizes)


ALGORITHMS = {
    # Evaluation has workers of its own, which must make do with the same two CPUs.
    "TRPO": lambda: small(eval_interval=2, eval_episodes=1),
    "PPO": lambda: small(PPO, whole_paths=False),
    "MAML": small_maml,
    "DQN": small_dqn,
    **ON_VECTOR_ENVS,
}


def run(name, **options):
    return run_experiment(lambda v: ALGORITHMS[name]().train(), seed=1, **options)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_csv_is_the_same_in_process_and_on_ray(name, on_ray):
    with_ray = on_ray(lambda cluster: run(name, n_parallel=2, backend="ray"))
    assert table(run(name)) == table(with_ray)


def test_more_cpus_than_the_cluster_has_is_refused(on_ray):
    def ask(cluster):
        with pytest.raises(ValueError) as sampling:
            sample(Walk, 9, n_envs=3, n_parallel=3, backend="ray")
        with pytest.raises(ValueError) as sweeping:
            run_sweep(print, [{}], n_parallel=3, backend="ray")
        return str(sampling.value), str(sweeping.value)

    sampling, sweeping = on_ray(ask)
    assert "3 workers need a CPU each, but the Ray cluster has 2" in sampling
    assert "3 CPUs on one node" in sweeping


def test_an_envs_exception_arrives_and_the_cpus_are_given_back(on_ray):
    def fail(cluster):
        with pytest.raises(KeyError) as caught:
            sample(make_env(Faulty, fault="step", safe_pid=os.getpid()), 3, backend="ray")
        wait_for(lambda: sys.modules["ray"].available_resources().get("CPU") == 2)
        return caught.value.__notes__[-1]

    note = on_ray(fail)
    assert "In worker 0 (Ray actor on " in note and "broken step" in note


def test_a_stuck_actor_is_replaced_and_past_max_restarts_a_dead_one_is_named(on_ray, tmp_path):
    env = make_env(Fragile, folder=str(tmp_path))

    def fail(cluster):
        faults = {"backend": "ray", "timeout": 2, "max_restarts": 1}
        with VectorizedSampler(env, RandomPolicy(env), 9, 9, 1, False, **faults) as sampler:
            (first,) = sampler.call("pid")
            Path("a.sleep").touch()
            paths = sampler.obtain_samples(0)
            wait_for(lambda: not is_alive(first))
            Path("a.exit").touch()
            with pytest.raises(RuntimeError) as caught:
                sampler.obtain_samples(1)
        return paths[0]["rewards"].flags.writeable, str(caught.value)

    writeable, message = on_ray(fail)
    assert writeable and message.startswith("worker 0 (Ray actor on ")
    assert "died" in message and message.endswith("has used up max_restarts=1")


def test_a_gpu_acts_for_the_actors_envs_and_a_lost_actor_changes_no_path(on_ray, tmp_path):
    def batches(fault, **arguments):
        with mock.patch("rlkit.networks.policies.acting._LARGE_STEP", 1):
            return disturbed_batches(tmp_path, fault, **arguments)

    found = on_ray(lambda cluster: batches("exit", backend="ray", n_parallel=2, max_restarts=1))
    assert_same(found, batches(None))


def test_removing_a_node_in_mid_run_changes_no_digit(on_ray):
    def train(callbacks=(), **options):
        def fn(variant):
            faults = {"max_restarts": 1} if callbacks else {}
            small(n_itr=4, whole_paths=False, sampler_args=faults).train(callbacks)

        return run_experiment(fn, seed=1, **options)

    def disturbed(cluster):
        node = cluster.add_node(num_cpus=1, object_store_memory=10**8)
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)

        def remove(algo, itr, row):
            if itr == 1:
                actors = [child.pid for child in raylet.children() if "Actor" in child.name()]
                assert actors
                cluster.remove_node(node)
                # An actor outlives its node for a moment, which could be the rest of this run.
                wait_for(lambda: not any(map(is_alive, actors)))

        return train([remove], n_parallel=3, backend="ray")

    with_ray = on_ray(disturbed)
    assert table(with_ray) == table(train())
    assert "replacing it (restart 1 of 1)" in (with_ray / "debug.log").read_text()


def test_a_sweep_runs_on_ray(on_ray):
    def sweep(cluster):
        def fn(variant):
            Path("parent").write_text(" ".join(psutil.Process().parent().cmdline()))
            logger.record_tabular("a", 1)
            logger.dump_tabular()

        logger.add_tabular_output((rows := []).append)
        try:
            return run_sweep(fn, [{}], [5], backend="ray"), rows
        finally:
            logger.remove_tabular_output(rows.append)

    (run_dir,), rows = on_ray(sweep)
    assert rows == [{"a": 1}]
    assert json.loads((run_dir / "metadata.json").read_text())["status"] == "finished"
    assert Path("parent").read_text().startswith("ray::")


def test_the_command_starts_a_local_ray_and_sigterm_leaves_nothing_of_it():
    command = "train trpo CartPole-v1 --batch-size 64 --n-itr 100000 --seed 1 --log-dir run"
    on_ray = "--backend", "ray", "--n-parallel", 1
    with python_on_loopback("-m", "rlkit", *command.split(), *on_ray) as process:
        wait_for(lambda: Path("run/params.pt").exists() or process.poll(), seconds=300)
        family = psutil.Process(process.pid).children(recursive=True)
        assert "raylet" in [member.name() for member in family]
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 143
    wait_for(lambda: not any(is_alive(member.pid) for member in family), seconds=60)
    assert json.loads(Path("run/metadata.json").read_text())["status"] == "interrupted"
    n_itr = len(table("run")) + 1
    resume_experiment("run", n_itr=n_itr, backend="process")
    assert load_progress("run")["Iteration"].tolist() == list(range(n_itr))


def test_without_ray_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match="extra 'ray'"):
        sample(Walk, 3, backend="ray")
