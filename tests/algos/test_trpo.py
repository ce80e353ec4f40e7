import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit import TNPG, TRPO, VPG, ConjugateGradientOptimizer, MLPPolicy, make_env
from tests.helpers import OwnGaussian, rows_of, small
from tests.toy_envs import Echo, Walk
from tests.tracing.helpers import limit_fisher_chunks


def batch_of(algo):
    with algo.sampler:
        return algo.process_samples(0, algo.obtain_samples(0))


def dense_fisher(policy, obs):
    """mean J' M J, with M the textbook Fisher matrix in (logits, mean, log std)."""

    def natural(weights):
        choice, normal = policy.distribution({"observations": obs}, weights).factors
        return torch.cat([choice.logits, normal.mean, normal.stddev.log()], 1)

    weights = torch.tensor(policy.get_param_values())
    total = 0
    for jacobian, row in zip(
        torch.autograd.functional.jacobian(natural, weights), natural(weights), strict=True
    ):
        p, std = row[:3].exp(), row[5:].exp()
        metric = torch.block_diag(p.diag() - p.outer(p), (std**-2).diag(), 2 * torch.eye(2))
        total += jacobian.T @ metric @ jacobian
    return total / len(obs)


def mixed(**arguments):
    actions = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
    env = make_env(lambda: Echo(spaces.Box(-1, 1, (2,)), actions))
    policy = MLPPolicy(env, (3,)).double()
    policy.set_param_values(np.random.normal(size=len(policy.get_param_values())) / 2)
    return small(env=env, policy=policy, batch_size=30, **arguments)


@pytest.mark.parametrize("chunk", [7, 1000])
def test_the_fisher_product_agrees_with_the_dense_matrix(chunk, monkeypatch):
    limit_fisher_chunks(monkeypatch, chunk)
    algo = mixed()
    samples = batch_of(algo)
    fisher, product = (
        dense_fisher(algo.policy, samples["observations"]),
        algo.fisher_product(samples),
    )
    columns = torch.stack([product(unit) for unit in torch.eye(len(fisher)).double()])
    assert torch.allclose(columns, fisher, atol=1e-10)


def test_the_update_is_the_dense_natural_gradient():
    algo = mixed(step_size=1e-4, optimizer_args={"cg_iters": 100, "reg_coeff": 0.1})
    samples, policy = batch_of(algo), algo.policy
    start = torch.tensor(policy.get_param_values(), requires_grad=True)
    log_prob = policy.distribution(samples, start).log_prob(samples["actions"])
    (gradient,) = torch.autograd.grad((log_prob * samples["advantages"]).mean(), start)
    damped = dense_fisher(policy, samples["observations"]) + 0.1 * torch.eye(len(start))
    direction = torch.linalg.solve(damped, gradient)
    expected = start + (2e-4 / (direction @ gradient)).sqrt() * direction
    algo.optimize_policy(0, samples)
    assert np.allclose(policy.get_param_values(), expected.detach(), atol=1e-6)


@pytest.mark.parametrize("elsewhere", [1.0, torch.nan])
def test_a_rejected_step_keeps_the_weights_and_says_so(elsewhere):
    class Spiteful(TRPO):
        def loss(self, samples_data):
            moved = not np.array_equal(self.policy.get_param_values(), start)
            return super().loss(samples_data) + (elsewhere if moved else 0)

    algo = small(Spiteful, n_itr=1)
    start = algo.policy.get_param_values()
    (row,) = rows_of(algo)
    assert (row["StepRejected"], row["Backtracks"], row["dLoss"], row["MeanKL"]) == (1, 15, 0, 0)
    assert algo.policy.get_param_values().tobytes() == start.tobytes()


def test_the_kl_sees_a_weight_that_the_distribution_holds_directly():
    algo = small(policy=OwnGaussian(Walk))
    kl = algo.constraint(batch_of(algo))
    with torch.no_grad():
        algo.policy.std *= 2
    assert kl().item() == pytest.approx(2 * (np.log(2) + 1 / 8 - 1 / 2))


def test_tnpg_makes_one_trial():
    rows = rows_of(small(TNPG, n_itr=5, step_size=50.0))
    assert any(row["StepRejected"] for row in rows)
    assert all(row["Backtracks"] == row["StepRejected"] for row in rows)


def test_vpg_moves_each_weight_by_the_learning_rate_along_the_gradient():
    algo = small(VPG, learning_rate=0.01)
    samples, policy = batch_of(algo), algo.policy
    start = torch.tensor(policy.get_param_values(), requires_grad=True)
    log_prob = policy.distribution(samples, start).log_prob(samples["actions"])
    (gradient,) = torch.autograd.grad((log_prob * samples["advantages"]).mean(), start)
    algo.optimize_policy(0, samples)
    first_adam_step = 0.01 * gradient / (gradient.abs() + 1e-8)
    assert np.allclose(policy.get_param_values(), (start + first_adam_step).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("algo", "arguments"),
    [
        (TRPO, {"optimizer_args": {"subsample_factor": 0.5}}),
        (TNPG, {"optimizer_args": {"reg_coeff": 0.1}}),
        (VPG, {"learning_rate": 0.03}),
    ],
)
def test_it_learns_cartpole(algo, arguments):
    settings = {"n_itr": 20, "batch_size": 1000, "max_path_length": 200} | arguments
    rows = rows_of(small(algo, "CartPole-v1", **settings))
    assert rows[0]["AverageReturn"] < 30 and rows[-1]["AverageReturn"] > 100


def test_the_step_is_the_optimizers_own_and_its_bound_follows_the_schedule():
    class Timid(ConjugateGradientOptimizer):
        def optimize(self, params, loss, constraint, bound, product=None):
            bounds.append(bound)
            return super().optimize(params, loss, constraint, bound / 100, product)

    bounds = []
    rows = rows_of(small(optimizer=Timid(), step_size=(0.04, 0.01)))
    assert bounds == pytest.approx([0.04, 0.03, 0.02])
    assert all(0 < row["MeanKL"] <= 4e-4 and row["dLoss"] > 0 for row in rows)


@pytest.mark.parametrize("term", [lambda w: torch.nan, lambda w: (0 * w).sqrt().sum()])
def test_a_loss_or_a_gradient_that_is_nan_is_refused(term):
    class Broken(TRPO):
        def loss(self, samples_data):
            return super().loss(samples_data) + term(self.policy.log_std)

    with pytest.raises(ValueError, match="nan or infinite before the update"):
        small(Broken).train()
