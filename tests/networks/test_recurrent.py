from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rlkit import (
    A2C,
    PPO,
    TRPO,
    VPG,
    CategoricalGRUPolicy,
    CategoricalLSTMPolicy,
    CategoricalMLPPolicy,
    GaussianGRUPolicy,
    GaussianLSTMPolicy,
    MLPBaseline,
    SharedBaseline,
    compute_advantages,
    evaluate,
    load_policy,
    make_env,
    minibatches,
    run_experiment,
)
from tests.helpers import Recorder, Reinforce, rows_of, sample, small
from tests.toy_envs import Memory, Walk


class Doubled(GaussianLSTMPolicy):
    def forward(self, inputs, state, sequences):
        dist = super().forward(inputs, state, sequences)
        return torch.distributions.Normal(2 * dist.mean, dist.stddev)


def scrambled(policy):
    policy.set_param_values(np.random.normal(size=len(policy.get_param_values())) / 2)
    return policy


def batches(policy):
    algo = small(Recorder, policy=scrambled(policy), whole_paths=False, batch_size=21)
    algo.train()
    return algo.seen


@pytest.mark.parametrize("include_action", [True, False])
@pytest.mark.parametrize("policy", [GaussianGRUPolicy, GaussianLSTMPolicy, Doubled])
def test_state_carries_across_cuts_as_if_the_episode_were_whole(policy, include_action):
    seen = batches(policy := policy(Walk, 5, include_action))
    assert any(path["timesteps"][0] for path in seen[1]["paths"])
    for batch in seen:
        means = batch["agent_infos"]["mean"]
        assert torch.allclose(policy.distribution(batch).mean, means, atol=1e-5)
    for env in range(3):  # all of an env's steps in a row, with no stored state
        paths = [path for batch in seen for path in batch["paths"] if path["env_index"] == env]
        keys = "observations", "actions", "timesteps"
        whole = {key: np.concatenate([path[key] for path in paths]) for key in keys}
        means = np.concatenate([path["agent_infos"]["mean"] for path in paths])
        assert np.allclose(policy.distribution(whole).mean.detach(), means, atol=1e-5)


def test_get_action_remembers_until_reset_and_after_loading():
    algo = small(policy=scrambled(GaussianGRUPolicy(Walk, normalize_obs=True)))
    policy = load_policy(run_experiment(lambda v: algo.train()))
    (path,) = sample(lambda: Walk(stop_chance=0), 1, algo.policy, call={"deterministic": True})
    for _ in range(2):
        means = [policy.get_action(obs, True)[1]["mean"] for obs in path["observations"]]
        assert np.array_equal(means, path["actions"])
        policy.reset([True])


def test_minibatches_keep_paths_whole():
    batch = batches(policy := GaussianGRUPolicy(Walk))[1]
    parts = list(minibatches(batch, 5))
    assert len(parts) > 1 and sum(len(part["actions"]) for part in parts) == 21
    assert sum(len(part["path_index"].unique()) for part in parts) == len(batch["paths"])
    for part in parts:
        log_prob = policy.distribution(part).log_prob(part["actions"])
        assert torch.allclose(log_prob, part["old_log_prob"], atol=1e-5)


def test_padding_never_counts():
    algo = small(policy=GaussianGRUPolicy(Walk))
    batch = {
        "observations": torch.randn(3, 2),
        "actions": torch.randn(3, 2),
        "timesteps": torch.tensor([0, 1, 0]),
        "advantages": torch.tensor([1.0, 3, 5]),
    }
    batch["old_log_prob"] = algo.policy.distribution(batch).log_prob(batch["actions"])
    assert batch["old_log_prob"].shape == (3,) and algo.loss(batch).item() == -3


def test_the_gradient_through_time_matches_finite_differences():
    batch = batches(policy := GaussianLSTMPolicy(Walk, 2).double())[1]
    weights = torch.tensor(policy.get_param_values(), requires_grad=True)
    assert torch.autograd.gradcheck(lambda w: policy.distribution(batch, w).mean.sum(), weights)


@pytest.mark.parametrize("policy", [GaussianGRUPolicy, GaussianLSTMPolicy])
@pytest.mark.parametrize("lengths", [[4, 4, 4], [2, 5, 1, 5, 3]])
def test_a_batch_has_the_first_and_second_derivatives_of_single_steps_in_a_row(policy, lengths):
    policy = scrambled(policy(Walk, 3, state_include_action=False))
    obs, weights = torch.randn(sum(lengths), 2), list(policy.rnn.parameters())
    cell = (torch.nn.GRUCell if isinstance(policy, GaussianGRUPolicy) else torch.nn.LSTMCell)(2, 3)
    cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh = weights
    outputs = []
    for sequence in obs.split(lengths):
        state = None
        for row in sequence:
            state = cell(row, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)

    def derivatives(means):
        first = torch.autograd.grad(means.square().sum(), weights, create_graph=True)
        return means, first, torch.autograd.grad(sum(g.square().sum() for g in first), weights)

    batch = {"observations": obs, "timesteps": torch.cat(list(map(torch.arange, lengths)))}
    expected = derivatives(policy.network(torch.stack(outputs)))
    actual = derivatives(policy.distribution(batch).mean)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_shared_baseline_values_a_batch_as_it_values_each_path_alone():
    paths = batches(policy := GaussianGRUPolicy(Walk))[1]["paths"]
    assert {bool(path["terminals"][-1]) for path in paths} == {True, False}
    baseline = SharedBaseline(policy)
    torch.nn.init.normal_(baseline.head.weight)
    one_by_one = SimpleNamespace(predict=lambda path: baseline.predict(path))
    together, alone = (compute_advantages(paths, b, 0.9, 0.5)[0] for b in (baseline, one_by_one))
    assert np.allclose(np.concatenate(together), np.concatenate(alone), atol=1e-5)


@pytest.mark.parametrize("algo", [VPG, A2C, Reinforce])
def test_an_algorithm_needs_no_change(algo):
    policy = GaussianGRUPolicy(Walk)
    start = policy.rnn.weight_hh_l0.clone()
    assert np.isfinite(rows_of(small(algo, policy=policy, n_itr=1))[0]["Entropy"])
    assert not torch.equal(start, policy.rnn.weight_hh_l0)


SETTINGS = {
    TRPO: {"step_size": 0.03, "optimizer_args": {"reg_coeff": 0.01}},
    PPO: {"n_epochs": 4, "minibatch_size": 128, "learning_rate": 5e-3},
}


def memory_score(algo, policy_class, whole_paths, continuous=False):
    """Cut paths have 7 steps for each env, so that most episodes, of 6 steps, span two batches."""
    env = make_env(Memory, continuous=continuous)
    policy, sizes = policy_class(env.spec), {"n_itr": 25, "batch_size": 700, "n_envs": 100}
    baseline = MLPBaseline(env, (8,), n_epochs=2)
    algo(env, policy, baseline, whole_paths=whole_paths, **sizes, **SETTINGS[algo]).train()
    return evaluate(policy, env, 400, seed=0)["returns"].mean()


@pytest.mark.parametrize(
    ("algo", "policy", "whole_paths", "continuous"),
    [
        (TRPO, CategoricalGRUPolicy, False, False),
        (TRPO, GaussianLSTMPolicy, True, True),
        (PPO, CategoricalLSTMPolicy, False, False),
        (PPO, GaussianGRUPolicy, True, True),
    ],
)
def test_a_recurrent_policy_solves_the_memory_task(algo, policy, whole_paths, continuous):
    assert memory_score(algo, policy, whole_paths, continuous) > 0.95


@pytest.mark.parametrize("algo", [TRPO, PPO])
def test_an_mlp_policy_stays_at_chance_on_it(algo):
    assert 0.4 < memory_score(algo, CategoricalMLPPolicy, False) < 0.6
