"""PQN, and the Q policies that it trains."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rlkit
from rlkit import PQN, GRUQPolicy, LSTMQPolicy, MLPQPolicy, run_experiment, set_seed, traceable
from tests.algos.test_simulator_on_gpu import Switches
from tests.experiment.quick import quick
from tests.experiment.test_warm_start import assert_same_weights, started
from tests.export.test_onnx import exported, shaken
from tests.fake_gpu import fake_gpus
from tests.helpers import count_calls, rows_of, sample, table
from tests.toy_envs import Catch, Masked, Memory
from tests.tracing.helpers import counting_backward_passes, refusals

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SMALL = {"n_itr": 2, "batch_size": 48, "n_envs": 4, "minibatch_size": 12, "n_epochs": 2}


class Doubling(rlkit.QPolicy):
    """The values are the observation's first number, and twice that."""

    def __init__(self, env):
        super().__init__(env)
        self.factors = torch.nn.Parameter(torch.tensor([1.0, 2.0]))

    @traceable
    def forward(self, obs):
        return obs[:, :1] * self.factors


def path(ending, rewards=(1.0, 4.0)):
    """V is 2, 4 and 6 at its three observations."""
    return {
        "observations": np.float32([[1, 0], [2, 0]]),
        "last_observation": np.float32([3, 0]),
        "actions": np.float32([[1, 0], [0, 1]]),
        "rewards": np.array(rewards),
        "terminals": np.array([False, ending == "terminated"]),
        "timesteps": np.arange(2),
        "truncated": ending == "time limit",
    }


@pytest.mark.parametrize(("ending", "last"), [("terminated", 4), ("time limit", 7), ("cut", 7)])
def test_the_returns_and_the_loss_by_hand(ending, last):
    algo = PQN(Memory, Doubling(Memory), discount=0.5, gae_lambda=0.25)
    samples_data = algo.process_samples(0, [path(ending)])
    first = 1 + 0.5 * (0.25 * last + 0.75 * 4)
    assert samples_data["returns"].tolist() == [first, last]
    assert algo.loss(samples_data).item() == ((1 - first) ** 2 + (4 - last) ** 2) / 2


def test_a_large_batch_is_valued_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr("rlkit.baselines.neural._CHUNK_NUMBERS", 4)
    algo, sizes = PQN(Memory, Doubling(Memory)), []
    algo.policy.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    observations = np.float32([[1, 0], [2, 0], [-3, 0], [4, 0], [5, 0]])
    assert algo.baseline.predict({"observations": observations}).tolist() == [2, 4, -3, 8, 10]
    assert sizes == [2, 2, 1]


def test_clipped_rewards_are_learnt_from_and_the_envs_own_are_logged():
    algo = PQN(Memory, Doubling(Memory), discount=0, clip_rewards=True)
    samples_data = algo.process_samples(0, [path("terminated", (-3.0, 0.5))])
    assert samples_data["returns"].tolist() == [-1, 1]
    assert samples_data["episodes"][0]["return"] == -2.5


@pytest.mark.parametrize("kind", [MLPQPolicy, GRUQPolicy])
def test_neither_exploration_nor_the_maximum_takes_a_masked_action(kind):
    policy = kind(Masked)
    policy.epsilon, last = 0.5, policy.network.layers[-1]
    last.weight.detach().zero_(), last.bias.detach().copy_(torch.arange(5))
    paths = sample(Masked, 60, policy)  # the env refuses a masked action
    steps = PQN(Masked, policy, discount=0.5, gae_lambda=0).process_samples(0, paths)
    best = (steps["next_observations"][:, -5:] * torch.arange(5)).amax(1)
    assert best.min() < 4
    assert_close(steps["returns"], steps["rewards"] + 0.5 * best)


@pytest.mark.parametrize("kind", [GRUQPolicy, LSTMQPolicy])
def test_a_path_that_is_cut_has_the_returns_that_it_has_in_a_whole_episode(kind):
    """The state and the explored action carry over to the value after a cut, and to the rest."""
    policy = shaken(kind(Memory, 4, hidden_sizes=(4,)))
    policy.epsilon = 0.5
    algo = PQN(Memory, policy, gae_lambda=0)
    options = {"n_envs": 1, "whole_paths": False, "seed": 0}
    with rlkit.VectorizedSampler(Memory, policy, 4, **options) as sampler:
        first, (rest, _) = sampler.obtain_samples()[0], sampler.obtain_samples()
    keys = "observations", "actions", "rewards"
    whole = {key: np.concatenate([first[key], rest[key]]) for key in keys}
    values = policy.q_values_of_steps(whole).detach().amax(1)
    starts = policy.q_values(whole["observations"][[0, 0]]).detach().amax(1)
    assert_close(starts, values[[0, 0]])
    expected = torch.tensor(whole["rewards"]).float() + 0.99 * torch.cat(
        [values[1:], 0 * values[:1]]
    )
    returns = [algo.process_samples(0, [part])["returns"] for part in (first, rest)]
    assert_close(torch.cat(returns), expected, atol=1e-5, rtol=1e-5)


def test_layer_norm_makes_the_values_independent_of_the_first_convolutions_scale():
    policy = rlkit.ConvQPolicy(Catch, layer_norm=True)
    obs = 255 * torch.rand(2, 64)
    before = policy.q_values(obs)
    policy.network.convs[0].weight.detach().mul_(7)
    assert_close(policy.q_values(obs), before, atol=1e-5, rtol=1e-3)
    policy.network.convs[0].weight.detach()[0].mul_(7)  # the channels are normalised together
    assert not torch.allclose(policy.q_values(obs), before, atol=1e-4)


@pytest.mark.parametrize(
    ("env", "make", "n_itr"),
    [
        (Memory, lambda: LSTMQPolicy(Memory, 16, hidden_sizes=(16,)), 20),
        (
            Catch,
            lambda: rlkit.ConvQPolicy(Catch, (8,), (3,), (1,), None, (32,), layer_norm=True),
            35,
        ),
    ],
)
def test_it_learns_from_a_memory_and_from_pictures(env, make, n_itr):
    set_seed(0)
    sizes = {"n_itr": n_itr, "batch_size": 256, "n_envs": 32, "minibatch_size": 64, "n_epochs": 2}
    rows = rows_of(PQN(env, make(), learning_rate=5e-3, epsilon=(1, 0, 0.6), **sizes))
    assert rows[0]["AverageReturn"] < 0.7 and rows[-1]["AverageReturn"] > 0.85


def test_a_replayed_run_logs_what_autograd_does(capsys):
    def run(compiler):
        def launcher(_):
            rows.extend(rows_of(PQN(Masked, MLPQPolicy(Masked, (8,), layer_norm=True), **SMALL)))

        rows = []
        run_experiment(launcher, seed=1, compiler=compiler)
        return [[row[key] for key in ("Loss", "AverageQ", "AverageReturn")] for row in rows]

    with counting_backward_passes() as backward:
        rows = run("numpy")
    assert backward.call_count == 2 and not refusals(capsys)
    assert_close(rows, run("none"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [MLPQPolicy, GRUQPolicy])
def test_on_a_gpu_the_hosts_reads_grow_with_neither_rows_nor_minibatches(kind, capsys):
    def counts(n_rows):
        set_seed(0)
        with fake_gpus(graphs=True) as gpus:
            env = rlkit.make_vec_env(Switches(n_rows, "cuda"))
            sizes = {"n_itr": 3, "batch_size": 6 * n_rows, "minibatch_size": 4, "n_epochs": 1}
            algo = PQN(env, kind(env, layer_norm=True), clip_rewards=True, device="cuda", **sizes)
            algo.train([lambda _, itr, row: itr == 1 and gpus.reads.clear()])
            assert algo.gradient_step.traced == (kind is MLPQPolicy)
        return sum(n for line, n in gpus.reads.items() if "toy_simulators" not in line)

    assert counts(4) <= counts(2) < 40 and "Acting is not" not in capsys.readouterr().out


def test_a_vector_env_costs_no_python_for_each_row():
    def calls(n_envs):
        env = rlkit.make_vec_env("CartPole-v1")
        sizes = {"batch_size": 8 * n_envs, "n_envs": n_envs, "minibatch_size": 4 * n_envs}
        algo = PQN(env, MLPQPolicy(env, (4,)), n_itr=1, seed=0, **sizes)
        return count_calls(algo.train)

    calls(8)
    assert calls(512) < calls(8) + 500


@pytest.mark.parametrize("policy", ["mlp", "lstm"])
def test_a_preset_resumes_exactly_with_workers_and_starts_another_run(policy):
    class Killed(BaseException):
        pass

    def obtain_until_killed(algo, itr):
        if itr == 1:
            raise Killed
        return obtain(algo, itr)

    settings, obtain = {"policy": policy, "n_itr": 2, "n_epochs": 1}, PQN.obtain_samples
    whole = quick("pqn", **settings)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(PQN, "obtain_samples", obtain_until_killed)
        quick("pqn", **settings, log_dir="run", n_parallel=2)
    assert table(quick("pqn", **settings, log_dir="run", resume=True)) == table(whole)
    saved = rlkit.load_snapshot(whole)["policy"]
    assert saved.summarize_settings()["layer_norm"]
    assert_same_weights(started("pqn", init_from=whole, seed=2).policy, saved)


def test_a_recurrent_q_policy_is_exported():
    policy = shaken(GRUQPolicy(Memory, 4, hidden_sizes=(4,)))
    step, state = exported(policy), np.zeros((9, 6), np.float32)
    for obs in np.random.default_rng(0).uniform(-1, 1, (3, 9, 2)).astype(np.float32):
        outputs = step({"observation": obs, "state": state})
        state = outputs["next_state"]
        assert outputs["action"].tolist() == list(policy.get_actions(obs, True)[0])


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(ValueError, match="PQN needs a QPolicy"):
        PQN(Memory, rlkit.MLPPolicy(Memory))
    with pytest.raises(ValueError, match="recurrent policy needs PQN"):
        rlkit.DQN(Memory, GRUQPolicy(Memory))
    with pytest.raises(TypeError, match="no advantages"):
        PQN(Memory, MLPQPolicy(Memory), center_adv=False)
