import copy

import numpy as np
import pytest

from rlkit import (
    ACKTR,
    PPO,
    TRPO,
    VPG,
    MLPPolicy,
    load_progress,
    load_snapshot,
    logger,
    make_env,
    run_experiment,
)
from tests.helpers import rows_of, small
from tests.toy_envs import Count, Scripted, Walk
from tests.training.helpers import counting


def test_the_columns_of_a_batch_worked_out_by_hand():
    ends = iter([9, 2, 4])
    (row,) = rows_of(counting(env=lambda: Count(next(ends)), batch_size=2, n_envs=2))
    expected = {
        "TotalEnvSteps": 6,
        "NumTrajs": 2,
        "AverageReturn": 3,
        "StdReturn": 1,
        "MinReturn": 2,
        "MaxReturn": 4,
        "AveragePathLength": 3,
        "AverageDiscountedReturn": (1.5 + 1.875) / 2,
        "Entropy": 0.5 * np.log(2 * np.pi * np.e),
        "Perplexity": np.sqrt(2 * np.pi * np.e),
        "AveragePolicyStd": 1,
    }
    returns, values = np.array([1.5, 1, 1.875, 1.75, 1.5, 1]), np.array([10, 12, 10, 12, 14, 16])
    expected["ExplainedVariance"] = 1 - (returns - values).var() / returns.var()
    assert {key: row[key] for key in expected} == pytest.approx(expected)


def test_returns_count_whole_episodes_across_batches():
    script = {1: {"info": {"cost": 2, "success": True}}, 5: {"info": {"cost": 3, "success": False}}}
    env = make_env(Scripted, script=script, end=5)
    rows = rows_of(counting(env=env, batch_size=2, whole_paths=False, n_itr=3, log_infos=["cost"]))
    assert np.isnan([rows[0]["AverageReturn"], rows[1]["costAverage"]]).all()
    assert [row["NumTrajs"] for row in rows] == [0, 0, 1]
    keys = ("AverageReturn", "AverageDiscountedReturn", "costAverage", "SuccessRate")
    assert [rows[2][key] for key in keys] == [5, 1.9375, 5, 1]


def test_is_success_counts_at_the_last_step():
    script = {1: {"info": {"is_success": True}}, 3: {"info": {"is_success": False}}}
    assert rows_of(counting(env=lambda: Scripted(script)))[0]["SuccessRate"] == 0


def test_a_callback_adds_a_column_changes_the_batch_and_stops_the_run():
    def callback(algo, itr, row):
        logger.record_tabular("Twice", 2 * row["TotalEnvSteps"])
        algo.batch_size = 6
        return itr == 1

    run = run_experiment(lambda v: counting(n_itr=9).train([callback]), snapshot_gap=5)
    assert load_progress(run)["Twice"].tolist() == [6, 18] and load_snapshot(run)["itr"] == 1


@pytest.mark.parametrize("algo", [TRPO, PPO, VPG, ACKTR])
def test_total_mean_kl_is_the_distance_to_the_policy_that_acts_next(algo):
    class Keeping(algo):
        def log_diagnostics(self, paths):
            acted.extend(paths)

    acted, policy = [], MLPPolicy(Walk, (8,), normalize_obs=True)
    policy.network.layers[-1].weight.data *= 100
    settings = {"n_itr": 1} | ({"updates_per_itr": 1} if algo is ACKTR else {})
    (row,) = rows_of(small(Keeping, make_env(Walk, offset=3), policy, **settings))
    _, new = policy.get_actions(np.concatenate([path["observations"] for path in acted]))
    old = {key: np.concatenate([path["agent_infos"][key] for path in acted]) for key in new}
    spread = np.exp(2 * old["log_std"]) + (old["mean"] - new["mean"]) ** 2
    kl = new["log_std"] - old["log_std"] + spread / (2 * np.exp(2 * new["log_std"])) - 0.5
    assert row["TotalMeanKL"] == pytest.approx(kl.sum(1).mean(), rel=1e-4)
    assert row["TotalMeanKL"] > 5 * row["MeanKL"]


def test_total_mean_kl_is_mean_kl_with_frozen_statistics_and_absent_without_any():
    frozen = small(n_itr=1)
    frozen.policy.obs_stats.frozen = True
    (row,) = rows_of(frozen)
    assert row["TotalMeanKL"] == row["MeanKL"] > 0
    assert "TotalMeanKL" not in rows_of(small(policy=MLPPolicy(Walk, (8,)), n_itr=1))[0]


def test_the_total_kl_covers_all_of_a_subclasss_updates():
    class Undoing(TRPO):
        def optimize_policy(self, itr, samples_data):
            before = copy.deepcopy(self.policy)
            super().optimize_policy(itr, samples_data)
            self.policy = before

    algo = small(Undoing, n_itr=1)
    algo.policy.obs_stats.frozen = True
    [row] = rows_of(algo)
    assert row["MeanKL"] > 0 == row["TotalMeanKL"]
