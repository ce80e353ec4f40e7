"""`TRPO.fisher_product` multiplies by the Hessian of the constraint."""

import pytest
import torch
from gymnasium import spaces
from torch import distributions as td
from torch import nn

from rlkit import TRPO, GaussianGRUPolicy, MLPPolicy, StochasticPolicy, make_env, traceable
from rlkit.optimizers import fisher
from tests.helpers import OwnGaussian, small
from tests.toy_envs import Echo, Masked, Walk
from tests.tracing.helpers import assert_close, limit_fisher_chunks, refusals

BOX = spaces.Box(-1, 1, (2,))


class OwnPolicy(StochasticPolicy):
    def __init__(self, env, family=td.Normal, activation=nn.Tanh):
        super().__init__(env)
        self.net = nn.Sequential(nn.Linear(2, 4), activation(), nn.Linear(4, 4))
        self.family = family

    @traceable
    def forward(self, obs):
        first, second = self.net(obs).chunk(2, 1)
        return self.family(first, second.tanh().exp())


def mlp(actions=BOX, env=None, **arguments):
    env = env or make_env(lambda: Echo(BOX, actions))
    return env, MLPPolicy(env, (3,), **arguments)


def partly_frozen():
    env, policy = mlp()
    list(policy.parameters())[1].requires_grad_(False)
    return env, policy


TRACED = {
    "Gaussian": lambda: mlp(normalize_obs=True),
    "fixed std": lambda: mlp(learn_std=False, init_std=0.5, hidden_nonlinearity="relu"),
    "adaptive std": lambda: mlp(adaptive_std=True),
    "std at its floor": lambda: mlp(init_std=1.1, min_std=1.0),
    "categorical": lambda: mlp(spaces.Discrete(3)),
    "bits": lambda: mlp(spaces.MultiBinary(2)),
    "several parts": lambda: mlp(spaces.Tuple([BOX, spaces.MultiDiscrete([2, 3])])),
    "masked": lambda: mlp(env=Masked),
    "partly frozen": partly_frozen,
    "a user's": lambda: (Walk, OwnPolicy(Walk)),
    "layer norm": lambda: (Walk, OwnPolicy(Walk, activation=lambda: nn.LayerNorm(4))),
    "elu": lambda: (Walk, OwnPolicy(Walk, activation=nn.ELU)),
}
NOT_TRACED = {
    "unmarked": lambda: (Walk, OwnGaussian(Walk)),
    "Gumbel": lambda: (Walk, OwnPolicy(Walk, td.Gumbel)),
}


def algo_and_batch(env, policy, algo=TRPO):
    policy.double().set_param_values(torch.randn(len(policy.get_param_values())) / 2)
    algo = small(algo, env, policy, batch_size=30)
    with algo.sampler:
        return algo, algo.process_samples(0, algo.obtain_samples(0))


def assert_is_hessian_of_kl(product, policy, batch, factor=1):
    weights = torch.from_numpy(policy.get_param_values())
    old = policy.distribution(batch, weights)

    def kl(params):
        return factor * td.kl_divergence(old, policy.distribution(batch, params)).mean()

    hessian = torch.autograd.functional.hessian(kl, weights)
    assert hessian.abs().max() > 0.01
    vectors = torch.randn(3, len(weights), dtype=torch.float64)
    assert_close([product(vector) for vector in vectors], list(vectors @ hessian))


@pytest.mark.parametrize("name", TRACED | NOT_TRACED)
def test_the_product_is_that_with_the_dense_hessian_of_the_kl(name, capsys):
    algo, batch = algo_and_batch(*(TRACED | NOT_TRACED)[name]())
    assert_is_hessian_of_kl(algo.fisher_product(batch), algo.policy, batch)
    lines = [line for line in refusals(capsys) if "Fisher products" in line]
    assert len(lines) == (name in NOT_TRACED)


def test_a_recurrent_policys_product_is_that_with_the_dense_hessian():
    algo, batch = algo_and_batch(Walk, GaussianGRUPolicy(Walk, 2))
    assert_is_hessian_of_kl(algo.fisher_product(batch), algo.policy, batch)


def test_a_batch_in_unequal_chunks_gives_the_same_product(monkeypatch, capsys):
    limit_fisher_chunks(monkeypatch, 13)
    algo, batch = algo_and_batch(*mlp())
    assert_is_hessian_of_kl(algo.fisher_product(batch), algo.policy, batch)
    assert not refusals(capsys)


def test_a_batch_in_unequal_blocks_gives_the_same_product(monkeypatch, capsys):
    monkeypatch.setattr(fisher, "_ONE_BLOCK_STEPS", 20)
    monkeypatch.setattr(fisher, "_BLOCK_STEPS", 7)
    algo, batch = algo_and_batch(*mlp())
    assert_is_hessian_of_kl(algo.fisher_product(batch), algo.policy, batch)
    assert not refusals(capsys)


def test_a_new_product_is_about_the_new_weights():
    algo, batch = algo_and_batch(*mlp())
    algo.fisher_product(batch)
    algo.policy.set_param_values(algo.policy.get_param_values() * 2)
    assert_is_hessian_of_kl(algo.fisher_product(batch), algo.policy, batch)


def test_the_product_follows_a_subclasss_constraint():
    class Tripled(TRPO):
        def constraint(self, samples_data):
            kl = super().constraint(samples_data)
            return lambda: 3 * kl()

    algo, batch = algo_and_batch(*mlp(), Tripled)
    assert_is_hessian_of_kl(algo.fisher_product(batch), algo.policy, batch, factor=3)
