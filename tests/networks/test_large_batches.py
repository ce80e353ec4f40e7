"""A perceptron runs a large batch in blocks of rows, which changes nothing that a user sees."""

import torch

from rlkit import GaussianMLPPolicy, GradientStep, traceable
from tests.toy_envs import Walk

N_ROWS = 20_001


def test_the_outputs_and_the_gradients_are_those_of_the_layers_on_the_whole_batch():
    policy, obs = GaussianMLPPolicy(Walk, (64,)).double(), torch.randn(N_ROWS, 2).double()
    first, last = policy.network.layers
    expected, mean = last(first(obs).tanh()), policy(obs).mean
    torch.testing.assert_close(mean, expected)
    weights = list(policy.network.parameters())
    gradients = [torch.autograd.grad(x.square().sum(), weights) for x in (mean, expected)]
    torch.testing.assert_close(*gradients)


def test_a_hook_sees_the_whole_batch():
    policy, sizes = GaussianMLPPolicy(Walk, (64,)), []
    policy.network.layers[0].register_forward_hook(lambda _, x, y: sizes.append(len(y)))
    policy(torch.randn(N_ROWS, 2))
    assert sizes == [N_ROWS]


def test_a_step_on_a_large_batch_is_replayed():
    policy = GaussianMLPPolicy(Walk, (64,))

    @traceable
    def loss(obs):
        return policy(obs).mean.square().mean()

    step = GradientStep(loss, torch.optim.SGD(policy.parameters(), 0.1), name=None)
    step(torch.randn(N_ROWS, 2))
    assert step.traced
