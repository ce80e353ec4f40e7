"""What the tests of tracing share. The only private names that they use are imported here."""

from unittest import mock

import torch
from torch import nn

from rlkit import GradientStep, set_seed, traceable
from rlkit.optimizers import fisher, gradient_step
from rlkit.run.compilers import check_compiler
from rlkit.run.context import current
from rlkit.tracing import ops

OPS = ops.OPS


def switch_tracing_off(monkeypatch):
    """Every network is then too large for traced steps and Fisher products."""
    monkeypatch.setattr(gradient_step, "MAX_WEIGHTS", 0)
    monkeypatch.setattr(fisher, "MAX_WEIGHTS", 0)


def use_compiler(monkeypatch, name):
    monkeypatch.setattr(current(), "compiler", check_compiler(name))


def limit_fisher_chunks(monkeypatch, n_steps):
    monkeypatch.setattr(fisher, "_CHUNK_STEPS", n_steps)


def refusals(capsys):
    """The lines about tracing that have been logged since the last call."""
    lines = capsys.readouterr().out.splitlines()
    return [line for line in lines if "not traced" in line or "acts through torch" in line]


def counting_backward_passes():
    """A replay makes none."""
    run = torch.autograd._engine_run_backward
    return mock.patch.object(torch.autograd, "_engine_run_backward", mock.Mock(wraps=run))


def assert_close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


class AutogradStep:
    """The reference: a step as one writes it in plain torch."""

    traced = False

    def __init__(self, loss, optimizer, max_grad_norm=None):
        self.loss, self.optimizer, self.max_grad_norm = loss, optimizer, max_grad_norm

    def __call__(self, batch, **numbers):
        self.optimizer.zero_grad()
        loss = self.loss(batch, **numbers)
        loss.backward()
        gradients = [w.grad for w in weights_of(self.optimizer) if w.grad is not None]
        norm = sum(gradient.square().sum() for gradient in gradients).sqrt()
        if self.max_grad_norm and norm > self.max_grad_norm:
            for gradient in gradients:
                gradient *= self.max_grad_norm / norm
        self.optimizer.step()
        return loss.item()


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def random_batch(n=6):
    observations, targets = torch.randn(n, 4, dtype=torch.float64).split([3, 1], 1)
    return {"observations": observations.clone(), "targets": targets.clone()}


class Regression:
    """A small problem in float64. Making one seeds all generators, so any two are twins."""

    def __init__(self):
        set_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.01)

    @traceable
    def errors(self, batch):
        return self.net(batch["observations"]) - batch["targets"]

    @traceable
    def loss(self, batch):
        return self.errors(batch).square().mean()


def assert_as_autograd(train):
    """`train(step_class)` gives numbers and tensors, which may not depend on that class."""
    expected = train(AutogradStep), torch.rand(1)
    with counting_backward_passes() as backward:
        actual = train(GradientStep), torch.rand(1)
    assert_close(actual, expected)
    return backward.call_count
