"""A replay makes a call's writes to weights and buffers, once, and as torch makes them."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from rlkit import GradientStep, logger, traceable
from tests.tracing.helpers import Regression, assert_as_autograd, random_batch, refusals

pytestmark = pytest.mark.usefixtures("compiler")

# Each changes a vector of four numbers, with the help of the errors.
WRITES = {
    "add_": lambda total, errors: total.add_(1),
    "copy_": lambda total, errors: total.copy_(errors.mean()),
    "fill_": lambda total, errors: total.fill_(2),
    "normal_": lambda total, errors: total.normal_(),
    "a running mean": lambda total, errors: total.lerp_(errors[:4, 0], 0.1),
    "through .data": lambda total, errors: total.data.mul_(0.9).add_(errors.std()),
    "one entry": lambda total, errors: total[1].add_(errors.max()),
    "a shift": lambda total, errors: total[1:].copy_(total[:-1] + errors[0]),
    "a reversal": lambda total, errors: total.copy_(total.flip(0)),
    "index_add_": lambda total, errors: total.index_add_(0, errors.argmax(0) % 4, errors[0]),
    "out=": lambda total, errors: torch.mul(total, errors.mean().cos(), out=total),
}


class Writing(Regression):
    def __init__(self, write, reads):
        super().__init__()
        self.write, self.reads = write, reads
        self.total = torch.arange(4, dtype=torch.float64)
        self.end = self.total[2:]  # another tensor on the same memory

    @traceable
    def loss(self, batch):
        errors = self.errors(batch)
        before = self.total.sum() if self.reads else 1
        self.write(self.total, errors.detach())
        return errors.square().mean() * (before + self.end.sum() if self.reads else 1)


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_buffer_is_made_at_each_step(name, reads):
    def train(step_class):
        problem = Writing(WRITES[name], reads)
        step = step_class(problem.loss, problem.optimizer)
        history = [(step(random_batch()), problem.total.clone()) for _ in range(5)]
        return history, problem.net.state_dict()

    assert assert_as_autograd(train) == 1


LAYERS = {
    "batch norm": lambda layer: nn.Sequential(layer, nn.BatchNorm1d(4).double()),
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "weight norm by a hook": nn.utils.weight_norm,
    "spectral norm by a hook": nn.utils.spectral_norm,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_keeps_or_computes_state_is_replayed(name):
    def train(step_class):
        problem = Regression()
        problem.net[0] = LAYERS[name](problem.net[0])
        step = step_class(problem.loss, torch.optim.SGD(problem.net.parameters(), 0.05, 0.5))
        losses = [step(random_batch()) for _ in range(12)]
        return losses, problem.net.state_dict(), vars(problem.net[0]).get("weight", 0)

    assert assert_as_autograd(train) == 1


def test_adam_is_replayed_though_a_gradient_is_only_rounding():
    """That of a bias before batch normalisation is, and Adam makes whole steps of it."""
    net = nn.Sequential(nn.Linear(3, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
    loss = traceable(lambda batch: (net(batch) - 5).square().mean())
    step = GradientStep(loss, torch.optim.Adam(net.parameters(), 0.01))
    for i in range(3):
        step(torch.randn(64, 3))
        assert step.traced and net[1].num_batches_tracked == i + 1
        logger.dump_tabular()


def test_a_write_to_memory_that_another_tensor_shares_unseen_is_not_replayed(capsys):
    def train(step_class):
        problem, memory = Regression(), np.ones(3)
        written, read = torch.from_numpy(memory), torch.from_numpy(memory[1:])

        @traceable
        def loss(batch):
            written.mul_(1.0001)
            return problem.loss(batch) * read.sum()

        step = step_class(loss, problem.optimizer)
        return [step(random_batch()) for _ in range(3)], written

    assert assert_as_autograd(train) == 3
    assert ["another tensor shares" in line for line in refusals(capsys)] == [True]


def test_autograd_knows_that_a_replay_has_changed_the_weights():
    problem = Regression()
    step = GradientStep(problem.loss, problem.optimizer)
    step(random_batch())
    outdated = problem.loss(random_batch())
    step(random_batch())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outdated.backward()
