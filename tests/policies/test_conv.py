import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlkit import (
    PPO,
    TRPO,
    CategoricalConvPolicy,
    ConvBaseline,
    EnvSpec,
    evaluate,
    load_policy,
    run_experiment,
)
from tests.toy_envs import Catch, Walk

IMAGES = {
    "channels last": spaces.Box(0, 255, (9, 11, 3), np.uint8),
    "channels first": spaces.Box(0, 255, (2, 40, 37), np.uint8),
    "frames, channels last": spaces.Box(0, 255, (2, 8, 7, 3), np.uint8),
    "frames, channels first": spaces.Box(0, 255, (2, 3, 8, 7), np.uint8),
    "no channels": spaces.Box(-1, 1, (7, 7)),
    "with more": spaces.Dict(
        a=spaces.Discrete(2), b=spaces.Box(0, 1, (6, 6)), c=spaces.Box(0, 1, (3,))
    ),
}


@pytest.mark.parametrize("name", IMAGES)
def test_numpy_acts_as_torch_does_and_the_same_in_any_batch(name):
    pads = (1, 2) if name == "channels last" else None
    policy = CategoricalConvPolicy(EnvSpec(IMAGES[name], spaces.Discrete(4)), conv_pads=pads)
    policy.network.head.layers[-1].weight.data *= 200
    observations = [IMAGES[name].sample() for _ in range(9)]
    probs = policy.get_actions(observations)[1]["prob"]
    dist = policy.distribution({"observations": policy.observation_space.flatten_n(observations)})
    assert probs.std(0).max() > 0.01 and np.allclose(probs, dist.probs.detach(), atol=1e-5)
    assert np.array_equal(policy.get_actions(observations[3:5])[1]["prob"], probs[3:5])


@pytest.mark.parametrize(
    ("algo", "arguments", "least"),
    [
        (PPO, {"learning_rate": 2e-3, "n_epochs": 3, "minibatch_size": 128}, 0.95),
        (TRPO, {"step_size": 0.02, "optimizer_args": {"reg_coeff": 0.1, "cg_iters": 5}}, 0.5),
    ],
)
def test_it_learns_to_catch_from_pixels(algo, arguments, least):
    """Chance is 1 in 8."""

    def fn(variant):
        sizes = {"conv_filters": (8, 8), "hidden_sizes": (32,)}
        parts = (
            Catch,
            CategoricalConvPolicy(Catch, **sizes),
            ConvBaseline(Catch, **sizes, n_epochs=1),
        )
        algo(*parts, n_itr=50, batch_size=700, n_envs=20, **arguments).train()

    policy = load_policy(run_experiment(fn, seed=0, snapshot_gap=99))
    assert evaluate(policy, Catch, 100, seed=0)["returns"].mean() > least


def test_observations_without_an_image_or_with_a_tiny_one_are_refused():
    with pytest.raises(ValueError, match="2 to 4 axes"):
        ConvBaseline(Walk)
    with pytest.raises(ValueError, match="too small"):
        CategoricalConvPolicy(EnvSpec(spaces.Box(0, 1, (2, 2)), spaces.Discrete(2)))


@pytest.mark.parametrize("side", [5, 8, 9, 10])
def test_the_default_network_sees_every_pixel_of_a_small_image(side):
    spec = EnvSpec(spaces.Box(0, 1, (side, side, 1)), spaces.Discrete(2))
    pixels = torch.rand(8, side * side, requires_grad=True)
    CategoricalConvPolicy(spec).network(pixels).sum().backward()
    assert pixels.grad.abs().sum(0).all()


def test_stacked_frames_are_more_channels():
    def network(shape):
        torch.manual_seed(0)
        return ConvBaseline(EnvSpec(spaces.Box(0, 1, shape), spaces.Discrete(2))).network

    frames = torch.rand(5, 2, 8, 9, 3)
    joined = torch.cat([frames[:, 0], frames[:, 1]], -1)
    expected = network((8, 9, 6)).features(joined.flatten(1))
    assert torch.allclose(network((2, 8, 9, 3)).features(frames.flatten(1)), expected, atol=1e-6)
