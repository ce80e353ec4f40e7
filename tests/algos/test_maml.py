import gc
import tracemalloc

import numpy as np
import pytest
import torch

from rlkit import (
    MAMLPPO,
    MAMLTRPO,
    MAMLVPG,
    BatchMAMLPolopt,
    LinearFeatureBaseline,
    MLPPolicy,
    adapt,
    load_policy,
    make_env,
    run_experiment,
)
from rlkit.algos.maml import groups
from rlkit.algos.maml.inner import InnerLoop
from rlkit.optimizers.conjugate_gradient import flat_gradient, hessian_product
from tests.helpers import OwnGaussian, rows_of, small_maml
from tests.toy_envs import Bandit, Count, Walk


@pytest.fixture(params=["batched", "one by one"])
def grouping(request, monkeypatch):
    monkeypatch.setattr(groups, "FEWEST_TO_BATCH", 2 if request.param == "batched" else 10**9)


def frozen_batch(algo):
    """One iteration's samples_data, with the policy as it was."""
    seen = []
    algo.optimize_policy = lambda itr, samples_data: seen.append(samples_data)
    algo.n_itr = 1
    algo.row = rows_of(algo)[0]
    return seen[0]


def in_float64(algo, **arguments):
    policy = MLPPolicy(Walk, (3,)).double()
    policy.set_param_values(np.random.normal(size=len(policy.get_param_values())) / 3)
    return small_maml(algo, policy=policy, inner_lr=0.3, **arguments)


@pytest.mark.parametrize(
    ("n_steps", "first_order", "expected"),
    [(1, False, -0.96), (1, True, -1.2), (2, False, -0.8704), (2, True, -1.36)],
)
@pytest.mark.parametrize("can_vmap", [True, False])
def test_the_meta_gradient_of_a_quadratic(n_steps, first_order, expected, can_vmap):
    inner = InnerLoop(None, first_order=first_order, can_vmap=can_vmap)
    inner.loss = lambda weights, batch: weights["w"] ** 2
    w = torch.ones((), requires_grad=True)
    weights = {"w": w}
    for _ in range(n_steps):
        weights = inner.step(weights, {}, 0.1)
    ((weights["w"] - 2) ** 2 / 2).backward()
    assert w.grad.item() == pytest.approx(expected)


@pytest.mark.parametrize("n_steps", [1, 2])
@pytest.mark.parametrize(
    ("algo", "inner_loss"),
    [(MAMLTRPO, "ratio"), (MAMLTRPO, "log_likelihood"), (MAMLVPG, "ratio"), (MAMLPPO, "ratio")],
)
def test_the_meta_gradient_matches_finite_differences(algo, inner_loss, n_steps, grouping):
    algo = in_float64(algo, inner_loss=inner_loss, num_grad_updates=n_steps)
    samples, policy = frozen_batch(algo), algo.policy
    start = policy.get_param_values() + 0.01  # away from where the ratios are 1 and the KL flat

    def loss(weights):
        policy.set_param_values(weights)
        return algo.loss(samples)

    gradient = flat_gradient(loss(start), list(policy.parameters()))
    steps = 1e-6 * np.eye(len(start))
    differences = [(loss(start + h).item() - loss(start - h).item()) / 2e-6 for h in steps]
    assert np.abs(differences).max() > 0.01
    np.testing.assert_allclose(gradient, differences, atol=1e-8)


@pytest.mark.parametrize("n_steps", [1, 2])
def test_the_fisher_product_is_the_hessian_of_the_adapted_kl(n_steps, grouping):
    algo = in_float64(MAMLTRPO, num_grad_updates=n_steps)
    samples, params = frozen_batch(algo), list(algo.policy.parameters())
    plain = hessian_product([lambda: algo._adapted_kl(samples)], params)
    vector = torch.randn(len(algo.policy.get_param_values()), dtype=torch.float64)
    assert torch.allclose(algo.fisher_product(samples)(vector), plain(vector), atol=1e-9)


def test_each_task_goes_on_from_its_own_weights_and_its_own_baseline(grouping):
    algo = in_float64(MAMLTRPO, meta_batch_size=2, num_grad_updates=2)
    samples, policy, losses = frozen_batch(algo), algo.policy, []
    for task in range(2):
        weights = torch.tensor(policy.get_param_values(), requires_grad=True)
        for step in samples["steps"]:
            batch, baseline = step[task], LinearFeatureBaseline(Walk)
            sums = [
                [sum(r * 0.99**k for k, r in enumerate(rewards[t:])) for t in range(len(rewards))]
                for rewards in (path["rewards"] for path in batch["paths"])
            ]
            paths = [p | {"returns": own} for p, own in zip(batch["paths"], sums, strict=True)]
            baseline.fit(paths)
            raw = np.concatenate([path["returns"] - baseline.predict(path) for path in paths])
            assert np.allclose(batch["advantages"], (raw - raw.mean()) / raw.std(), atol=1e-4)
            dist = policy.distribution(batch, weights)
            assert np.allclose(batch["agent_infos"]["mean"], dist.mean.detach(), atol=1e-5)
            loss = -(dist.log_prob(batch["actions"]) * batch["advantages"]).mean()
            weights = weights - 0.3 * torch.autograd.grad(loss, weights)[0]
        losses.append(loss.item())
    got = algo.meta_mean(samples, lambda d, b: -d.log_prob(b["actions"]) * b["advantages"])
    assert got.item() == pytest.approx(np.mean(losses), abs=1e-6)
    assert algo.baseline.coefficients is None


def test_first_order_takes_the_gradient_at_the_adapted_weights(grouping):
    algo = in_float64(MAMLVPG, first_order=True)
    samples, policy, expected = frozen_batch(algo), algo.policy, 0
    for batch, weights in zip(samples["steps"][1], samples["params"][1], strict=True):
        free = {name: weight.clone().requires_grad_() for name, weight in weights.items()}
        log_prob = policy.distribution(batch, free).log_prob(batch["actions"])
        expected += flat_gradient(-(log_prob * batch["advantages"]).mean(), list(free.values())) / 3
    gradient = flat_gradient(algo.loss(samples), list(policy.parameters()))
    assert torch.allclose(gradient, expected, atol=1e-6)


def test_columns_are_averaged_within_each_task_first():
    class Paying(Count):
        def sample_tasks(self, n):
            return [1, 3]

        def reset(self, seed=None, options=None):
            self.end = 6 - self.end  # episodes of 2 and of 4 steps in turn
            return super().reset(seed=seed)

    settings = {"meta_batch_size": 2, "paths_per_task": 2, "n_envs": 2, "n_itr": 1}
    (row,) = rows_of(small_maml(MAMLVPG, lambda: Paying(2), **settings))
    expected = {"AverageReturn": 6, "StdReturn": 3, "MinReturn": 3, "MaxReturn": 9, "NumTrajs": 4}
    assert all(row[f"{step}{key}"] == value for step in "01" for key, value in expected.items())
    assert row["TotalEnvSteps"] == 24 and "1EnvExecTime" in row


class MetaReinforce(BatchMAMLPolopt):
    def init_opt(self):
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.03)

    def optimize_policy(self, itr, samples_data):
        loss = self.meta_mean(
            samples_data, lambda d, b: -d.log_prob(b["actions"]) * b["advantages"]
        )
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


@pytest.mark.parametrize(
    ("algo", "arguments"),
    [
        (MAMLTRPO, {"step_size": 0.05}),
        (MAMLVPG, {"learning_rate": 0.03}),
        (MAMLPPO, {"learning_rate": 0.01}),
        (MetaReinforce, {}),
    ],
)
def test_a_categorical_policy_learns_to_adapt_on_a_bandit(algo, arguments):
    sizes = {"meta_batch_size": 8, "paths_per_task": 30, "n_itr": 25, "inner_lr": 0.3}
    rows = rows_of(small_maml(algo, Bandit, MLPPolicy(Bandit, (8,)), **sizes, **arguments))
    before, after = (np.mean([row[f"{k}AverageReturn"] for row in rows[-5:]]) for k in "01")
    assert rows[0]["1AverageReturn"] < 0.5 and after > 0.65 and before < 0.5


class Branching(OwnGaussian):
    def forward(self, obs):
        return super().forward(obs if obs.abs().max() < 1e3 else obs / 1e3)


@pytest.mark.parametrize("policy", [OwnGaussian, Branching])
def test_a_users_policy_needs_nothing_special(policy):
    rows = rows_of(small_maml(policy=policy(Walk, dropout=0.5)))
    assert all(abs(row["MeanKLBefore"]) < 1e-6 < row["MeanKL"] <= 0.01 for row in rows)


def test_a_distribution_whose_kl_cannot_be_batched_goes_task_by_task():
    class Picking(OwnGaussian):
        def forward(self, obs):
            return torch.distributions.OneHotCategorical(logits=self.mean(obs))

    assert rows_of(small_maml(MAMLVPG, Bandit, Picking(Bandit)))[0]["MeanKL"] > 0


def test_evaluation_adapts_first():
    sizes = {"paths_per_task": 30, "inner_lr": 5.0, "n_itr": 1, "eval_interval": 1}
    (row,) = rows_of(small_maml(MAMLVPG, Bandit, MLPPolicy(Bandit, ()), **sizes))
    assert row["EvalAverageReturn"] == 1 and row["EvalNumTrajs"] == 10


def test_adapt_gives_a_return_for_each_task_and_step_and_spares_the_policy():
    policy = MLPPolicy(Bandit, ())
    start = policy.get_param_values()
    returns = adapt(policy, Bandit, n_tasks=6, inner_lrs=(2, 0, 2), paths_per_task=50, seed=1)
    means = returns.mean(0)
    assert returns.shape == (6, 4) and np.array_equal(policy.get_param_values(), start)
    assert means[0] < 0.45 < 0.7 < means[1] < means[3] and abs(means[2] - means[1]) < 0.1
    assert np.array_equal(adapt(policy, Bandit, 6, (2, 0, 2), 50, seed=1, n_parallel=2), returns)


def test_a_saved_policy_adapts_with_the_estimates_that_it_was_trained_with():
    policy = load_policy(run_experiment(lambda v: small_maml(discount=0.8, gae_lambda=0.5).train()))

    def returns(**estimates):
        return adapt(policy, Walk, 2, [0.5], 4, seed=0, max_path_length=8, **estimates).tolist()

    assert returns() == returns(discount=0.8, gae_lambda=0.5) != returns(gae_lambda=1)


def live_memory():
    gc.collect()
    tensors = sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())
    return tracemalloc.get_traced_memory()[0], tensors


def test_memory_levels_off_over_200_iterations(capfd):
    marks = []

    def mark(algo, itr, row):
        if itr == 149:
            tracemalloc.start()
        if itr in (160, 199):
            marks.append(live_memory())

    sizes = {"meta_batch_size": 2, "paths_per_task": 2, "n_itr": 200}
    try:
        small_maml(MAMLVPG, Bandit, MLPPolicy(Bandit, ()), **sizes).train([mark])
    finally:
        tracemalloc.stop()
    (early_bytes, early_tensors), (late_bytes, late_tensors) = marks
    assert late_tensors == early_tensors and late_bytes - early_bytes < 100_000


def test_a_batch_size_is_refused_with_the_argument_that_takes_its_place():
    with pytest.raises(TypeError, match="paths_per_task"):
        small_maml(batch_size=20)


def test_an_env_without_tasks_is_told_what_to_add():
    with pytest.raises(ValueError, match=r"add sample_tasks\(n\).*and set_task\(task\)"):
        small_maml(env="Pendulum-v1")
    with pytest.raises(ValueError, match=r"Count has no tasks: add sample_tasks\(n\)"):
        adapt(MLPPolicy(Count), make_env(Count), max_path_length=3)
