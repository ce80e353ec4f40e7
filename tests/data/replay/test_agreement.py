"""What a buffer computes or converts agrees with the env, or is refused."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformReward

import rlkit
from rlkit import EnvSpec, HindsightReplay, ReplayBuffer
from tests.data.replay.test_hindsight import filled
from tests.helpers import assert_same, sample, small_continuous, table
from tests.toy_envs import Count, Walk

PLANE = spaces.Box(-1, 1, (2,))


class Reach(gymnasium.Env):
    """A point has one fixed goal. Flat observations are the point and then the goal."""

    action_space, max_path_length = PLANE, 8
    observation_space = spaces.Dict(achieved_goal=PLANE, desired_goal=PLANE)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.uniform(-0.3, 0.3, 2), np.array([0.3, 0.3])
        return self.observe(), {}

    def observe(self):
        return {"achieved_goal": self.at, "desired_goal": self.goal}

    def step(self, action):
        self.at = np.clip(self.at + 0.2 * action, -1, 1)
        info = self.info(action)
        reward = float(self.compute_reward(self.at, self.goal, info))
        return self.observe(), reward, self.has_ended(), False, info

    def info(self, action):
        return {}

    def has_ended(self):
        return False

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > 0.15)


def distances(steps):
    return np.linalg.norm(
        steps["next_observations"][:, :2] - steps["next_observations"][:, 2:], axis=1
    )


def test_the_statistics_tell_relabelled_goals_apart():
    (algo := small_continuous(env=Reach, her=True, replay_capacity=500)).train()
    obs = torch.as_tensor(algo.replay.sample(500)["observations"])
    for network in algo.policy, *algo.critics:
        seen = network.obs_stats(obs)[:, 2:]
        assert len(seen.unique(dim=0)) == len(obs[:, 2:].unique(dim=0)) > 20
        assert 0.5 < seen.std() < 2


def test_the_statistics_have_each_stored_step_once_whoever_added_or_changed_it():
    class Shifting(rlkit.SAC):
        def process_paths(self, itr, paths):
            keys = "observations", "last_observation"
            return [path | {key: path[key] + 100 for key in keys} for path in paths]

    algo = small_continuous(Shifting, replay_capacity=500)
    algo.replay.add_paths(sample(Walk, 20))
    algo.train()
    (steps,) = algo.replay.steps_since(0)[1]
    for network in algo.policy, *algo.critics:
        assert network.obs_stats.count == len(algo.replay) > algo.total_env_steps
        np.testing.assert_allclose(network.obs_stats.mean, steps["observations"].mean(0), 1e-5)


PENALTIES = {
    "get": lambda info: 5 * bool(info.get("wall", {}).get("bumped")),
    "in": lambda info: 5 * ("wall" in info),  # for an array of dicts this is false, with no error
}


def bumpy(penalty, quiet_steps=0):
    class Bumpy(Reach):
        n_steps = 0

        def info(self, action):
            self.n_steps += 1
            return (
                {"wall": {"bumped": True}} if action[0] > 0.5 and self.n_steps > quiet_steps else {}
            )

        def compute_reward(self, achieved, desired, info):
            return super().compute_reward(achieved, desired, info) - penalty(info)

    return Bumpy


@pytest.mark.parametrize("quiet_steps", [0, 12])
@pytest.mark.parametrize("penalty", PENALTIES)
def test_an_info_is_there_only_in_the_steps_that_reported_it(penalty, quiet_steps):
    buffer = filled(env := bumpy(PENALTIES[penalty], quiet_steps))
    steps = buffer.sample(1000)
    is_late = steps["indices"] >= 3 * quiet_steps + 6 * bool(quiet_steps)
    bumped = (steps["actions"][:, 0] > 0.5) & is_late
    assert bumped.any()
    np.testing.assert_array_equal(steps["rewards"], -1 * (distances(steps) > 0.15) - 5 * bumped)
    buffer.save("buffer.npz")
    assert_same(HindsightReplay.load("buffer.npz", env).sample(99), buffer.sample(99))


def test_a_run_in_which_an_info_first_comes_late_resumes_exactly():
    class Late(bumpy(PENALTIES["in"])):
        is_on = False

        def info(self, action):
            return super().info(action) if self.is_on else {}

    def experiment(variant):
        algo = small_continuous(env=Late, her=True, replay_capacity=500, **variant)
        algo.train([lambda algo, itr, row: algo.sampler.set("is_on", True)])

    whole = rlkit.run_experiment(experiment, {"n_itr": 4}, seed=1, log_dir="whole")
    for n_itr in 2, 4:
        rlkit.run_experiment(experiment, {"n_itr": n_itr}, seed=1, log_dir="cut", resume=True)
    assert table("cut") == table(whole)


class ReadsText(Reach):
    def info(self, action):
        return {"ground": "ice"}

    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - (info.get("ground") == "ice")


class ReadsSuccess(Reach):
    def info(self, action):
        return {"is_success": np.linalg.norm(self.at - self.goal) < 0.15}

    def compute_reward(self, achieved, desired, info):
        return float(info["is_success"])


class NeverEnds(Reach):
    def compute_terminated(self, achieved, desired, info):
        return self.compute_reward(achieved, desired, info) == 0


class Dense(Reach):
    def has_ended(self):
        return np.linalg.norm(self.at - self.goal) < 0.15

    def compute_reward(self, achieved, desired, info):
        return -np.linalg.norm(achieved - desired, axis=-1)


class ReadsDistance(Reach):
    def info(self, action):
        return {"distance": np.linalg.norm(self.at - self.goal)}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (info["distance"] > 0.15)


class EndsBySuccess(Reach):
    info, has_ended = ReadsSuccess.info, Dense.has_ended

    def compute_terminated(self, achieved, desired, info):
        return info["is_success"]


class EndsByDistance(Reach):
    info, has_ended = ReadsDistance.info, Dense.has_ended

    def compute_terminated(self, achieved, desired, info):
        return info["distance"] < 0.15


class EndsUnannounced(Reach):
    has_ended = Dense.has_ended

    def compute_terminated(self, achieved, desired, info):
        return False


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: TransformReward(Reach(), lambda r: 2 * r), "gives -1 for a step that got -2"),
        (ReadsText, "gives -1 for a step that got -2.*only the numbers"),
        (ReadsSuccess, "read the success in the info"),
        (EndsBySuccess, "read the success in the info"),
        (ReadsDistance, "give the same for every goal"),
        (EndsByDistance, "terminate near their goals"),
        (EndsUnannounced, "terminate near their goals"),
        (NeverEnds, "compute_terminated ends an episode where the env went on"),
        (Dense, "terminate near their goals.*compute_terminated"),
    ],
)
def test_an_env_whose_steps_cannot_be_relabelled_rightly_is_refused(env, message):
    with pytest.raises(ValueError, match=message):
        filled(env, batch_size=60)


def test_a_file_that_is_loaded_with_an_env_of_other_rewards_opens_but_is_not_relabelled():
    filled(Dense, n_batches=2).save("buffer.npz")
    buffer = HindsightReplay.load("buffer.npz", Reach)
    assert len(buffer) == 18
    with pytest.raises(ValueError, match="wrong outcomes"):
        buffer.sample(50)


def test_shaped_rewards_are_refused_with_hindsight():
    algo = small_continuous(env=Reach, her=True)
    algo.shape_rewards = lambda itr, path: path["rewards"] + 0.1
    with pytest.raises(ValueError, match="shape_rewards"):
        algo.train()


class Falls(Dense):
    def has_ended(self):
        return self.at[0] < -0.3


class OnTheEdge(Reach):
    """It stays nearer to the goal's edge than float32 can tell."""

    def step(self, action):
        self.at = self.goal + np.array([0.15 + 1e-12 * np.sign(action[0], dtype=float), 0])
        return self.observe(), self.compute_reward(self.at, self.goal, {}), False, False, {}


class MovesTheGoal(Reach):
    def step(self, action):
        _, *rest = super().step(action)
        self.goal = self.np_random.uniform(-0.3, 0.3, 2)
        return self.observe(), *rest


class NeedsAGrasp(Reach):
    def info(self, action):
        return {"grasped": False, "dropped": False}

    def compute_reward(self, achieved, desired, info):
        holds = info["grasped"] and not info["dropped"]
        return super().compute_reward(achieved, desired, info) if holds else -1.0


class PaysByTheStep(Dense):
    def compute_reward(self, achieved, desired, info):
        return -1.0

    def compute_terminated(self, achieved, desired, info):
        return np.linalg.norm(achieved - desired, axis=-1) < 0.15


@pytest.mark.parametrize("env", [Falls, OnTheEdge, MovesTheGoal, NeedsAGrasp, PaysByTheStep])
def test_an_unusual_env_that_keeps_to_the_convention_is_accepted(env):
    assert len(filled(env, batch_size=60, capacity=5000)) == 1200


def path_with(observations=None, **entries):
    observations = np.zeros((4, 1)) if observations is None else np.asarray(observations)
    n = len(observations) - 1
    steps = {"actions": np.zeros((n, 1)), "rewards": np.ones(n), "terminals": np.zeros(n, bool)}
    return (
        {"observations": observations[:-1], "last_observation": observations[-1]} | steps | entries
    )


def stored(buffer):
    (steps,) = buffer.steps_since(0)[1]
    return steps


def buffer_for(observations=None, actions=None, **settings):
    line = spaces.Box(-9, 9, (1,))
    return ReplayBuffer(EnvSpec(observations or line, actions or line), 50, **settings)


@pytest.mark.parametrize(
    ("space", "given", "flat"),
    [
        (spaces.Discrete(2), [0, 1, 1], [[1, 0], [0, 1], [0, 1]]),
        (spaces.Discrete(2, start=5), [[6], [5], [6]], [[0, 1], [1, 0], [0, 1]]),
        (spaces.Discrete(2), np.eye(2, dtype=int)[[1, 1, 0]], [[0, 1], [0, 1], [1, 0]]),
        (spaces.MultiDiscrete([2, 2]), [[0, 1]] * 3, [[1, 0, 0, 1]] * 3),
        (spaces.Box(-9, 9, (1,)), [1, 2, 3], [[1], [2], [3]]),
        (spaces.Box(-9, 9, (2, 1)), np.ones((3, 2, 1)), [[1, 1]] * 3),
        (spaces.Dict(a=spaces.Discrete(2)), [{"a": 1}] * 3, [[0, 1]] * 3),
    ],
)
def test_actions_in_the_envs_own_form_are_made_flat(space, given, flat):
    (buffer := buffer_for(actions=space)).add_paths([path_with(actions=given)])
    assert_same(stored(buffer)["actions"], np.float32(flat))


@pytest.mark.parametrize(
    "given", [[0, 1, 2], [0, 0.5, 1], np.zeros((3, 2)), np.zeros((3, 3)), [[2, -1]] * 3]
)
def test_actions_that_are_neither_are_refused(given):
    with pytest.raises(ValueError, match="actions"):
        buffer_for(actions=spaces.Discrete(2)).add_paths([path_with(actions=given)])


def test_a_merge_and_a_loaded_buffer_refuse_such_actions_too():
    discrete, real = buffer_for(actions=spaces.Discrete(2)), buffer_for(actions=PLANE)
    real.add_paths([path_with(actions=np.full((3, 2), 0.5))])
    with pytest.raises(ValueError, match="one-hot"):
        discrete.merge(real)
    discrete.save("buffer.npz")
    with pytest.raises(ValueError, match="flat actions"):
        ReplayBuffer.load("buffer.npz").add_paths([path_with(actions=[0, 1, 1])])


@pytest.mark.parametrize("pixel", [0.5, -1, 256])
def test_pixels_that_a_byte_cannot_hold_are_refused(pixel):
    buffer = buffer_for(spaces.Box(0, 255, (2, 2), np.uint8))
    buffer.add_paths([path_with(np.full((4, 4), 255.0))])
    with pytest.raises(ValueError, match="whole numbers from 0 to 255"):
        buffer.add_paths([path_with(np.full((4, 4), pixel))])
    assert len(buffer) == 3


def test_a_column_widens_for_larger_whole_numbers():
    buffer = buffer_for()
    buffer.add_paths([path_with(count=np.int8([1, 2, 3]))])
    buffer.add_paths([path_with(count=np.array([1000, 2, 3]))])
    assert stored(buffer)["count"].tolist() == [1, 2, 3, 1000, 2, 3]


@pytest.mark.parametrize("stacks", [[[0, 1], [1, 2], [2, 3]], [[1, 1], [2, 3], [4, 5]]])
def test_stacks_that_single_frames_would_not_give_back_are_refused(stacks):
    with pytest.raises(ValueError, match="stores each frame once"):
        buffer_for(frame_stack=2).add_paths([path_with(stacks)])


def test_a_wrapper_that_skips_stacks_keeps_them_whole():
    class Twice(gymnasium.RewardWrapper):
        def step(self, action):
            result = self.env.step(action)
            return result if result[2] or result[3] else self.env.step(action)

    algo = small_continuous(env=lambda: Twice(FrameStackObservation(Count(), 2)))
    algo.train()
    assert algo.replay.frame_stack == 1


@pytest.mark.parametrize("copy_first", [False, True])
def test_a_path_is_never_joined_to_a_copy_of_the_one_before_it(copy_first):
    def batch(first):
        path = path_with(np.arange(first, first + 3.0)[:, None], timesteps=[first, first + 1])
        return [path, path | {"rewards": np.full(2, 100)}][:: -1 if copy_first else 1]

    buffer = buffer_for(n_step=2, discount=1)
    for first in 0, 2, 4:
        buffer.add_paths(batch(first))
    assert set(stored(buffer)["rewards"]) == {1, 2, 100, 200}
