"""SAC, TD3 and DDPG. Their actions here lie in [0, 4], so a unit action u is (a - 2) / 2."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from torch import nn

import rlkit
from rlkit import DDPG, SAC, TD3, RandomPolicy, collect_demonstrations, traceable
from rlkit.cli.main import main
from tests.helpers import rows_of, small_continuous, small_dqn
from tests.toy_envs import Catch, Walk


class Aim(Walk):
    """The best action is 2 + the observation."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(0, 4, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x, {}

    def step(self, action):
        return self.x, -(float(action[0] - 2 - self.x[0]) ** 2), True, False, {}


class Linear(nn.Module):
    """Q(s, a) = w[0] * s + w[1] * a + w[2]"""

    def __init__(self, *weights):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(weights))

    @traceable
    def forward(self, observations, actions):
        return self.w[0] * observations + self.w[1] * actions + self.w[2]


BATCH = {
    "observations": torch.tensor([[1.0], [0.0]]),
    "actions": torch.tensor([[1.0], [9.0]]),  # the env got 4 for the second
    "rewards": torch.tensor([1.0, 2.0]),
    "next_observations": torch.tensor([[-1.0], [1.0]]),
    "discounts": torch.tensor([0.5, 0.0]),
    "weights": torch.tensor([1.0, 0.5]),
    "indices": torch.tensor([0, 1]),
}


def by_hand(algo, **arguments):
    """Q1 = s + a and Q2 = 2a - 1. The policy's mean is 3, and SAC's log-std is -1."""
    policy = (rlkit.TanhGaussianMLPPolicy if algo is SAC else rlkit.DeterministicMLPPolicy)(Aim, ())
    layer = policy.network.layers[0]
    layer.weight.data.zero_()
    layer.bias.data[:] = torch.tensor([math.atanh(0.5), -1][: len(layer.bias)])
    critics = [Linear(1.0, 1, 0), Linear(0.0, 2, -1)][: algo.n_critics]
    return algo(Aim, policy, critics, replay_capacity=10, **arguments)


def seeded(function):
    torch.manual_seed(5)
    return function(BATCH)


NOISE = torch.randn(2, 1, generator=torch.Generator().manual_seed(5))[:, 0].double().numpy()


def test_ddpg_by_hand():
    algo = by_hand(DDPG)
    algo.qf.w.data[2] = 1  # which the target network does not know yet
    # y = (1 + 0.5 * (-1 + 3), 2), Q = (3, 5), and Q at the policy's action is (5, 4).
    np.testing.assert_allclose(algo.targets(BATCH), [2, 2], 1e-6)
    loss, outputs = algo.critic_loss(BATCH)
    assert loss.item() == pytest.approx((1 + 0.5 * 9) / 2)
    np.testing.assert_allclose(outputs["td_errors"].detach(), [1, 3], 1e-6)
    assert algo.policy_loss(BATCH).item() == pytest.approx(-4.5)


@pytest.mark.parametrize(("std", "limit"), [(0.2, 0.5), (9, 0.1), (9, 9)])
def test_td3_by_hand(std, limit):
    algo = by_hand(TD3, target_noise=std, target_noise_clip=limit)
    a = np.clip(3 + 2 * np.clip(std * NOISE, -limit, limit), 0, 4)
    torch.manual_seed(5)
    np.testing.assert_allclose(algo.target_actions(BATCH["next_observations"])[:, 0], a, 1e-6)
    y = np.array([1 + 0.5 * min(a[0] - 1, 2 * a[0] - 1), 2])
    errors = np.array([[2, 4], [1, 7]]) - y
    assert seeded(algo.critic_loss)[0].item() == pytest.approx((errors**2 @ [1, 0.5]).sum() / 2)
    assert algo.policy_loss(BATCH).item() == pytest.approx(-3.5)


def test_sac_by_hand():
    algo = by_hand(SAC, temperature=0.3, target_entropy=-2)
    unit = np.tanh(math.atanh(0.5) + math.exp(-1) * NOISE)
    log_prob = -0.5 * NOISE**2 + 1 - 0.5 * math.log(2 * math.pi) - np.log(1 - unit**2)
    a = 2 + 2 * unit
    y = [1 + 0.5 * (min(a[0] - 1, 2 * a[0] - 1) - 0.3 * log_prob[0]), 2]
    np.testing.assert_allclose(seeded(algo.targets).detach(), y, 1e-5)
    loss, outputs = seeded(algo.policy_loss)
    smaller = np.minimum(a + np.array([1, 0]), 2 * a - 1)
    assert loss.item() == pytest.approx((0.3 * log_prob - smaller).mean(), 1e-5)
    expected = -math.log(0.3) * (log_prob.mean() - 2)
    assert algo.temperature_loss(outputs).item() == pytest.approx(expected, 1e-5)
    algo.optimize_policy(0, BATCH)  # the entropy is above its target
    assert algo.log_temperature.item() == pytest.approx(math.log(0.3) - 3e-4, abs=1e-6)


def test_td3_moves_its_policy_and_its_targets_in_every_second_update():
    algo = by_hand(TD3, tau=0.25, learning_rate=0.125, qf_learning_rate=0.5)
    bias, target_bias = (p.network.layers[0].bias for p in (algo.policy, algo.target_policy))
    start = bias.item()
    algo.optimize_policy(0, BATCH)
    assert bias.item() == start and algo.target_critics[0].w.tolist() == [1, 1, 0]
    assert algo.qf.w[1].item() == pytest.approx(0.5)
    algo.total_updates = 1
    algo.optimize_policy(0, BATCH)
    assert bias.item() == pytest.approx(start + 0.125)
    assert target_bias.item() == pytest.approx(start + 0.125 / 4)
    torch.testing.assert_close(
        algo.target_critics[0].w, 0.75 * torch.tensor([1, 1, 0]) + algo.qf.w / 4
    )


@pytest.mark.parametrize("algo", [SAC, TD3, DDPG])
def test_it_learns_the_best_action_in_traced_steps(algo):
    sizes = {"n_itr": 1, "batches_per_itr": 25, "batch_size": 30, "minibatch_size": 32}
    sizes |= {"replay_capacity": 2000, "warmup_steps": 150}
    algo = small_continuous(algo, Aim, 32, learning_rate=3e-3, qf_learning_rate=1e-2, **sizes)
    algo.train()
    actions = algo.policy.get_actions([[-0.6], [0], [0.6]], deterministic=True)[0]
    np.testing.assert_allclose(actions[:, 0], [1.4, 2, 2.6], atol=0.25)
    assert algo.critic_step.traced and algo.policy_step.traced


def test_exploration_noise_is_in_proportion_to_the_range():
    algo = by_hand(DDPG, exploration_noise=0.1, warmup_steps=0, batch_size=1000)
    actions = np.concatenate([path["actions"] for path in algo.obtain_samples(0)])
    assert (actions.mean(), actions.std()) == pytest.approx((3, 0.2), abs=0.02)


def test_a_subclass_with_its_own_loss_stays_traced_and_a_fixed_temperature_stays():
    class Cautious(SAC):
        @traceable
        def policy_loss(self, batch):
            loss, outputs = super().policy_loss(batch)
            return loss + self.draw_actions(batch["observations"])[0].square().mean(), outputs

    algo = small_continuous(Cautious, temperature=0.25, learn_temperature=False)
    assert rows_of(algo)[-1]["Temperature"] == pytest.approx(0.25) and algo.policy_step.traced


def test_twin_critics_start_apart_and_share_nothing_with_the_policy():
    encoder = nn.Linear(2, 3)
    policy = rlkit.TanhGaussianMLPPolicy(Walk, (4,), encoder=encoder)
    qf = rlkit.ContinuousMLPQFunction(Walk, (4,), encoder=encoder)
    first, second = SAC(Walk, policy, qf, replay_capacity=9).critics
    assert first is qf and not first.network.layers[0].weight.equal(second.network.layers[0].weight)
    assert second.encoder_net.encoder.weight.equal(encoder.weight)
    with pytest.raises(ValueError, match="pass a list of two"):
        SAC(Aim, rlkit.TanhGaussianMLPPolicy(Aim), Linear(1.0, 1, 1))
    with pytest.raises(ValueError, match=r"SAC needs a policy whose distribution has rsample"):
        SAC(Walk, rlkit.DeterministicMLPPolicy(Walk), qf)


def test_critics_are_never_asked_about_an_action_past_the_bounds():
    algo = by_hand(TD3)
    q = algo.critics(torch.zeros(2, 1), torch.tensor([[-5.0], [50.0]]))
    assert q.tolist() == [[0, 4], [-1, 7]]


def test_a_replay_of_the_users_with_another_discount_is_refused():
    algo = small_continuous(n_itr=1, discount=0.9)
    algo.replay = rlkit.ReplayBuffer(Walk, 50)
    with pytest.raises(ValueError, match=r"discount is 0.9, but algo.replay was made with 0.99"):
        algo.train()


def test_an_optimizer_that_replaces_a_built_in_one_takes_the_steps():
    algo = small_continuous(TD3)
    algo.policy_optimizer = torch.optim.SGD(algo.policy.parameters(), 0)
    before = algo.policy.get_param_values()
    algo.train()
    np.testing.assert_array_equal(algo.policy.get_param_values(), before)


@pytest.mark.parametrize(
    "build", [small_continuous, lambda: small_dqn(lambda: FrameStackObservation(Catch(), 2))]
)
def test_demonstrations_fill_the_replay_before_training(build):
    algo = build()
    paths = collect_demonstrations(algo.env, RandomPolicy(algo.env), 2, max_path_length=5)
    algo.replay.add_paths(paths)
    seen = np.concatenate([path["observations"] for path in paths])
    stored = algo.replay.sample(200)["observations"]
    np.testing.assert_array_equal(np.unique(stored, axis=0), np.unique(seen, axis=0))
    algo.n_itr = 1
    assert rows_of(algo)[0]["ReplaySize"] == len(seen) + 24


def test_the_command_line_trains_evaluates_and_names_the_algorithm_to_use(capsys):
    sizes = ["--n-itr", "1", "--batches-per-itr", "2", "--warmup-steps", "20", "--n-parallel", "1"]
    qf = ["--qf-args", '{"hidden_sizes": [3]}']
    assert main(["train", "td3", "Pendulum-v1", "--log-dir", "run", *qf, *sizes]) == 0
    assert rlkit.load_snapshot("run")["qf"].network.layers[0].out_features == 3
    assert main(["eval", "run", "--episodes", "1"]) == 0
    assert main(["train", "sac", "CartPole-v1"]) == main(["train", "sac", "Pendulum-v1", "--her"])
    errors = capsys.readouterr().err
    assert "SAC needs actions in a Box" in errors and "Pendulum-v1 lacks" in errors
