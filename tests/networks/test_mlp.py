import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from rlkit import CategoricalMLPPolicy, EnvSpec, GaussianMLPPolicy, MLPPolicy
from tests.helpers import sample
from tests.toy_envs import SPACES, Count, Walk

OBS = spaces.Box(-np.inf, np.inf, (5,))


def scrambled(actions, **arguments):
    policy = MLPPolicy(EnvSpec(OBS, actions), (33, 17), normalize_obs=True, **arguments)
    policy.set_param_values(np.random.normal(size=len(policy.get_param_values())) / 4)
    policy.obs_stats.update(np.random.normal(1, 3, size=(9, 5)))
    return policy


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu", "elu", "silu", "sigmoid"])
@pytest.mark.parametrize("adaptive_std", [False, True])
def test_numpy_acts_as_torch_does_and_the_same_in_any_batch(nonlinearity, adaptive_std):
    policy = scrambled(
        SPACES["nested"], hidden_nonlinearity=nonlinearity, adaptive_std=adaptive_std
    )
    obs = np.random.normal(size=(40, 5)).astype(np.float32) * 20
    _, infos = policy.get_actions(obs)
    factors = policy.distribution({"observations": obs}).factors
    real, discrete = [factors[i] for i in (1, 3)], [factors[i] for i in (0, 2, 4, 5)]
    expected = {
        "mean": [f.mean for f in real],
        "log_std": [f.stddev.log() for f in real],
        "prob": [f.mean for f in discrete],
    }
    for key, parts in expected.items():
        assert np.allclose(infos[key], torch.cat(parts, 1).detach(), atol=1e-4)
        for rows in (slice(7, 8), slice(3, 20)):
            assert np.array_equal(policy.get_actions(obs[rows])[1][key], infos[key][rows])


def test_actions_are_drawn_from_the_distribution():
    policy = scrambled(spaces.Tuple([spaces.Discrete(4), spaces.MultiBinary(2), OBS]))
    obs = np.ones((20_000, 5), np.float32)
    drawn = policy.action_space.flatten_n(policy.get_actions(obs)[0])
    dist = policy.distribution({"observations": obs[:1]})
    assert np.allclose(drawn.mean(0), dist.mean.detach()[0], atol=0.03)
    assert np.allclose(drawn[:, 6:].std(0), dist.factors[2].stddev.detach()[0], rtol=0.03)
    best, _ = policy.get_action(obs[0], deterministic=True)
    assert np.allclose(policy.action_space.flatten(best), dist.mode.detach()[0], atol=1e-5)


@pytest.mark.parametrize("name", SPACES)
def test_get_action_gives_what_the_env_accepts(name):
    space = SPACES[name]
    policy = MLPPolicy(EnvSpec(space, space), init_std=10)
    action, _ = policy.get_action(space.sample())
    assert space.contains(np.asarray(action) if name == "scalar box" else action)


def test_multi_discrete_actions_keep_their_shape_and_add_their_entropies():
    policy = CategoricalMLPPolicy(EnvSpec(OBS, spaces.MultiDiscrete([[2, 3], [4, 5]])))
    assert policy.get_action(np.zeros(5))[0].shape == (2, 2)
    entropy = policy.distribution({"observations": torch.zeros(1, 5)}).entropy()
    assert entropy.item() == pytest.approx(math.log(120))


def test_one_action_column_gives_one_log_probability_a_step():
    policy = GaussianMLPPolicy(Count, init_std=2)
    dist = policy.distribution({"observations": torch.zeros(7, 1)})
    log_prob = dist.log_prob(torch.ones(7, 1))
    assert dist.batch_shape == log_prob.shape == (7,)
    assert log_prob[0].item() == pytest.approx(-1 / 8 - math.log(2 * math.sqrt(2 * math.pi)))


def test_the_flat_vector_holds_the_trainable_weights_alone():
    assert len(GaussianMLPPolicy(Walk, (), normalize_obs=True).get_param_values()) == 8
    policy = GaussianMLPPolicy(Walk, (), learn_std=False)
    other = policy.distribution({"observations": torch.ones(1, 2)}, np.arange(6.0)).mean
    assert other.tolist() == [[5, 10]] and abs(policy.get_param_values()).max() < 0.1
    policy.set_param_values(np.arange(6.0))
    assert policy.get_param_values().tolist() == list(range(6))
    with pytest.raises(ValueError, match="6 trainable weights"):
        policy.set_param_values(np.zeros(5))


class Shifted(GaussianMLPPolicy):
    def forward(self, obs):
        return torch.distributions.Normal(super().forward(obs).mean + 5, 1)


def hooked():
    policy = GaussianMLPPolicy(Walk)
    policy.network.register_forward_hook(lambda module, inputs, output: output + 5)
    return policy


def replaced():
    policy = GaussianMLPPolicy(Walk)
    policy.network = nn.Sequential(nn.Linear(2, 2), nn.Threshold(99, 5))
    return policy


@pytest.mark.parametrize("make", [lambda: Shifted(Walk), hooked, replaced])
def test_a_changed_forward_pass_is_the_one_that_acts(make):
    assert np.allclose(sample(Walk, 5, make())[0]["agent_infos"]["mean"], 5, atol=0.2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GaussianMLPPolicy("CartPole-v1"), "use CategoricalMLPPolicy"),
        (lambda: CategoricalMLPPolicy(Walk), "use GaussianMLPPolicy"),
        (lambda: GaussianMLPPolicy(EnvSpec(OBS, SPACES["nested"])), "use MLPPolicy"),
        (lambda: GaussianMLPPolicy(Walk, hidden_sizes=64), "such as"),
        (lambda: GaussianMLPPolicy(Walk, init_std=0), "init_std must be above 0"),
        (lambda: GaussianMLPPolicy(Walk).get_action(np.zeros(3)), r"shape \(3,\)"),
    ],
)
def test_a_policy_that_cannot_work_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
