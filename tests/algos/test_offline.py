"""Learning from a dataset, and IQL and TD3+BC by hand."""

import copy
import json
import math
import shlex
import shutil
from contextlib import nullcontext
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rlkit
from rlkit import IQL, SAC, TD3BC, load_paths, resume_experiment, run_experiment, save_paths
from rlkit.cli.main import main
from rlkit.run.context import Context, activate
from rlkit.run.learners import Learners
from tests.experiment.test_warm_start import assert_same_weights, started
from tests.fake_gpu import fake_gpus
from tests.helpers import rows_of, table
from tests.toy_envs import Aim, Catch, Walk
from tests.toy_goals import Line
from tests.tracing.helpers import counting_backward_passes, refusals

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
POLICIES = {
    IQL: rlkit.GaussianMLPPolicy,
    TD3BC: rlkit.DeterministicMLPPolicy,
    SAC: rlkit.TanhGaussianMLPPolicy,
}
SIZES = {"batch_size": 6, "n_envs": 2, "batches_per_itr": 2, "minibatch_size": 8}
DATA = {"dataset": "data-v0", "offline_updates": 30}


def record(env=Walk, n_paths=4, seed=0):
    with rlkit.VectorizedSampler(env, rlkit.RandomPolicy(env), batch_size=1, seed=seed) as sampler:
        save_paths(paths := sampler.obtain_samples(n_paths=n_paths, log=False), env, "data-v0")
    return paths


def small(kind, env=Walk, width=8, **arguments):
    classes = POLICIES[kind], rlkit.ContinuousMLPQFunction
    networks = [cls(env, (width,), normalize_obs=True) for cls in classes]
    return kind(env, *networks, **SIZES | {"replay_capacity": 200} | arguments)


class LinearQ(nn.Module):
    """w . (s_0, a_0)"""

    def __init__(self, *w):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(w))

    def forward(self, obs, actions):
        return self.w[0] * obs[:, 0] + self.w[1] * actions[:, 0]


def by_hand(kind, **arguments):
    """Its policy's mean is 0 and its std 1. The batch's second step is terminal, of weight 1/2."""
    policy = POLICIES[kind](Walk, ())
    for weight in policy.parameters():
        nn.init.zeros_(weight)
    algo = kind(Walk, policy, [LinearQ(1.0, 2.0), LinearQ(1.0, 4.0)], **arguments)
    batch = {"observations": [[1, 0], [-3, 0]], "next_observations": [[3, 0], [6, 0]]}
    batch |= {"actions": [[0.5, 0], [-2, 0]], "rewards": [1, 2], "discounts": [0.5, 0]}
    return algo, {k: torch.tensor(v).float() for k, v in (batch | {"weights": [1, 0.5]}).items()}


def test_iqls_losses_and_targets():
    algo, batch = by_hand(IQL, max_weight=10)
    # The action -2 counts as -1. V is s_0, and the lower Q is 2 and -7: u is 1 and -4.
    loss, outputs = algo.value_loss(batch)
    assert loss.item() == pytest.approx((0.7 * 1 + 0.5 * 0.3 * 16) / 2)
    assert algo.targets(batch).tolist() == [1 + 0.5 * 3, 2]
    costs = np.array([0.125, 0.5]) + math.log(2 * math.pi)
    expected = (10 * costs[0] + math.exp(-12) * costs[1]) / 2  # exp(3) is above max_weight
    assert algo.policy_loss(batch | outputs).item() == pytest.approx(expected)
    algo.beta = 0.5
    expected = (math.exp(0.5) * costs[0] + math.exp(-2) * costs[1]) / 2
    assert algo.policy_loss(batch | outputs).item() == pytest.approx(expected)


def test_td3_bcs_loss_and_its_gradient():
    algo, batch = by_hand(TD3BC)
    loss = algo.policy_loss(batch)  # Q is 1 and -3, so lambda is 2.5 / 2
    assert loss.item() == pytest.approx(1.25 * 1 + (0.25 + 1) / 4)
    loss.backward()
    bias = list(algo.policy.parameters())[-1]
    assert bias.grad.tolist() == pytest.approx([-1.25 * 2 + 2 * (-0.5 + 1) / 4, 0])


@pytest.mark.parametrize("kind", [IQL, TD3BC])
def test_each_learns_from_random_actions_what_a_clone_could_not(kind):
    record(Aim, 300)
    sizes = {"batches_per_itr": 50, "minibatch_size": 128, "offline_updates": 1500}
    rows_of(algo := small(kind, Aim, 32, **DATA | sizes, learning_rate=5e-3, tau=0.1))
    actions = algo.policy.get_actions(np.float32([[-0.8, 0], [0, 0], [0.8, 0]]), True)[0]
    np.testing.assert_allclose(np.ravel(actions), [-0.4, 0, 0.4], atol=0.2)


def test_an_offline_run_takes_its_updates_and_no_env_step_with_the_datas_statistics():
    obs = record().steps["observations"]
    algo, rates = small(IQL, **DATA, replay_capacity=2, eval_interval=3, eval_episodes=1), []
    rows = []
    algo.train([lambda algo, _, row: rows.append(row), lambda *_: rates.append(rate_of(algo))])
    assert [(row["TotalUpdates"], row["TotalEnvSteps"]) for row in rows] == [
        (12, 0),
        (24, 0),
        (30, 0),
    ]
    assert rows[-1]["ReplaySize"] == len(obs) and "EvalAverageReturn" in rows[-1]
    assert rates == pytest.approx([3e-4 * math.cos(math.pi * n / 60) ** 2 for n in (0, 12, 24)])
    for network in algo.policy, algo.vf, *algo.critics, *algo.target_critics:
        np.testing.assert_allclose(network.obs_stats.mean, obs.mean(0), atol=1e-6)
        assert network.obs_stats.count == len(obs)


def rate_of(algo):
    return algo.policy_optimizer.param_groups[0]["lr"]


def test_dqn_goes_on_online_with_one_schedule_and_the_same_rewards_in_both_phases():
    class Paid(rlkit.DQN):
        def shape_rewards(self, itr, path):
            return path["rewards"] * 0 + 5

    record(Catch)
    lengths = {"n_timesteps": 24, "offline_updates": 24, "updates_per_step": 1}
    policy, seen = rlkit.MLPQPolicy(Catch, (4,)), []
    algo = Paid(Catch, policy, **SIZES | DATA | lengths, learning_rate=(1e-3, 0))
    algo.replay.add_paths([load_paths("data-v0")[0] | {"rewards": np.full(7, 5)}])
    algo.train([lambda *_: seen.append((algo.total_updates, algo.optimizer.param_groups[0]["lr"]))])
    # Each rate is that of the row's last batch, after 0, 12, 30 and 42 of the 48 updates.
    expected = [(12, 1e-3), (24, 0.75e-3), (36, 0.375e-3), (48, 0.125e-3)]
    np.testing.assert_allclose(seen, expected)
    assert len(algo.replay) == 28 + 7 + 24 and set(algo.replay.sample(200)["rewards"]) == {5}


@pytest.mark.parametrize(
    ("kind", "env", "options"),
    [
        (IQL, Walk, {"replay_capacity": 10}),  # online steps soon overwrite the dataset
        (TD3BC, Walk, {"prioritized": True, "n_step": 2}),
        (SAC, Line, {"her": True}),
    ],
)
def test_a_run_resumes_exactly_in_both_phases_and_saves_only_its_own_steps(kind, env, options):
    def launcher(variant):
        small(kind, env, **DATA, **options, n_timesteps=60).train()

    paths = record(env)
    run_experiment(launcher, log_dir="whole", seed=1, snapshot_mode="all")
    for itr in 1, 2, 4, 6:
        shutil.copytree("whole", run := f"run{itr}")
        shutil.copy(f"whole/itr_{itr}.pt", f"{run}/params.pt")
        for later in range(itr + 1, 8):
            Path(f"{run}/itr_{later}.pt").unlink()
        resume_experiment(run, trusted=True, n_timesteps=60)
        assert table(run) == table("whole")
    starts = [int(file.name.split("_")[0]) for file in Path("whole/replay").iterdir()]
    assert min(starts) == paths.n_steps + len(paths)


def test_a_resume_refuses_other_steps_under_the_same_id():
    record()
    run_experiment(lambda _: small(SAC, **DATA, n_itr=1).train(), log_dir="run", seed=1)
    paths = load_paths("data-v0")
    paths[0]["rewards"][0] += 1
    shutil.rmtree("datasets")
    save_paths(paths, Walk, "data-v0")
    with pytest.raises(ValueError, match="data-v0 does not have the steps"):
        resume_experiment("run", trusted=True, n_itr=2)


@pytest.mark.parametrize(("kind", "n_passes"), [(IQL, 6), (TD3BC, 4)])
def test_replayed_updates_log_what_autograd_does(kind, n_passes, capsys):
    def run(compiler):
        rows = []
        run_experiment(
            lambda _: rows.extend(rows_of(small(kind, **DATA))), seed=1, compiler=compiler
        )
        return [{key: float(row[key]) for key in row if "Time" not in key} for row in rows]

    record()
    with counting_backward_passes() as backward:
        rows = run("numpy")
    assert backward.call_count <= 3 * n_passes and not refusals(capsys)
    assert_close(rows, run("none"), rtol=2e-3, atol=2e-3, equal_nan=True)


@pytest.mark.parametrize("kind", [IQL, TD3BC])
def test_on_a_gpu_more_updates_are_more_graphs_and_no_more_waits(kind, capsys):
    def counts(n):
        with fake_gpus(graphs=True) as gpus:
            lengths = {"offline_updates": n, "batches_per_itr": 4}
            rows_of(small(kind, **DATA | lengths, device="cuda"))
        return gpus.reads, gpus.replays

    record()
    (few_reads, few_replays), (reads, replays) = counts(12), counts(24)
    assert reads == few_reads and replays >= few_replays + 12 and not refusals(capsys)


@pytest.mark.parametrize("name", ["iql", "td3-bc"])
def test_the_commands_record_learn_offline_and_then_go_on_online(name):
    rlkit.save_policy(rlkit.GaussianMLPPolicy("Pendulum-v1", ()), "policy.pt")
    main(
        shlex.split("eval policy.pt --env Pendulum-v1 --episodes 2 --stochastic --save-paths 10-v0")
    )
    sizes = '--batches-per-itr 1 --policy-args {"hidden_sizes":[4]} --qf-args {"hidden_sizes":[4]}'
    data = "--dataset 10-v0 --offline-updates 30 --n-parallel 1 --log-dir run"
    main(f"train {name} Pendulum-v1 {sizes} {data}".split())
    main(shlex.split("resume run --n-timesteps 20"))
    progress = rlkit.load_progress("run")
    assert list(progress["TotalUpdates"]) == [20, 30, 50]
    assert list(progress["ReplaySize"]) == [400, 400, 420]
    if name == "iql":
        algo = started(name, "Pendulum-v1", init_from="run", batches_per_itr=1)
        assert_same_weights(algo.vf, rlkit.load_snapshot("run")["vf"])


def test_what_cannot_work_is_refused_by_name():
    def with_two_learners():
        with activate(Context(learners=Learners(0, 2)), seed=0):
            small(SAC, **DATA)

    record()
    for message, call in {
        "go together": lambda: small(SAC, dataset="data-v0"),
        "give both": lambda: small(SAC, offline_updates=5),
        "needs n_timesteps": lambda: small(SAC, **DATA | {"offline_updates": 0}),
        "give n_timesteps to go on online": lambda: small(SAC, **DATA, n_itr=4).train(),
        "data-v0 does not fit Pendulum": lambda: small(SAC, "Pendulum-v1", **DATA),
        "several learners cannot share a dataset": with_two_learners,
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_the_commands_make_an_offline_run_longer_and_record_no_refused_length(capsys):
    def updates_after(command):
        main(command.split())
        return list(rlkit.load_progress("run")["TotalUpdates"])

    record("Pendulum-v1", 1)
    train = "train td3-bc Pendulum-v1 --dataset data-v0 --n-parallel 1 --log-dir run --resume "
    train += '--policy-args {"hidden_sizes":[4]} --qf-args {"hidden_sizes":[4]} '
    train += "--batches-per-itr 1 --eval-episodes 1 --offline-updates"
    assert updates_after(f"{train} 25") == [20, 25] and Path("run/best.pt").exists()
    assert updates_after(f"{train} 50") == [20, 25, 45, 50]
    with pytest.raises(ValueError, match="n_itr is 6"):
        resume_experiment("run", n_itr=6)
    assert updates_after("resume run")[-1] == 50
    assert "--offline-updates 100`" in capsys.readouterr().out
    assert updates_after("resume run --offline-updates 60")[-2:] == [50, 60]
    assert updates_after("resume run --offline-updates 10")[-2:] == [50, 60]
    assert json.loads(Path("run/variant.json").read_text())["offline_updates"] == 60
    assert updates_after("resume run --n-timesteps 20")[-2:] == [60, 80]
    with pytest.raises(ValueError, match="cannot rise from 60"):
        resume_experiment("run", offline_updates=200)
    assert updates_after("resume run --n-timesteps 40")[-2:] == [80, 100]


def test_a_finished_offline_algorithm_and_its_copy_go_on_with_the_dataset_stored_once():
    n_steps = record().n_steps
    algo = small(SAC, **DATA, eval_episodes=1)
    assert ["EvalAverageReturn" in row for row in rows_of(algo)] == [False, False, True]
    for each in copy.deepcopy(algo), algo:
        each.offline_updates, each.n_timesteps = 40, 12
        each.train()
        assert (each.total_updates, len(each.replay)) == (40 + 12, n_steps + 12)


@pytest.mark.parametrize(("n_timesteps", "total"), [(None, 30), (12, 42)])
def test_the_bar_moves_with_the_offline_updates(n_timesteps, total, monkeypatch):
    shares = []
    bar = nullcontext(lambda share, text: shares.append(share))
    monkeypatch.setattr("rlkit.training.progress.progress_bar", lambda *_: bar)
    record()
    rows = rows_of(small(SAC, **DATA, n_timesteps=n_timesteps, eval_interval=None))
    assert shares[:3] == pytest.approx([12 / total, 24 / total, 30 / total]) and shares[-1] == 1
    assert not any("EvalAverageReturn" in row for row in rows)


def test_a_vector_env_that_is_already_made_gets_no_evaluation_by_default():
    record()
    env = rlkit.make_vec_env(gymnasium.vector.SyncVectorEnv([Walk, Walk]))
    assert small(SAC, env, **DATA).eval_interval is None
