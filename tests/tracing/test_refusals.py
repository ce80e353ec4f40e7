"""What cannot be replayed, or is not marked, runs through autograd, and the log says why."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from rlkit import GradientStep, ReplayBuffer, logger, make_env, traceable
from tests.helpers import sample
from tests.toy_envs import Walk
from tests.tracing.helpers import Regression, assert_as_autograd, random_batch, refusals

N_STEPS = 4

# Each is a loss of the errors, on one line, which the log must name.
AT_A_LINE = {
    "an unknown op": lambda e: e.tanh().erfinv().mean(),
    "a branch": lambda e: e.square().mean() if e.mean() > 0 else e.abs().mean(),
    "Python's max": lambda e: max(e[0].sum(), e[1].sum()),
    "torch.equal": lambda e: e.mean() * torch.equal(e[0] > 0, e[1] > 0),
    "item": lambda e: e.mean() * e.max().item(),
    "float": lambda e: e.mean() * float(e.detach().max()),
    "a tensor as a slice's end": lambda e: e[: e.argmax() + 1].mean(),
    "tolist": lambda e: e.mean() * e.tolist()[0][0],
    "numpy": lambda e: e.mean() * e.detach().numpy().max(),
    "np.asarray": lambda e: e.mean() * np.asarray(e.detach()).max(),
    "a NumPy function": lambda e: e.mean() * np.median(e.detach()),
    "torch.Tensor of a tensor": lambda e: e.mean() * torch.Tensor([e.detach().max()]).sum(),
    "torch.tensor of a tensor": lambda e: e.mean() * torch.tensor([e.detach().max()]).sum(),
    "from_numpy": lambda e: (e * torch.from_numpy(np.arange(6.0))).mean(),
    "as_tensor of an array": lambda e: (e * torch.as_tensor(np.arange(6.0))).mean(),
    "a mask": lambda e: e[e > e.mean()].mean(),
    "masked_select": lambda e: e.masked_select(e > e.mean()).mean(),
    "nonzero": lambda e: e.sum() / len((e > e.mean()).nonzero()),
    "where with one argument": lambda e: e[torch.where(e > e.mean())].mean(),
    "unique": lambda e: e.sum() / len(e.detach().floor().unique()),
    "a generator": lambda e: (e * torch.rand(1, generator=torch.default_generator)).mean(),
    "a tensor's hook": lambda e: (e.register_hook(torch.sign), e.square().mean())[1],
    "half precision": lambda e: e.half().square().mean(),
}
GLOBAL_DRAWS = {
    "random.uniform": lambda e: e.mean() * random.uniform(1, 2),
    "np.random": lambda e: e.mean() * np.random.uniform(1, 2),
    "random.random": lambda e: e.mean() * random.random(),
}


def assert_refused(make_problem, capsys):
    """Two iterations are autograd's, no loss runs twice, and one line is logged. Returns that."""

    def train(step_class):
        problem, losses = make_problem(), []
        step = step_class(problem.loss, problem.optimizer)
        for i in range(N_STEPS):
            losses.append(step(random_batch()))
            assert not step.traced
            if i == 1:
                logger.dump_tabular()
        return losses, problem.net.state_dict(), np.random.random(), random.random()

    assert assert_as_autograd(train) == N_STEPS
    [line] = refusals(capsys)
    return line


class OfErrors(Regression):
    def __init__(self, function):
        super().__init__()
        self.function = function

    @traceable
    def loss(self, batch):
        return self.function(self.errors(batch))


@pytest.mark.parametrize("name", AT_A_LINE)
def test_the_log_names_the_line_that_cannot_be_replayed(name, capsys):
    line = assert_refused(lambda: OfErrors(AT_A_LINE[name]), capsys)
    assert line.endswith(f"{__file__}:{AT_A_LINE[name].__code__.co_firstlineno}")


@pytest.mark.parametrize("name", GLOBAL_DRAWS)
def test_a_draw_from_a_global_generator_is_made_at_each_step(name, capsys):
    assert "leads to a Random" in assert_refused(lambda: OfErrors(GLOBAL_DRAWS[name]), capsys)


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_draw_from_an_own_generator_is_made_at_each_step(kind, capsys):
    def make():
        rng = kind(0)
        return OfErrors(lambda errors: errors.mean() * rng.random())

    assert "`rng` leads to a" in assert_refused(make, capsys)


@pytest.mark.parametrize("part", [..., 0])
def test_a_write_to_the_batch_is_made_at_each_step(part, capsys):
    class Scaling(Regression):
        @traceable
        def loss(self, batch):
            batch["targets"][part].mul_(2)
            return super().loss(batch)

    assert "writes to an input" in assert_refused(Scaling, capsys)


def test_a_draw_that_rlkit_makes_for_the_loss_is_made_at_each_step(capsys):
    def make():
        buffer = ReplayBuffer(make_env(Walk).spec, 100, seed=0)
        buffer.add_paths(sample(Walk, 20))
        return OfErrors(lambda e: e.mean() * float(buffer.sample(4)["observations"].std()))

    assert "leads to a Generator" in assert_refused(make, capsys)


def test_a_loss_that_replaces_an_entry_of_its_batch_does_so_at_each_step(capsys):
    class Centring(Regression):
        @traceable
        def loss(self, batch):
            batch["targets"] = batch["targets"] - batch["targets"].mean()
            return super().loss(batch)

    assert "it changes its batch" in assert_refused(Centring, capsys)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_weight_that_is_listed_twice_moves_as_in_torch(capsys):
    def make():
        problem = Regression()
        problem.optimizer = torch.optim.Adam([*problem.net.parameters(), problem.net[0].weight])
        return problem

    assert "lists a weight twice" in assert_refused(make, capsys)


def test_a_batch_of_lists_is_read_anew_at_each_step():
    weight = torch.zeros((), requires_grad=True)
    loss = traceable(lambda batch: weight + sum(torch.tensor(v).sum() for v in batch.values()))
    step = GradientStep(loss, torch.optim.SGD([weight], 1.0))
    assert [step({"numbers": [x, x]}) for x in (1.0, 2.0, 3.0)] == [2, 4 - 1, 6 - 2]


def test_a_counter_in_a_marked_loss_keeps_counting(capsys):
    class Counting(Regression):
        def __init__(self):
            super().__init__()
            self.n_calls = 0

        @traceable
        def loss(self, batch):
            self.n_calls += 1
            return super().loss(batch) * self.n_calls

    assert "it changes 'n_calls'" in assert_refused(Counting, capsys)


HOOKS = {
    "forward": lambda net, hook: net[0].register_forward_hook(hook),
    "before forward": lambda net, hook: net.register_forward_pre_hook(hook),
    "backward": lambda net, hook: net[2].register_full_backward_hook(hook),
    "gradient": lambda net, hook: net[0].weight.register_hook(hook),
    "accumulated gradient": lambda net, hook: net[0].bias.register_post_accumulate_grad_hook(hook),
    "all modules": lambda net, hook: register_module_forward_hook(
        lambda module, *_: hook() if module is net else None
    ),
}


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_runs_at_each_step_from_when_it_is_added(name, steps_before, capsys):
    def train(step_class):
        problem, calls = Regression(), []
        step = step_class(problem.loss, problem.optimizer)
        losses = [step(random_batch()) for _ in range(steps_before)]
        with HOOKS[name](problem.net, lambda *_: calls.append(1)):
            losses += [step(random_batch()) for _ in range(N_STEPS)]
        assert len(calls) == N_STEPS and not step.traced
        return losses, problem.net.state_dict()

    assert_as_autograd(train)
    [line] = refusals(capsys)
    assert "has a hook" in line


@pytest.mark.parametrize(
    "register",
    [
        torch.optim.Adam.register_step_pre_hook,
        torch.optim.Adam.register_step_post_hook,
        lambda optimizer, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_an_optimizers_hook_sees_each_step_of_a_traced_epoch(register):
    problem, calls = Regression(), []
    step = GradientStep(problem.loss, problem.optimizer)
    with register(problem.optimizer, lambda *_: calls.append(1)):
        step.epoch(random_batch(12), 3)
    assert len(calls) == 4 and step.traced


def test_an_optimizers_hook_runs_for_just_as_long_as_it_is_there():
    def train(step_class):
        problem, calls = Regression(), []
        step = step_class(problem.loss, problem.optimizer)
        losses = [step(random_batch()) for _ in range(2)]
        with problem.optimizer.register_step_pre_hook(lambda *_: calls.append(1)):
            losses += [step(random_batch()) for _ in range(2)]
        return losses + [step(random_batch()) for _ in range(2)], calls

    assert assert_as_autograd(train) == 2


def test_an_unmarked_loss_keeps_its_side_effects(capsys):
    calls = []

    class Unmarked(Regression):
        def loss(self, batch):
            calls.append(1)
            return super().loss(batch)

    assert (
        "Unmarked.loss runs through autograd and is not traced: it is not marked @traceable"
        in assert_refused(Unmarked, capsys)
    )
    assert len(calls) == 2 * N_STEPS  # half of them are the reference's


def test_the_mark_does_not_cover_a_module_of_the_users(capsys):
    class Noting(nn.Module):
        def forward(self, x):
            logger.record_tabular("Note", "ran")
            return 2 * x

    def make():
        problem = Regression()
        problem.net.append(Noting())
        return problem

    line = assert_refused(make, capsys)
    assert f"Noting.forward ({__file__}:" in line and "is not marked @traceable" in line


def test_the_mark_covers_plain_functions_and_on_a_class_each_method(capsys):
    def doubled(x):
        return 2 * x

    @traceable
    class Doubling(nn.Module):
        def forward(self, x):
            return doubled(x)

    problem = Regression()
    problem.net.append(Doubling())
    step = GradientStep(problem.loss, problem.optimizer)
    step(random_batch())
    assert step.traced and not refusals(capsys)


def test_only_a_function_or_a_class_can_be_marked():
    with pytest.raises(TypeError, match="a function, a method or a class"):
        traceable(nn.Tanh())


def test_a_large_network_learns_through_autograd(capsys):
    def make():
        problem = Regression()
        problem.net = nn.Sequential(nn.Linear(3, 1500), nn.Linear(1500, 1500), nn.Linear(1500, 1))
        problem.optimizer = torch.optim.SGD(problem.net.double().parameters(), 1e-3)
        return problem

    assert "at this size" in assert_refused(make, capsys)


def test_an_array_in_the_batch_is_read_anew_at_each_step(capsys):
    def train(step_class):
        problem = Regression()
        loss = traceable(lambda batch: problem.loss(batch) * float(batch["factors"][0]))
        step = step_class(loss, problem.optimizer)
        return [step(random_batch() | {"factors": np.random.random(2)}) for _ in range(N_STEPS)]

    assert assert_as_autograd(train) == N_STEPS
    [line] = refusals(capsys)
    assert "'factors', which is not a tensor" in line
