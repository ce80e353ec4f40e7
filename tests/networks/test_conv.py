import gymnasium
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
    GaussianConvPolicy,
    evaluate,
    load_policy,
    run_experiment,
    train,
)
from tests.toy_envs import Catch, Echo, Walk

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
        learner = algo(*parts, n_itr=50, batch_size=700, n_envs=20, **arguments)
        learner.train([lambda algo, itr, row: row["AverageReturn"] >= min(least + 0.2, 0.98)])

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


def features(space, observation, **arguments):
    torch.manual_seed(0)
    policy = CategoricalConvPolicy(EnvSpec(space, spaces.Discrete(2)), **arguments)
    flat = torch.tensor(policy.observation_space.flatten_n([observation])).float()
    return policy.network.features(flat)


@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(0, 255, np.uint8), (0, 255, np.float32), (100, 200, np.float64)]
)
def test_every_picture_is_scaled_by_its_bounds(low, high, dtype):
    shapes = (9, 9, 3), (2, 2, 3), (3, 40, 40), (7, 6)
    unit = [np.random.default_rng(0).integers(2, size=shape) for shape in shapes]
    expected = features(spaces.Tuple(spaces.Box(0, 1, shape) for shape in shapes), unit)
    assert expected.shape == (1, 32 * 4 * 4 + 64 + 32 * 3 * 2 + 12)
    space = spaces.Tuple(spaces.Box(low, high, shape, dtype) for shape in shapes)
    found = features(space, [low + (high - low) * picture for picture in unit])
    assert torch.allclose(found, expected, atol=1e-5)


def test_convolutions_that_one_image_is_too_small_for_are_the_others_alone():
    space = spaces.Tuple([spaces.Box(0, 1, (6, 6)), spaces.Box(0, 1, (20, 20))])
    convs = {"conv_filters": (5,), "conv_filter_sizes": (10,), "conv_strides": (10,)}
    assert features(space, space.sample(), **convs).shape == (1, 32 * 2 * 2 + 5 * 2 * 2)


CAMERAS = spaces.Dict(
    front=spaces.Box(0, 255, (36, 36, 1), np.uint8),
    rest=spaces.Tuple([spaces.Box(0, 1e4, (2,)), spaces.Box(0, 255, (3, 6, 6), np.uint8)]),
)


def test_only_what_lies_beside_the_images_is_standardised():
    policy = GaussianConvPolicy(EnvSpec(CAMERAS, spaces.Box(-1, 1)), normalize_obs=True)
    obs = torch.tensor(policy.observation_space.flatten_n([CAMERAS.sample() for _ in range(9)]))
    policy.obs_stats.update(obs)
    seen, raw = (policy.observation_space.unflatten(x) for x in (policy.obs_stats(obs), obs))
    assert seen["front"].equal(raw["front"]) and seen["rest"][1].equal(raw["rest"][1])
    assert torch.allclose(seen["rest"][0].std(0, correction=0), torch.ones(2))


@pytest.mark.parametrize("algo", ["trpo", "acktr", "dqn"])
def test_several_cameras_train_with_any_actions_and_the_policy_is_stored_whole(algo):
    mixed = spaces.Tuple([spaces.Discrete(2), spaces.Box(5, 9)])
    actions = {"trpo": mixed, "acktr": mixed[1], "dqn": mixed[0]}[algo]
    gymnasium.register(f"Cameras-{algo}", lambda: Echo(CAMERAS, actions), max_episode_steps=5)
    settings = {"warmup_steps": 10, "batches_per_itr": 2} if algo == "dqn" else {}
    run = train(algo, f"Cameras-{algo}", n_itr=1, batch_size=16, n_parallel=1, **settings)
    policy = load_policy(run)
    assert len(policy.network.more_convs) == 1 and policy.obs_stats.count > 0
    assert actions.contains(policy.get_action(CAMERAS.sample())[0])


def test_a_large_batch_has_the_same_outputs_with_and_without_gradients():
    spec = EnvSpec(spaces.Box(0, 255, (3, 64, 64), np.uint8), spaces.Discrete(3))
    policy, pixels = CategoricalConvPolicy(spec), torch.randint(256, (100, 3 * 64 * 64))
    wanted = policy.distribution({"observations": pixels}).logits
    with torch.no_grad():
        logits = policy.distribution({"observations": pixels}).logits
    torch.testing.assert_close(logits, wanted, rtol=0, atol=1e-6)
    assert (wanted - wanted.roll(1, 0)).abs().max() > 1e-5
