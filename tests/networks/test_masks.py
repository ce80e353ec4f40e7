import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit import (
    A2C,
    ACKTR,
    PPO,
    TRPO,
    VPG,
    CategoricalConvPolicy,
    CategoricalGRUPolicy,
    CategoricalMLPPolicy,
    EnvSpec,
    RandomPolicy,
    StochasticPolicy,
)
from tests.helpers import Reinforce, rows_of, sample, small
from tests.toy_envs import Masked


class Eager(StochasticPolicy):
    """Knows nothing of masks, and wants the last action very much."""

    def __init__(self, env_spec):
        super().__init__(env_spec, normalize_obs=True)
        self.logits = torch.nn.Parameter(torch.tensor([0.0, 0, 0, 0, 50]))

    def forward(self, obs):
        return torch.distributions.Categorical(logits=self.logits.expand(len(obs), 5))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "policy",
    [RandomPolicy, CategoricalMLPPolicy, CategoricalGRUPolicy, CategoricalConvPolicy, Eager],
)
def test_a_masked_action_is_never_drawn(policy, deterministic):
    paths = sample(Masked, 2000, policy(Masked), n_envs=50, call={"deterministic": deterministic})
    actions, obs = (np.concatenate([p[key] for p in paths]) for key in ("actions", "observations"))
    masks = np.array([o["action_mask"] for o in policy(Masked).observation_space.unflatten_n(obs)])
    assert (actions <= masks).all() and actions.any(0).all()


@pytest.mark.parametrize("algo", [VPG, TRPO, PPO, A2C, ACKTR, Reinforce])
def test_every_algorithm_learns_with_masks(algo):
    rows = rows_of(algo := small(algo, Masked, n_itr=4, batch_size=200))
    assert all(math.isfinite(value) for row in rows for value in row.values())
    prob = algo.policy.get_action({"x": np.zeros((6, 6)), "action_mask": [1, 0, 0, 0, 1]})[1][
        "prob"
    ]
    assert prob[1:4].tolist() == [0, 0, 0] and prob[4] > prob[0]


def test_the_distribution_spreads_over_the_allowed_actions_of_each_part():
    actions = spaces.Tuple([spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(2)])
    policy = CategoricalMLPPolicy(EnvSpec(spaces.Dict(action_mask=spaces.MultiBinary(9)), actions))
    policy.set_param_values(0 * policy.get_param_values())
    dist = policy.distribution({"observations": [[1, 0, 1, 0, 1, 1, 1, 0, 1]]})
    assert dist.entropy().item() == pytest.approx(math.log(2 * 3 * 2))
    assert torch.distributions.kl_divergence(dist, dist).item() == 0


@pytest.mark.parametrize("policy", [RandomPolicy, CategoricalMLPPolicy, Eager])
def test_a_mask_that_allows_nothing_is_an_error(policy):
    with pytest.raises(ValueError, match="allows no action"):
        policy(Masked).get_action({"x": np.zeros((6, 6)), "action_mask": np.zeros(5)})


def test_a_mask_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match="5 entries"):
        CategoricalMLPPolicy(EnvSpec(Masked.observation_space, spaces.Discrete(4)))
