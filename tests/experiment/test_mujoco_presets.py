"""The MuJoCo presets have more to say than the others, and must not get in a user's way."""

import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation

from rlkit import load_progress, train
from rlkit.experiment.presets import make_variant

SHORT = {"batch_size": 32, "n_envs": 2, "n_itr": 1, "n_parallel": 1, "seed": 1}


@pytest.mark.parametrize(
    "settings",
    [
        {"policy_args": {"init_std": 0.1}},
        {"policy_args": {"learn_std": False}, "action_std": 0.1},
        {"action_std": 0.1},
    ],
)
def test_less_noise_than_the_presets_floor_is_what_the_user_gets(settings):
    run = train("ppo", "Hopper-v5", **SHORT, **settings)
    assert load_progress(run)["AveragePolicyStd"] == pytest.approx([0.1])


def test_ppos_noise_falls_by_the_presets_schedule():
    run = train("ppo", "Hopper-v5", **SHORT | {"n_itr": 2})
    assert load_progress(run)["AveragePolicyStd"] == pytest.approx([0.35, 0.275])


@pytest.mark.parametrize(
    "settings",
    [
        {"action_std": None},
        {"entropy_coeff": 0.01},
        {"policy": "gru"},
        {"policy_args": {"init_std": 0.7}},
        {"policy_args": {"min_std": 0.3}},
        {"policy_args": {"learn_std": True}},
        {"policy_args": {"adaptive_std": True}},
    ],
    ids=str,
)
def test_the_schedule_gives_way_to_a_setting_that_it_would_overrule(settings):
    variant = make_variant("ppo", "Hopper-v5", settings)
    assert variant.get("action_std") is None and variant["policy_args"].get("learn_std", True)


def test_a_run_that_starts_from_a_policy_keeps_its_noise():
    first = train("ppo", "Hopper-v5", **SHORT, action_std=0.3)
    second = train("ppo", "Hopper-v5", **SHORT | {"n_itr": 2}, init_from=first)
    assert load_progress(second)["AveragePolicyStd"] == pytest.approx([0.3, 0.3])


def test_a_users_own_floor_is_still_checked():
    with pytest.raises(ValueError, match="min_std"):
        train("ppo", "Hopper-v5", **SHORT, policy_args={"init_std": 0.1, "min_std": 0.2})


@pytest.mark.parametrize("algo", ["trpo", "tnpg", "ppo"])
@pytest.mark.parametrize(
    "settings",
    [
        {"baseline": "linear"},
        {"policy": "gru"},
        {"wrapper": "gymnasium.wrappers:ClipAction"},
        {"wrapper": 'gymnasium.wrappers:DiscretizeAction={"bins": 2}'},
        {"wrapper": f"{__name__}:as_pixels"},
    ],
    ids=["linear", "gru", "unbounded", "discrete", "pixels"],
)
def test_the_presets_suit_other_parts_and_spaces(algo, settings):
    assert len(load_progress(train(algo, "Hopper-v5", **SHORT, **settings))["MeanKL"]) == 1


def as_pixels(env):
    pixels = np.zeros((12, 12, 3), np.uint8)
    return TransformObservation(env, lambda _: pixels, Box(0, 255, pixels.shape, np.uint8))
