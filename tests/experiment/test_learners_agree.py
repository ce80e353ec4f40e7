"""What several learners must have in common, and what each must have of its own."""

import copy
import json
import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import rlkit
from rlkit import VectorizedSampler, logger, run_experiment
from rlkit.experiment.runs import CompareOnly
from rlkit.run.context import Context, activate, current
from rlkit.run.directory import RunDirectory
from rlkit.run.learner_watch import LearnerError, _as_json, _from_json
from rlkit.run.learners import Learners
from rlkit.training.claim import claim_run
from rlkit.training.learners import count_steps_of_all, refuse_other_identities
from sandbox.count_exploration import Corridor, CountDQN, Embedding
from sandbox.distillation import Drones
from sandbox.lagrangian_trpo import LagrangianTRPO
from tests.experiment.test_pooling import outside_the_run
from tests.helpers import small, small_dqn
from tests.toy_envs import Walk

REWARD = 1.0


class Configured(Walk):
    def __init__(self, folder=None):
        super().__init__()
        self.reward, self.folder, self.token = REWARD, folder, os.urandom(8).hex()

    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"cost": abs(float(result[1]))}


def counted(sampler, **options):
    with sampler:
        paths = sampler.obtain_samples(log=False, **options)
    return count_steps_of_all(paths, sampler.env, torch.initial_seed(), current().learners)


def batches_are_each_learners_own(learners):
    env = rlkit.make_env(Walk)
    sampler = partial(VectorizedSampler, env, rlkit.RandomPolicy(env), 8, 4, 2, False)
    assert counted(sampler()) == 16
    with pytest.raises(ValueError, match="the same paths"):
        counted(sampler(seed=1))
    with pytest.raises(ValueError, match="learner 1 has no paths"):
        counted(sampler(shared=True), n_paths=1)
    returns = rlkit.evaluate(rlkit.RandomPolicy(env), env, 2, max_path_length=4)["returns"]
    np.testing.assert_array_equal(*learners.gather(returns))

    def live():
        env = rlkit.make_vec_env(Drones(4))
        return VectorizedSampler(env, rlkit.GaussianMLPPolicy(env), 16, shared=True)

    with pytest.raises(ValueError, match="the same first observations"):
        counted(live())
    torch.manual_seed(torch.initial_seed() + 1000 * int(os.getenv("RANK", "0")))
    sampler = live()
    assert counted(sampler) == 16
    assert not torch.equal(*learners.gather(sampler.env.origin.source.wind))


def the_sandbox_pools(learners):
    class Centred(rlkit.TRPO):
        def optimize_policy(self, itr, samples_data):
            parts = learners.gather(samples_data["advantages"].numpy())
            whole = np.concatenate(parts)
            np.testing.assert_allclose([whole.mean(), whole.std()], [0, 1], atol=1e-5)
            assert abs(parts[0].mean()) > 1e-4

    small(type("Both", (LagrangianTRPO, Centred), {}), Configured, cost_limit=0, n_itr=1).train()
    env = rlkit.make_env(Corridor)
    sizes = {"n_itr": 1, "batch_size": 20, "batches_per_itr": 1, "n_envs": 2}
    (algo := CountDQN(env, rlkit.MLPQPolicy(env), Embedding(env.spec), **sizes)).train()
    assert algo.counts.total() == 20


def a_constant_that_only_learner_0_has_set_is_refused(learners, run):
    refuse_other_identities(run, {"env": {"sim_device": f"cuda:{learners.rank}"}}, {}, learners)
    with pytest.MonkeyPatch.context() as patch:
        if not learners.rank:
            patch.setitem(globals(), "REWARD", 100.0)
        algo = small(env=rlkit.make_env(Configured, folder=logger.get_snapshot_dir()))
        with pytest.raises(ValueError, match=r"^env\S+reward is 100.0 in learner 0, but 1.0 in"):
            claim_run(copy.copy(run), algo, {"env": algo.env}, algo._run_length, False)


def many_checks(variant):
    learners, run = current().learners, current().directory
    if not run.only_compares:
        for check in batches_are_each_learners_own, the_sandbox_pools:
            with outside_the_run(learners):
                check(learners)
        with outside_the_run(learners):
            a_constant_that_only_learner_0_has_set_is_refused(learners, run)
    env = rlkit.make_env(Configured)
    policy = rlkit.MLPPolicy(env.spec, (4,))
    rlkit.VPG(
        env, policy, rlkit.ZeroBaseline(env), n_itr=1, batch_size=8, max_path_length=8
    ).train()
    loaded = rlkit.load_policy(logger.get_snapshot_dir())
    np.testing.assert_array_equal(loaded.get_param_values(), policy.get_param_values())


def test_a_run_of_two_passes_its_checks_and_is_found_finished():
    (leftover := Path("run/.learners-killed")).mkdir(parents=True)
    run = run_experiment(many_checks, log_dir="run", seed=1, n_learners=2, console="none")
    assert not list(leftover.parent.glob(".learners-*"))
    assert json.loads((run / "metadata.json").read_text())["arguments"]["n_envs"] == 2
    run_experiment(CompareOnly(many_checks), log_dir="run", resume=True, n_learners=2)


def test_an_error_is_reported_although_closing_hangs_and_old_replays_go():
    def experiment(variant):
        def fail(algo, itr, row):
            if algo.learners.rank and itr == 1:
                algo.sampler.close = lambda: time.sleep(60)
                raise KeyError("as told")

        small_dqn(n_envs=2).train([fail])

    options = {"log_dir": "run", "snapshot_mode": "all", "console": "none"}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyError, match="as told") as raised:
        patch.setattr("rlkit.experiment.learners._SECONDS_TO_EXIT", 0)
        run_experiment(experiment, n_learners=2, **options)
    assert "experiment(" not in raised.value.__notes__[0].split("in train")[0]  # not yet unwound
    with pytest.warns(UserWarning, match="not exact"):
        rlkit.resume_experiment("run", n_learners=1, n_itr=2, trusted=True)
    assert list(Path("run/replay_1").iterdir())
    Path("run/itr_0.pt").unlink()
    rlkit.resume_experiment("run", n_itr=3, trusted=True)
    assert not Path("run/replay_1").exists()


def test_a_loop_of_ones_own_is_not_resumed_by_two():
    def loop(variant):
        logger.save_itr_params(variant["n_itr"], {})

    run = run_experiment(loop, {"n_itr": 1}, log_dir="run")
    before = {file: file.read_bytes() for file in run.iterdir()}
    with pytest.raises(ValueError, match="resume it with n_learners=1"):
        run_experiment(loop, {"n_itr": 2}, log_dir="run", resume=True, n_learners=2)
    assert {file: file.read_bytes() for file in run.iterdir()} == before


def test_an_own_sampler_keeps_its_seed_when_it_goes_on_from_learner_0s_state():
    env, samplers = rlkit.make_env(Walk), []
    (run := RunDirectory(Path("run"), True)).snapshot = {"itr": 0, "resume": {}}
    for rank in range(2):
        with activate(Context(directory=run, learners=Learners(rank, 2)), seed=0):
            samplers.append(VectorizedSampler(env, rlkit.RandomPolicy(env), 8))
            samplers[-1].load_state_dict(samplers[0].state_dict())
    assert samplers[0].seed != samplers[1].seed


def test_a_teams_columns_are_weighted_by_the_agents_steps(monkeypatch):
    monkeypatch.setattr("rlkit.training.loop.count_steps_of_all", lambda paths, *_: 5)
    with outside_the_run(Learners(0, 2)):
        algo = small()
        algo.total_env_steps = 1
        algo._count_steps(rlkit.PathBatch([{"rewards": np.zeros(5)}] * 2))
    assert (algo.total_env_steps, algo._own_steps) == (6, 10)


def test_a_sweep_is_refused_under_torchrun(monkeypatch):
    for name in "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE":
        monkeypatch.setenv(name, "2")
    with pytest.raises(ValueError, match="in place of torchrun"):
        rlkit.run_sweep(print, [{}])


def test_errors_cross_the_store_as_json():
    for error in KeyError("a"), SystemExit(143), KeyboardInterrupt(), OSError(28, "full"):
        rebuilt = _from_json(_as_json(error, 1))
        assert (type(rebuilt), rebuilt.args) == (type(error), error.args)
    no_error = json.loads(_as_json(ValueError("made"), 1)) | {"module": "os", "class": "mkdir"}
    assert type(_from_json(json.dumps(no_error))) is LearnerError and not Path("made").exists()
