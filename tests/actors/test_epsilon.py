import numpy as np
import pytest

from rlkit import (
    MLPQPolicy,
)
from tests.toy_envs import Masked


def test_exploration_has_the_chance_epsilon_and_keeps_to_the_mask():
    policy = MLPQPolicy(Masked)
    policy.epsilon = 0.3
    observation = {"x": np.ones((6, 6)), "action_mask": [1, 0, 1, 0, 1]}
    actions, _ = policy.get_actions([observation] * 5000)
    expected = np.array([0.1, 0, 0.1, 0, 0.1])
    expected[policy.get_action(observation, deterministic=True)[0]] = 0.8
    assert np.bincount(actions, minlength=5) / 5000 == pytest.approx(expected, abs=0.02)
    assert set(actions) == {0, 2, 4}
    flat = policy.observation_space.flatten_n([observation])
    assert policy.distribution({"observations": flat}).probs[0].tolist() == pytest.approx(expected)
