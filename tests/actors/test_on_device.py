"""Actors that are given tensors: they never wait for the device, and draw what they should."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit import (
    EnvSpec,
    GaussianGRUPolicy,
    MLPPolicy,
    MLPQPolicy,
    RandomPolicy,
    TanhGaussianMLPPolicy,
)
from rlkit.actors.random import RandomActor
from rlkit.actors.tasks import TaskActor
from rlkit.arrays import concatenate, map_leaves, on_host
from rlkit.checks import InputError
from rlkit.networks.policies.noisy import NoisyPolicy
from tests.fake_gpu import fake_gpus

PLAIN = spaces.Box(-1, 1, (5,))
BOX = EnvSpec(PLAIN, spaces.Box(-2, 4, (2,)))
MIXED = EnvSpec(PLAIN, spaces.Tuple([BOX.action_space, spaces.Discrete(3), spaces.MultiBinary(2)]))
MASKED = EnvSpec(
    spaces.Dict(action_mask=spaces.MultiBinary(3), x=spaces.Box(-1, 1, (2,))), spaces.Discrete(3)
)
ROWS = np.arange(4)


@pytest.fixture(autouse=True)
def no_validation(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)


def of(policy):
    return policy.make_actor(rows="tensors")


def for_two_tasks(policy):
    weights = [{name: sign * w for name, w in policy.named_parameters()} for sign in (1, -1)]
    return TaskActor([policy.make_actor(False, each, "tensors") for each in weights], 2)


def half_greedy(device):
    policy = MLPQPolicy(MASKED, (4,))
    policy.epsilon = 0.5
    return of(policy.to(device))


ACTORS = {
    "mixed": lambda device: of(MLPPolicy(MIXED, (4,)).to(device)),
    "masked": lambda device: of(MLPPolicy(MASKED, (4,)).to(device)),
    "tanh": lambda device: of(TanhGaussianMLPPolicy(BOX, (4,)).to(device)),
    "recurrent": lambda device: of(GaussianGRUPolicy(BOX, 3).to(device)),
    "epsilon": half_greedy,
    "noisy": lambda device: of(NoisyPolicy(MLPPolicy(BOX, (4,)).to(device), 0.5)),
    "random": lambda device: of(RandomPolicy(MIXED)),
    "random masked": lambda device: of(RandomPolicy(MASKED)),
    "tasks": lambda device: for_two_tasks(MLPPolicy(BOX, (4,)).to(device)),
}


def observations(n, device, mask=(1, 0, 1)):
    return torch.tensor([[*mask, 0.5, -0.5]]).repeat(n, 1).to(device)


def take_steps(actor, obs, n_steps, seed=0):
    """The noise, the actions and the unfinished infos of each step. Row 1 begins anew each time."""
    n = len(obs)
    noise = actor.draw_noise_like(obs, np.random.default_rng(seed), n_steps * n)
    steps, is_new = [], torch.arange(n, device=obs.device) == 1
    for each in noise.reshape(n_steps, n, actor.noise_dim):
        steps.append((each, *actor.act(obs, each, np.arange(n))))
        actor.begin_episodes_where(is_new, np.arange(n))
    return steps


def joined(steps):
    return map_leaves(lambda *parts: concatenate(parts), *steps)


@pytest.mark.parametrize("name", ACTORS)
def test_steps_neither_read_from_the_device_nor_copy_to_it(name):
    with fake_gpus() as gpus:
        actor, obs = ACTORS[name]("cuda"), observations(4, "cuda")
        actor.start(ROWS, None)
        actor.begin_episodes(ROWS)
        take_steps(actor, obs, 1)  # the constants go there
        gpus.reads.clear()
        gpus.uploads.clear()
        actor.start(ROWS, actor.memory())
        noise, actions, infos = joined(take_steps(actor, obs, 3))
        assert not gpus.reads and not gpus.uploads
        for tensor in (noise, actions, *actor.finish(infos).values()):
            assert tensor.is_cuda and tensor.dtype == torch.float32


@pytest.mark.parametrize("name", ACTORS)
@pytest.mark.parametrize("places", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")], ids=str)
def test_tensors_give_the_actions_that_arrays_give_wherever_env_and_policy_are(name, places):
    with fake_gpus():
        actor, obs = ACTORS[name](places[0]), observations(4, places[1])
        actor.start(ROWS, None)
        steps = take_steps(actor, obs, 3)
        for given in (obs, on_host(obs)):  # both with NumPy's noise
            actor.start(ROWS, None)
            for noise, actions, _ in steps:
                again = actor.act(given, on_host(noise), ROWS)[0]
                actor.begin_episodes(ROWS[1:2])
                assert actions.device == obs.device and type(again) is type(given)
                np.testing.assert_allclose(on_host(again), on_host(actions), atol=1e-6)


def test_the_noise_is_a_function_of_the_stream_and_leaves_the_global_generator():
    actor, obs = ACTORS["mixed"]("cpu"), observations(4, "cpu")
    stream, before = np.random.default_rng(1), torch.get_rng_state()
    first, second = (actor.draw_noise_like(obs, stream, 4) for _ in range(2))
    assert torch.get_rng_state().equal(before) and (first != second).all()
    torch.manual_seed(5)
    assert actor.draw_noise_like(obs, np.random.default_rng(1), 4).equal(first)


def draws_of(actor, n=40_000):
    actor.start(np.arange(n), None)
    _, actions, infos = take_steps(actor, observations(n, "cpu"), 1)[0]
    return actions, actor.finish(infos)


def test_draws_have_the_policys_distribution():
    policy = MLPPolicy(MIXED, (4,))
    policy.set_param_values(np.random.normal(0, 0.4, policy.get_param_values().shape))
    actions, infos = draws_of(of(policy))
    z = (actions[:, :2] - infos["mean"]) / infos["log_std"].exp()
    assert z.mean(0).abs().max() < 0.02 and (z.std(0) - 1).abs().max() < 0.02
    np.testing.assert_allclose(actions[:, 2:].mean(0), infos["prob"][0], atol=0.01)


def test_epsilon_is_shared_among_the_allowed_actions():
    shares = draws_of(half_greedy("cpu"))[0].mean(0)
    assert shares[1] == 0
    np.testing.assert_allclose(sorted(shares), [0, 0.25, 0.75], atol=0.01)


def test_exploration_noise_is_scaled_to_the_bounds_and_clipped_to_them():
    policy = MLPPolicy(BOX, (4,))
    policy.set_param_values(0 * policy.get_param_values())
    centre = float(policy.get_action(np.zeros(5), deterministic=True)[0][0])
    actions = draws_of(of(NoisyPolicy(policy, 0.5)))[0]  # the std is 0.5 * 3
    assert (actions.min(), actions.max()) == (-2, 4)
    below = 0.5 * math.erfc((centre + 2) / 1.5 / math.sqrt(2))
    assert (actions == -2).float().mean() == pytest.approx(below, abs=0.005)


def test_random_actions_are_uniform_half_normal_or_normal_as_their_bounds_allow():
    real = spaces.Box(np.float32([1, 1, -np.inf, -np.inf]), np.float32([5, np.inf, 2, np.inf]))
    parts = [spaces.Discrete(2), real, spaces.Box(0, 2, (1,), int), spaces.MultiBinary(1)]
    actor = RandomActor(EnvSpec(PLAIN, spaces.Tuple(parts)).action_space, None)
    actions, half = draws_of(actor)[0], math.sqrt(2 / math.pi)
    means = [0.5, 0.5, 3, 1 + half, 2 - half, 0, 1, 0.5]
    variances = [0.25, 0.25, 16 / 12, 1 - half**2, 1 - half**2, 1, 2 / 3, 0.25]
    np.testing.assert_allclose(actions.mean(0), means, atol=0.025)
    np.testing.assert_allclose(actions.var(0), variances, atol=0.03)
    at_bounds = torch.tensor([[1.0, 0, 2, 1, 2, 0, 1, 1]])
    density = 1 / 2 * 1 / 4 * half * half * half / 2 * 1 / 3 * 1 / 2
    assert actor.log_prob(observations(1, "cpu"), at_bounds) == pytest.approx(math.log(density))


@pytest.mark.parametrize("name", ["masked", "epsilon", "random masked"])
def test_a_mask_that_allows_nothing_is_refused_when_the_batch_ends(name):
    actor = ACTORS[name]("cpu")
    masks = [(1, 1, 1), (0, 0, 0), (1, 1, 1)]
    steps = [take_steps(actor, observations(4, "cpu", mask), 1)[0] for mask in masks]
    with pytest.raises(InputError, match="allows no action"):
        actor.finish(joined(steps)[2])


def test_a_recurrent_actor_steps_some_rows_and_keeps_the_states_of_the_others():
    actor, obs = ACTORS["recurrent"]("cpu"), observations(4, "cpu")
    actor.start(ROWS, None)
    first = actor.act(obs, np.zeros((4, 2), np.float32), ROWS)[1]["recurrent_state"]
    before = actor.memory().clone()
    actor.act(obs[:2], np.zeros((2, 2), np.float32), ROWS[1:3])
    assert (actor.memory() != before).any(1).tolist() == [False, True, True, False]
    assert not first.any()
