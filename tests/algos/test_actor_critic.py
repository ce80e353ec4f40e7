import numpy as np
import psutil
import pytest
import torch

from rlkit import (
    A2C,
    A3C,
    ACKTR,
    PPO,
    TRPO,
    GaussianGRUPolicy,
    GaussianMLPPolicy,
    LinearFeatureBaseline,
    MLPBaseline,
    MLPPolicy,
    SharedBaseline,
    load_policy,
    load_progress,
    load_snapshot,
    logger,
    make_env,
    resume_experiment,
    run_experiment,
)
from rlkit.optimizers.shared_rmsprop import SharedRMSprop
from tests.helpers import OwnGaussian, rows_of, sample, small, small_maml
from tests.toy_envs import Count, Walk


def test_the_clipped_objective_by_hand():
    algo = small(PPO, Count, GaussianMLPPolicy(Count), entropy_coeff=0.1)
    batch = {"observations": torch.zeros(4, 1), "actions": torch.zeros(4, 1)}
    log_prob = algo.policy.distribution(batch).log_prob(batch["actions"]).detach()
    batch["old_log_prob"] = log_prob - torch.tensor([1.5, 1.5, 0.5, 0.5]).log()
    batch["advantages"] = torch.tensor([1.0, -1, 1, -1])
    expected = -(1.2 - 1.5 + 0.5 - 0.8) / 4 - 0.1 * np.log(2 * np.pi * np.e) / 2
    assert algo.loss(batch).item() == pytest.approx(expected, abs=1e-6)


def test_a_minibatch_of_one_and_equal_advantages_leave_finite_weights():
    env = make_env(Count, end=1)
    algo = small(PPO, env, baseline=MLPBaseline(env), batch_size=65, n_envs=1, minibatch_size=64)
    algo.train()
    assert all(w.isfinite().all() for w in (*algo.policy.parameters(), *algo.baseline.parameters()))


def test_the_kl_stop_ends_the_passes():
    free, stopped = (
        rows_of(small(PPO, learning_rate=0.01, target_kl=kl))[0] for kl in (None, 1e-3)
    )
    assert stopped["Epochs"] < free["Epochs"] == 10 and 1e-3 < stopped["MeanKL"] < free["MeanKL"]


def rates_used(algo, *callbacks):
    """The first parameter group's learning rate in each iteration, and the last group's."""
    rates = []

    def note(algo, itr, row):
        rates.append((row["LearningRate"], algo.optimizer.param_groups[-1]["lr"]))

    algo.train([note, *callbacks])
    return np.transpose(rates)


def test_the_policys_rate_follows_the_desired_kl_and_the_critics_its_schedule():
    def desired(progress):
        return 1e-9 if progress < 0.5 else 1e3

    settings = {"learning_rate": (0.02, 0.01), "desired_kl": desired, "n_itr": 8, "n_epochs": 2}
    of_policy, of_critic = rates_used(small(PPO, baseline=MLPBaseline(Walk), **settings))
    assert of_critic == pytest.approx(0.02 - 0.01 * np.arange(8) / 8)
    assert of_policy / of_critic == pytest.approx(1.5 ** -np.array([0, 1, 2, 3, 4, 3, 2, 1]))


ALWAYS_TOO_FAR = {"desired_kl": 1e-12, "n_itr": 4, "n_epochs": 1}


def test_desired_kl_lowers_the_rate_that_a_users_optimizer_and_scheduler_give():
    class Own(PPO):
        def init_opt(self):
            parts = (self.policy, 0.01), (self.baseline, 0.1)
            self.optimizer = torch.optim.Adam(
                [{"params": p.parameters(), "lr": r} for p, r in parts]
            )
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

        def optimize_policy(self, itr, samples_data):
            super().optimize_policy(itr, samples_data)
            self.scheduler.step()

    of_policy, _ = rates_used(small(Own, baseline=MLPBaseline(Walk), **ALWAYS_TOO_FAR))
    assert of_policy == pytest.approx(0.01 * (0.5 / 1.5) ** np.arange(4))


def test_a_callback_can_switch_desired_kl_off():
    def switch_off(algo, itr, row):
        if itr == 1:
            algo.desired_kl = None

    algo = small(PPO, learning_rate=0.03, **ALWAYS_TOO_FAR)
    assert rates_used(algo, switch_off)[0] == pytest.approx([0.03, 0.02, 0.03, 0.03])


def test_desired_kl_may_be_set_after_the_algorithm_is_built():
    algo = small(PPO, learning_rate=0.03, n_itr=3)
    algo.desired_kl = 1e-12
    assert rates_used(algo)[0] == pytest.approx([0.03, 0.02, 0.02 / 1.5])


@pytest.mark.parametrize("baseline", [MLPBaseline, LinearFeatureBaseline])
def test_updates_come_near_the_desired_kl_unless_the_learning_rate_is_too_low(baseline):
    settings = {"desired_kl": 1e-3, "n_itr": 16, "n_epochs": 2}
    high, low = (
        rows_of(small(PPO, baseline=baseline(Walk), learning_rate=rate, **settings))
        for rate in (0.03, 1e-6)
    )
    assert high[0]["MeanKL"] > 5e-3 and 3e-4 < np.median([r["MeanKL"] for r in high[8:]]) < 3e-3
    assert [row["LearningRate"] for row in low] == pytest.approx([1e-6] * 16)


@pytest.mark.parametrize(
    ("baseline", "recompute", "follows"),
    [(MLPBaseline, True, True), (MLPBaseline, False, False), (LinearFeatureBaseline, True, False)],
)
def test_advantages_follow_a_neural_baseline_from_pass_to_pass(baseline, recompute, follows):
    class Watching(PPO):
        def loss(self, batch):
            value = self.baseline.predict({"observations": np.zeros((1, 1))})[0]
            seen.append((batch["advantages"][batch["timesteps"] == 0].item(), value))
            return super().loss(batch)

    seen, sizes = [], {"n_itr": 1, "batch_size": 3, "n_envs": 1, "n_epochs": 2, "discount": 0.5}
    settings = {"gae_lambda": 1, "center_adv": False, "recompute_advantages": recompute}
    small(Watching, Count, baseline=baseline(Count), **sizes, **settings).train()
    (first, _), (second, value) = seen
    assert first == 1.75 and value > 1
    assert second == pytest.approx(1.75 - follows * value, abs=1e-5)


def test_dropout_is_not_taken_for_a_change_of_the_policy():
    rows = rows_of(small(PPO, policy=OwnGaussian(Walk, dropout=0.5), learning_rate=0))
    assert rows[0]["ClipFraction"] == 0


def test_gradients_are_clipped():
    algo = small(A2C, max_grad_norm=1e-3, updates_per_itr=1)
    assert rows_of(algo)[-1]["GradNorm"] > 0.01
    norm = torch.cat([w.grad.ravel() for w in algo.policy.parameters()]).norm()
    assert norm.item() == pytest.approx(1e-3)


def test_a2c_gives_one_row_for_many_updates():
    class Counting(A2C):
        def log_diagnostics(self, paths):
            logger.record_tabular("Steps", self.total_env_steps)

    (row,) = rows_of(small(Counting, Count, n_itr=1, batch_size=2, n_envs=1, updates_per_itr=5))
    assert [row[key] for key in ("TotalEnvSteps", "NumTrajs", "AverageReturn", "Steps")] == [
        10,
        3,
        3,
        6,
    ]


@pytest.mark.parametrize("policy", [MLPPolicy, GaussianGRUPolicy, OwnGaussian])
def test_the_value_loss_trains_the_shared_trunk(policy):
    policy = policy(Walk)
    baseline = SharedBaseline(policy)
    algo = small(PPO, policy=policy, baseline=baseline)
    with algo.sampler:
        batch = algo.process_samples(0, algo.obtain_samples(0))
    algo.loss(batch | {"advantages": 0 * batch["advantages"]}).backward()
    moved = [name for name, w in policy.named_parameters() if w.grad is not None and w.grad.any()]
    assert moved and not any("std" in name for name in moved)
    (path,) = sample(Walk, 1, policy)
    loaded = load_snapshot(run_experiment(lambda v: algo.train()), trusted=True)["baseline"]
    assert np.array_equal(loaded.predict(path), baseline.predict(path))


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("algo", "arguments"),
    [
        (PPO, {"batch_size": 1024, "minibatch_size": 256, "learning_rate": 3e-3, "n_envs": 8}),
        (
            A2C,
            {"batch_size": 128, "updates_per_itr": 20, "learning_rate": 3e-3, "gae_lambda": 0.95},
        ),
        (ACKTR, {"batch_size": 320, "updates_per_itr": 8, "gae_lambda": 0.95}),
    ],
)
def test_it_learns_cartpole(algo, arguments, shared):
    env = make_env("CartPole-v1")
    policy = MLPPolicy(env, normalize_obs=True)
    baseline = SharedBaseline(policy) if shared else MLPBaseline(env, (32, 32))
    returns = []

    def has_learnt(algo, itr, row):
        returns.append(row["AverageReturn"])
        return returns[-1] > 120  # random actions earn 22

    algo(env, policy, baseline, n_timesteps=25_000, whole_paths=False, **arguments).train(
        [has_learnt]
    )
    assert returns[-1] > 120


def test_acktr_keeps_its_kl_bound_even_with_stale_factors():
    settings = {"updates_per_itr": 1, "n_itr": 30, "factor_decay": 1, "inverse_interval": 1}
    kls = [row["MeanKL"] for row in rows_of(small(ACKTR, "CartPole-v1", damping=1e-4, **settings))]
    assert 0.001 < max(kls) <= 0.002


def test_shared_rmsprop_is_rmsprop_on_memory_that_others_write_to():
    plain, first, second = (torch.ones(3, requires_grad=True) for _ in range(3))
    reference = torch.optim.RMSprop([plain], 0.1, alpha=0.9, eps=1e-5)
    optimizers = [SharedRMSprop([weight], 0.9, 1e-5) for weight in (first, second)]
    optimizers[1].weights, optimizers[1].square_avg = (
        optimizers[0].weights,
        optimizers[0].square_avg,
    )
    for turn in range(6):
        optimizer, own = optimizers[turn % 2], (first, second)[turn % 2]
        optimizer.param_groups[0]["lr"], own.grad = 0.1, torch.randn(3)
        plain.grad = own.grad
        optimizer.step()
        reference.step()
        assert torch.allclose(own, plain, atol=1e-6)


def test_a3c_learns_in_its_workers_and_resumes():
    class Telling(A3C):
        def log_diagnostics(self, paths):
            logger.record_tabular(f"Worker{psutil.Process().pid}", 1)

    def fn(variant):
        env = make_env("CartPole-v1")
        parts = env, MLPPolicy(env, normalize_obs=True), MLPBaseline(env, (32, 32))
        settings = {
            "batch_size": 128,
            "updates_per_itr": 40,
            "learning_rate": 2e-3,
            "gae_lambda": 0.95,
        }
        Telling(*parts, n_itr=4, eval_interval=4, eval_episodes=2, **settings).train()

    run = resume_experiment(run_experiment(fn, seed=0, n_parallel=2), n_itr=12, trusted=True)
    progress, policy = load_progress(run), load_policy(run)
    workers = [name for name in progress if name.startswith("Worker")]
    assert len(workers) == 4 and not psutil.Process().children()
    steps = np.diff(progress["TotalEnvSteps"], prepend=0)
    assert (
        (steps >= 40 * 128) & (steps <= 41 * 128)
    ).all() and policy.obs_stats.count == steps.sum()
    assert np.nanmax(progress["AverageReturn"]) > 100 and (run / "best.pt").exists()


def with_shared(algo):
    policy = MLPPolicy(Walk)
    return small(algo, policy=policy, baseline=SharedBaseline(policy))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: small(ACKTR, policy=GaussianGRUPolicy(Walk)),
            "ACKTR cannot train GaussianGRUPolicy",
        ),
        (lambda: small_maml(policy=GaussianGRUPolicy(Walk)), "MAML cannot adapt GaussianGRUPolicy"),
        (lambda: with_shared(TRPO), "TRPO cannot train a SharedBaseline"),
        (lambda: small(PPO, baseline=SharedBaseline(MLPPolicy(Walk))), "another policy"),
        (lambda: small(A3C), "A3C cannot share a LinearFeatureBaseline"),
        (lambda: small(PPO, action_std=0.5), "learn_std=False"),
        (lambda: small(PPO, learning_rate=(1, -1)), "learning_rate"),
    ],
)
def test_a_combination_that_is_not_supported_is_refused_by_name(build, message):
    with pytest.raises(ValueError, match=message):
        build()
