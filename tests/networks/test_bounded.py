from statistics import NormalDist

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from rlkit import (
    PPO,
    ContinuousMLPQFunction,
    DeterministicMLPPolicy,
    EnvSpec,
    TanhGaussianMLPPolicy,
)
from rlkit.networks.distributions import rsample_with_log_prob
from tests.helpers import small
from tests.toy_envs import Walk

SEEN = spaces.Box(-1, 1, (3,))
BOX = spaces.Box(np.array([0.1, -30]), np.array([0.3, -10]), dtype=np.float64)
POLICIES = [TanhGaussianMLPPolicy, DeterministicMLPPolicy]


def with_outputs(kind, outputs, box=BOX):
    policy = kind(EnvSpec(SEEN, box), ())
    policy.network.layers[0].weight.data.zero_()
    policy.network.layers[0].bias.data[:] = torch.tensor(outputs)
    return policy


def distribution(policy, n):
    return policy.distribution({"observations": torch.zeros(n, 3)})


def test_the_squashed_density_integrates_to_the_chance_of_a_region():
    policy = with_outputs(TanhGaussianMLPPolicy, [0.4, -0.2, -0.5, -0.3]).double()
    shares = (torch.arange(300, dtype=torch.float64) + 0.5) / 300
    grid = torch.cartesian_prod(0.1 + 0.2 * shares, -30 + 20 * shares)
    masses = distribution(policy, len(grid)).log_prob(grid).exp().detach() * 0.2 * 20 / len(grid)
    assert masses.sum().item() == pytest.approx(1, abs=1e-3)
    # The first action is in the lower half of its range if the Gaussian draw is below 0.
    below = NormalDist(0.4, np.exp(-0.5)).cdf(0)
    assert masses[grid[:, 0] < 0.2].sum().item() == pytest.approx(below, abs=1e-3)
    actions = policy.get_actions(np.zeros((4000, 3)))[0]
    assert (actions[:, 0] < 0.2).mean() == pytest.approx(below, abs=0.03)


def test_a_draws_log_probability_stays_exact_where_tanh_rounds_to_one():
    policy = with_outputs(TanhGaussianMLPPolicy, [30.0, -2], spaces.Box(-3, 5, (1,)))
    torch.manual_seed(1)
    actions, log_prob = rsample_with_log_prob(distribution(policy, 5))
    torch.manual_seed(1)
    noise = torch.randn(5, 1)[:, 0].double().numpy()
    gaussian = -0.5 * noise**2 + 2 - 0.5 * np.log(2 * np.pi)
    slope = 4 / np.cosh(30 + np.exp(-2) * noise) ** 2
    assert (actions == 5).all()
    np.testing.assert_allclose(log_prob.detach(), gaussian - np.log(slope), rtol=1e-5)


@pytest.mark.parametrize("kind", POLICIES)
@pytest.mark.parametrize("sign", [-1, 1])
def test_a_saturated_policy_stays_within_bounds_that_float32_cannot_hold(kind, sign):
    policy = with_outputs(kind, [50.0 * sign] * 2 + [0] * 2 * (kind is TanhGaussianMLPPolicy))
    for action in distribution(policy, 3).sample().double().numpy():
        assert BOX.contains(action)
        np.testing.assert_allclose(action, BOX.high if sign > 0 else BOX.low, rtol=1e-6)


def test_a_deterministic_policy_has_one_action_and_no_probabilities():
    policy = with_outputs(DeterministicMLPPolicy, [np.arctanh(0.5), 0])
    np.testing.assert_allclose(policy.get_actions(np.zeros((2, 3)))[0], [[0.25, -20]] * 2, 1e-6)
    with pytest.raises(ValueError, match="train it with TD3 or DDPG"):
        small(PPO, policy=DeterministicMLPPolicy(Walk, (4,))).train()


@pytest.mark.parametrize("kind", [*POLICIES, ContinuousMLPQFunction])
@pytest.mark.parametrize(
    ("space", "advice"),
    [
        (spaces.Discrete(3), "use DQN or PPO"),
        (spaces.Tuple([BOX, spaces.MultiBinary(2)]), "use PPO or TRPO"),
        (spaces.Box(0, np.inf, (1,)), "finite bounds.*use PPO or TRPO"),
    ],
)
def test_other_action_spaces_are_refused_with_the_algorithm_to_use(kind, space, advice):
    with pytest.raises(ValueError, match=advice):
        kind(EnvSpec(SEEN, space))


def test_a_q_function_sees_its_keys_through_its_own_copy_of_the_encoder():
    spec, encoder = EnvSpec(spaces.Dict(a=SEEN, b=SEEN), BOX), nn.Linear(3, 5)
    qf = ContinuousMLPQFunction(spec, (), encoder=encoder, observation_keys=["b"])
    obs, head = torch.randn(2, 6), qf.network.layers[0]
    expected = head(torch.cat([encoder(obs[:, 3:]), torch.tensor([[-1, 0.5]] * 2)], 1))[:, 0]
    torch.testing.assert_close(qf(obs, torch.tensor([[0.1, -15]] * 2)), expected)
    assert set(encoder.parameters()).isdisjoint(qf.parameters())
