import numpy as np
import pytest
import torch
from torch import nn

from rlkit import MAMLTRPO, StochasticPolicy
from tests.helpers import rows_of, small_maml
from tests.toy_envs import Walk


class Twice(StochasticPolicy):
    """The mean is f(tanh(f(obs))), for one affine f."""

    def __init__(self, sharing="layer"):
        super().__init__(Walk)
        first, second = nn.Linear(2, 2), nn.Linear(2, 2)
        if sharing == "weights":
            second.weight, second.bias = first.weight, first.bias
        else:
            second = first if sharing == "layer" else nn.Sequential(first)
        self.mean = nn.Sequential(first, nn.Tanh(), second)

    def forward(self, obs):
        return torch.distributions.Normal(self.mean(obs), 1.0)


STEPS = {"observations": torch.tensor([[1.0, -2.0]])}


@pytest.mark.parametrize("sharing", ["layer", "nested layer", "weights"])
def test_params_reach_both_uses_of_a_weight_and_leave_the_policy_alone(sharing):
    policy = Twice(sharing)
    weights, before = list(policy.parameters()), policy.distribution(STEPS).mean
    params = torch.tensor([2.0, 0, 0, 2, 0, 0], requires_grad=True)  # f(x) = 2x
    mean = policy.distribution(STEPS, params).mean[0]
    assert mean.tolist() == pytest.approx(2 * np.tanh([2, -4]))
    # The derivative of w tanh(w) by w.
    slope = torch.autograd.grad(mean[0], params)[0][0]
    assert slope.item() == pytest.approx(np.tanh(2) + 2 / np.cosh(2) ** 2)
    assert all(a is b for a, b in zip(policy.parameters(), weights, strict=True))
    assert policy.distribution(STEPS).mean.equal(before)


@pytest.mark.parametrize("sharing", ["layer", "weights"])
def test_a_state_dict_that_names_a_weight_twice_serves_as_params(sharing):
    policy, other = Twice(sharing), Twice(sharing)
    mean = policy.distribution(STEPS, other.state_dict()).mean
    assert mean.equal(other.distribution(STEPS).mean)


def test_a_call_that_fails_leaves_the_weights_alone():
    policy = Twice()
    before = policy.get_param_values()
    with pytest.raises(RuntimeError):
        policy.distribution({"observations": torch.zeros(1, 3)}, np.zeros(6))
    assert np.array_equal(policy.get_param_values(), before)


def test_maml_trains_a_policy_that_uses_a_layer_twice():
    (row,) = rows_of(small_maml(MAMLTRPO, policy=Twice(), n_itr=1))
    assert abs(row["MeanKLBefore"]) < 1e-6 < row["MeanKL"] <= 0.01 and row["dLoss"] > 0
