"""Policies whose layers `torch.func` cannot batch adapt task by task."""

import numpy as np
import pytest
import torch
from torch import nn

from rlkit import MAMLPPO, MAMLTRPO, MAMLVPG, MLPPolicy, StochasticPolicy, adapt
from rlkit.algos.maml.inner import InnerLoop
from tests.helpers import rows_of, small_maml
from tests.toy_envs import Walk


class OneStep(StochasticPolicy):
    """It has no state: a recurrent layer reads each observation as a sequence of one."""

    def __init__(self, layer=nn.GRU):
        super().__init__(Walk)
        self.layer = layer(2, 2)

    def forward(self, obs):
        is_cell = isinstance(self.layer, nn.RNNCellBase)
        mean = self.layer(obs) if is_cell else self.layer(obs[None])[0][0]
        return torch.distributions.Normal(mean, 1.0)


@pytest.mark.parametrize(
    ("algo", "layer", "arguments"),
    [
        (MAMLTRPO, nn.GRU, {"eval_interval": 1, "eval_episodes": 2}),
        (MAMLTRPO, nn.LSTM, {"num_grad_updates": 2}),
        (MAMLVPG, nn.RNN, {"first_order": True}),
        (MAMLPPO, nn.GRU, {"n_epochs": 2}),
        (MAMLVPG, nn.GRUCell, {}),
    ],
)
def test_maml_trains_a_stateless_policy_with_a_recurrent_layer(algo, layer, arguments):
    (row,) = rows_of(small_maml(algo, policy=OneStep(layer), n_itr=1, **arguments))
    assert row["LossAfter"] < row["LossBefore"] and 0 < row["MeanKL"] <= 0.01


def test_the_meta_gradient_through_a_gru_matches_finite_differences():
    policy, seen = OneStep().double(), []
    algo = small_maml(MAMLVPG, policy=policy, n_itr=1, num_grad_updates=2, inner_lr=0.5)
    algo.optimize_policy = lambda itr, samples_data: seen.append(samples_data)
    algo.train()
    start = policy.get_param_values()
    gradients = torch.autograd.grad(algo.loss(seen[0]), list(policy.parameters()))
    direction, losses = np.random.normal(size=len(start)), []
    for h in (1e-6, -1e-6):
        policy.set_param_values(start + h * direction)
        losses.append(algo.loss(seen[0]).item())
    slope = torch.cat([gradient.ravel() for gradient in gradients]).numpy() @ direction
    assert slope == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-5)


def test_adapt_improves_a_policy_with_a_gru_and_leaves_it_as_it_is():
    policy = OneStep()
    start = policy.get_param_values()
    returns = adapt(policy, lambda: Walk(stop_chance=0), 3, [2, 2], 40, seed=0, max_path_length=8)
    assert returns[:, -1].mean() > returns[:, 0].mean()
    assert np.array_equal(policy.get_param_values(), start)


@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize(("policy", "can_vmap"), [(MLPPolicy, True), (lambda _: OneStep(), False)])
def test_only_a_policy_that_needs_it_goes_task_by_task(policy, can_vmap, first_order):
    inner = InnerLoop(policy(Walk), "log_likelihood", first_order)
    batch = {
        "observations": torch.ones(3, 2),
        "actions": torch.ones(3, 2),
        "advantages": torch.ones(3),
    }
    inner.advance(inner.start(3), [batch] * 3, 0.1)
    assert inner.can_vmap == can_vmap
    assert all(weight.grad is None for weight in inner.policy.parameters())
