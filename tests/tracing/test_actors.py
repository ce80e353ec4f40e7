"""A traceable `forward` is also the policy's actor."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions as td
from torch import nn

from rlkit import StochasticPolicy, make_env, traceable
from tests.helpers import OwnGaussian, assert_same, sample
from tests.toy_envs import Echo, Walk
from tests.tracing.helpers import refusals

OBSERVATIONS, WIDE = spaces.Box(-1, 1, (3,)), spaces.Box(-100, 100, (2,))


class OwnPolicy(StochasticPolicy):
    """`head` makes a distribution from four numbers."""

    def __init__(self, actions, head):
        super().__init__(env_with(actions))
        layers = nn.Linear(3, 37), nn.LayerNorm(37), nn.ELU(), nn.Dropout(0.5), nn.Linear(37, 4)
        self.net, self.head, self.gain = nn.Sequential(*layers), head, 2.0

    @traceable
    def forward(self, obs):
        return self.head(self.gain * self.net(obs))


def env_with(actions):
    return make_env(lambda: Echo(OBSERVATIONS, actions))


def normal(outputs):
    return td.Normal(outputs[:, :2], outputs[:, 2:].tanh().exp())


def squashed(outputs):
    return td.TransformedDistribution(normal(outputs), [td.TanhTransform()])


def correlated(outputs):
    return td.MultivariateNormal(outputs[:, :2], scale_tril=torch.tensor([[1.0, 0], [0.8, 0.5]]))


DRAWN = {
    "Normal": (WIDE, normal),
    "squashed Normal": (WIDE, squashed),
    "MultivariateNormal": (WIDE, correlated),
    "Categorical": (spaces.Discrete(4), lambda x: td.Categorical(logits=x)),
    "Categorical of probs": (spaces.Discrete(4), lambda x: td.Categorical(x.softmax(1))),
    "two choices": (
        spaces.MultiDiscrete([2, 2]),
        lambda x: td.Categorical(logits=x.view(-1, 2, 2)),
    ),
    "Bernoulli": (spaces.MultiBinary(4), lambda x: td.Bernoulli(logits=x)),
}


def observations(n):
    return np.random.uniform(-1, 1, (n, 3)).astype(np.float32)


@torch.no_grad()
def in_torch(policy, obs):
    return policy.eval().distribution({"observations": obs})


@pytest.mark.parametrize("name", DRAWN)
def test_actions_have_the_moments_of_torchs_distribution(name, capsys):
    policy, obs = OwnPolicy(*DRAWN[name]), observations(1).repeat(20_000, 0)
    sample(env_with(policy.action_space), 5, policy, call={"log": True})
    assert not refusals(capsys)
    actions = policy.action_space.flatten_n(policy.get_actions(obs)[0])
    expected = in_torch(policy, obs).sample().numpy()
    scale = expected.std(0).max()
    np.testing.assert_allclose(actions.mean(0), expected.mean(0), atol=0.05 * scale)
    np.testing.assert_allclose(np.cov(actions.T), np.cov(expected.T), atol=0.07 * scale**2)


def test_a_gaussian_actor_gives_torchs_parameters_and_without_noise_its_mean():
    policy, obs = OwnPolicy(WIDE, normal), observations(7)
    actions, infos = policy.get_actions(obs, deterministic=True)
    expected = in_torch(policy, obs).base_dist
    np.testing.assert_allclose(actions, expected.loc, atol=1e-5)
    np.testing.assert_allclose(infos["mean"], expected.loc, atol=1e-5)
    np.testing.assert_allclose(infos["log_std"], expected.scale.log(), atol=1e-5)


def test_a_categorical_actor_gives_torchs_probabilities_and_without_noise_the_likeliest():
    policy, obs = OwnPolicy(*DRAWN["Categorical"]), observations(30)
    actions, infos = policy.get_actions(obs, deterministic=True)
    expected = in_torch(policy, obs).probs
    np.testing.assert_allclose(infos["prob"], expected, atol=1e-6)
    assert list(actions) == expected.argmax(1).tolist() and len(set(actions)) > 1


@pytest.mark.parametrize("name", DRAWN)
def test_a_row_has_the_same_bits_in_any_batch(name):
    policy, obs = OwnPolicy(*DRAWN[name]), observations(70)
    actions, infos = policy.get_actions(obs, deterministic=True)
    for rows in slice(1), slice(69, 70), slice(3, 5), slice(9, 26), slice(None, None, -2):
        expected = actions[rows], {key: value[rows] for key, value in infos.items()}
        assert_same(policy.get_actions(obs[rows], deterministic=True), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda policy: policy.set_param_values(policy.get_param_values() * 2),
        lambda policy: setattr(policy, "gain", 0.5),
        lambda policy: policy.net.__setitem__(4, nn.Linear(37, 4)),
        lambda policy: policy.net[0].register_forward_hook(lambda module, x, y: -y),
    ],
    ids=["weights", "attribute", "layer", "hook"],
)
def test_the_actor_follows_a_change_of_the_policy(change):
    policy, obs = OwnPolicy(WIDE, normal), observations(4)
    policy.get_actions(obs, deterministic=True)
    change(policy)
    actions, _ = policy.get_actions(obs, deterministic=True)
    np.testing.assert_allclose(actions, in_torch(policy, obs).mean, atol=1e-5)


def test_making_an_actor_leaves_torchs_generator_and_the_training_flag_alone():
    policy = OwnPolicy(WIDE, normal)
    before = torch.get_rng_state()
    policy.get_actions(observations(2))
    assert torch.get_rng_state().equal(before) and policy.net[3].training


NOT_TRACED = {
    "a Beta cannot be drawn": lambda x: td.Beta(x[:, :2].exp(), x[:, 2:].exp()),
    "erfinv cannot be replayed": lambda x: normal(x.tanh().erfinv()),
    "draws random numbers": lambda x: normal(x + torch.randn_like(x)),
    "calls __bool__": lambda x: normal(x if x.sum() > 0 else -x),
    "another result than torch": lambda x: normal(x - x.mean(0)),
}


@pytest.mark.parametrize("reason", NOT_TRACED)
def test_what_cannot_be_replayed_acts_through_torch_and_the_log_says_so_once(reason, capsys):
    policy, obs = OwnPolicy(WIDE, NOT_TRACED[reason]), observations(6)
    for _ in range(2):
        sample(env_with(WIDE), 10, policy, n_envs=2, call={"log": True})
    [line] = refusals(capsys)
    assert "depends on n_parallel" in line and reason in line
    with torch.random.fork_rng([]):
        expected = in_torch(policy, obs).sample()
    np.testing.assert_allclose(policy.get_actions(obs)[0], expected, atol=1e-6)


def test_an_unmarked_forward_runs_once_for_each_step_and_on_no_trial_rows(capsys):
    seen = []

    class Watching(OwnGaussian):
        def forward(self, obs):
            seen.append(obs.numpy())
            return super().forward(obs)

    paths = sample(Walk, 10, Watching(Walk), call={"log": True})
    expected = np.concatenate([path["observations"] for path in paths])
    for observations in np.concatenate(seen[:-1]), seen[-1]:  # the last call scores the batch
        np.testing.assert_allclose(observations, expected, rtol=1e-6)
    [line] = refusals(capsys)
    assert "Watching.forward" in line and "is not marked @traceable" in line


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, w: torch.bmm(x.expand(9, -1, -1), w).sum(0),
        lambda x, w: (w.view(-1, 4) @ x.T).T[:, :4],
    ],
    ids=["ensemble", "rows on the right"],
)
def test_a_row_has_the_same_bits_however_a_product_is_written(mix, capsys):
    weights, obs = torch.randn(9, 4, 4), observations(70)
    policy = OwnPolicy(WIDE, lambda x: normal(mix(x, weights)))
    sample(env_with(WIDE), 5, policy, call={"log": True})
    assert not refusals(capsys)
    actions = policy.get_actions(obs, deterministic=True)[0]
    alone = [policy.get_action(row, deterministic=True)[0] for row in obs]
    np.testing.assert_array_equal(actions, alone)


def test_a_hook_on_a_gradient_does_not_affect_acting(capsys):
    policy = OwnPolicy(WIDE, normal)
    policy.net[0].weight.register_hook(lambda gradient: gradient)
    sample(env_with(WIDE), 5, policy, call={"log": True})
    assert not refusals(capsys)
