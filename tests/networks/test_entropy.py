import math

import numpy as np
import pytest
import torch
from torch import distributions as td
from torch import nn

from rlkit import A2C, PPO, StochasticPolicy
from rlkit.networks.distributions import Joint, differentiable_entropy
from rlkit.tracing.units import traceable
from tests.helpers import small
from tests.toy_envs import Count

GAUSSIAN = math.log(2 * math.pi * math.e) / 2  # the entropy of N(0, 1)


def transformed(*transforms):
    return lambda normal: td.TransformedDistribution(normal, list(transforms))


def columns(dist):
    return td.Independent(dist, 1)


class WithoutFormula(td.Normal):
    def entropy(self):
        raise NotImplementedError


class WithoutRsample(WithoutFormula):
    has_rsample = False


def mixture_of_twins(normal):
    twins = td.Normal(normal.loc.expand(-1, 2), normal.scale.expand(-1, 2))
    return td.MixtureSameFamily(td.Categorical(torch.ones(len(normal.loc), 2)), twins)


def entropy_and_slope(make, std, n=50_000):
    """Of `make(N(0, std))`. The slope is the derivative by the log of `std`."""
    log_std = torch.tensor(math.log(std), requires_grad=True)
    entropies = differentiable_entropy(make(td.Normal(torch.zeros(n, 1), log_std.exp())))
    assert entropies.shape == (n,)
    return entropies.mean().item(), torch.autograd.grad(entropies.mean(), log_std)[0].item()


@pytest.mark.parametrize(
    ("make", "log_scale"),
    [
        (lambda normal: columns(transformed()(normal)), 0),
        (lambda normal: transformed(td.AffineTransform(5, 3))(columns(normal)), math.log(3)),
        (lambda normal: columns(transformed(td.ExpTransform())(normal)), 0),
        (lambda normal: columns(WithoutFormula(normal.loc, normal.scale)), 0),
        (lambda normal: columns(WithoutRsample(normal.loc, normal.scale)), 0),
        (mixture_of_twins, 0),
    ],
    ids=["identity", "affine", "exp", "reparameterised", "score function", "mixture"],
)
def test_the_entropy_of_a_disguised_gaussian_rises_by_1_with_its_log_std(make, log_scale):
    entropy, slope = entropy_and_slope(make, 0.5)
    assert entropy == pytest.approx(GAUSSIAN + math.log(0.5) + log_scale, abs=0.02)
    assert slope == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("std", [0.3, 20])
@pytest.mark.parametrize("beside_a_choice", [False, True])
def test_a_squashed_gaussians_entropy_matches_quadrature_even_if_it_saturates(std, beside_a_choice):
    def make(normal):
        squashed = columns(transformed(td.TanhTransform())(normal))
        coin = td.OneHotCategorical(torch.ones(len(normal.loc), 2))
        return Joint([squashed, coin]) if beside_a_choice else squashed

    z = np.linspace(-8, 8, 16001)
    x, weights = std * z, np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum()
    entropy = GAUSSIAN + math.log(std) - 2 * weights @ np.log(np.cosh(x))
    expected = entropy + beside_a_choice * math.log(2), 1 - 2 * weights @ (x * np.tanh(x))
    assert entropy_and_slope(make, std) == pytest.approx(expected, rel=0.02)


class Disguised(StochasticPolicy):
    def __init__(self, env_spec):
        super().__init__(env_spec)
        self.log_std = nn.Parameter(torch.zeros(1))

    def forward(self, obs):
        return td.TransformedDistribution(td.Normal(0 * obs, self.log_std.exp()), [])


class MarkedDisguised(Disguised):
    @traceable
    def forward(self, obs):
        return td.TransformedDistribution(td.Normal(0 * obs, self.log_std.exp()), [])


@pytest.mark.parametrize("policy", [Disguised, MarkedDisguised])
@pytest.mark.parametrize(("algo", "n_steps"), [(A2C, 1), (PPO, 10)])
def test_an_entropy_bonus_of_1_raises_the_log_std_by_the_learning_rate(algo, n_steps, policy):
    algo = small(algo, Count, policy(Count), entropy_coeff=1, max_grad_norm=None, batch_size=9)
    algo.optimizer = torch.optim.SGD(algo.policy.parameters(), 0.01)
    with algo.sampler:
        batch = algo.process_samples(0, algo.obtain_samples(0))
    algo.optimize_policy(0, batch | {"advantages": 0 * batch["advantages"]})
    assert algo.policy.log_std.item() == pytest.approx(0.01 * n_steps)
