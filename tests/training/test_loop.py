import gc
import sys

import numpy as np
import psutil
import pytest
import torch

from rlkit import (
    PPO,
    SAC,
    TRPO,
    GaussianMLPPolicy,
    VectorizedSampler,
    load_snapshot,
    logger,
    run_experiment,
    set_seed,
)
from tests.helpers import Recorder, files_of, rows_of, small, small_continuous, table
from tests.toy_envs import Bandit, Walk
from tests.training.helpers import counting


def test_outside_a_run_set_seed_decides_and_no_file_is_written(tmp_path):
    def weights(seed):
        set_seed(seed)
        (algo := small()).train()
        return algo.policy.get_param_values().tobytes()

    assert weights(1) == weights(1) != weights(2)
    assert not list(tmp_path.iterdir())


def test_a_nan_from_the_env_changes_no_statistic_and_no_snapshot():
    class Spoiling(TRPO):
        def obtain_samples(self, itr):
            if itr == 2:
                before.update(files=files_of("run"), count=self.policy.obs_stats.count.item())
                self.sampler.call("add_wind", np.nan)
            return super().obtain_samples(itr)

    before, algo = {}, small(Spoiling)
    with pytest.raises(ValueError, match="observation from env 0 at step 0"):
        run_experiment(lambda v: algo.train(), log_dir="run")
    assert algo.policy.obs_stats.count == before["count"]
    assert all(
        files_of("run")[name] == before["files"][name] for name in ("params.pt", "progress.csv")
    )


@pytest.mark.parametrize("fault", ["raise", "diverge"])
def test_a_failed_update_leaves_no_worker_and_the_last_good_snapshot(fault):
    class Failing(Recorder):
        def optimize_policy(self, itr, samples_data):
            assert psutil.Process().children()
            if itr == 2 and fault == "raise":
                raise ValueError("iteration 2")
            if itr == 2:
                self.policy.log_std.data.fill_(torch.nan)

    with pytest.raises(ValueError, match="iteration 2"):
        run_experiment(lambda v: small(Failing).train(), log_dir="run", n_parallel=2)
    assert not psutil.Process().children()
    assert len(table("run")) == 3 and load_snapshot("run")["itr"] == 1


def test_memory_levels_off_over_100000_one_step_episodes():
    blocks = []

    def count(algo, itr, row):
        algo.seen.clear()
        gc.collect()
        blocks.append(sys.getallocatedblocks())

    sizes = {"n_itr": 10, "batch_size": 10_000, "n_envs": 10, "whole_paths": False}
    small(Recorder, Bandit, **sizes).train([count])
    assert blocks[-1] - blocks[2] < 1000


def test_a_users_sampler_class_gets_its_arguments():
    class Repeating(VectorizedSampler):
        def __init__(self, *args, times, **kwargs):
            super().__init__(*args, **kwargs)
            self.times = times

        def obtain_samples(self, itr):
            return super().obtain_samples(itr, n_paths=self.times)

    assert rows_of(counting(sampler_cls=Repeating, sampler_args={"times": 4}))[0]["NumTrajs"] == 4


def test_a_subclass_may_write_the_whole_iteration():
    class Watching(Recorder):
        def run_iteration(self, itr):
            paths = self.obtain_samples(itr)
            self.total_env_steps += paths.n_steps
            logger.record_tabular("Paths", len(paths))
            return {"paths": paths}

    rows = rows_of(counting(Watching, n_itr=None, n_timesteps=6))
    assert [(row["TotalEnvSteps"], row["Paths"]) for row in rows] == [(3, 1), (6, 1)]


def own_iteration(self, itr):
    paths = self.obtain_samples(itr)
    self.total_env_steps += paths.n_steps
    self.optimize_policy(itr, samples_data := self.process_samples(itr, paths))
    logger.record_tabular("InTraining", self.policy.training)
    return samples_data


def test_such_an_iteration_follows_the_schedules_and_learns_in_evaluation_mode():
    kind = type("Own", (PPO,), {"run_iteration": own_iteration})
    policy = GaussianMLPPolicy(Walk, (4,), learn_std=False)
    length = {"n_itr": None, "n_timesteps": 40, "batch_size": 20, "whole_paths": False}
    schedules = {"learning_rate": (0.01, 0), "action_std": (0.5, 0.1)}
    rows = rows_of(small(kind, Walk, policy, n_envs=2, **length, **schedules))
    assert [row["LearningRate"] for row in rows] == pytest.approx([0.01, 0.005])
    assert [row["AveragePolicyStd"] for row in rows] == pytest.approx([0.5, 0.3])
    assert policy.training and not any(row["InTraining"] for row in rows)


def test_an_off_policy_one_gets_its_rates_and_its_clipping():
    class Own(SAC):
        def run_iteration(self, itr):
            logger.record_tabular("Rate", self.policy_optimizer.param_groups[0]["lr"])
            logger.record_tabular("Clip", self.critic_step.max_grad_norm)
            return {}

    rows = rows_of(small_continuous(Own, n_itr=2, learning_rate=(0.01, 0), max_grad_norm=0.1))
    assert [(row["Rate"], row["Clip"]) for row in rows] == [(0.01, 0.1), (0.005, 0.1)]
