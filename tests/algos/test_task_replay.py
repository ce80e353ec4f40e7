"""What MAML records on one task and replays for the others is what torch gives for each."""

import numpy as np
import pytest
import torch

from rlkit import MAMLTRPO, MLPPolicy, make_env, traceable
from rlkit.algos.maml import inner, replay
from rlkit.optimizers.conjugate_gradient import hessian_product
from tests.helpers import OwnGaussian, small_maml
from tests.toy_envs import Walk


@pytest.fixture
def replays(monkeypatch):
    """Lets even tiny tasks be replayed, and lists whether each attempt was."""
    made = []

    def noting(*arguments):
        result = replay.replay_for_tasks(*arguments)
        made.append(result is not None)
        return result

    monkeypatch.setattr(replay, "FEWEST_NUMBERS", 0)
    monkeypatch.setattr(inner, "replay_for_tasks", noting)
    return made


def first_batch(policy=None, **arguments):
    """An algorithm that has taken no outer step, and its samples, of tasks of unequal lengths."""
    policy = policy or MLPPolicy(make_env(Walk).spec, (8,))
    algo, seen = small_maml(MAMLTRPO, policy=policy, n_itr=1, meta_batch_size=4, **arguments), []
    algo.optimize_policy = lambda itr, samples_data: seen.append(samples_data)
    algo.train()
    assert len({len(batch["actions"]) for batch in seen[0]["steps"][-1]}) > 1
    return algo, seen[0]


def move(policy):
    start = policy.get_param_values()
    policy.set_param_values(start + 0.05 * np.random.normal(size=len(start)))


SETTINGS = [{}, {"num_grad_updates": 2}, {"inner_loss": "log_likelihood"}]


@pytest.mark.parametrize("arguments", SETTINGS)
def test_a_replayed_fisher_product_is_that_with_the_hessian_of_the_mean_kl(replays, arguments):
    algo, data = first_batch(**arguments)
    exact = hessian_product([lambda: algo._adapted_kl(data)], list(algo.policy.parameters()))
    product = algo.fisher_product(data)
    assert replays == [True]
    for vector in torch.randn(2, len(algo.policy.get_param_values())):
        np.testing.assert_allclose(product(vector), exact(vector), rtol=2e-3, atol=2e-5)


@pytest.mark.parametrize("arguments", [*SETTINGS, {"first_order": True}])
def test_a_replayed_loss_and_kl_are_those_of_torch(replays, arguments):
    algo, data = first_batch(**arguments)
    move(algo.policy)
    in_torch = [algo.loss(data).item(), algo._adapted_kl(data).item()]
    assert not replays
    with torch.no_grad():
        replayed = [algo.loss(data).item(), algo._adapted_kl(data).item()]
    assert replays == [True, True]
    assert replayed == pytest.approx(in_torch, rel=1e-4, abs=1e-6)


def test_an_unmarked_policy_is_not_replayed(replays):
    algo, data = first_batch(OwnGaussian(Walk))
    algo.fisher_product(data)
    with torch.no_grad():
        algo.loss(data)
    assert replays == [False, False]


@pytest.mark.parametrize("is_marked", [False, True])
def test_a_function_for_meta_mean_is_replayed_only_if_it_is_marked(replays, is_marked):
    def marked(dist, batch):
        return dist.log_prob(batch["actions"])

    def unmarked(dist, batch):
        return dist.log_prob(batch["actions"])

    algo, data = first_batch()
    function = traceable(marked) if is_marked else unmarked
    expected = algo.meta_mean(data, function).item()
    with torch.no_grad():
        assert algo.meta_mean(data, function).item() == pytest.approx(expected, rel=1e-5)
    assert replays == [is_marked]
