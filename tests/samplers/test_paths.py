"""What a path holds."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rlkit import GaussianMLPPolicy, MLPPolicy, RandomPolicy, make_env
from tests.helpers import assert_same, sample
from tests.toy_envs import SPACES, Count, Echo, Scripted, Walk


def test_no_transition_joins_two_episodes():
    paths = sample(Count, 6)
    assert len(paths) == 2
    for path in paths:
        assert path["observations"].tolist() == [[0], [1], [2]]
        assert path["last_observation"].tolist() == [3]
        assert path["timesteps"].tolist() == [0, 1, 2]
        assert path["terminals"].tolist() == [False, False, True]
        assert path["truncated"] is False


@pytest.mark.parametrize(
    ("env", "arguments"),
    [
        (lambda: gymnasium.wrappers.TimeLimit(Count(), 3), {}),
        (Count, {"max_path_length": 3}),
        (Count, {"whole_paths": False}),
    ],
)
def test_termination_on_the_last_allowed_step_wins(env, arguments):
    (path,) = sample(env, 3, **arguments)
    assert path["terminals"][-1] and not path["truncated"]


def test_an_env_that_reuses_its_array_and_info_gives_the_same_paths():
    class Fresh(Count):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"t": self.t, "seen": self.observe(), "deep": {"t": [self.t]}}

    class Reusing(Fresh):
        def __init__(self):
            super().__init__()
            self.array, self.info = np.zeros(1, np.float32), {"deep": {"t": [0]}}

        def observe(self):
            self.array[0] = self.t
            return self.array

        def step(self, action):
            *result, info = super().step(action)
            action[:] = 99
            self.info["deep"]["t"][0] = self.t
            self.info = {"t": 0, "seen": 0} | self.info if self.t == 1 else self.info
            self.info.update(t=info["t"], seen=self.array)
            return *result, self.info

    assert_same(sample(Reusing, 6, seed=1), sample(Fresh, 6, seed=1))


def test_envs_that_share_one_buffer_keep_their_own_observations():
    class Sharing(Walk):
        buffer = np.zeros(2)

        def step(self, action):
            self.buffer[:], *rest = super().step(action)
            return self.buffer, *rest

    assert_same(sample(Sharing, 60, n_envs=3, seed=1), sample(Walk, 60, n_envs=3, seed=1))


def test_envs_that_begin_to_share_a_buffer_later_keep_their_own_values():
    class Sharing(Walk):
        buffer, reward, n_steps = np.zeros(2, np.float32), np.zeros(1), 0

        def step(self, action):
            self.n_steps += 1
            if self.n_steps < 3:
                return super().step(action)
            self.buffer[:], self.reward[:], *rest = super().step(action)
            return self.buffer, self.reward, *rest

    assert_same(sample(Sharing, 60, n_envs=3, seed=1), sample(Walk, 60, n_envs=3, seed=1))


def test_a_missing_number_is_nan_and_anything_else_none():
    script = {2: {"info": {"x": 1}}, 3: {"info": {"x": 2.5, "note": "hi", "v": np.ones(2)}}}
    infos = sample(lambda: Scripted(script), 3)[0]["env_infos"]
    np.testing.assert_array_equal(infos["x"], [np.nan, 1, 2.5])
    np.testing.assert_array_equal(infos["v"], [[np.nan] * 2, [np.nan] * 2, [1, 1]])
    assert infos["note"].tolist() == [None, None, "hi"]


def test_all_paths_of_a_batch_have_the_same_info_keys():
    paths = sample(Walk, 200, n_envs=20)
    assert all(set(path["env_infos"]) == {"x", "rare"} for path in paths)
    assert any(np.isnan(path["env_infos"]["rare"]).all() for path in paths)


@pytest.mark.parametrize("policy", [RandomPolicy, MLPPolicy])
@pytest.mark.parametrize("name", SPACES)
def test_every_space_works_as_observation_and_action(name, policy):
    env = make_env(lambda: Echo(SPACES[name], SPACES[name]))
    for path in sample(env, 20, policy(env.spec), n_envs=2):
        seen = path["env_infos"]
        assert np.allclose(path["observations"][1:], seen["observation"][:-1])
        assert np.allclose(path["last_observation"], seen["observation"][-1])
        if "box" not in name and name != "nested":
            assert np.array_equal(path["actions"], seen["action"])


def test_the_env_sees_discrete_actions_from_their_start():
    class Seeing(Echo):
        def step(self, action):
            return *super().step(action)[:4], {"action": action}

    env = make_env(lambda: Seeing(spaces.Discrete(3, start=5), spaces.Discrete(3, start=-1)))
    paths = sample(env, 100, MLPPolicy(env))
    assert {action for path in paths for action in path["env_infos"]["action"]} == {-1, 0, 1}


def test_actions_are_stored_as_drawn_and_clipped_for_the_env():
    env = make_env(lambda: Echo(spaces.Discrete(2), spaces.Box(-1, 1, (3,))))
    (path,) = sample(env, 5, GaussianMLPPolicy(env, init_std=5))
    assert abs(path["actions"]).max() > 1
    assert np.array_equal(path["env_infos"]["action"], path["actions"].clip(-1, 1))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"observation": np.float32([np.nan])}, "observation from env 0 at step 1 .*nan"),
        ({"reward": np.inf}, "reward from env 0 at step 1 .*inf"),
        ({"reward": None}, "reward from env 0 at step 1 .*not one number"),
        ({"observation": np.zeros(2)}, r"observation from env 0 at step 1 .*shape \(2,\)"),
    ],
)
@pytest.mark.parametrize("n_parallel", [1, 2])
def test_a_bad_value_is_named_with_its_env_and_step(fault, message, n_parallel):
    with pytest.raises(ValueError, match=message.replace("env 0", "env [01]")):
        sample(lambda: Scripted({2: fault}), 6, n_envs=2, n_parallel=n_parallel)


def test_an_env_of_the_old_gym_api_is_refused():
    class Old(Count):
        def step(self, action):
            return self.observe(), 0, False, {}

    with pytest.raises(ValueError, match="terminated, truncated"):
        sample(Old, 3)
