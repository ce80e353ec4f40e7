"""A run of each format version opens and resumes. A fixture is never written again."""

import shutil

import pytest

from rlkit import (
    ACKTR,
    load_policy,
    load_progress,
    load_snapshot,
    logger,
    resume_experiment,
    set_seed,
)
from tests.helpers import ROOT, assert_same, rows_of, small, table


# On another CPU model the running episodes need not replay to the same bits.
@pytest.mark.filterwarnings("ignore:.*did not replay")
def test_format_1_opens_and_resumes():
    run = shutil.copytree(ROOT / "tests/fixtures/format-1", "run")
    action, _ = load_policy(run).get_action([1, 0, 0.5], deterministic=True)
    assert action == pytest.approx(0.2009507, abs=1e-6)
    assert load_snapshot(run)["env"].spec.max_path_length == 200
    before = table(run)
    resume_experiment(run, n_itr=3, trusted=True)
    after = table(run)[:3]  # with any columns that are new since, at the end
    assert [row[: len(before[0])] for row in after] == before
    assert load_policy(run).obs_stats.count == 48
    assert load_progress(run)["TotalEnvSteps"].tolist() == [16, 32, 48]


@pytest.mark.filterwarnings("ignore:.*did not replay", "error:.*replay buffer was not kept")
def test_format_1_with_a_replay_buffer_opens_and_resumes():
    run = shutil.copytree(ROOT / "tests/fixtures/format-1-replay", "run")
    values = load_policy(run).q_values([[1, 0, 0.5, 0]])
    assert values[0].tolist() == pytest.approx([0.0639, 0.1768], abs=1e-4)
    resume_experiment(run, n_itr=3, trusted=True)
    assert load_progress(run)["ReplaySize"].tolist() == [16, 32, 48]


@pytest.mark.parametrize("name", ["trpo", "ppo-extra-losses", "maml-ppo", "dqn-prioritized"])
def test_a_whole_algorithm_in_a_snapshot_of_format_1_trains_on(name):
    """Each was pickled after two iterations."""
    file = ROOT / f"tests/fixtures/format-1-algorithms/{name}.pt"
    algo = load_snapshot(file, trusted=True)["algo"]
    algo.n_itr, steps, weights = 3, algo.total_env_steps, algo.policy.get_param_values()
    (row,) = rows_of(algo)
    assert row["Iteration"] == 2 and row["TotalEnvSteps"] > steps > 0
    assert 0 < abs(algo.policy.get_param_values() - weights).max() < 1


def test_a_pickled_acktr_trains_on_as_the_original_does():
    algo = small(ACKTR, n_itr=1, updates_per_itr=2)
    algo.train()
    logger.set_snapshot_dir(".")
    logger.save_itr_params(0, {"algo": algo})
    copy = load_snapshot(".", trusted=True)["algo"]
    for each in algo, copy:
        set_seed(2)
        each.n_itr = 2
        each.train()
    assert_same(copy.policy.state_dict(), algo.policy.state_dict())
