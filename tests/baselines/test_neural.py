"""Critics on other inputs than the policy's, and critics of a user's own."""

import numpy as np
import pytest
import torch
from torch import nn

import rlkit
from rlkit import (
    A2C,
    A3C,
    ACKTR,
    MAMLPPO,
    PPO,
    TRPO,
    VPG,
    MLPBaseline,
    MLPPolicy,
    NeuralBaseline,
    compute_advantages,
    load_snapshot,
    make_env,
    run_experiment,
    traceable,
)
from rlkit.baselines.critic import update_statistics_preserving_values
from tests.helpers import Recorder, rows_of, sample, small, table
from tests.toy_states import CountWithState, Secret, WalkWithState
from tests.tracing.helpers import refusals


class Own(NeuralBaseline):
    """Its output layer is not the last that it makes."""

    def __init__(self, env_spec, **arguments):
        super().__init__(env_spec, **arguments)
        self.out, self.hidden = nn.Linear(8, 1), nn.LazyLinear(8)

    @traceable
    def forward(self, obs):
        return self.out(self.hidden(obs).tanh())


class FirstColumn(NeuralBaseline):
    def __init__(self, env_spec, **arguments):
        super().__init__(env_spec, normalize_obs=False, **arguments)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, obs):
        return self.scale * obs[:, 0]


class NotNeural:
    inputs = "states"

    def fit(self, paths):
        pass

    def predict(self, path):
        return path["states"][:, 0]


@pytest.mark.parametrize("baseline", [lambda env: FirstColumn(env, inputs="states"), NotNeural])
@pytest.mark.parametrize(("ending", "last"), [({"end": 2}, -9), ({"end": 9, "limit": 2}, 1)])
def test_the_value_past_a_time_limit_is_that_of_the_last_state(baseline, ending, last):
    env = make_env(CountWithState, **ending)
    baseline = baseline() if baseline is NotNeural else baseline(env)
    algo = small(Recorder, env, None, baseline, n_itr=1, batch_size=2, n_envs=1, discount=0.5)
    algo.gae_lambda = 0
    algo.train()
    # V is 0, 10 and 20, so the errors are 1 + 5 - 0, and 1 + 10 - 10 or, at a termination, 1 - 10.
    assert algo.seen[0]["paths"][0]["advantages"] == pytest.approx([6, last], abs=1e-4)
    assert algo.seen[0]["states"].shape == (2, 2) and "last_state" not in algo.seen[0]


@pytest.mark.parametrize(
    ("inputs", "explains"),
    [
        ({"inputs": "states"}, True),
        ({"observation_keys": ["secret"]}, True),
        ({"inputs": ["observations", "states"], "observation_keys": ["seen"]}, True),
        ({"observation_keys": ["seen", "arm"]}, False),
    ],
)
def test_a_critic_explains_what_it_is_shown_and_nothing_else(inputs, explains):
    policy = MLPPolicy(Secret, (4,), observation_keys=["seen"])
    baseline = MLPBaseline(Secret, (8,), learning_rate=0.02, **inputs)
    rows = rows_of(small(VPG, Secret, policy, baseline, batch_size=400, discount=0))
    assert rows[-1]["ExplainedVariance"] == pytest.approx(float(explains), abs=0.1)


@pytest.mark.parametrize("algo", [TRPO, PPO, A2C, ACKTR, A3C])
def test_each_algorithm_trains_a_users_critic_on_states(algo, capsys):
    baseline = Own(WalkWithState, inputs="states")
    arguments = {"updates_per_itr": 2} if issubclass(algo, A2C) else {}
    algo = small(algo, WalkWithState, None, baseline, n_itr=1, **arguments)
    before = baseline.hidden.weight.clone()
    algo.train()
    assert before.shape == (8, 3) and not baseline.hidden.weight.equal(before)
    assert baseline.obs_stats.count == baseline.return_stats.count == algo.total_env_steps
    assert not refusals(capsys)


def test_maml_adapts_with_a_critic_on_states_in_training_in_evaluation_and_after():
    policy, baseline = MLPPolicy(WalkWithState, (4,)), Own(WalkWithState, inputs="states")
    sizes = {"meta_batch_size": 2, "paths_per_task": 2, "max_path_length": 5, "eval_episodes": 2}
    (row,) = rows_of(MAMLPPO(WalkWithState, policy, baseline, n_itr=1, eval_interval=1, **sizes))
    assert row["MeanKL"] > 0 and row["EvalAverageReturn"] < 0
    returns = rlkit.adapt(policy, WalkWithState, 2, [0.1], 2, baseline=baseline, max_path_length=5)
    assert returns.shape == (2, 2)


@pytest.mark.parametrize("kind", [Own, MLPBaseline])
def test_a_run_with_a_critic_on_states_resumes_exactly(kind):
    def launcher(variant):
        baseline = kind(WalkWithState, inputs=("states", "observations"))
        small(VPG, WalkWithState, None, baseline, whole_paths=False, **variant).train()

    run_experiment(launcher, {"n_itr": 3}, log_dir="whole", seed=1)
    run_experiment(launcher, {"n_itr": 1}, log_dir="parts", seed=1)
    run_experiment(launcher, {"n_itr": 3}, log_dir="parts", seed=1, resume=True)
    assert table("parts") == table("whole")
    path = sample(WalkWithState, 5, states=True)[0]
    loaded = [load_snapshot(run, trusted=kind is Own)["baseline"] for run in ("parts", "whole")]
    assert loaded[0].predict(path).tolist() == loaded[1].predict(path).tolist()


class Counting(Own):
    n_fits = 0

    def fit(self, paths):
        self.n_fits += 1
        super().fit(paths)


@pytest.mark.parametrize(
    ("kind", "setting", "with_policy"),
    [(Own, None, True), (Own, False, False), (Counting, False, False), (Counting, True, True)],
)
def test_trains_with_policy_says_who_trains_a_critic(kind, setting, with_policy):
    baseline = kind(WalkWithState)
    if setting is not None:
        baseline.trains_with_policy = setting
    (row,) = rows_of(small(PPO, WalkWithState, None, baseline, n_itr=1))
    assert baseline.trains_with_policy is with_policy is ("ValueLoss" in row)
    assert bool(baseline.optimizer.state) is not with_policy


def test_a_critic_predicts_without_dropout_and_takes_a_last_minibatch_of_one_step():
    encoder = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout())
    baseline = MLPBaseline(CountWithState, encoder=encoder, minibatch_size=2, n_epochs=3)
    (path,) = sample(CountWithState, 3)
    baseline.fit([path | {"returns": np.arange(3.0)}])
    assert encoder[1].num_batches_tracked == 3
    assert baseline.predict(path).tolist() == baseline.predict(path).tolist()


def test_new_return_statistics_leave_the_values_of_a_users_critic_as_they_are():
    baseline, (path,) = Own(CountWithState, normalize_obs=False), sample(CountWithState, 3)
    before = baseline.predict(path)
    update_statistics_preserving_values(baseline, [path | {"returns": np.array([5.0, 20, 50])}])
    assert baseline.return_stats.mean == 25
    assert baseline.predict(path) == pytest.approx(before, abs=1e-4)


def test_layer_norm_standardises_each_hidden_layer_and_is_stored_with_the_critic():
    def launcher(variant):
        baseline = MLPBaseline(WalkWithState, (5, 3), "relu", layer_norm=True, normalize_obs=False)
        small(VPG, WalkWithState, None, baseline, n_itr=1).train()

    run_experiment(launcher, log_dir="run", seed=1)
    baseline, path = load_snapshot("run")["baseline"], sample(WalkWithState, 5)[0]
    *hidden, out = (m for m in baseline.modules() if isinstance(m, nn.Linear))
    x = torch.as_tensor(path["observations"], dtype=torch.float32)
    for layer in hidden:
        x = layer(x)
        x = x - x.mean(1, keepdim=True)
        x = torch.relu(x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt())
    expected = out(x)[:, 0] * baseline.return_stats.std + baseline.return_stats.mean
    assert baseline.predict(path) == pytest.approx(expected.detach().numpy(), abs=1e-5)


def test_what_cannot_work_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="one unit always 0"):
        MLPBaseline(Secret, (4, 1), layer_norm=True)
    with pytest.raises(ValueError, match="inputs must be 'observations', 'states'"):
        MLPBaseline(Secret, inputs="state")
    with pytest.raises(ValueError, match="inputs='states' does not see"):
        MLPBaseline(Secret, inputs="states", observation_keys=["seen"])
    baseline = MLPBaseline(CountWithState, inputs="states")
    with pytest.raises(ValueError, match="states=True"):
        compute_advantages(sample(CountWithState, 3), baseline, 1, 1)

    class Longer(CountWithState):
        def state(self):
            return np.zeros(3)

    with pytest.raises(ValueError, match="was built for states of"):
        small(PPO, Longer, baseline=baseline)

    class Wide(FirstColumn):
        def forward(self, obs):
            return self.scale * obs

    with pytest.raises(ValueError, match=r"Wide\.forward must return .* one value for each"):
        Wide(Secret).predict(sample(Secret, 4)[0])


def test_a_fit_that_would_never_be_called_is_refused():
    with pytest.raises(ValueError, match="never call its own fit; set trains_with_policy"):
        small(PPO, WalkWithState, None, Counting(WalkWithState))
