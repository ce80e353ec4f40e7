"""A subclass with losses of its own is refused only what cannot work, and told what it forgot."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import rlkit
from rlkit import A3C, PPO, SAC, TD3, TRPO, GradientStep
from tests.helpers import rows_of, small, small_continuous, small_dqn
from tests.toy_envs import Bandit, Walk

SHORT = {"n_itr": 2, "batch_size": 12, "n_envs": 3, "batches_per_itr": 2, "warmup_steps": 12}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class MonteCarloQ(rlkit.BatchPolopt):
    def init_opt(self):
        self.gradient_step = GradientStep(
            self.loss, torch.optim.Adam(self.policy.parameters(), 0.05)
        )

    @rlkit.traceable
    def loss(self, batch):
        values = (self.policy.q_values(batch["observations"]) * batch["actions"]).sum(1)
        return (values - batch["rewards"]).square().mean()

    def optimize_policy(self, itr, samples_data):
        self.gradient_step.epoch(samples_data, 20)


def test_an_update_of_your_own_may_train_a_q_policy_and_the_built_in_ones_may_not():
    policy = rlkit.MLPQPolicy(Bandit, ())
    policy.epsilon = 1
    rows = rows_of(small(MonteCarloQ, Bandit, policy, n_itr=20))
    assert rows[-1]["Loss"] < rows[0]["Loss"] / 10
    assert rlkit.evaluate(policy, Bandit)["returns"].mean() > rows[-1]["AverageReturn"]
    for algo in rlkit.VPG, TRPO, PPO:
        with pytest.raises(ValueError, match="cannot train a MLPQPolicy"):
            small(algo, Bandit, policy)


class Quantiles(nn.Linear):
    def forward(self, obs, actions):
        return super().forward(torch.cat([obs, actions], 1))


class OwnCriticLoss(SAC):
    def critic_loss(self, batch):
        quantiles = self.critics(batch["observations"], batch["actions"])
        return (quantiles - batch["rewards"][:, None]).abs().mean()


class OwnLosses(OwnCriticLoss):
    def policy_loss(self, batch):
        actions, log_prob = self.draw_actions(batch["observations"])
        return -self.critics(batch["observations"], actions).mean(), {"log_prob": log_prob}


def test_critics_may_give_quantiles_unless_a_built_in_loss_gets_them():
    def build(algo):  # as many quantiles as rows would broadcast without an error
        return algo(
            Walk, rlkit.TanhGaussianMLPPolicy(Walk, ()), Quantiles(4, 5), minibatch_size=5, **SHORT
        )

    (algo := build(OwnLosses)).train()
    assert algo.critics(torch.zeros(7, 2), torch.zeros(7, 2)).shape == (2, 7, 5)
    for attempt in lambda: build(SAC), build(OwnCriticLoss).train:
        with pytest.raises(ValueError, match="one value for each row"):
            attempt()


def test_critics_that_are_given_as_copies_get_different_weights(capsys):
    qf = rlkit.ContinuousMLPQFunction(Walk, (4,))
    given = copy.deepcopy(qf.state_dict())
    algo = TD3(
        Walk, rlkit.DeterministicMLPPolicy(Walk), [qf, *map(copy.deepcopy, [qf, qf])], **SHORT
    )
    values = algo.critics(torch.ones(1, 2), torch.ones(1, 2))
    assert len(values.unique()) == 3 and "qf[2] was equal" in capsys.readouterr().out
    torch.testing.assert_close(qf.state_dict(), given)


def test_copies_that_cannot_get_new_weights_are_refused():
    class Fixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2))

        def forward(self, obs, actions):
            return actions @ self.weight

    with pytest.raises(ValueError, match="would stay equal"):
        TD3(Walk, rlkit.DeterministicMLPPolicy(Walk), [Fixed(), Fixed()], **SHORT)


def with_a_predictor(algo, loss_name, prepare=lambda algo: None, use=lambda error: error):
    """A subclass whose loss also has the error of a further network."""

    def init_opt(self):
        self.predictor = nn.Sequential(nn.Linear(2, 1))
        prepare(self)

    def loss(self, batch):
        result = getattr(algo, loss_name)(self, batch)
        error = use(self.predictor(batch["observations"]).square().mean())
        return (result[0] + error, result[1]) if isinstance(result, tuple) else result + error

    own = type("Own", (algo,), {"init_opt": init_opt, loss_name: loss})
    return small_continuous(own) if algo is SAC else small(own)


LOSSES = [(PPO, "loss"), (rlkit.VPG, "loss"), (TRPO, "loss"), (SAC, "critic_loss")]


@pytest.mark.parametrize(("algo", "loss_name"), LOSSES)
def test_a_network_that_a_loss_reaches_and_nothing_trains_is_named(algo, loss_name):
    with pytest.warns(
        UserWarning, match=r"depends on predictor\.0, which is outside the optimizer"
    ):
        with_a_predictor(algo, loss_name).train()


@pytest.mark.parametrize(("algo", "loss_name"), LOSSES)
def test_one_that_is_frozen_or_detached_or_trained_elsewhere_is_not(algo, loss_name):
    def add_an_optimizer(algo):
        algo.own_optimizer = torch.optim.SGD(algo.predictor.parameters())

    def move_by_hand(algo, itr, row):
        for weight in algo.predictor.parameters():
            weight.data *= 0.9

    for made, callbacks in [
        (with_a_predictor(algo, loss_name, lambda algo: algo.predictor.requires_grad_(False)), []),
        (with_a_predictor(algo, loss_name, use=torch.Tensor.detach), []),
        (with_a_predictor(algo, loss_name, add_an_optimizer), []),
        (with_a_predictor(algo, loss_name), [move_by_hand]),
    ]:
        made.train(callbacks)
        assert made.current_itr == 3


def test_a_policy_whose_get_action_would_be_passed_over_is_refused():
    class Careful(rlkit.MLPQPolicy):
        def get_action(self, observation):
            return 0, {}

    with pytest.raises(ValueError, match=r"never call Careful\.get_action"):
        small_dqn(Bandit, Careful(Bandit), warmup_steps=0).train()


class Counting(A3C):
    not_saved = ("cache",)

    def init_opt(self):
        self.cache, self.network, self.visits = [], self.policy, np.zeros(3)

    def shape_rewards(self, itr, path):
        self.cache.append(itr)
        self.visits[0] += itr
        return path["rewards"]


def test_a3c_refuses_a_hook_whose_changes_would_stay_in_the_workers():
    algo = small(Counting, baseline=rlkit.MLPBaseline(Walk, ()), updates_per_itr=2)
    with pytest.raises(ValueError, match="a hook changed visits"):
        algo.train()
    assert algo.current_itr == 1


def test_a3c_refuses_a_hook_that_changes_a_setting():
    class Annealing(A3C):
        def shape_rewards(self, itr, path):
            self.entropy_coeff = 0.5
            return path["rewards"]

    with pytest.raises(ValueError, match="a hook changed entropy_coeff"):
        small(Annealing, baseline=rlkit.MLPBaseline(Walk, ()), updates_per_itr=2).train()
