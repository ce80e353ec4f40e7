"""A whole iteration on a simulator leaves its data on the GPU, and seldom waits for that."""

import pytest
import torch

import rlkit
from rlkit import DQN, PPO, SAC, TD3, TRPO, BatchPolopt, GradientStep, make_vec_env, traceable
from tests.fake_gpu import fake_gpus
from tests.helpers import rows_of
from tests.toy_simulators import IsaacLab, ManiSkill, spaces

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Reinforce(BatchPolopt):
    def init_opt(self):
        self.step = GradientStep(self.loss, torch.optim.Adam(self.policy.parameters()))

    @traceable
    def loss(self, batch):
        log_prob = self.policy.distribution(batch).log_prob(batch["actions"])
        return -(log_prob * batch["advantages"]).mean()

    def optimize_policy(self, itr, samples_data):
        self.step.epoch(samples_data, 8)


class Switches(ManiSkill):
    single_action_space = spaces.Discrete(3)

    def move(self, actions):
        return super().move(actions[:, None].float())


def build(name, n_rows, n_steps):
    rlkit.set_seed(0)
    env = make_vec_env((Switches if name == "dqn" else IsaacLab)(n_rows, "cuda"))
    sizes = {"n_itr": 3, "batch_size": n_rows * n_steps, "device": "cuda"}
    if name in ("dqn", "sac", "td3"):
        sizes |= {"batches_per_itr": 1, "warmup_steps": 1, "minibatch_size": 4}
        sizes |= {"updates_per_step": 0.25, "prioritized": name != "td3"}
        if name == "dqn":
            return DQN(env, rlkit.MLPQPolicy(env, (4,)), **sizes)
        policy = rlkit.TanhGaussianMLPPolicy if name == "sac" else rlkit.DeterministicMLPPolicy
        networks = policy(env, (4,), normalize_obs=True), rlkit.ContinuousMLPQFunction(env, (4,))
        return (SAC if name == "sac" else TD3)(env, *networks, **sizes)
    policy = rlkit.GaussianMLPPolicy(env, (4,), normalize_obs=True)
    policy = rlkit.GaussianGRUPolicy(env, hidden_dim=4) if name.endswith("gru") else policy
    baseline = rlkit.MLPBaseline(env, (4,), n_epochs=1, minibatch_size=8)
    if name.startswith("ppo"):
        return PPO(env, policy, baseline, n_epochs=2, minibatch_size=8, **sizes)
    if name == "trpo":
        return TRPO(env, policy, baseline, step_size=1e-4, **sizes)  # it then never backtracks
    return Reinforce(env, policy, baseline, **sizes)


@pytest.mark.parametrize("name", ["ppo", "ppo-gru", "trpo", "own", "dqn", "sac", "td3"])
def test_the_reads_of_an_iteration_grow_with_neither_steps_nor_rows_nor_minibatches(name):
    def reads(n_rows, n_steps):
        with fake_gpus() as gpus:
            build(name, n_rows, n_steps).train(
                [lambda _, itr, row: itr == 1 and gpus.reads.clear()]
            )
            return {line: n for line, n in gpus.reads.items() if "toy_simulators" not in line}

    few, many = reads(2, 6), reads(4, 12)
    assert sum(many.values()) <= sum(few.values()) < 40, (few, many)


@pytest.mark.parametrize("name", ["ppo", "ppo-gru", "dqn"])
def test_acting_is_replayed_as_a_graph_and_gives_the_same_run(name, capsys):
    def rows(graphs):
        with fake_gpus(graphs=graphs):
            found = rows_of(build(name, 2, 6))
        return [[row[key] for key in row if "Time" not in key] for row in found]

    expected = rows(graphs=False)
    assert "Acting is not replayed" in capsys.readouterr().out
    torch.testing.assert_close(rows(graphs=True), expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    assert "Acting is not replayed" not in capsys.readouterr().out
