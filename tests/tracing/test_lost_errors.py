"""What torch refuses is an error in a replay too, and moves no weight."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Bernoulli, Categorical, MultivariateNormal, Normal

from rlkit import GradientStep, StochasticPolicy, traceable
from tests.helpers import OwnGaussian, sample
from tests.toy_envs import Walk
from tests.tracing.helpers import refusals

# Each is a loss of a weight that is 0.5 and of the batch's numbers, with a good and a bad number.
CASES = {
    "a negative scale": (lambda w, x: Normal(w, x).rsample(), 1.0, -1.0),
    "a nan mean": (lambda w, x: w + Normal(x, 1.0).entropy(), 1.0, math.nan),
    "a probability above 1": (lambda w, x: w * Bernoulli(x).mean, 0.5, 1.5),
    "a value outside the support": (lambda w, x: Bernoulli(w).log_prob(x), 1.0, 0.5),
    "a negative probability": (
        lambda w, x: Categorical(torch.stack([w, x[0]])).probs[0],
        1.0,
        -0.1,
    ),
    "a target above 1": (lambda w, x: F.binary_cross_entropy(w.expand(len(x)), x), 1.0, 2.0),
    "a division by zero": (lambda w, x: w * (x.long() % x.long()), 1.0, 0.0),
}


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("in_an_epoch", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_replay_raises_torchs_own_error(name, in_an_epoch):
    function, good, bad = CASES[name]
    weight = torch.tensor(0.5, requires_grad=True)
    with pytest.raises((ValueError, RuntimeError)) as in_torch:
        function(weight, torch.tensor([bad]))
    loss = traceable(lambda batch: function(weight, batch["observations"]).sum())
    step = GradientStep(loss, torch.optim.SGD([weight], 0.0))
    step({"observations": torch.tensor([good])})
    assert step.traced
    numbers = torch.full((6,), good)
    with torch.random.fork_rng([]):
        numbers[torch.randperm(6)[4]] = bad
    with pytest.raises(in_torch.type, match=str(in_torch.value)[:15]):
        if in_an_epoch:
            step.epoch({"observations": numbers}, 1)
        else:
            step({"observations": torch.tensor([bad])})


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("in_an_epoch", [False, True])
def test_a_nan_that_a_random_draw_causes_raises_when_it_does_in_torch(in_an_epoch):
    def failures(mark):
        torch.manual_seed(0)
        weight, failed = torch.ones((), requires_grad=True), []
        loss = mark(lambda batch: weight * (torch.rand(()) - 0.1).log())
        step, batch = GradientStep(loss, torch.optim.SGD([weight], 0.1)), torch.zeros(3, 1)
        for i in range(40):
            try:
                step.epoch({"observations": batch}, 1) if in_an_epoch else step(batch)
            except ValueError:
                failed.append(i)
        return failed, weight.item()

    failed, weight = failures(lambda loss: loss)
    assert failed and failures(traceable) == (failed, pytest.approx(weight))


def test_a_bad_value_in_a_tensor_that_is_not_trained_raises_at_every_step():
    weight, scale = torch.zeros(1, requires_grad=True), torch.ones(1)
    loss = traceable(lambda batch: Normal(weight, scale).mean.sum())
    step = GradientStep(loss, torch.optim.SGD([weight], 1.0))
    step({})
    scale.fill_(-1)
    for _ in range(2):
        with pytest.raises(ValueError, match="scale"):
            step({})
    assert weight.item() == -1


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_loss_that_is_not_finite_raises_though_its_gradient_is(is_traced):
    weight = torch.zeros((), requires_grad=True)

    def loss(batch):
        return weight + batch["x"].log()

    step = GradientStep(traceable(loss) if is_traced else loss, torch.optim.SGD([weight], 1.0))
    step({"x": torch.tensor(1.0)})
    with pytest.raises(ValueError, match="the loss is nan"):
        step({"x": torch.tensor(-1.0)})
    assert weight.item() == -1


class Squashed(OwnGaussian):
    @traceable
    def forward(self, obs):
        normal = torch.distributions.Independent(Normal(self.mean(obs), self.std), 1)
        return torch.distributions.TransformedDistribution(
            normal, torch.distributions.TanhTransform()
        )


class Correlated(OwnGaussian):
    @traceable
    def forward(self, obs):
        return MultivariateNormal(self.mean(obs), scale_tril=self.std * torch.eye(2))


@pytest.mark.parametrize("kind", [Squashed, Correlated])
def test_an_actor_refuses_a_negative_scale(kind, capsys):
    policy = kind(Walk)
    sample(Walk, 4, policy, call={"log": True})
    assert not refusals(capsys)
    policy.std.data.fill_(-1)
    with pytest.raises(ValueError, match="negative scale"):
        policy.get_action(np.zeros(2))


def test_a_policy_that_is_valid_only_on_real_observations_keeps_its_traced_actor():
    class Relative(StochasticPolicy):
        @traceable
        def forward(self, obs):
            return Normal(obs.log(), 0.1 * obs)

    policy = Relative(Walk)
    assert policy.make_actor().why_untraced is None
    assert policy.get_action(np.ones(2))[1]["mean"].tolist() == [0, 0]
    with pytest.raises(ValueError):
        policy.get_action(-np.ones(2))
