"""After anything that a recorded loss read has changed, steps are still autograd's."""

import copy
from collections import ChainMap, UserDict, deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from rlkit import GradientStep, logger, traceable
from tests.tracing.helpers import (
    Regression,
    assert_as_autograd,
    counting_backward_passes,
    random_batch,
    refusals,
)

GLOBAL_FACTOR = 1.0


class ManySettings(Regression):
    class_factor = 1.0

    def __init__(self):
        super().__init__()
        self.net.insert(2, nn.Dropout(0.3))
        self.net.register_buffer("shift", torch.zeros(1))
        self.target = copy.deepcopy(self.net).eval()
        self.factor, self.is_robust, self.limit, self.squash = 1.0, False, None, torch.tanh
        self.settings = SimpleNamespace(factor=1.0)
        self.by_name, self.listed = {"factor": 1.0}, [1.0]
        self.scale = torch.ones(1)
        enclosed = 1.0

        def enclose(value):
            nonlocal enclosed
            enclosed = value

        self.enclose, self.enclosed = enclose, lambda: enclosed

    @traceable
    def loss(self, batch):
        with torch.no_grad():
            offset = self.squash(self.target(batch["observations"])) + self.net.shift
        errors = self.errors(batch) * self.scale + offset
        if self.limit is not None:
            errors = errors.clamp(max=self.limit)
        factor = self.factor * self.class_factor * self.settings.factor * self.by_name["factor"]
        factor *= sum(self.listed) * GLOBAL_FACTOR * self.enclosed() * batch.get("factor", 1)
        return factor * (errors.abs() if self.is_robust else errors.square()).mean()


def replace_data(problem, patch):
    weight = problem.net[0].weight
    weight.data = weight.data * 2


def restore_optimizer(problem, patch):
    state = copy.deepcopy(problem.optimizer.state_dict())
    state["state"][0]["exp_avg"] += 1
    problem.optimizer.load_state_dict(state)


def train_the_scale(problem, patch):
    problem.scale = torch.ones(1, dtype=torch.float64, requires_grad=True)
    problem.optimizer.add_param_group({"params": [problem.scale]})


NEEDS_A_NEW_RECORD = {
    "a number": lambda p, patch: setattr(p, "factor", 3.0),
    "a flag": lambda p, patch: setattr(p, "is_robust", True),
    "None": lambda p, patch: setattr(p, "limit", 0.1),
    "a function": lambda p, patch: setattr(p, "squash", torch.sin),
    "a class attribute": lambda p, patch: patch.setattr(ManySettings, "class_factor", 3.0),
    "a class attribute, shadowed": lambda p, patch: setattr(p, "class_factor", 3.0),
    "a nested attribute": lambda p, patch: setattr(p.settings, "factor", 3.0),
    "an entry of a dict": lambda p, patch: p.by_name.update(factor=3.0),
    "the length of a list": lambda p, patch: p.listed.append(2.0),
    "a global": lambda p, patch: patch.setitem(globals(), "GLOBAL_FACTOR", 3.0),
    "a closure": lambda p, patch: p.enclose(3.0),
    "a training flag": lambda p, patch: p.net.eval(),
    "a layer's setting": lambda p, patch: setattr(p.net[2], "p", 0.6),
    "a layer": lambda p, patch: p.net.__setitem__(1, nn.ELU()),
    "an added layer": lambda p, patch: p.net.append(nn.Tanh()),
    "a tensor": lambda p, patch: setattr(p, "scale", torch.full((1,), 3.0)),
    "a buffer": lambda p, patch: setattr(p.net, "shift", torch.ones(1)),
    "the target network": lambda p, patch: setattr(p, "target", copy.deepcopy(p.net).eval()),
    "a weight's data": replace_data,
    "a frozen weight": lambda p, patch: p.net[0].requires_grad_(False),
    "a first weight decay": lambda p, patch: p.optimizer.param_groups[0].update(weight_decay=0.5),
    "an added group of weights": train_the_scale,
}
KEEPS_THE_RECORD = {
    "a tensor's values": lambda p, patch: p.scale.mul_(3),
    "a buffer's values": lambda p, patch: p.net.shift.add_(1),
    "a weight's values": lambda p, patch: p.net[0].weight.data.mul_(2),
    "the target's values": lambda p, patch: p.target.load_state_dict(p.net.state_dict()),
    "the learning rate": lambda p, patch: p.optimizer.param_groups[0].update(lr=0.1),
    "the betas": lambda p, patch: p.optimizer.param_groups[0].update(betas=(0.5, 0.6), eps=0.1),
    "the optimizer's state": restore_optimizer,
    "a cleared optimizer state": lambda p, patch: p.optimizer.state.clear(),
    "cleared gradients": lambda p, patch: p.optimizer.zero_grad(),
}


@pytest.mark.parametrize("name", NEEDS_A_NEW_RECORD | KEEPS_THE_RECORD)
def test_the_step_after_a_change_takes_it_up(name):
    def train(step_class):
        problem = ManySettings()
        step = step_class(problem.loss, problem.optimizer)
        losses = [step(random_batch()) for _ in range(3)]
        with pytest.MonkeyPatch.context() as patch:
            (NEEDS_A_NEW_RECORD | KEEPS_THE_RECORD)[name](problem, patch)
            losses += [step(random_batch()) for _ in range(3)]
        return losses, problem.net.state_dict(), problem.scale

    assert assert_as_autograd(train) == (2 if name in NEEDS_A_NEW_RECORD else 1)


OTHER_BATCHES = {
    "rows": lambda: random_batch(4),
    "columns": lambda: random_batch() | {"targets": torch.randn(6, 2, dtype=torch.float64)},
    "dtype": lambda: random_batch() | {"targets": torch.randint(3, (6, 1))},
    "order": lambda: dict(reversed(random_batch().items())),
    "plain entry": lambda: random_batch() | {"factor": 3},
}


@pytest.mark.parametrize("name", OTHER_BATCHES)
def test_two_kinds_of_batch_in_turn_have_one_record_each(name):
    def train(step_class):
        problem = ManySettings()
        step = step_class(problem.loss, problem.optimizer)
        losses = [step(make()) for make in [random_batch, OTHER_BATCHES[name]] * 3]
        return losses, problem.net.state_dict()

    assert assert_as_autograd(train) == 2


def test_a_tensor_that_was_given_twice_is_not_taken_for_two_others():
    def train(step_class):
        problem, same = Regression(), torch.ones(2, 3, dtype=torch.float64)
        loss = traceable(lambda pair: (problem.net(pair[0]) - 2 * problem.net(pair[1])).sum())
        step = step_class(loss, problem.optimizer)
        return [step(pair) for pair in [(same, same), (same, -same), (-same, same)]]

    assert assert_as_autograd(train) == 2


@pytest.mark.parametrize("name", ["loss", "optimizer", "max_grad_norm"])
def test_a_step_uses_the_attributes_that_it_has_now(name):
    def train(step_class):
        problem = Regression()
        step = step_class(problem.loss, problem.optimizer)
        losses = [step(random_batch()) for _ in range(2)]
        others = {
            "loss": traceable(lambda batch: problem.errors(batch).abs().mean()),
            "optimizer": torch.optim.SGD(problem.net.parameters(), 0.1),
            "max_grad_norm": 0.01,
        }
        setattr(step, name, others[name])
        return losses + [step(random_batch()) for _ in range(2)], problem.net.state_dict()

    assert assert_as_autograd(train) == (1 if name == "max_grad_norm" else 2)


def test_a_record_ends_with_its_iteration():
    problem, batch = Regression(), random_batch()
    step = GradientStep(problem.loss, problem.optimizer)
    with counting_backward_passes() as backward:
        for _ in range(3):
            step(batch), step(batch)
            logger.dump_tabular()
    assert backward.call_count == 3 and step.traced


def test_an_attribute_that_changes_at_each_step_is_followed_and_the_log_names_it(capsys):
    def train(step_class):
        problem, losses = ManySettings(), []
        step = step_class(problem.loss, problem.optimizer)
        for i in range(10):
            problem.limit = i / 10
            losses.append(step(random_batch()))
        return losses, problem.net.state_dict()

    assert_as_autograd(train)
    [line] = refusals(capsys)
    assert "'limit', which keeps changing" in line


def test_shapes_that_keep_changing_are_not_all_recorded():
    problem = Regression()
    step, traced = GradientStep(problem.loss, problem.optimizer), []
    with counting_backward_passes() as backward:
        for n in range(1, 31):
            step(random_batch(n))
            traced.append(step.traced)
    assert backward.call_count == 30 and 0 < sum(traced) < 6


class Window(deque):
    factor = 1.0


def holder_and_reader(kind):
    """An object that holds a factor, a function that reads it, and one that sets it."""
    match kind:
        case "UserDict" | "ChainMap":
            held = UserDict(c=1.0) if kind == "UserDict" else ChainMap({"c": 1.0})
            return held, lambda p: p.held["c"], lambda: held.update(c=3.0)
        case "attribute of a container":
            held = Window()
            return held, lambda p: p.held.factor, lambda: setattr(held, "factor", 3.0)
        case "computed name":
            held, half = {"c": 1.0}, "he"
            return held, lambda p: getattr(p, half + "ld")["c"], lambda: held.update(c=3.0)


@pytest.mark.parametrize(
    "kind", ["UserDict", "ChainMap", "attribute of a container", "computed name"]
)
def test_a_number_is_followed_however_it_is_held(kind):
    def train(step_class):
        problem = Regression()
        problem.held, read, change = holder_and_reader(kind)
        step = step_class(traceable(lambda b: read(problem) * problem.loss(b)), problem.optimizer)
        losses = [step(random_batch()) for _ in range(2)]
        change()
        return losses + [step(random_batch()) for _ in range(2)]

    assert assert_as_autograd(train) == 2


def test_a_distributions_cache_does_not_keep_the_first_call_from_being_traced():
    prior = torch.distributions.Categorical(probs=torch.tensor([0.2, 0.8]))
    logits = torch.zeros(2, requires_grad=True)
    loss = traceable(lambda batch: -(logits.softmax(0) * prior.logits).sum())
    step = GradientStep(loss, torch.optim.SGD([logits], 0.1))
    assert step({}) == pytest.approx(0.9163, abs=1e-4) and step.traced
