"""A marked function that takes steps is replayed as a whole, and does what its Python does."""

import copy
import gc
import inspect
import math
import pickle
import warnings
import weakref

import cloudpickle
import pytest
import torch

from rlkit import (
    DDPG,
    SAC,
    TD3,
    ContinuousMLPQFunction,
    DeterministicMLPPolicy,
    GradientStep,
    TanhGaussianMLPPolicy,
    load_progress,
    logger,
    make_env,
    run_experiment,
    soft_update,
    traceable,
)
from tests.tracing.helpers import (
    Regression,
    assert_close,
    counting_backward_passes,
    random_batch,
    use_compiler,
)


class TwoSteps(Regression):
    """The second step learns a scale from the first's errors, and a target follows the network."""

    def __init__(self):
        super().__init__()
        self.target, self.tau = copy.deepcopy(self.net).requires_grad_(False), 0.1
        self.scale = torch.ones((), dtype=torch.float64, requires_grad=True)
        self.first = GradientStep(self.first_loss, self.optimizer, 0.5, "First")
        self.second = GradientStep(self.second_loss, torch.optim.RMSprop([self.scale]), name=None)

    @traceable
    def first_loss(self, batch):
        errors = self.errors(batch) + self.target(batch["observations"]) * torch.rand(1)
        return errors.square().mean() * self.scale.detach(), {"errors": errors}

    @traceable
    def second_loss(self, outputs, weight):
        return weight * (self.scale - outputs["errors"].abs().mean()).square()

    @traceable
    def update(self, batch):
        loss = self.first(batch)
        self.second(self.first.outputs, weight=2.0)
        self.afterwards(batch)
        soft_update(self.target, self.net, self.tau)
        logger.record_tabular("Last", loss)
        logger.record_mean("Mean", loss)
        return {"twice": 2 * loss}

    def afterwards(self, batch):
        pass

    def result(self):
        states = [step.optimizer.state_dict()["state"] for step in (self.first, self.second)]
        gradients = [weight.grad for weight in (*self.net.parameters(), self.scale)]
        of_steps = self.first.outputs, self.first.grad_norms, self.second.grad_norms
        return self.net.state_dict(), self.target.state_dict(), states, gradients, of_steps


def assert_as_python(make, monkeypatch, between=lambda problem, i: None, n_calls=8):
    """Returns the number of backward passes that replays have left."""

    def train():
        problem, results, rows = make(), [], []
        for i in range(n_calls):
            results.append(problem.update(random_batch()))
            between(problem, i)
        logger.add_tabular_output(rows.append)
        logger.dump_tabular()
        logger.remove_tabular_output(rows.append)
        return results, problem.result(), rows, torch.rand(1)

    with monkeypatch.context() as patch:
        use_compiler(patch, "none")
        expected = train()
    with counting_backward_passes() as backward:
        assert_close(train(), expected)
    return backward.call_count


def reasons(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if "as a whole" in line]


def test_the_second_call_is_recorded_and_the_rest_are_replays(compiler, monkeypatch, capsys):
    assert assert_as_python(TwoSteps, monkeypatch) == 2 + 2
    assert not reasons(capsys)


def test_none_leaves_every_step_to_autograd(monkeypatch):
    use_compiler(monkeypatch, "none")
    problem = TwoSteps()
    with counting_backward_passes() as backward:
        for _ in range(4):
            problem.update(random_batch())
    assert backward.call_count == 8 and not problem.first.traced


def set_rate(problem, i):
    problem.optimizer.param_groups[0]["lr"] = 0.1 / (i + 1)
    problem.first.max_grad_norm = None if i % 2 else 0.01 * (i + 1)


def test_an_optimizers_numbers_change_without_a_new_record(compiler, monkeypatch):
    assert assert_as_python(TwoSteps, monkeypatch, set_rate) == 2 + 2


CHANGES = {
    "an attribute": lambda p: setattr(p, "tau", 0.5),
    "a step's loss": lambda p: setattr(p.second, "loss", traceable(lambda _, weight: p.scale**2)),
    "a step's name": lambda p: setattr(p.second, "name", "Second"),
    "an optimizer": lambda p: setattr(p.second, "optimizer", torch.optim.SGD([p.scale], 0.1)),
    "a hook": lambda p: p.optimizer.register_step_pre_hook(
        lambda *_: torch._foreach_zero_([p.net[0].bias.grad]) and None
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_call_after_a_change_takes_it_up(name, monkeypatch):
    assert_as_python(TwoSteps, monkeypatch, lambda problem, i: i == 3 and CHANGES[name](problem))


def halve_the_rate(problem, batch):
    problem.optimizer.param_groups[0]["lr"] /= 2


def step_at_another_rate(problem, batch):
    problem.optimizer.param_groups[0]["lr"] = 0.010001
    problem.first(batch)
    problem.optimizer.param_groups[0]["lr"] = 0.01


def forget_the_moments(problem, batch):
    problem.optimizer.state.clear()


def drop_a_gradient(problem, batch):
    problem.scale.grad = None


UNREPLAYABLE = {
    "a counter": lambda p, batch: setattr(p, "tau", p.tau * 0.9),
    "a branch on a loss": lambda p, batch: p.first(batch) > 1 and p.first(batch),
    "the norms": lambda p, batch: logger.record_mean("Norm", p.first.grad_norms[0]),
    "a gradient": lambda p, batch: logger.record_mean("Slope", p.scale.grad),
    "a dropped gradient": drop_a_gradient,
    "a halved rate": halve_the_rate,
    "a rate for one step": step_at_another_rate,
    "forgotten moments": forget_the_moments,
}


@pytest.mark.parametrize("name", UNREPLAYABLE)
def test_where_the_whole_cannot_be_replayed_its_steps_are(name, monkeypatch, capsys):
    class Problem(TwoSteps):
        afterwards = UNREPLAYABLE[name]

    def check_steps(problem, i):
        is_plain = len(seen) < 8
        seen.append(i)
        assert is_plain or i < 5 or (problem.first.traced and problem.second.traced)

    seen = []
    assert_as_python(Problem, monkeypatch, check_steps)
    [line] = reasons(capsys)
    assert "TwoSteps.update is not replayed as a whole" in line


def test_outputs_from_before_the_call_are_read_anew(monkeypatch, capsys):
    class Lagging(TwoSteps):
        @traceable
        def update(self, batch):
            if "errors" in self.first.outputs:
                self.second(self.first.outputs, weight=1.0)
            self.first(batch)

    assert_as_python(Lagging, monkeypatch)
    assert "before it has taken that step" in reasons(capsys)[0]


def test_a_step_may_be_taken_twice(monkeypatch):
    class Twice(TwoSteps):
        def afterwards(self, batch):
            self.first(batch | {"targets": -batch["targets"]})

    assert assert_as_python(Twice, monkeypatch) == 3 + 3


def test_two_steps_may_share_an_optimizer(monkeypatch):
    class Sharing(TwoSteps):
        def __init__(self):
            super().__init__()
            self.third = GradientStep(self.loss, self.optimizer, name=None)

        def afterwards(self, batch):
            self.third(batch)

    assert_as_python(Sharing, monkeypatch)


def with_a_new_optimizer(problem, batch):
    problem.second.optimizer = torch.optim.Adam([problem.scale], 0.1)


def with_a_new_step(problem, batch):
    GradientStep(problem.loss, torch.optim.Adam(problem.net.parameters(), 0.1), name=None)(batch)


def reset_some_moments(problem, batch):
    """Nothing is reset until the threshold is lowered."""
    moments = problem.optimizer.state[problem.net[2].weight]["exp_avg"]
    moments.masked_fill_(problem.net[2].weight > problem.threshold, 0)


def end_some_iterations(problem, batch):
    if problem.scale.sum() < 0.88:
        logger.dump_tabular()


@pytest.mark.parametrize(
    "extra", [with_a_new_optimizer, with_a_new_step, reset_some_moments, end_some_iterations]
)
def test_what_a_function_does_to_optimizers_and_rows_is_done_in_each_call(extra, monkeypatch):
    class Problem(TwoSteps):
        afterwards, threshold = extra, torch.tensor(9.0)

    def lower_the_threshold(problem, i):
        problem.threshold.fill_(9 if i < 4 or i == 7 else -9)

    assert_as_python(Problem, monkeypatch, lower_the_threshold)


@pytest.mark.parametrize("every", [1, 2, 3])
def test_a_function_that_writes_rows_writes_them_all(every):
    problem, rows = TwoSteps(), []

    @traceable
    def iterate(batch):
        problem.first(batch)
        logger.record_tabular("Call", batch["call"])
        if batch["call"] % every == 0:
            logger.dump_tabular()

    logger.add_tabular_output(rows.append)
    for call in range(1, 13):
        iterate(random_batch() | {"call": torch.tensor(call)})
    assert [row["Call"] for row in rows] == list(range(every, 13, every))


def test_an_argument_that_views_a_weight_is_read_after_the_step():
    problem = TwoSteps()

    @traceable
    def update(batch, number):
        problem.first(batch)
        return number + 0

    for _ in range(3):
        update(random_batch(), torch.zeros(1, dtype=torch.float64))
    assert update(random_batch(), problem.net[2].bias.detach()) == problem.net[2].bias


def test_a_marked_function_can_still_be_pickled_scripted_and_iterated():
    @traceable
    def doubled(x):
        return torch.add(x, x)

    assert pickle.loads(pickle.dumps(traceable(with_a_new_step))) is with_a_new_step
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        assert torch.jit.script(doubled)(torch.ones(())) == 2
    assert inspect.isgeneratorfunction(traceable(lambda: (yield)))


def test_a_nan_in_the_second_step_raises_as_in_python(compiler):
    class Failing(TwoSteps):
        @traceable
        def second_loss(self, outputs, weight):
            return self.scale * self.factor

    problem = Failing()
    problem.factor = torch.ones(())
    for _ in range(3):
        problem.update(random_batch())
    scale = problem.scale.item()
    problem.factor.fill_(math.nan)
    with pytest.raises(ValueError, match="nan or infinite"):
        problem.update(random_batch())
    assert problem.scale == scale
    assert problem.optimizer.state[problem.net[0].bias]["step"] == 4


def test_a_step_gives_a_tensor_only_to_traceable_code():
    problem = Regression()
    step = GradientStep(problem.loss, problem.optimizer)

    def helper():
        return step(random_batch())

    assert type(helper()) is float and traceable(lambda: helper())().shape == ()


def test_a_marked_loss_that_is_called_directly_stays_autograd():
    problem = Regression()
    for _ in range(3):
        problem.loss(random_batch()).backward()
    assert problem.net[0].weight.grad.any()


def test_steps_are_replayed_within_a_function_that_is_marked_anew_for_each_call():
    problem = Regression()
    step = GradientStep(problem.loss, problem.optimizer)
    for _ in range(3):
        traceable(lambda batch: step(batch))(random_batch())
    assert step.traced


def test_a_pickled_copy_goes_on_as_the_original_does():
    @traceable
    def update(problem, batch):
        return problem.first(batch)

    def go_on(function, problem):
        torch.manual_seed(1)
        return [function(problem, random_batch()) for _ in range(4)], problem.first.traced

    problem = TwoSteps()
    twin = cloudpickle.loads(cloudpickle.dumps((update, problem)))
    assert go_on(*twin) == go_on(update, problem) and problem.first.traced


def test_a_record_does_not_keep_its_owner_alive():
    problem = TwoSteps()
    for _ in range(3):
        problem.update(random_batch())
    reference = weakref.ref(problem)
    del problem
    gc.collect()
    assert reference() is None


class OwnTemperature(SAC):
    @traceable
    def policy_loss(self, batch):
        actions, log_prob = self.draw_actions(batch["observations"])
        q = self.critics(batch["observations"], actions).amin(0)
        return (self.temperature * log_prob - q).mean(), {"log_prob": log_prob}


class Delayed(SAC):
    """What it does depends on a counter, so no replay may stand for the next call."""

    @traceable
    def optimize_policy(self, itr, samples_data):
        self.update_critics(samples_data)
        if self.total_updates % 3 == 0:
            self.policy_step(samples_data)


class Pausing(SAC):
    @traceable
    def optimize_policy(self, itr, samples_data):
        if itr == 0:
            super().optimize_policy(itr, samples_data)


def off_policy_run(kind, compiler, **arguments):
    def experiment(_):
        env = make_env("Pendulum-v1")
        policy = (TanhGaussianMLPPolicy if issubclass(kind, SAC) else DeterministicMLPPolicy)(
            env, [8]
        )
        sizes = {"n_itr": 2, "batches_per_itr": 2, "warmup_steps": 20, "minibatch_size": 16}
        rates = {"learning_rate": (1e-3, 1e-4), "max_grad_norm": 5}
        kind(env, policy, ContinuousMLPQFunction(env, [8]), **sizes, **rates, **arguments).train()

    with counting_backward_passes() as backward:
        progress = load_progress(run_experiment(experiment, seed=1, compiler=compiler))
    return {k: torch.tensor(v) for k, v in progress.items() if "Time" not in k}, backward.call_count


@pytest.mark.parametrize("compiler", ["numpy", "numba"])
@pytest.mark.parametrize(
    ("kind", "arguments", "n_steps"),
    [
        (SAC, {}, 3),
        (SAC, {"prioritized": True}, 3),
        (OwnTemperature, {}, 3),
        (TD3, {}, 2),
        (DDPG, {"n_step": 3}, 2),
        (Delayed, {}, None),
        (Pausing, {}, None),
    ],
)
def test_an_off_policy_run_logs_what_autograd_does(kind, arguments, n_steps, compiler, capsys):
    progress, n_passes = off_policy_run(kind, compiler, **arguments)
    if n_steps:  # each of the two iterations runs its Python twice
        assert n_passes == 2 * 2 * n_steps and not reasons(capsys)
    assert_close(progress, off_policy_run(kind, "none", **arguments)[0], 2e-4)
