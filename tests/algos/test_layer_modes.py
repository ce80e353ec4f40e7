"""A network is in training mode only in its own loss."""

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import rlkit
from rlkit import A2C, ACKTR, DDPG, MAMLPPO, MAMLTRPO, MAMLVPG, PPO, SAC, TD3, TRPO, VPG
from tests.helpers import (
    OwnGaussian,
    rows_of,
    small,
    small_dqn,
    small_maml,
    small_model_based,
)
from tests.toy_envs import Bandit, Glide, Walk

SHORT = {"n_itr": 2, "batch_size": 12, "n_envs": 3, "batches_per_itr": 2, "warmup_steps": 12}


def normalized(n_inputs):
    return nn.Sequential(nn.Linear(n_inputs, 4), nn.BatchNorm1d(4), nn.Tanh())


def passes_in_training_mode(network):
    (layer,) = (each for each in network.modules() if isinstance(each, nn.BatchNorm1d))
    return int(layer.num_batches_tracked)


class Q(nn.Module):
    def __init__(self, n_inputs=4, width=4, **settings):
        super().__init__()
        norm = nn.BatchNorm1d(width, **settings)
        self.layers = nn.Sequential(
            nn.Linear(n_inputs, width), norm, nn.ReLU(), nn.Linear(width, 1)
        )

    def forward(self, obs, actions):
        return self.layers(torch.cat([obs, actions], 1))


@pytest.mark.parametrize(("algo", "delay"), [(SAC, 1), (TD3, 2), (DDPG, 1)])
def test_the_statistics_of_a_policy_and_of_a_critic_move_once_for_each_of_its_steps(algo, delay):
    class Looking(algo):
        def shape_rewards(self, itr, path):
            self.policy.distribution(path)
            self.qf(*(torch.tensor(path[key]) for key in ("observations", "actions")))
            return path["rewards"]

    kind = rlkit.TanhGaussianMLPPolicy if algo is SAC else rlkit.DeterministicMLPPolicy
    made = Looking(Walk, kind(Walk, (), encoder=normalized(2)), Q(), **SHORT, eval_interval=1)
    made.train()
    assert made.total_updates == 36 == delay * passes_in_training_mode(made.policy)
    for critic, target in zip(made.critics, made.target_critics, strict=True):
        assert passes_in_training_mode(critic) == 36 and critic.training and not target.training
        assert target.layers[1].running_mean.equal(critic.layers[1].running_mean)


class Aim(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    max_path_length = 1

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -float((action[0] + 0.5) ** 2), True, False, {}


def test_a_policy_learns_from_a_critic_that_normalises_its_actions():
    policy = rlkit.DeterministicMLPPolicy(Aim, (16,))
    settings = {"warmup_steps": 300, "learning_rate": 3e-3, "minibatch_size": 64}
    TD3(Aim, policy, Q(2, 32), n_itr=1, batches_per_itr=45, **settings).train()
    actions, _ = policy.get_actions(np.linspace(-1, 1, 9)[:, None])
    assert actions.mean() == pytest.approx(-0.5, abs=0.15)


@pytest.mark.parametrize("algo", [PPO, A2C, ACKTR, VPG, TRPO])
def test_another_network_is_in_evaluation_mode_in_a_built_in_algorithms_loss(algo):
    class Taught(algo):
        def init_opt(self):
            self.teacher = normalized(2).requires_grad_(False)

        def loss(self, batch):
            return super().loss(batch) + self.teacher(batch["observations"]).mean()

    (made := small(Taught, baseline=rlkit.MLPBaseline(Walk, ()))).train()
    assert passes_in_training_mode(made.teacher) == 0 and made.teacher.training


@pytest.mark.parametrize("wrap", [lambda loss: loss, lambda loss: lambda batch: loss(batch)])
def test_the_steps_of_an_algorithm_of_your_own_follow_the_same_rule(wrap):
    class Own(rlkit.OffPolicyPolopt):
        def init_opt(self):
            self.networks = {"q": Q()}
            losses = (self.policy_loss, self.policy), (self.q_loss, self.networks["q"])
            self.steps = [
                rlkit.GradientStep(wrap(f), torch.optim.SGD(n.parameters())) for f, n in losses
            ]

        def policy_loss(self, batch):
            return -self.networks["q"](
                batch["observations"], self.policy.distribution(batch).mean
            ).mean()

        def q_loss(self, batch):
            return self.policy_loss(batch).square()

        def optimize_policy(self, itr, samples_data):
            for step in self.steps:
                step(samples_data)

    algo = Own(Walk, rlkit.DeterministicMLPPolicy(Walk, (), encoder=normalized(2)), **SHORT)
    algo.train()
    for network in algo.policy, algo.networks["q"]:
        assert passes_in_training_mode(network) == algo.total_updates == 9


@pytest.mark.parametrize("double", [False, True])
def test_dqns_targets_never_move_the_policys_statistics(double):
    class Munchausen(rlkit.DQN):
        def targets(self, batch):
            own = self.policy.q_values(batch["observations"]).detach().amax(1)
            return super().targets(batch) + 0.1 * own

    policy = rlkit.MLPQPolicy(Bandit, (), encoder=normalized(1))
    (algo := small_dqn(Bandit, policy, Munchausen, double=double)).train()
    assert passes_in_training_mode(policy) == algo.total_updates > 0


@pytest.mark.parametrize(
    ("algo", "of_policy", "of_baseline"),
    [(VPG, 3, 30), (A2C, 6, 6), (ACKTR, 6, 6), (TRPO, 0, 30), (PPO, 0, 30)],
)
def test_on_policy_statistics_move_once_for_each_step_that_has_no_ratio(
    algo, of_policy, of_baseline
):
    policy = rlkit.MLPPolicy(Walk, (), encoder=normalized(2), normalize_obs=True)
    baseline = rlkit.MLPBaseline(Walk, (), encoder=normalized(2))
    settings = {"updates_per_itr": 2} if issubclass(algo, A2C) else {}
    small(algo, policy=policy, baseline=baseline, whole_paths=False, **settings).train()
    assert list(map(passes_in_training_mode, (policy, baseline))) == [of_policy, of_baseline]


@pytest.mark.parametrize("algo", [MAMLTRPO, MAMLVPG, MAMLPPO])
def test_maml_leaves_the_statistics_alone(algo):
    policy = rlkit.MLPPolicy(Walk, (), encoder=normalized(2))
    term = rlkit.LossTerm("Effort", lambda policy, batch: policy.distribution(batch).mean.mean())
    terms = {} if algo is MAMLTRPO else {"extra_losses": [term]}
    small_maml(algo, policy=policy, n_itr=1, **terms).train()
    assert passes_in_training_mode(policy) == 0


def test_fitting_a_baseline_does_not_move_a_frozen_encoder_that_the_policy_shares():
    encoder = normalized(2).requires_grad_(False)
    policy, baseline = (
        kind(Walk, encoder=encoder) for kind in (rlkit.MLPPolicy, rlkit.MLPBaseline)
    )
    small(TRPO, policy=policy, baseline=baseline).train()
    assert passes_in_training_mode(encoder) == 0


def test_the_ratio_in_an_update_of_your_own_starts_at_one_despite_dropout():
    class Own(rlkit.BatchPolopt):
        def optimize_policy(self, itr, batch):
            log_prob = self.policy.distribution(batch).log_prob(batch["actions"])
            rlkit.logger.record_tabular("Gap", (log_prob - batch["old_log_prob"]).abs().max())

    policy = OwnGaussian(Walk, dropout=0.5)
    assert [row["Gap"] for row in rows_of(small(Own, policy=policy))] == [0, 0, 0]
    assert policy.training


def test_an_ensemble_predicts_without_the_noise_of_its_layers():
    dynamics = rlkit.DynamicsEnsemble(Glide, 2, (8,), nn.RReLU())
    first, second = (dynamics.predict(-np.ones((3, 2)), np.ones((3, 1))) for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_a_model_based_policy_keeps_its_statistics():
    algo = small_model_based(n_itr=1)
    algo.policy = rlkit.MLPPolicy(Glide, (), encoder=normalized(2))
    algo.shape_rewards = lambda itr, path: (
        path["rewards"] + 0 * len(algo.policy.distribution(path).mean)
    )
    algo.train()
    assert passes_in_training_mode(algo.policy) == 0


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def test_a_critic_or_a_policy_that_mixes_rows_even_in_evaluation_mode_is_refused():
    centred, policy = Q(), OwnGaussian(Walk)
    centred.layers[1] = policy.mean[1] = Centred()
    for qf, name in (Q(track_running_stats=False), "BatchNorm1d"), (centred, "Centred"):
        with pytest.raises(ValueError, match=f"the {name} mixes the rows"):
            TD3(Walk, rlkit.DeterministicMLPPolicy(Walk), qf, replay_capacity=9)
    for build in (
        lambda: small(PPO, policy=policy),
        lambda: SAC(Walk, policy, Q(), replay_capacity=9),
    ):
        with pytest.raises(ValueError, match="the Centred mixes the rows"):
            build()


def test_a_critic_with_a_generator_of_its_own_mixes_no_rows():
    class Noisy(Q):
        def forward(self, obs, actions):
            return super().forward(obs, actions) + self.rng.normal()

    (qf := Noisy()).rng = np.random.default_rng(0)
    assert len(TD3(Walk, rlkit.DeterministicMLPPolicy(Walk), qf, replay_capacity=9).critics) == 2
