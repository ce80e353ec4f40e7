"""Each closed form is held to autograd, in float64, and steps aside for what it does not know."""

import functools
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from rlkit import (
    PPO,
    TRPO,
    GaussianGRUPolicy,
    LinearFeatureBaseline,
    LossTerm,
    MLPBaseline,
    MLPPolicy,
    SharedBaseline,
    make_env,
    resume_experiment,
    run_experiment,
    set_seed,
)
from rlkit.algos import ppo, trpo
from rlkit.baselines import neural
from rlkit.optimizers import flat
from tests.helpers import OwnGaussian, python, rows_of, small, table, write_script
from tests.toy_envs import Echo, Walk

BOX = spaces.Box(-1, 1, (3,))


def echo(actions, observations=BOX):
    return make_env(lambda: Echo(observations, actions))


@pytest.fixture
def taken(monkeypatch):
    """The names of the fast paths that have run."""
    names = set()

    def watch(module, attribute, name):
        function = getattr(module, attribute)
        monkeypatch.setattr(module, attribute, lambda *a: names.add(name) or function(*a))

    watch(ppo, "closed_form_pass", "pass")
    watch(trpo, "closed_form_product", "fisher")
    watch(neural, "flat_adam", "fit")
    return names


POLICIES = {
    "gaussian": (BOX, {"normalize_obs": True}),
    "fixed std": (BOX, {"learn_std": False, "init_std": 0.5, "hidden_nonlinearity": "relu"}),
    "std at its floor": (BOX, {"init_std": 0.7, "min_std": 0.6}),
    "linear": (BOX, {"hidden_sizes": ()}),
    "categorical": (spaces.Discrete(4), {"normalize_obs": True}),
}


def build(algo, kind, baseline=MLPBaseline, **arguments):
    set_seed(0)
    actions, policy_args = POLICIES[kind]
    env = echo(actions)
    policy = MLPPolicy(env, **{"hidden_sizes": (5, 4)} | policy_args).double()
    policy.set_param_values(np.random.normal(size=len(policy.get_param_values())) / 2)
    if kind == "std at its floor":
        policy.log_std.data[:] = torch.tensor([-2, -0.4, 0.1])
    if baseline is MLPBaseline:
        critic = MLPBaseline(env, (6, 3), n_epochs=2, minibatch_size=25).double()
    else:
        critic = baseline(env)
    made = small(algo, env, policy, critic, n_itr=2, seed=1, **arguments)
    made.shape_rewards = lambda itr, path: path["actions"][:, 0] + path["observations"][:, 0]
    return made


def outcome(algo):
    """All that training leaves: the columns, the weights, Adam's state and the generator's."""
    numbers = {(i, k): v for i, row in enumerate(rows_of(algo)) for k, v in row.items()}
    tensors = [torch.rand(1)]
    for owner in (algo, algo.policy, algo.baseline):
        if isinstance(owner, nn.Module):
            tensors += owner.state_dict().values()
        for state in getattr(getattr(owner, "optimizer", None), "state", {}).values():
            tensors += state.values()
    columns = {key: float(value) for key, value in numbers.items() if "Time" not in key[1]}
    return columns, torch.cat([tensor.double().ravel() for tensor in tensors])


def assert_as_autograd(make, paths, taken, monkeypatch):
    columns, state = outcome(make())
    assert taken == paths
    taken.clear()
    monkeypatch.setattr(flat, "_MOST_WEIGHTS", 0)
    plain_columns, plain_state = outcome(make())
    assert not taken and list(columns) == list(plain_columns)
    assert columns == pytest.approx(plain_columns, rel=1e-6, abs=1e-7, nan_ok=True)
    assert torch.allclose(state, plain_state, rtol=1e-6, atol=1e-7)
    return columns


@pytest.mark.parametrize("kind", POLICIES)
@pytest.mark.parametrize(
    "arguments",
    [
        {"entropy_coeff": 0.1, "value_coeff": 0.7, "max_grad_norm": 0.1},
        {"baseline": LinearFeatureBaseline, "max_grad_norm": None},
    ],
)
def test_ppo_in_closed_form_is_ppo_by_autograd(kind, arguments, taken, monkeypatch):
    settings = {"n_epochs": 3, "minibatch_size": 25, "learning_rate": (0.03, 0.01)} | arguments
    settings["clip_range"] = 0.05
    columns = assert_as_autograd(lambda: build(PPO, kind, **settings), {"pass"}, taken, monkeypatch)
    assert 0 < columns[0, "ClipFraction"] < 1


@pytest.mark.parametrize("kind", POLICIES)
@pytest.mark.parametrize("chunk", [25, 1000])
def test_trpo_in_closed_form_is_trpo_by_autograd(kind, chunk, taken, monkeypatch):
    monkeypatch.setattr(trpo, "_CHUNK_STEPS", chunk)
    settings = {"optimizer_args": {"reg_coeff": 0.1, "cg_iters": 5}}
    columns = assert_as_autograd(
        lambda: build(TRPO, kind, **settings), {"fisher", "fit"}, taken, monkeypatch
    )
    assert columns[0, "MeanKL"] > 0


@pytest.mark.parametrize("algo", [PPO, TRPO])
def test_a_fast_run_is_the_same_on_two_workers_and_across_a_resume(algo, taken):
    def fn(variant):
        small(algo, baseline=MLPBaseline(Walk, (8,)), whole_paths=False, **variant).train()

    whole = run_experiment(fn, {"n_itr": 4}, seed=3)
    half = run_experiment(fn, {"n_itr": 2}, seed=3, n_parallel=2)
    assert table(resume_experiment(half, n_itr=4, n_parallel=1)) == table(whole) and taken


@pytest.fixture
def fitted_aside(monkeypatch):
    """For each fit, whether it ran on a thread of its own."""
    aside, flat_adam = [], neural.flat_adam

    def watched(optimizer):
        aside.append(threading.current_thread() is not threading.main_thread())
        return flat_adam(optimizer)

    monkeypatch.setattr(neural, "flat_adam", watched)
    return aside


def test_with_workers_trpo_fits_beside_its_step_to_the_same_bits(fitted_aside):
    one, two = (outcome(build(TRPO, "gaussian", sampler_args={"n_parallel": n})) for n in (1, 2))
    assert fitted_aside == [False, False, True, True]
    assert one[0] == pytest.approx(two[0], rel=0, abs=0, nan_ok=True) and one[1].equal(two[1])


@pytest.mark.parametrize("tie", ["hook", "schedule", "solver", "subsample", "chunks", "statistics"])
def test_a_step_that_could_notice_the_fit_waits_for_it(tie, fitted_aside, monkeypatch):
    algo = build(TRPO, "gaussian", sampler_args={"n_parallel": 2})
    if tie == "hook":
        algo.log_diagnostics = lambda paths: None
    elif tie == "schedule":
        algo.step_size = lambda progress: 0.01
    elif tie == "solver":
        algo.optimizer.solve = lambda product, gradient: gradient
    elif tie == "subsample":
        algo.optimizer.subsample_factor = 0.5
    elif tie == "chunks":
        monkeypatch.setattr(trpo, "_CHUNK_STEPS", 25)
    else:
        algo.baseline.obs_stats = algo.policy.obs_stats
    algo.train()
    assert fitted_aside == [False, False]


def test_an_error_of_the_fit_beside_the_step_stops_training(monkeypatch):
    monkeypatch.setattr(neural, "flat_adam", lambda optimizer: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        build(TRPO, "gaussian", sampler_args={"n_parallel": 2}).train()


def changed(change):
    policy = MLPPolicy(Walk, (4, 4, 4))
    change(policy, policy.network.layers)
    return {"policy": policy}


def on(env, **arguments):
    return {"env": env, "policy": MLPPolicy(env, (4,), **arguments)}


class Subclassed(MLPPolicy):
    def forward(self, obs):
        return super().forward(2 * obs)


MASKED = spaces.Dict({"action_mask": spaces.Box(1, 1, (2,), np.int8), "x": BOX})
OTHER_POLICIES = {
    "own": lambda: {"policy": OwnGaussian(Walk)},
    "subclass": lambda: {"policy": Subclassed(Walk)},
    "recurrent": lambda: {"policy": GaussianGRUPolicy(Walk)},
    "adaptive std": lambda: on(Walk, adaptive_std=True),
    "elu": lambda: on(Walk, hidden_nonlinearity="elu"),
    "bits": lambda: on(echo(spaces.MultiBinary(2))),
    "two parts": lambda: on(echo(spaces.MultiDiscrete([2, 3]))),
    "mask": lambda: on(echo(spaces.Discrete(2), MASKED)),
    "frozen": lambda: changed(lambda p, layers: layers[0].requires_grad_(False)),
    "tied": lambda: changed(lambda p, layers: setattr(layers[1], "weight", layers[2].weight)),
    "forward hook": lambda: changed(lambda p, ls: ls[0].register_forward_hook(lambda *_: None)),
    "gradient hook": lambda: changed(lambda p, layers: p.log_std.register_hook(lambda g: g)),
    "method": lambda: changed(lambda p, layers: setattr(p, "distribution", p.distribution)),
}


@pytest.mark.parametrize("name", OTHER_POLICIES)
def test_any_other_policy_learns_through_autograd(name, taken):
    for algo, column in (PPO, "GradNorm"), (TRPO, "LossBefore"):
        assert column in rows_of(small(algo, n_itr=1, **OTHER_POLICIES[name]()))[0]
    assert not taken


OTHER_OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.01),
    "decay": lambda weights: torch.optim.Adam(weights, weight_decay=0.1),
    "some weights": lambda weights: torch.optim.Adam(weights[1:]),
    "groups": lambda weights: torch.optim.Adam([{"params": [w]} for w in weights]),
    "scheduler": lambda w: torch.optim.lr_scheduler.StepLR(torch.optim.Adam(w), 1).optimizer,
}


@pytest.mark.parametrize("name", OTHER_OPTIMIZERS)
def test_any_other_optimizer_takes_its_own_steps(name, taken):
    algo, baseline = small(PPO, n_itr=1), MLPBaseline(Walk, (4,))
    algo.optimizer = OTHER_OPTIMIZERS[name](list(algo.policy.parameters()))
    baseline.optimizer = OTHER_OPTIMIZERS[name](list(baseline.parameters()))
    algo.train()
    small(baseline=baseline, n_itr=1).train()
    assert taken == {"fisher"}


def test_own_losses_and_critics_go_through_autograd(taken):
    class OwnLoss(PPO):
        def loss(self, samples_data):
            return 2 * super().loss(samples_data)

    class OwnConstraint(TRPO):
        def constraint(self, samples_data):
            kl = super().constraint(samples_data)
            return lambda: 2 * kl()

    class OwnCritic(MLPBaseline):
        def forward(self, observations):
            return 2 * super().forward(observations)

    policy = MLPPolicy(Walk)
    for algo in (
        small(OwnLoss),
        small(OwnConstraint, baseline=OwnCritic(Walk)),
        small(PPO, baseline=OwnCritic(Walk)),
        small(PPO, policy=policy, baseline=SharedBaseline(policy)),
        small(PPO, extra_losses=[LossTerm("Std", lambda policy, batch: policy.log_std.sum())]),
    ):
        algo.train()
    assert not taken


def test_a_gradient_that_overflows_stops_the_fast_pass(taken):
    algo = small(PPO, center_adv=False)
    algo.shape_rewards = lambda itr, path: 1e30 * path["rewards"]
    with pytest.raises(ValueError, match="gradient is nan or infinite"):
        algo.train()
    assert taken == {"pass"}


def test_a_fast_run_and_its_resume_do_not_import_torchs_compiler():
    source = """
        import sys
        from rlkit import resume_experiment, train
        for algo in "trpo", "ppo", "dqn":
            run = train(algo, "CartPole-v1", n_itr=1, batch_size=32, n_parallel=1)
            resume_experiment(run, n_itr=2)
        print("torch._dynamo" in sys.modules)
    """
    assert python(write_script(source)).split()[-1] == "False"


@pytest.mark.parametrize(("cls", "name"), [(PPO, "loss"), (MLPPolicy, "forward")])
def test_a_method_that_is_patched_on_the_class_is_called(cls, name, taken, monkeypatch):
    method = getattr(cls, name)
    monkeypatch.setattr(cls, name, functools.wraps(method)(lambda *arguments: method(*arguments)))
    build(PPO, "gaussian").train()
    assert "pass" not in taken


def test_a_global_optimizer_hook_sees_every_step():
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        build(PPO, "gaussian", n_epochs=3, minibatch_size=1000).train()
    assert len(steps) == 2 * 3


def test_steps_whose_returns_were_not_filtered_with_them_are_not_learnt_from():
    class Careless(PPO):
        def optimize_policy(self, itr, steps):
            keys = ("observations", "actions", "advantages", "old_log_prob")
            super().optimize_policy(itr, steps | {key: steps[key][::2] for key in keys})

    with pytest.raises(KeyError, match="returns"):
        build(Careless, "gaussian").train()
