"""Whatever a network is made of, it acts with the learner's weights or is refused by name."""

import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from rlkit import (
    A2C,
    A3C,
    ACKTR,
    MAMLTRPO,
    PPO,
    TRPO,
    MLPBaseline,
    MLPPolicy,
    MLPQPolicy,
    NeuralBaseline,
    RecurrentPolicy,
    load_policy,
    save_policy,
)
from tests.helpers import OwnGaussian, sample, small, small_dqn, small_maml
from tests.toy_envs import Bandit, Walk


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def hooked_weight_norm():
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        return nn.utils.weight_norm(nn.Linear(4, 4))


def attention():
    layer = nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (2, 2)), layer)


LAYERS = {
    "dropout": nn.Dropout,
    "batch norm": lambda: nn.BatchNorm1d(4),
    "tied": tied,
    "frozen": lambda: nn.Linear(4, 4).requires_grad_(False),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "hooked weight norm": hooked_weight_norm,
    "attention": attention,
}


def encoder_with(layer):
    return nn.Sequential(nn.LazyLinear(4), layer)


def assert_acts_as_it_learns(policy, acting, **arguments):
    (path, *_) = sample(Walk, 10, acting, n_envs=2, **arguments)
    expected = policy.eval().distribution(path).mean.detach()
    np.testing.assert_allclose(path["agent_infos"]["mean"], expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("algo", [TRPO, PPO, A2C, ACKTR, MAMLTRPO])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_trained_policy_and_its_saved_copy_act_as_the_learner_does(layer, algo):
    policy = MLPPolicy(Walk, (), encoder=encoder_with(LAYERS[layer]()))
    before = policy.get_param_values()
    if algo is MAMLTRPO:
        small_maml(policy=policy, n_itr=1).train()
    else:
        arguments = {"updates_per_itr": 2} if issubclass(algo, A2C) else {}
        small(algo, policy=policy, n_itr=1, **arguments).train()
    assert not np.array_equal(policy.get_param_values(), before)
    loaded = load_policy(save_policy(policy, "policy.pt"), trusted=True)
    assert_acts_as_it_learns(policy, loaded)
    assert_acts_as_it_learns(policy, policy)


@pytest.mark.parametrize("layer", ["batch norm", "spectral norm", "hooked weight norm"])
def test_dqns_target_network_is_a_copy_with_weights_of_its_own(layer):
    policy = MLPQPolicy(Bandit, (), encoder=encoder_with(LAYERS[layer]()))
    algo = small_dqn(Bandit, policy, target_interval=1000)
    before = policy.eval().q_values(np.ones((1, 1))).detach()
    policy.train()
    algo.train()
    assert algo.target.q_values(np.ones((1, 1))).equal(before)
    assert not policy.eval().q_values(np.ones((1, 1))).equal(before)


def test_workers_get_the_learners_weights_for_a_lazy_and_a_parametrized_layer():
    policy = OwnGaussian(Walk)  # which is not traceable, so that workers get the module itself
    policy.mean = nn.Sequential(encoder_with(LAYERS["spectral norm"]()), nn.LazyLinear(2))
    assert_acts_as_it_learns(policy, policy, n_parallel=2)


def test_dropout_is_off_while_a_scripted_layer_acts():
    policy = OwnGaussian(Walk)
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        policy.mean = torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.Dropout()))
    assert_acts_as_it_learns(policy, policy)


class Locked(nn.Identity):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class OverRows(nn.GRU):
    """Given two axes, a GRU takes the first for time."""

    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        return super().forward(x)[0]


class Lookup(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, obs):
        return self.table((obs > 0).long())


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: nn.BatchNorm1d(4, track_running_stats=False), "BatchNorm1d mixes the rows"),
        (lambda: nn.Softmax(0), "Softmax mixes the rows"),
        (OverRows, "OverRows mixes the rows"),
        (Locked, "Locked cannot be saved"),
        (lambda: Lookup(nn.Embedding(2, 3, sparse=True)), "Embedding gives sparse gradients"),
    ],
)
def test_an_encoder_with_a_layer_that_cannot_work_is_refused_by_that_layers_class(layer, message):
    with pytest.raises(ValueError, match=message):
        MLPPolicy(Walk, encoder=encoder_with(layer()))


def test_a_users_policy_that_workers_cannot_get_is_refused_by_the_layers_class():
    policy = OwnGaussian(Walk)
    policy.mean[1] = Locked()
    with pytest.raises(ValueError, match="Locked cannot be saved"):
        sample(Walk, 10, policy, n_envs=2, n_parallel=2)


def test_a_users_policy_that_acts_on_batch_statistics_is_refused_too():
    policy = OwnGaussian(Walk)
    policy.mean[1] = nn.BatchNorm1d(8, track_running_stats=False)
    with pytest.raises(ValueError, match="BatchNorm1d mixes the rows"):
        small(PPO, policy=policy)


def test_a_layer_without_a_second_derivative_is_refused_only_where_one_is_needed():
    policy = MLPPolicy(Walk, encoder=encoder_with(Lookup(nn.EmbeddingBag(2, 3))))
    for build in small, small_maml:
        with pytest.raises(ValueError, match=r"differentiates the policy twice.* EmbeddingBag"):
            build(policy=policy)
    small(PPO, policy=policy, n_itr=1).train()


@pytest.mark.parametrize(
    ("layer", "name"), [("batch norm", "BatchNorm1d"), ("spectral norm", "Sp")]
)
def test_a3c_refuses_buffers_that_change_in_the_policy_or_the_critic(layer, name):
    encoder = encoder_with(LAYERS[layer]())
    for in_policy, in_critic in (encoder, None), (None, encoder):
        policy, critic = MLPPolicy(Walk, encoder=in_policy), MLPBaseline(Walk, encoder=in_critic)
        with pytest.raises(ValueError, match=name):
            small(A3C, policy=policy, baseline=critic)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class LayeredCell(RecurrentPolicy):
    def __init__(self, layer):
        super().__init__(Walk, 2)
        self.layers = nn.Sequential(nn.Linear(2, 2), layer)

    def forward(self, obs, state):
        state = self.layers(obs + state)
        return torch.distributions.Normal(state, 1.0), state


class LayeredCritic(NeuralBaseline):
    def __init__(self, layer):
        super().__init__(Walk)
        self.layers = nn.Sequential(layer, nn.Linear(2, 1))

    def forward(self, obs):
        return self.layers(obs)


@pytest.mark.parametrize(("part", "make"), [("policy", LayeredCell), ("baseline", LayeredCritic)])
def test_a_cell_or_a_critic_is_refused_by_its_layers_class_before_any_sampling(part, make):
    for layer, message in [
        (Centred(), "the Centred mixes the rows"),
        (nn.BatchNorm1d(2, track_running_stats=False), "the BatchNorm1d mixes the rows"),
        (nn.Embedding(2, 2, sparse=True), "the Embedding gives sparse gradients"),
    ]:
        with pytest.raises(ValueError, match=message):
            small(PPO, **{part: make(layer)})
