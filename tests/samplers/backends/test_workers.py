import os
import signal
import traceback
from pathlib import Path

import psutil
import pytest

from rlkit import GaussianMLPPolicy, MLPPolicy, VectorizedSampler, load_progress, make_env
from tests.helpers import (
    OwnGaussian,
    assert_same,
    is_alive,
    python,
    sample,
    start_python,
    wait_for,
    write_script,
)
from tests.toy_envs import SPACES, Echo, Faulty, Inspector, Walk


def faulty(fault, **arguments):
    env = make_env(Faulty, fault=fault, safe_pid=os.getpid())
    return sample(env, 6, **{"n_envs": 2, "n_parallel": 2} | arguments)


@pytest.mark.parametrize("whole_paths", [True, False])
@pytest.mark.parametrize("env", [Walk, lambda: Echo(SPACES["nested"], SPACES["nested"])])
def test_paths_do_not_depend_on_the_number_of_workers(env, whole_paths):
    policy = MLPPolicy(env, (37, 21), "elu", adaptive_std=True, normalize_obs=True)
    batches = []
    for n_parallel in (1, 3):
        with VectorizedSampler(env, policy, 600, 20, 7, whole_paths, n_parallel, seed=5) as sampler:
            batches.append([sampler.obtain_samples(itr) for itr in range(2)])
    assert_same(*batches)


def test_a_users_torch_policy_acts_on_workers_with_noise_of_their_own():
    paths = sample(Walk, 2, OwnGaussian(Walk), n_envs=2, n_parallel=2)
    first, second = ((p["actions"] - p["agent_infos"]["mean"])[0] for p in paths)
    assert abs(first - second).min() > 1e-4


@pytest.mark.parametrize("place", ["constructor", "reset", "step"])
def test_an_envs_exception_arrives_with_type_message_and_traceback(place):
    with pytest.raises(KeyError, match=f"broken {place}") as caught:
        faulty(place)
    shown = "".join(traceback.format_exception(caught.value))
    assert "in fail_in" in shown and "worker" in shown
    assert not psutil.Process().children()


def test_a_dead_worker_is_named():
    with pytest.raises(RuntimeError, match=r"worker [01] \(pid \d+, .* exit code 3"):
        faulty("exit")


@pytest.mark.parametrize("n_parallel", [1, 2])
def test_a_stuck_worker_is_named_and_ended_after_the_timeout(n_parallel):
    with pytest.raises(RuntimeError, match=r"worker [01] .* timeout of 1 seconds"):
        faulty("sleep", timeout=1, n_parallel=n_parallel)
    assert not psutil.Process().children()


def test_workers_have_one_blas_thread_and_no_torch():
    with VectorizedSampler(Inspector, GaussianMLPPolicy(Inspector), 6, 9, 2, n_parallel=2) as s:
        s.obtain_samples(0)
        first, second = s.call("look")
    assert len({first["pid"], second["pid"], os.getpid()}) == 3
    assert first["threads"] == second["threads"] == [1]
    assert not first["torch"] and not is_alive(first["pid"])


def test_importing_rlkit_changes_no_global_setting():
    program = """
        import os, random, warnings
        import gymnasium, numpy, threadpoolctl, torch
        def settings():
            return (dict(os.environ), torch.get_num_threads(), torch.get_default_dtype(),
                    [pool["num_threads"] for pool in threadpoolctl.threadpool_info()],
                    numpy.geterr(), random.getstate(), torch.get_rng_state().tolist())
        before = settings()
        from rlkit import *
        print(settings() == before)
    """
    assert python(write_script(program)).strip() == "True"


def test_workers_need_no_main_guard_and_know_the_launchers_envs():
    program = """
        import gymnasium
        from rlkit import RandomPolicy, VectorizedSampler
        from tests.toy_envs import Count
        print("launcher")
        class Own(Count):
            def step(self, action):
                self.pay = 7
                return super().step(action)
        gymnasium.register("ByClass-v0", Own)
        gymnasium.register("ByName-v0", "__main__:Own")
        for env in (Own, Own(), "ByName-v0", lambda: gymnasium.make("ByClass-v0")):
            with VectorizedSampler(env, RandomPolicy(env), 2, 9, 2, n_parallel=2) as sampler:
                print(sum(path["rewards"].sum() for path in sampler.obtain_samples(0)))
    """
    assert python(write_script(program)).split() == ["launcher"] + ["42.0"] * 4


STUCK = """
    import ctypes, os, pathlib, sys
    from rlkit import run_experiment
    from tests.helpers import Recorder, small
    from tests.toy_envs import Count

    class Sticking(Count):
        def step(self, action):
            if self.pay == 0:
                pathlib.Path(f"{os.getpid()}.stuck").touch()
                ctypes.PyDLL(None).sleep(3600)  # in C, holding the interpreter
            return super().step(action)

    class Algo(Recorder):
        def optimize_policy(self, itr, samples_data):
            if itr == 1:
                self.sampler.call("set_pay", 0)

    run_experiment(lambda v: small(Algo, Sticking, n_itr=9).train(), log_dir="run", n_parallel=2)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_a_signal_to_the_parent(ending):
    with start_python(write_script(STUCK)) as parent:
        try:
            wait_for(lambda: len(list(Path().glob("*.stuck"))) == 2)
        finally:
            parent.send_signal(ending)
    workers = [int(file.stem) for file in Path().glob("*.stuck")]
    wait_for(lambda: not any(map(is_alive, workers)), seconds=20)
    assert load_progress("run")["Iteration"].tolist() == [0, 1]


def test_a_worker_that_holds_one_env_is_named_with_just_that():
    env = make_env(Faulty, fault="exit", safe_pid=os.getpid())
    with pytest.raises(RuntimeError, match=r"worker 0 \(pid \d+, env 0\)"):
        sample(env, 3, timeout=60)
