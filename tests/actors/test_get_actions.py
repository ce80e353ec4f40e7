import numpy as np
import pytest

from rlkit import (
    GaussianMLPPolicy,
    VectorizedSampler,
)
from tests.helpers import sample
from tests.toy_envs import Count, Walk


@pytest.mark.parametrize("n_parallel", [1, 2])
def test_a_plain_object_keeps_state_for_each_env(n_parallel):
    class Clock:
        def reset(self, dones):
            self.t = np.where(dones, 0, getattr(self, "t", 0))

        def get_actions(self, observations):
            self.t = self.t + 1
            return np.zeros((len(observations), 2)), {"t": self.t - 1}

    with VectorizedSampler(Walk, Clock(), 40, 20, 4, False, n_parallel) as sampler:
        paths = sampler.obtain_samples(0) + sampler.obtain_samples(1)
        paths += sampler.obtain_samples(2, n_paths=8)
    assert all(np.array_equal(path["agent_infos"]["t"], path["timesteps"]) for path in paths)


def test_a_subclass_that_overrides_get_actions_is_heard():
    class Halved(GaussianMLPPolicy):
        def get_actions(self, observations, deterministic=False):
            actions, infos = super().get_actions(observations, deterministic)
            return actions * 0 + 0.5, infos

    assert (sample(Count, 3, Halved(Count))[0]["actions"] == 0.5).all()


def test_an_override_that_calls_the_inherited_get_actions_keeps_actions_as_drawn():
    class Passing(GaussianMLPPolicy):
        def get_actions(self, observations, **keywords):
            return super().get_actions(observations, **keywords)

    policy = Passing(Count, init_std=100)
    assert abs(sample(Count, 3, policy)[0]["actions"]).max() > 1 >= abs(policy.get_action([0])[0])
    assert abs(sample(Count, 3, policy, call={"deterministic": True})[0]["actions"]).max() < 0.1


def test_workers_copies_of_a_scripted_policy_draw_apart():
    class Drawing:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def get_actions(self, observations):
            return self.rng.random((len(observations), 1)), {}

    first, second = sample(Count, 2, Drawing(), n_envs=2, n_parallel=2)
    assert (first["actions"] != second["actions"]).all()
