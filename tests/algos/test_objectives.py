"""Each objective against a hand calculation, so that a changed sign or a lost clip shows."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal

from rlkit import (
    A2C,
    ACKTR,
    DQN,
    MAMLPPO,
    MAMLTRPO,
    MAMLVPG,
    PPO,
    TNPG,
    TRPO,
    VPG,
    ImitationLoss,
    LossTerm,
    MLPBaseline,
    MLPPolicy,
    MLPQPolicy,
    StochasticPolicy,
    make_env,
)
from rlkit.algos.maml.inner import InnerLoop
from tests.helpers import rows_of, sample, small, small_maml
from tests.toy_envs import Bandit, Count, Walk

C = math.log(2 * math.pi) / 2  # the log-density of N(0, 1) is -C - x^2 / 2
ENTROPY = C + 0.5


class UnitGaussian(StochasticPolicy):
    """N(mean, 1) in every state. The mean starts at 0."""

    def __init__(self):
        super().__init__(Tasks)
        self.mean = nn.Parameter(torch.zeros(1))

    def forward(self, obs):
        return Normal(self.mean.expand(len(obs), 1), 1.0)


class Tasks(Count):
    def sample_tasks(self, n):
        return [1] * n


def steps(actions, advantages, ratios=1.0, mean=0.0):
    """A batch on which N(mean, 1) has these probability ratios."""
    actions = torch.tensor(actions, dtype=torch.float32)
    return {
        "observations": torch.zeros(len(actions), 1),
        "actions": actions[:, None],
        "advantages": torch.tensor(advantages, dtype=torch.float32),
        "old_log_prob": -C - (actions - mean) ** 2 / 2 - torch.tensor(ratios).log(),
    }


def four_cases(mean=0.0):
    """A ratio above and below the clip, each with an advantage of either sign."""
    return steps([mean + 1, mean, mean, mean], [2, -1, 1, -3], [1.5, 1.5, 0.5, 0.5], mean)


LIKELIHOOD_LOSS = -(2 * (-C - 0.5) + C - C + 3 * C) / 4
RATIO_LOSS = -(1.5 * 2 - 1.5 * 1 + 0.5 * 1 - 0.5 * 3) / 4
CLIPPED_LOSS = -(1.1 * 2 - 1.5 * 1 + 0.5 * 1 - 0.9 * 3) / 4  # with a clip_range of 0.1


@pytest.mark.parametrize(
    ("algo", "arguments", "expected"),
    [
        (VPG, {}, LIKELIHOOD_LOSS),
        (A2C, {}, LIKELIHOOD_LOSS),
        (TRPO, {}, RATIO_LOSS),
        (TNPG, {}, RATIO_LOSS),
        (PPO, {"clip_range": 0.1}, CLIPPED_LOSS),
    ],
    ids=["VPG", "A2C", "TRPO", "TNPG", "PPO"],
)
def test_the_policy_loss_is_the_papers(algo, arguments, expected):
    loss = small(algo, Count, UnitGaussian(), **arguments).loss(four_cases())
    assert loss.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("algo", [A2C, PPO, ACKTR])
def test_the_value_loss_is_added_and_the_entropy_subtracted(algo):
    critic = MLPBaseline(Count, ())
    critic.network.layers[0].bias.data.fill_(1)
    critic.return_stats.update([8.0, 12.0])  # so returns of 10 and 18 are targets of 0 and 4
    algo = small(algo, Count, UnitGaussian(), critic, value_coeff=0.3, entropy_coeff=0.1)
    loss = algo.loss(steps([0, 0], [0, 0]) | {"returns": torch.tensor([10.0, 18.0])})
    assert loss.item() == pytest.approx(0.3 * (1**2 + 3**2) / 2 - 0.1 * ENTROPY, abs=1e-6)


@pytest.mark.parametrize("algo", [TRPO, TNPG])
def test_the_trust_region_step_goes_uphill_as_far_as_the_bound(algo):
    settings = {"step_size": 0.005, "optimizer_args": {"reg_coeff": 0.01}}
    algo = small(algo, Count, UnitGaussian(), **settings)
    algo.optimize_policy(0, steps([1, -1], [1, -1]))
    assert algo.policy.mean.item() == pytest.approx(math.sqrt(2 * 0.005 / (1 + 0.01)))


def test_trpo_shrinks_a_step_that_gains_but_breaks_the_bound():
    class Strict(TRPO):
        def constraint(self, samples_data):
            return lambda: (self.policy.mean**2 / 2 + 100 * self.policy.mean**4).sum()

    # The constraint is 0.015, 0.0073 and 0.0037 at steps of 0.1, 0.08 and 0.064.
    algo = small(Strict, Count, UnitGaussian(), step_size=0.005)
    algo.optimize_policy(0, steps([1, -1], [1, -1]))
    assert algo.policy.mean.item() == pytest.approx(0.064, abs=1e-5)


@pytest.mark.parametrize("bound", [0.001, 0.02])
def test_acktr_moves_a_separate_critic_towards_the_returns_by_value_step_size(bound):
    settings = {"momentum": 0, "damping": 1e-4, "learning_rate": 100, "batch_size": 900}
    algo = small(ACKTR, baseline=MLPBaseline(Walk, ()), value_step_size=bound, **settings)
    with algo.sampler:
        batch = algo.process_samples(0, algo.obtain_samples(0))
    before = algo.baseline(batch["observations"]).detach()
    algo.optimize_policy(0, batch | {"returns": torch.full_like(before, 1000)})
    change = algo.baseline(batch["observations"]).detach() - before
    # The KL divergence of two unit Gaussians. The Fisher matrix comes from 900 random draws.
    assert (change**2 / 2).mean().item() == pytest.approx(bound, rel=0.2)
    assert change.mean() > 0


@pytest.mark.parametrize(("delta", "slope"), [(1, 1), (2, 2), (10, 3)])
def test_dqns_slope_is_the_weighted_error_clipped_at_huber_delta(delta, slope):
    policy = MLPQPolicy(Bandit, ())
    policy.set_param_values(0 * policy.get_param_values())
    algo = DQN(Bandit, policy, huber_delta=delta, max_grad_norm=None)
    algo.replay.add_paths(sample(Bandit, 2))
    batch = {key: torch.as_tensor(value) for key, value in algo.replay.sample(2).items()}
    batch.update(actions=torch.eye(3)[:2], rewards=torch.tensor([3.0, -0.5]))
    algo.optimize_policy(0, batch | {"weights": torch.tensor([0.5, 1.0])})
    bias = policy.network.layers[0].bias
    assert bias.grad.tolist() == pytest.approx([-0.5 * slope / 2, 0.5 / 2, 0])
    assert bias[0] > 0 > bias[1]


@pytest.mark.parametrize(("kind", "slope"), [("ratio", 1.5 * 2), ("log_likelihood", 2)])
def test_an_inner_step_goes_up_the_policy_gradient(kind, slope):
    inner = InnerLoop(UnitGaussian(), kind)
    (adapted,) = inner.advance(inner.start(1), [four_cases()], 0.1)
    assert adapted["mean"].item() == pytest.approx(0.1 * slope / 4)


def one_task(algo, last_batch, first_mean=0.0, **arguments):
    """Its inner step takes the mean m to m + 0.25 * 2 * (1 - m), and so 0 to 0.5."""
    settings = {"inner_lr": 0.25, "inner_loss": "log_likelihood"} | arguments
    samples_data = {
        "tasks": [1],
        "steps": [[steps([1], [2])], [last_batch]],
        "params": [[{"mean": torch.tensor([mean])}] for mean in (first_mean, 0.5)],
    }
    return small_maml(algo, Tasks, UnitGaussian(), **settings), samples_data


@pytest.mark.parametrize(
    ("algo", "arguments", "expected"),
    [
        (MAMLVPG, {}, LIKELIHOOD_LOSS),
        (MAMLTRPO, {}, RATIO_LOSS),
        # KL(N(-2, 1), N(0, 1)) is 2.
        (MAMLPPO, {"clip_range": 0.1, "kl_coeff": 0.3}, CLIPPED_LOSS + 0.3 * 2),
    ],
    ids=["MAMLVPG", "MAMLTRPO", "MAMLPPO"],
)
def test_the_meta_loss_is_the_papers_at_the_adapted_weights(algo, arguments, expected):
    algo, samples_data = one_task(algo, four_cases(mean=0.5), first_mean=-2.0, **arguments)
    assert algo.loss(samples_data).item() == pytest.approx(expected, abs=1e-6)


def test_maml_trpos_bound_is_on_the_adapted_policy():
    settings = {"step_size": 0.005, "optimizer_args": {"reg_coeff": 0.01}}
    algo, samples_data = one_task(MAMLTRPO, steps([1.5, -0.5], [1, -1], mean=0.5), **settings)
    algo.optimize_policy(0, samples_data)
    # The adapted mean moves half as far as the policy's, so the Fisher matrix is 1 / 4.
    assert algo.policy.mean.item() == pytest.approx(math.sqrt(2 * 0.005 / (0.25 + 0.01)))


@pytest.mark.parametrize("algo", [VPG, A2C, PPO])
def test_an_extra_loss_is_added_with_its_weight(algo):
    term = LossTerm("Pull", lambda policy, batch: (policy.mean - 1).square().sum(), weight=3)
    settings = {"n_epochs": 1} if algo is PPO else {}
    algo = small(algo, Count, UnitGaussian(), extra_losses=[term], max_grad_norm=None, **settings)
    algo.optimizer = torch.optim.SGD(algo.policy.parameters(), 0.1)
    algo.optimize_policy(0, steps([0], [0]))
    assert algo.policy.mean.item() == pytest.approx(0.1 * 3 * 2)


def test_the_imitation_loss_of_a_discrete_action_is_minus_its_log_probability():
    policy = MLPPolicy(Bandit, ())
    policy.set_param_values(0 * policy.get_param_values())
    path = {"observations": np.ones((1, 1)), "actions": np.eye(3)[:1]}
    terms = [ImitationLoss([path], validation_share=0)]
    (row,) = rows_of(small(VPG, make_env(Bandit), policy, extra_losses=terms, n_itr=1))
    assert row["ImitationLoss"] == pytest.approx(math.log(3))


def test_the_imitation_loss_of_a_real_action_is_the_squared_distance_of_the_mean():
    policy = UnitGaussian()
    policy.set_param_values([1.0])
    path = {"observations": np.ones((1, 1)), "actions": np.full((1, 1), 4.0)}
    terms = [ImitationLoss([path], validation_share=0)]
    (row,) = rows_of(small(VPG, Count, policy, extra_losses=terms, n_itr=1))
    assert row["ImitationLoss"] == (4 - 1) ** 2
