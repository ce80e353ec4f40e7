"""What a subclass does to paths and batches neither stops a built-in algorithm nor is ignored."""

import numpy as np
import pytest
import torch

from rlkit import DQN, PPO, MLPBaseline, MLPPolicy
from tests.helpers import Recorder, rows_of, small, small_dqn
from tests.toy_envs import Walk


def test_ppo_learns_from_a_batch_whose_paths_were_filtered():
    class Forgetful(PPO):
        def optimize_policy(self, itr, samples_data):
            super().optimize_policy(itr, samples_data | {"paths": samples_data["paths"][:1]})

    assert rows_of(small(Forgetful, baseline=MLPBaseline(Walk), n_itr=1))[0]["MeanKL"] > 0


@pytest.mark.parametrize("by_params", [True, False])
def test_old_log_prob_is_that_of_the_weights_at_the_time_of_sampling(by_params):
    other = MLPPolicy(Walk, (8,), init_std=3.0)

    class Borrowing(Recorder):
        def obtain_samples(self, itr):
            how = {"params": [other.get_param_values()]} if by_params else {"policy": other}
            paths = self.sampler.obtain_samples(itr, **how)
            other.set_param_values(0 * other.get_param_values())
            return paths

    algo = small(Borrowing, policy=MLPPolicy(Walk, (8,)), n_itr=1)
    algo.train()
    [batch] = algo.seen
    drawn_from = torch.distributions.Normal(batch["agent_infos"]["mean"], 3.0)
    expected = drawn_from.log_prob(batch["actions"]).sum(1)
    np.testing.assert_allclose(batch["old_log_prob"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("key", "added_in", "message"),
    [("bonus", {1}, "leaves out"), ("weights", {0, 1}, "leaves out"), ("bonus", {0}, "is nan")],
)
def test_dqn_goes_on_when_an_added_key_does_not_fit_the_buffer(key, added_in, message):
    class Adding(DQN):
        def shape_rewards(self, itr, path):
            if itr in added_in:
                path[key] = np.ones(len(path["rewards"]))
            return path["rewards"]

    with pytest.warns(UserWarning, match=message):
        assert rows_of(small_dqn(algo=Adding, n_itr=2))[1]["TotalUpdates"] > 0
