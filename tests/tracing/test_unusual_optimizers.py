"""Whatever a user does to an optimizer, a traced step gives what plain torch code does."""

import functools
from types import MethodType

import pytest
import torch
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import ExponentialLR

from rlkit import GradientStep, traceable
from tests.tracing.helpers import Regression, assert_as_autograd, random_batch, weights_of


def clamp_the_data(optimizer, *_):
    for weight in weights_of(optimizer):
        weight.grad.data = weight.grad.data.clamp(-0.05, 0.05)


class Clamping(Adam):
    def step(self):
        clamp_the_data(self)
        super().step()


class Remembering(SGD):
    """It keeps each gradient tensor for the next step."""

    def step(self):
        for weight in weights_of(self):
            last, self.state[weight]["last"] = self.state[weight].get("last"), weight.grad.data
            weight.data.sub_(0.1 * (weight.grad if last is None else last))


class Accumulating(SGD):
    n_calls = 0

    def zero_grad(self):
        if self.n_calls % 3 == 0:
            super().zero_grad()

    def step(self):
        self.n_calls += 1
        if self.n_calls % 3 == 0:
            super().step()


class OwnBuffers(SGD):
    """It steps by the tensors that it has put into `.grad`."""

    def __init__(self, weights):
        super().__init__(weights)
        self.buffers = [torch.zeros_like(weight) for weight in weights_of(self)]
        for weight, buffer in zip(weights_of(self), self.buffers, strict=True):
            weight.grad = buffer

    def zero_grad(self):
        torch._foreach_zero_(self.buffers)

    def step(self):
        for weight, buffer in zip(weights_of(self), self.buffers, strict=True):
            weight.data.sub_(0.1 * buffer)


def with_a_hook(weights, patch):
    optimizer = Adam(weights)
    optimizer.register_step_pre_hook(clamp_the_data)
    return optimizer


def clamping(step):
    return functools.wraps(step)(lambda self: clamp_the_data(self) or step(self))


def patched_before_a_scheduler(weights, patch):
    optimizer = SGD(weights, 0.1)
    optimizer.step = MethodType(clamping(SGD.step), optimizer)
    ExponentialLR(optimizer, 0.9)
    return optimizer


def patched_after_a_scheduler(weights, patch):
    ExponentialLR(optimizer := SGD(weights, 0.1), 0.9)
    step = optimizer.step
    optimizer.step = functools.wraps(step)(lambda: clamp_the_data(optimizer) or step())
    return optimizer


def patched_on_the_class(weights, patch):
    optimizer = SGD(weights, 0.1)
    patch.setattr(SGD, "step", clamping(SGD.step))
    return optimizer


def never_zeroed(weights, patch):
    optimizer = SGD(weights, 0.1)
    optimizer.zero_grad = lambda: None
    return optimizer


OPTIMIZERS = {
    "clamping": lambda weights, patch: Clamping(weights),
    "remembering": lambda weights, patch: Remembering(weights),
    "accumulating": lambda weights, patch: Accumulating(weights, 0.1),
    "own buffers": lambda weights, patch: OwnBuffers(weights),
    "with a hook": with_a_hook,
    "patched before a scheduler": patched_before_a_scheduler,
    "patched after a scheduler": patched_after_a_scheduler,
    "patched on the class": patched_on_the_class,
    "never zeroed": never_zeroed,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_unusual_optimizer_takes_its_own_step_on_the_replayed_gradient(name):
    def train(step_class):
        problem = Regression()
        with pytest.MonkeyPatch.context() as patch:
            step = step_class(problem.loss, OPTIMIZERS[name](problem.net.parameters(), patch))
            return [step(random_batch()) for _ in range(7)], problem.net.state_dict()

    assert assert_as_autograd(train) == 1


@pytest.mark.parametrize("amsgrad", [False, True])
def test_gradients_whose_data_is_replaced_between_steps_are_not_used_again(amsgrad):
    def train(step_class):
        problem, gradients = Regression(), []
        step = step_class(problem.loss, Adam(problem.net.parameters(), amsgrad=amsgrad))
        for _ in range(4):
            step(random_batch())
            gradients.append(problem.net[0].weight.grad.clone())
            clamp_the_data(step.optimizer)
        return gradients, problem.net.state_dict()

    assert assert_as_autograd(train) == 1


def test_a_step_that_needs_a_closure_gets_the_gradient_at_the_point_that_it_has_moved_to():
    class Extragradient(SGD):
        def step(self, closure):
            start = weight.data.clone()
            super().step()
            closure()
            weight.data.copy_(start - 0.25 * weight.grad)

    weight = torch.ones((), requires_grad=True)
    GradientStep(traceable(lambda batch: weight**2), Extragradient([weight], 0.25))({})
    assert weight == 1 - 0.25 * 2 * 0.5
