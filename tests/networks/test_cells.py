"""A recurrent cell of a user's own."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

from rlkit import (
    A2C,
    ACKTR,
    PPO,
    TRPO,
    VPG,
    GaussianGRUPolicy,
    MLPBaseline,
    RecurrentPolicy,
    SharedBaseline,
    evaluate,
    export_onnx,
    load_policy,
    run_experiment,
    traceable,
)
from tests.helpers import Recorder, rows_of, small, small_maml, table
from tests.toy_envs import Count, Memory, Walk
from tests.tracing.helpers import refusals


class Sum(RecurrentPolicy):
    """mean[t] = obs[t] + decay * mean[t - 1]"""

    def __init__(self):
        super().__init__(Count, 1)
        self.decay = nn.Parameter(torch.tensor(0.5))

    def forward(self, obs, state):
        state = obs + self.decay * state
        return Normal(state, 1.0), state


class Cell(RecurrentPolicy):
    def __init__(self, env_spec, **arguments):
        super().__init__(env_spec, 8, **arguments)
        n_actions = self.action_space.flat_dim
        self.cell = nn.GRUCell(2 + n_actions * arguments.get("state_include_action", 0), 8)
        self.out, self.is_discrete = nn.Linear(8, n_actions), env_spec is Memory

    @traceable
    def forward(self, obs, state):
        out = self.out(state := self.cell(obs, state))
        return Categorical(logits=out) if self.is_discrete else Normal(out, 1.0), state


def test_gradients_go_back_to_the_start_of_each_sequence_and_no_further():
    policy = Sum()
    steps = {"observations": [[1.0], [2], [4], [8], [16]], "timesteps": [0, 1, 0, 1, 2]}
    mean = policy.distribution(steps).mean[:, 0]
    assert mean.tolist() == [1, 2.5, 4, 10, 21]
    # The last is 16 + 8 d + 4 d^2.
    assert torch.autograd.grad(mean[-1], policy.decay)[0] == 12
    assert policy.distribution(steps, [1.0]).mean[:, 0].tolist() == [1, 3, 4, 12, 28]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Cell(Walk, state_include_action=True),
        lambda: GaussianGRUPolicy(Walk, 5, encoder=nn.Sequential(nn.Linear(2, 3), nn.Tanh())),
    ],
)
def test_the_learner_finds_the_distributions_that_acted_across_cuts(make, capsys):
    policy = make()
    policy.set_param_values(np.random.normal(size=len(policy.get_param_values())) / 2)
    algo = small(Recorder, policy=policy, whole_paths=False, batch_size=21)
    algo.train()
    assert any(path["timesteps"][0] for path in algo.seen[1]["paths"]) and not refusals(capsys)
    for batch in algo.seen:
        means = batch["agent_infos"]["mean"]
        assert torch.allclose(policy.distribution(batch).mean, means, atol=1e-5)


def test_a_cell_learns_what_needs_a_memory():
    policy = Cell(Memory)
    small(VPG, Memory, policy, n_itr=30, batch_size=300, learning_rate=0.03).train()
    assert evaluate(policy, Memory, 40, seed=0)["returns"].mean() == 1


def test_trpo_differentiates_a_cell_twice_and_a2c_puts_a_value_head_on_it():
    (row,) = rows_of(small(TRPO, policy=Cell(Walk), n_itr=1, max_path_length=4))
    assert 0 < row["MeanKL"] <= 0.01 and row["dLoss"] > 0
    baseline = SharedBaseline(policy := Cell(Walk))
    before = baseline.head.weight.clone()
    small(A2C, Walk, policy, baseline, n_itr=1, updates_per_itr=1).train()
    assert not baseline.head.weight.equal(before)


def launcher(variant):
    policy = Cell(Walk, state_include_action=True, normalize_obs=True)
    small(PPO, Walk, policy, MLPBaseline(Walk), n_epochs=2, whole_paths=False, **variant).train()


def test_a_cell_resumes_exactly_on_workers_and_is_exported_with_its_state():
    run_experiment(launcher, {"n_itr": 3}, log_dir="whole", seed=1)
    run_experiment(launcher, {"n_itr": 1}, log_dir="parts", seed=1)
    run_experiment(launcher, {"n_itr": 3}, log_dir="parts", seed=1, resume=True, n_parallel=2)
    assert table("parts") == table("whole")
    policy = load_policy("parts", trusted=True)
    session = onnxruntime.InferenceSession(export_onnx(policy, "policy.onnx"))
    state = np.zeros((1, 10), np.float32)
    for obs in np.random.normal(size=(3, 1, 2)).astype(np.float32):
        action, state = session.run(None, {"observation": obs, "state": state})
        np.testing.assert_allclose(action, policy.get_actions(obs, True)[0], atol=1e-5)


def test_what_cannot_work_with_a_cell_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="does not factor recurrent layers"):
        small(ACKTR, policy=Cell(Walk))
    with pytest.raises(ValueError, match="which is recurrent"):
        small_maml(policy=Cell(Walk))

    class Forgets(Sum):
        def forward(self, obs, state):
            return super().forward(obs, state)[0]

    with pytest.raises(ValueError, match="must return a distribution and the next state"):
        small(PPO, Count, Forgets())
