"""The algorithms learn the same when their steps are traced as they do through autograd."""

import copy
import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from rlkit import (
    A2C,
    ACKTR,
    DQN,
    PPO,
    TRPO,
    VPG,
    ConvBaseline,
    GradientStep,
    ImitationLoss,
    LinearFeatureBaseline,
    LossTerm,
    MirrorLoss,
    MLPBaseline,
    MLPPolicy,
    MLPQPolicy,
    SharedBaseline,
    StochasticPolicy,
    VectorizedSampler,
    ZeroBaseline,
    collect_demonstrations,
    load_policy,
    logger,
    make_env,
    resume_experiment,
    run_experiment,
    set_seed,
    traceable,
)
from tests.helpers import assert_same, python, rows_of, small, small_dqn, table, write_script
from tests.toy_envs import Catch, Echo, Inspector, Masked, Walk
from tests.tracing.helpers import (
    assert_close,
    counting_backward_passes,
    refusals,
    switch_tracing_off,
)

BOX = spaces.Box(-1, 1, (3,))
POLICIES = {
    "Gaussian": (BOX, {"normalize_obs": True}),
    "fixed std": (BOX, {"learn_std": False, "init_std": 0.5, "hidden_nonlinearity": "relu"}),
    "adaptive std": (BOX, {"adaptive_std": True, "hidden_nonlinearity": "elu"}),
    "categorical": (spaces.Discrete(4), {"normalize_obs": True}),
    "several parts": (spaces.Tuple([BOX, spaces.MultiBinary(2), spaces.Discrete(2)]), {}),
}
SETTINGS = {
    PPO: {"n_epochs": 3, "minibatch_size": 25, "clip_range": 0.05, "learning_rate": (0.03, 0.01)},
    A2C: {"updates_per_itr": 3, "learning_rate": (0.01, 0.003)},
    VPG: {"learning_rate": 0.03},
    TRPO: {"optimizer_args": {"reg_coeff": 0.1, "cg_iters": 5}},
}


class OwnPolicy(StochasticPolicy):
    def __init__(self, env_spec):
        super().__init__(env_spec)
        n_in, n_out = self.observation_space.flat_dim, self.action_space.flat_dim
        self.mean = nn.Sequential(
            nn.Linear(n_in, 6), nn.LayerNorm(6), nn.ELU(), nn.Linear(6, n_out)
        )
        self.log_std = nn.Parameter(torch.zeros(n_out))

    @traceable
    def forward(self, obs):
        return torch.distributions.Normal(self.mean(obs), self.log_std.exp())


class SmoothPPO(PPO):
    """A user's loss, which draws random numbers."""

    @traceable
    def loss(self, samples_data):
        obs = samples_data["observations"]
        near = self.policy.distribution({"observations": obs + 0.1 * torch.randn_like(obs)})
        roughness = (near.mean - self.policy.distribution(samples_data).mean).square().mean()
        logger.record_tabular("Roughness", roughness)
        return super().loss(samples_data) + roughness


SETTINGS[SmoothPPO] = SETTINGS[PPO]


def build(algo, kind="Gaussian", baseline=MLPBaseline, **arguments):
    """In float64, where rounding does not hide a fault."""
    set_seed(0)
    actions, policy_args = POLICIES.get(kind, (BOX, None))
    env = make_env(lambda: Echo(BOX, actions))
    policy = (OwnPolicy(env) if kind == "own" else MLPPolicy(env, (5, 4), **policy_args)).double()
    policy.set_param_values(np.random.normal(size=len(policy.get_param_values())) / 2)
    if baseline is MLPBaseline:
        critic = MLPBaseline(env, (6, 3), n_epochs=2, minibatch_size=25).double()
    else:
        critic = SharedBaseline(policy).double() if baseline is SharedBaseline else baseline(env)
    return small(algo, env, policy, critic, **{"n_itr": 2, "seed": 1} | SETTINGS[algo] | arguments)


def build_dqn(env=Masked, dueling=False, **arguments):
    set_seed(0)
    policy = MLPQPolicy(env, (8,), dueling=dueling).double()
    return small_dqn(env, policy, **{"seed": 1, "learning_rate": 0.01} | arguments)


def outcome(algo):
    """All that training leaves: the columns, the weights, the optimizers and the generator."""
    rows = [{k: float(v) for k, v in row.items() if "Time" not in k} for row in rows_of(algo)]
    state = [torch.rand(1)]
    for owner in (algo, algo.policy, getattr(algo, "baseline", None)):
        if isinstance(owner, nn.Module):
            state.append(owner.state_dict())
        if isinstance(optimizer := getattr(owner, "optimizer", None), torch.optim.Optimizer):
            state.append(optimizer.state_dict()["state"])
    return rows, state


def is_traced(algo):
    owners = algo, getattr(algo, "baseline", algo)
    steps = [v for owner in owners for v in vars(owner).values() if isinstance(v, GradientStep)]
    return bool(steps) and all(step.traced for step in steps)


@pytest.fixture
def assert_as_autograd(monkeypatch, capsys):
    """Trains what `make` returns, with tracing and without. Returns the rows."""

    def check(make):
        rows, state = outcome(traced := make())
        assert not refusals(capsys) and is_traced(traced)
        switch_tracing_off(monkeypatch)
        plain_rows, plain_state = outcome(plain := make())
        assert refusals(capsys) and not is_traced(plain)
        assert list(map(list, rows)) == list(map(list, plain_rows))
        assert_close(rows, plain_rows, 1e-6)
        assert_close(state, plain_state, 1e-6)
        return rows

    return check


@pytest.mark.parametrize("kind", POLICIES)
def test_traced_ppo_is_ppo_by_autograd(kind, assert_as_autograd):
    settings = {"entropy_coeff": 0.1, "value_coeff": 0.7, "max_grad_norm": 0.1}
    rows = assert_as_autograd(lambda: build(PPO, kind, **settings))
    assert 0 < rows[0]["ClipFraction"] < 1 and rows[0]["GradNorm"] > 0.1


@pytest.mark.parametrize("algo", [PPO, A2C])
@pytest.mark.parametrize("baseline", [LinearFeatureBaseline, SharedBaseline])
def test_traced_updates_with_a_linear_or_a_shared_baseline_are_autograds(
    algo, baseline, assert_as_autograd
):
    assert_as_autograd(lambda: build(algo, baseline=baseline, max_grad_norm=None))


@pytest.mark.parametrize("kind", ["Gaussian", "categorical"])
@pytest.mark.parametrize("algo", [A2C, VPG, TRPO])
def test_traced_updates_and_fits_of_the_baseline_are_autograds(algo, kind, assert_as_autograd):
    assert_as_autograd(lambda: build(algo, kind))


def test_a_users_traceable_policy_and_loss_learn_as_by_autograd(assert_as_autograd):
    assert assert_as_autograd(lambda: build(SmoothPPO, "own"))[0]["Roughness"] > 0


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"double": True, "dueling": True, "n_step": 3, "prioritized": True},
        {"huber_delta": 0.1, "max_grad_norm": 0.05, "target_interval": 2},
    ],
)
def test_traced_dqn_is_dqn_by_autograd(arguments, assert_as_autograd):
    assert_as_autograd(lambda: build_dqn(**arguments))


@pytest.mark.parametrize("kind", ["Gaussian", "categorical"])
def test_traced_extra_losses_are_autograds(kind, assert_as_autograd):
    def make():
        expert = build(PPO, kind)
        paths = collect_demonstrations(expert.env, expert.policy, 4, max_path_length=5, seed=0)
        swap = [1, 0, *range(2, expert.policy.action_space.flat_dim)]
        spread = traceable(lambda policy, batch: policy.distribution(batch).entropy().std())
        terms = [
            ImitationLoss(paths, (1, 0.2), minibatch_size=8),
            MirrorLoss([1, 0, 2], swap, obs_signs=[1, 1, -1]),
            *[LossTerm("Spread", spread, 0.5)] * (kind == "categorical"),
        ]
        return build(PPO, kind, extra_losses=terms)

    row = assert_as_autograd(make)[0]
    assert row["ImitationLoss"] > 0 and row["MirrorLoss"] > 0


def test_a_convolutional_baseline_learns_through_autograd(capsys):
    baseline = ConvBaseline(Catch, (2,), (3,), (2,), hidden_sizes=(4,))
    before = copy.deepcopy(baseline.network)
    small(TRPO, Catch, baseline=baseline, n_itr=2).train()
    assert len(refusals(capsys)) == 1
    assert not any(map(torch.equal, before.parameters(), baseline.network.parameters()))


def test_schedules_move_with_each_update_of_a2c_without_a_new_recording(assert_as_autograd):
    rates = []

    def make():
        term = LossTerm("Std", traceable(lambda policy, batch: policy.log_std.sum()), (2.0, 1.0))
        schedules = {"learning_rate": (0.04, 0), "entropy_coeff": (1, 0), "extra_losses": [term]}
        return build(A2C, updates_per_itr=4, n_timesteps=4 * 60, **schedules)

    algo = make()
    algo.optimizer.register_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))
    with counting_backward_passes() as backward:
        algo.train()
    assert rates == pytest.approx([0.04, 0.03, 0.02, 0.01]) and backward.call_count == 1
    [row] = assert_as_autograd(make)
    assert row["StdWeight"] == pytest.approx((2 + 1.75 + 1.5 + 1.25) / 4)


@pytest.mark.parametrize("traced", [True, False])
def test_each_update_of_a2c_has_its_own_entropy_weight(traced, monkeypatch):
    """Without advantages, the loss's gradient in a log standard deviation is minus that weight."""
    if not traced:
        switch_tracing_off(monkeypatch)
    settings = {"entropy_coeff": (1, 0), "max_grad_norm": None, "n_timesteps": 4 * 60}
    algo, gradients = build(A2C, baseline=ZeroBaseline, updates_per_itr=4, **settings), []
    algo.shape_rewards = lambda itr, path: 0 * path["rewards"]
    log_std = algo.policy.log_std
    algo.optimizer.register_step_pre_hook(lambda *_: gradients.append(log_std.grad[0].item()))
    algo.train()
    assert gradients == pytest.approx([-1, -0.75, -0.5, -0.25]) and is_traced(algo) == traced


def test_schedules_move_with_each_batch_of_dqn_without_a_new_recording(assert_as_autograd):
    seen = []

    class Watched(DQN):
        def optimize_policy(self, itr, samples_data):
            super().optimize_policy(itr, samples_data)
            seen.append((self.optimizer.param_groups[0]["lr"], self.policy.epsilon))

    def make(algo=DQN):
        sizes = {"batches_per_itr": 4, "n_timesteps": 4 * 12, "updates_per_step": 1 / 12}
        return build_dqn(algo=algo, learning_rate=(0.04, 0), epsilon=(1, 0), **sizes)

    with counting_backward_passes() as backward:
        make(Watched).train()
    np.testing.assert_allclose(seen, [(0.03, 0.75), (0.02, 0.5), (0.01, 0.25)])
    assert backward.call_count == 1
    assert_as_autograd(make)


@pytest.mark.parametrize("algo", [PPO, A2C, DQN])
def test_a_schedule_scales_the_rate_of_each_group_of_weights(algo):
    settings = {"learning_rate": (1e-4, 0), "n_itr": 4}
    made, rates = build_dqn(**settings) if algo is DQN else build(algo, **settings), []
    first, *others = made.policy.parameters()
    groups = [{"params": [first], "lr": 1e-4}, {"params": others, "lr": 1e-3}]
    made.optimizer = optimizer = torch.optim.Adam(groups)
    made.train([lambda *_: rates.append([group["lr"] for group in optimizer.param_groups])])
    np.testing.assert_allclose(rates, np.outer([1, 0.75, 0.5, 0.25], [1e-4, 1e-3]))


@pytest.mark.parametrize("algo", [PPO, A2C, ACKTR, VPG, DQN])
def test_a_replaced_policy_that_the_optimizer_would_not_move_is_refused(algo):
    made = small_dqn() if algo is DQN else small(algo)
    made.policy = copy.deepcopy(made.policy)
    with pytest.raises(ValueError, match="optimizer"):
        made.train()


def test_a_policy_that_is_replaced_with_its_optimizer_learns_as_if_it_had_been_given():
    given = build(PPO, baseline=LinearFeatureBaseline)
    replaced = build(PPO, "fixed std", baseline=LinearFeatureBaseline)
    replaced.policy = copy.deepcopy(given.policy)
    replaced.optimizer = torch.optim.Adam(replaced.policy.parameters(), 0.03)
    for algo in given, replaced:
        set_seed(0)
        algo.train()
    assert_close(replaced.policy.state_dict(), given.policy.state_dict())


RUNS = {
    "PPO": lambda **v: small(PPO, baseline=MLPBaseline(Walk, (8,)), minibatch_size=25, **v),
    "TRPO": lambda **v: small(TRPO, baseline=MLPBaseline(Walk, (8,)), **v),
    "DQN": small_dqn,
    "a user's policy and loss": lambda **v: small(
        SmoothPPO, policy=OwnPolicy(Walk), n_epochs=2, minibatch_size=25, **v
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_traced_run_is_the_same_on_two_workers_and_across_a_resume(name, capsys):
    def fn(variant):
        RUNS[name](n_itr=variant["n_itr"]).train()

    whole = run_experiment(fn, {"n_itr": 4}, seed=3)
    half = run_experiment(fn, {"n_itr": 2}, seed=3, n_parallel=2)
    resumed = resume_experiment(half, n_itr=4, n_parallel=1, trusted=True)
    assert table(resumed) == table(whole) and len(table(whole)) == 5
    assert_same(*(load_policy(run, trusted=True).state_dict() for run in (resumed, whole)))
    assert not refusals(capsys)


def test_the_workers_of_a_users_traceable_policy_import_no_torch():
    with VectorizedSampler(Inspector, OwnPolicy(Inspector), 6, 9, 2, n_parallel=2) as sampler:
        sampler.obtain_samples(0)
        assert [worker["torch"] for worker in sampler.call("look")] == [False, False]


def test_a_stock_run_and_its_resume_do_not_import_torchs_compiler():
    source = """
        import sys
        from rlkit import resume_experiment, train
        for algo, more in ("trpo", {}), ("ppo", {}), ("dqn", {"warmup_steps": 32}):
            more |= {"batches_per_itr": 2} if algo == "dqn" else {}
            run = train(algo, "CartPole-v1", n_itr=1, batch_size=32, n_parallel=1, **more)
            resume_experiment(run, n_itr=2)
        print("torch._dynamo" in sys.modules)
    """
    assert python(write_script(source)).split()[-1] == "False"


def whole_batch_ppo():
    """It takes six steps."""
    return build(PPO, n_epochs=3, minibatch_size=1000)


@pytest.mark.parametrize("on_class", [True, False])
@pytest.mark.parametrize("name", ["loss", "forward"])
def test_a_patched_method_runs_in_each_step(name, on_class, monkeypatch, capsys):
    algo, calls = whole_batch_ppo(), []
    owner = algo if name == "loss" else algo.policy
    owner = type(owner) if on_class else owner
    method = getattr(owner, name)

    @functools.wraps(method)
    def patched(*arguments):
        calls.append(torch.is_grad_enabled())
        return method(*arguments)

    monkeypatch.setattr(owner, name, patched)
    algo.train()
    assert sum(calls) == 6
    assert sum("gradient step" in line for line in refusals(capsys)) == 1


def test_an_unmarked_override_of_dqns_targets_runs_in_each_update():
    class Counting(DQN):
        n_calls = 0

        def targets(self, samples_data):
            self.n_calls += 1
            return super().targets(samples_data)

    (algo := build_dqn(algo=Counting)).train()
    assert algo.n_calls == algo.total_updates == 15


def test_the_log_names_an_unmarked_override_once(capsys):
    class Doubled(PPO):
        def loss(self, samples_data):
            return 2 * super().loss(samples_data)

    small(Doubled, n_epochs=2).train()
    [line] = refusals(capsys)
    assert "Doubled.loss" in line and "is not marked @traceable" in line


def test_an_unmarked_loss_gives_gradients_to_a_tensor_that_the_subclass_steps_itself():
    class Lagrangian(VPG):
        def loss(self, samples_data):
            return super().loss(samples_data) + 3 * multiplier

    multiplier = torch.ones((), requires_grad=True)
    small(Lagrangian, n_itr=2).train()
    assert multiplier.grad == 2 * 3


@pytest.mark.parametrize(
    "register",
    [
        lambda algo, hook: algo.policy.log_std.register_hook(hook),
        lambda algo, hook: algo.policy.network.register_forward_hook(
            lambda *_: hook() if torch.is_grad_enabled() else None
        ),
        lambda algo, hook: algo.optimizer.register_step_pre_hook(hook),
        lambda algo, hook: register_optimizer_step_post_hook(hook),
    ],
    ids=["gradient", "forward", "optimizer", "all optimizers"],
)
def test_a_hook_sees_each_step(register):
    algo, calls = whole_batch_ppo(), []
    with register(algo, lambda *_: calls.append(1)):
        algo.train()
    assert len(calls) == 6


def test_a_gradient_that_overflows_stops_training():
    algo = small(PPO, center_adv=False)
    algo.shape_rewards = lambda itr, path: 1e30 * path["rewards"]
    before = algo.policy.get_param_values()
    with pytest.raises(ValueError, match="gradient is nan or infinite"):
        algo.train()
    assert_same(algo.policy.get_param_values(), before)


def test_steps_whose_returns_were_not_filtered_with_them_are_not_learnt_from():
    class Careless(PPO):
        def optimize_policy(self, itr, steps):
            keys = ("observations", "actions", "advantages", "old_log_prob")
            super().optimize_policy(itr, steps | {key: steps[key][::2] for key in keys})

    with pytest.raises(KeyError, match="returns"):
        small(Careless, baseline=MLPBaseline(Walk, (4,))).train()


def test_a_rate_that_is_set_on_the_algorithm_and_its_optimizer_is_the_rate():
    def halve(algo, itr, row):
        algo.learning_rate /= 2
        algo.optimizer.param_groups[0]["lr"] = algo.learning_rate
        rates.append(row["LearningRate"])

    rates = []
    small(PPO, learning_rate=0.004).train([halve])
    assert rates == [0.004, 0.002, 0.001]


def test_a_critic_with_an_optimizer_of_its_own_gets_its_gradients():
    algo = build(PPO)
    algo.optimizer = torch.optim.Adam(algo.policy.parameters())
    algo.train()
    assert all(weight.grad.any() for weight in algo.baseline.parameters())
