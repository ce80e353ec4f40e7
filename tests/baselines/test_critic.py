import pytest
import torch
from torch import nn

from rlkit import A3C, PPO, TRPO, Critic
from tests.helpers import rows_of, small


class Constant(Critic):
    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.zeros(1))

    def distribution_and_values(self, policy, samples_data):
        return policy.distribution(samples_data), self.value.expand(len(samples_data["actions"]))

    def predict(self, path):
        value = self.value * self.return_stats.std + self.return_stats.mean
        return value.detach().numpy().repeat(len(path["rewards"]))


@pytest.mark.parametrize(("algo", "arguments"), [(PPO, {}), (A3C, {"updates_per_itr": 1})])
def test_a_users_critic_learns_in_the_policys_steps(algo, arguments):
    critic = Constant()
    (row,) = rows_of(small(algo, baseline=critic, n_itr=1, **arguments))
    assert critic.value != 0 and critic.return_stats.count == row["TotalEnvSteps"]


def test_an_algorithm_that_would_fit_it_says_which_ones_train_it():
    with pytest.raises(ValueError, match="trained by A2C"):
        small(TRPO, baseline=Constant()).train()
