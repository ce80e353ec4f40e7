import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from rlkit.optimizers.conjugate_gradient import flat_gradient
from rlkit.optimizers.kfac import KFAC


def kfac(model, bound=1e9, damping=0.01, decay=0.99, momentum=0.0):
    return KFAC([[model]], [bound], damping, decay, momentum, inverse_interval=1)


def step_for(model, optimizer, gradient):
    start = parameters_to_vector(model.parameters()).detach()
    sizes = [weight.numel() for weight in model.parameters()]
    for weight, part in zip(model.parameters(), gradient.split(sizes), strict=True):
        weight.grad = part.view_as(weight)
    optimizer.step()
    return start - parameters_to_vector(model.parameters()).detach()


def exact_case(layer, inputs):
    """A Gaussian around a layer's outputs: there the Fisher matrix is exactly G (x) A.

    Each input meets every pattern of signs as its noise, so the sampled moments are exact too.
    """
    layer, inputs = layer.double(), inputs.double()
    shape = layer(inputs[:1]).shape[1:]
    signs = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=shape.numel()))).double()
    x, noise = (
        inputs.repeat_interleave(len(signs), 0),
        signs.repeat(len(inputs), 1).view(-1, *shape),
    )
    std = torch.tensor([0.5, 2.0]).view(2, *[1] * (len(shape) - 1))

    def scores():
        mean = layer(x)
        return (
            torch.distributions.Normal(mean, std)
            .log_prob(mean.detach() + std * noise)
            .flatten(1)
            .sum(1)
        )

    weights = list(layer.parameters())
    rows = torch.stack([flat_gradient(score, weights, retain_graph=True) for score in scores()])
    return layer, scores, rows.T @ rows / len(rows)


CASES = {
    "linear": lambda: exact_case(nn.Linear(3, 2), torch.randn(7, 3) + 1),
    "conv": lambda: exact_case(
        nn.Conv2d(2, 2, 2, stride=2, padding=(0, 1)), torch.randn(5, 2, 2, 4)
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_step_is_the_exact_natural_gradient_where_the_fisher_matrix_factors(case):
    layer, scores, fisher = CASES[case]()
    (optimizer := kfac(layer)).update_curvature(scores)
    gradient = torch.randn(len(fisher)).double()
    expected = torch.linalg.solve(fisher + 0.01 * torch.eye(len(fisher)), gradient)
    assert torch.allclose(step_for(layer, optimizer, gradient), expected, atol=1e-6)


def test_the_step_meets_the_kl_bound():
    layer, scores, fisher = CASES["linear"]()
    (optimizer := kfac(layer, bound=0.002, damping=1e-9)).update_curvature(scores)
    step = step_for(layer, optimizer, torch.randn(len(fisher)).double())
    assert (step @ fisher @ step / 2).item() == pytest.approx(0.002)


def test_factors_are_running_averages():
    layer = nn.Linear(1, 1, bias=False)
    optimizer = kfac(layer, decay=0.6)
    for x in (1.0, 2.0, 3.0):  # the plain mean of 1 and 4, and then 0.6 of that and 0.4 of 9
        optimizer.update_curvature(lambda x=x: layer(torch.tensor([[x]]))[:, 0])
    assert optimizer.state[layer.weight]["inputs"].item() == pytest.approx(5.1)


def test_other_weights_get_their_diagonal():
    model = nn.ParameterList([torch.zeros(1)])
    optimizer = kfac(model)
    for _ in range(100):
        dist = lambda: torch.distributions.Normal(torch.zeros(500), model[0].exp())  # noqa: E731
        optimizer.update_curvature(lambda: dist().log_prob(dist().sample()))  # noqa: B023
    assert optimizer.state[model[0]]["diagonal"].item() == pytest.approx(2, rel=0.15)


def test_a_zero_a_twin_and_a_huge_feature_give_finite_updates():
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2)), torch.randn(64, 4)
    x[:, 0], x[:, 1], x[:, 3] = 0, x[:, 2], 1e6
    optimizer, start = (
        kfac(model, bound=0.002, momentum=0.9),
        parameters_to_vector(model.parameters()),
    )

    def scores():
        dist = torch.distributions.Normal(model(x), 1)
        return dist.log_prob(dist.sample()).sum(1)

    for _ in range(20):
        optimizer.update_curvature(scores)
        optimizer.zero_grad()
        (model(x) - x[:, 1:3]).square().mean().backward()
        optimizer.step()
    moved = parameters_to_vector(model.parameters()) - start
    assert moved.isfinite().all() and moved.any()
