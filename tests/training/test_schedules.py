import pytest
import torch

from rlkit import (
    PPO,
    GaussianMLPPolicy,
    load_progress,
    resume_experiment,
    run_experiment,
)
from tests.helpers import rows_of, small
from tests.toy_envs import Walk


def test_a_schedule_over_steps_starts_at_its_start_and_spares_an_own_optimizer():
    sizes = {"n_itr": 9, "n_timesteps": 120, "whole_paths": False}
    rows = rows_of(small(PPO, learning_rate=(0.002, 0), **sizes))
    assert [row["LearningRate"] for row in rows] == [0.002, 0.001]
    algo = small(PPO)
    algo.optimizer = torch.optim.SGD(algo.policy.parameters(), 0.05)
    assert rows_of(algo)[0]["LearningRate"] == 0.05


def test_schedules_keep_their_first_horizon():
    def fn(variant):
        schedules = {"learning_rate": (4e-3, 0), "action_std": (1, 0.5, 0.5)}
        small(PPO, policy=GaussianMLPPolicy(Walk, learn_std=False), n_itr=4, **schedules).train()

    with pytest.warns(UserWarning, match="nothing is learnt"):
        progress = load_progress(resume_experiment(run_experiment(fn), n_itr=6, trusted=True))
    assert progress["LearningRate"] == pytest.approx([4e-3, 3e-3, 2e-3, 1e-3, 0, 0])
    assert progress["AveragePolicyStd"] == pytest.approx([1, 0.75, 0.5, 0.5, 0.5, 0.5])
