"""Many replayed steps end where autograd and torch's own optimizers end."""

import copy
import random
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.distributions import Categorical, Normal, kl_divergence
from torch.nn import functional as F

from rlkit import GradientStep, logger, minibatches, set_seed, traceable
from tests.tracing.helpers import (
    AutogradStep,
    Regression,
    assert_as_autograd,
    assert_close,
    counting_backward_passes,
    random_batch,
)

OPTIMIZERS = {
    "Adam": optim.Adam,
    "Adam, decay": partial(optim.Adam, betas=(0.7, 0.9), eps=1e-3, weight_decay=0.1),
    "Adam, fused": partial(optim.Adam, fused=True),
    "Adam, decoupled": partial(optim.Adam, weight_decay=0.1, decoupled_weight_decay=True),
    "Adam, amsgrad": partial(optim.Adam, betas=(0.9, 0.5), amsgrad=True),
    "AdamW": partial(optim.AdamW, weight_decay=0.3),
    "RMSprop": partial(optim.RMSprop, alpha=0.9, eps=1e-3, weight_decay=0.1),
    "RMSprop, momentum": partial(optim.RMSprop, eps=1e-3, momentum=0.5),
    "RMSprop, centered": partial(optim.RMSprop, eps=1e-3, centered=True),
    "SGD": optim.SGD,
    "SGD, momentum": partial(optim.SGD, momentum=0.8, weight_decay=0.1),
    "SGD, Nesterov": partial(optim.SGD, momentum=0.8, nesterov=True),
    "SGD, dampening": partial(optim.SGD, momentum=0.8, dampening=0.5),
    "SGD, maximize": partial(optim.SGD, maximize=True),
    "Adagrad": optim.Adagrad,
}
ACTIVATIONS = [nn.Tanh, nn.ReLU, nn.ELU, nn.GELU, nn.SiLU, nn.LeakyReLU, nn.Softplus, nn.Mish]


def clipped_gaussian(outputs, old_outputs, targets):
    new, old = (Normal(each[:, :2], each[:, 2:].tanh().exp()) for each in (outputs, old_outputs))
    actions = old.sample()
    ratio = (new.log_prob(actions) - old.log_prob(actions)).sum(1, keepdim=True).exp()
    gain = torch.min(ratio * targets, ratio.clamp(0.98, 1.02) * targets)
    return (kl_divergence(old, new) - 0.1 * new.entropy() - gain).mean()


def categorical(outputs, old_outputs, targets):
    new, old = Categorical(logits=outputs), Categorical(logits=old_outputs)
    gain = new.log_prob(old.sample()) * targets[:, 0]
    return (kl_divergence(old, new) - 0.1 * new.entropy() - gain).mean()


def temporal_difference(outputs, old_outputs, targets):
    taken = outputs.gather(1, old_outputs.argmin(1, keepdim=True))
    return F.smooth_l1_loss(taken, targets + 0.9 * old_outputs.max(1, keepdim=True).values)


def squashed_gaussian(outputs, old_outputs, targets):
    mean, log_std = outputs.chunk(2, 1)
    dist = Normal(mean, log_std.clamp(-2, 0.1).exp())
    raw = dist.rsample()
    log_prob = dist.log_prob(raw) - torch.log(1 - raw.tanh() ** 2 + 1e-6)
    return (0.2 * log_prob - raw.tanh() * targets).mean()


def quantiles(outputs, old_outputs, targets):
    errors = (targets + old_outputs)[:, None] - outputs[:, :, None]
    levels = (torch.arange(4)[:, None] + 0.5) / 4
    return torch.where(errors < 0, (levels - 1) * errors, levels * errors).mean()


LOSSES = [clipped_gaussian, categorical, temporal_difference, squashed_gaussian, quantiles]


class RandomProblem:
    def __init__(self, seed):
        set_seed(seed)
        layers, width = [], 3
        for _ in range(random.randint(1, 3)):
            layers.append(nn.Linear(width, width := random.randint(3, 9), random.random() < 0.8))
            layers += [nn.LayerNorm(width)] * (random.random() < 0.4)
            layers += [random.choice(ACTIVATIONS)(), *[nn.Dropout(0.2)] * (random.random() < 0.3)]
        self.net = nn.Sequential(*layers, nn.Linear(width, 4)).double()
        self.target = copy.deepcopy(self.net).eval()
        self.objective = LOSSES[seed % len(LOSSES)]

    @traceable
    def loss(self, batch, scale):
        with torch.no_grad():
            old_outputs = self.target(batch["observations"])
        outputs = self.net(batch["observations"])
        return scale * self.objective(outputs, old_outputs, batch["targets"])


def result_of(problem, optimizer):
    weights = list(problem.net.parameters())
    return weights, [weight.grad for weight in weights], optimizer.state_dict()["state"]


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("seed", range(2 * len(OPTIMIZERS)))
def test_forty_steps_on_a_random_network_and_loss_are_autograds(seed):
    def train(step_class):
        problem, losses = RandomProblem(seed), []
        first, *others = problem.net.parameters()
        groups = [{"params": others}, {"params": [first], "lr": 0.003, "weight_decay": 0.02}]
        optimizer = list(OPTIMIZERS.values())[seed // 2](groups, lr=0.01)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 7, 0.7)
        step = step_class(problem.loss, optimizer, 0.3 if seed % 2 else None)
        for i in range(40):
            losses.append(step(random_batch(8), scale=1 + i / 10))
            scheduler.step()
            if i % 9 == 8:
                problem.target.load_state_dict(problem.net.state_dict())
            if i == 19:
                logger.dump_tabular()
        return losses, result_of(problem, optimizer)

    assert assert_as_autograd(train) == 2  # one recording in each iteration


def test_a_scheduler_that_also_moves_the_betas_is_followed():
    def train(step_class):
        problem = Regression()
        scheduler = optim.lr_scheduler.OneCycleLR(problem.optimizer, 0.1, total_steps=12)
        step = step_class(problem.loss, problem.optimizer)
        for _ in range(12):
            step(random_batch())
            scheduler.step()
        return result_of(problem, problem.optimizer)

    assert assert_as_autograd(train) == 1


def test_steps_of_two_losses_and_of_torch_itself_can_share_an_optimizer():
    def train(step_class):
        problem = Regression()
        last_layer = traceable(lambda batch: problem.net[2].weight.square().sum())
        steps = [step_class(loss, problem.optimizer) for loss in (problem.loss, last_layer)]
        steps.append(AutogradStep(problem.loss, problem.optimizer))
        losses = [steps[turn](random_batch()) for turn in (0, 0, 2, 0, 1, 1, 0, 2, 1, 0, 0)]
        return losses, result_of(problem, problem.optimizer)

    # The first loss is recorded again once the last layer has taken more steps than the others.
    assert assert_as_autograd(train) == 3 + 2


def test_lbfgs_evaluates_the_loss_as_often_as_it_likes():
    ours, plain, batch = Regression(), Regression(), random_batch()
    step = GradientStep(ours.loss, optim.LBFGS(ours.net.parameters(), max_iter=4))
    optimizer = optim.LBFGS(plain.net.parameters(), max_iter=4)

    def closure():
        optimizer.zero_grad()
        (loss := plain.loss(batch)).backward()
        return loss

    assert step(batch) == pytest.approx(optimizer.step(closure).item()) and step.traced
    assert_close(ours.net.state_dict(), plain.net.state_dict())


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("n_steps", [24, 27, 5])
@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "SGD, momentum", "Adagrad"])
def test_an_epoch_is_the_loop_over_minibatches(name, n_steps):
    def train(step_class, epoch):
        problem = RandomProblem(3)
        optimizer = OPTIMIZERS[name](problem.net.parameters(), lr=0.01)
        step, steps = step_class(problem.loss, optimizer, 0.3), random_batch(n_steps)
        losses = [epoch(step, steps, 6, scale=scale) for scale in (1.0, 2.0, 0.5)]
        return losses, result_of(problem, optimizer), torch.rand(1)

    def loop(step, steps, size, **numbers):
        losses = [step(batch, **numbers) for batch in minibatches(steps, size)]
        return sum(losses) / len(losses)

    with counting_backward_passes() as backward:
        by_epoch = train(GradientStep, GradientStep.epoch)
    assert backward.call_count == (2 if n_steps == 27 else 1)  # a recording for each size
    assert_close(by_epoch, train(GradientStep, loop), tolerance=0)
    assert_close(by_epoch, train(AutogradStep, loop))


@pytest.mark.parametrize("n_rows, is_replayed", [(12, False), (16, True), (18, True)])
def test_a_large_minibatch_is_replayed_if_an_epoch_has_enough(n_rows, is_replayed, monkeypatch):
    # The 21 weights on 4 rows come to 18.3, and on the last 2 rows to 9.2.
    monkeypatch.setattr("rlkit.optimizers.gradient_step._MAX_ACTIVATIONS", 5)
    problem = Regression()
    step, batch = GradientStep(problem.loss, problem.optimizer), random_batch(n_rows)
    with counting_backward_passes() as backward:
        step.epoch(batch, 4), step.epoch(batch, 4)
    assert backward.call_count == (1 + 2 * (n_rows == 18) if is_replayed else 6)
