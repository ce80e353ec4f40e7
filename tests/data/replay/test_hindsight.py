"""Flat observations of `Line` are (achieved goal, desired goal, observation), and the last digit
of a position is the number of steps taken."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from rlkit import (
    DQN,
    HindsightReplay,
    MLPQPolicy,
    RandomPolicy,
    VectorizedSampler,
    evaluate,
    make_env,
    make_vec_env,
)
from tests.helpers import assert_same
from tests.toy_envs import Walk
from tests.toy_goals import BitFlipping, Line


def filled(env=Line, n_batches=20, batch_size=9, capacity=1000, **arguments):
    """From three envs whose episodes cross batches."""
    env = make_env(env)
    buffer = HindsightReplay(env, capacity, **arguments)
    with VectorizedSampler(env, RandomPolicy(env), batch_size, n_envs=3, whole_paths=False) as s:
        for _ in range(n_batches):
            buffer.add_paths(s.obtain_samples())
            buffer.sample(1)
    return buffer


def relabelled(buffer, size=2000):
    steps = buffer.sample(size)
    return {key: column[steps["observations"][:, 1] != -1] for key, column in steps.items()}


@pytest.mark.parametrize("capacity", [1000, 31])
def test_a_goal_is_achieved_later_in_the_same_episode_and_sets_the_reward(capacity):
    steps = relabelled(filled(capacity=capacity))
    (x, goal, _), (next_x, next_goal, _) = steps["observations"].T, steps["next_observations"].T
    assert (next_x == x + 1).all() and (goal == next_goal).all()
    assert (goal >= next_x).all() and (goal // 10 == x // 10).all() and (goal % 10 <= 7).all()
    np.testing.assert_array_equal(steps["rewards"], 10 * (goal == next_x) - next_x % 10 / 8)
    assert not steps["terminals"].any() and (goal - x).max() > 3


def test_four_in_five_steps_get_a_goal_that_is_uniform_over_the_rest_of_their_episode():
    buffer = filled(n_batches=7)
    assert len(buffer) == 63
    steps = relabelled(buffer, 20_000)
    assert len(steps["rewards"]) == pytest.approx(16_000, abs=200)
    x, goal, _ = steps["observations"].T % 10
    shares = np.bincount(goal[x == 2].astype(int)) / (x == 2).sum()
    np.testing.assert_allclose(shares, [0, 0, 0, 0.2, 0.2, 0.2, 0.2, 0.2], atol=0.03)


class EndsAtGoal(Line):
    """Its rule for endings takes one step at a time, and its episodes end in a fall."""

    def step(self, action):
        obs, reward, _, _, info = super().step(action)
        return obs, reward, self.x % 10 == 5, False, info

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)


def test_an_n_step_sum_stops_at_the_new_goal_and_a_fall_stays_an_ending():
    steps = relabelled(filled(EndsAtGoal, n_batches=5, n_step=3, discount=0.5))
    x, goal, _ = steps["observations"].T % 10
    expected = []
    for start, stop in zip(x, np.minimum(x + 3, goal), strict=True):
        visited = np.arange(start + 1, stop + 1)
        expected.append(
            (0.5 ** (visited - start - 1) * (10 * (visited == stop) - visited / 8)).sum()
        )
    reached = goal <= x + 3
    expected = np.array(expected) - ~reached * 0.25 * 10
    np.testing.assert_allclose(steps["rewards"], expected, rtol=1e-6)
    np.testing.assert_array_equal(steps["next_observations"][:, 0] % 10, np.minimum(x + 3, goal))
    np.testing.assert_array_equal(steps["terminals"], reached)
    np.testing.assert_array_equal(steps["discounts"], ~reached * 0.125)

    class NeverEnds(EndsAtGoal):
        def compute_terminated(self, achieved_goal, desired_goal, info):
            return False

    steps = relabelled(filled(NeverEnds))
    np.testing.assert_array_equal(steps["terminals"], steps["next_observations"][:, 0] % 10 == 5)


def test_without_compute_terminated_a_goal_ends_the_episode_once_a_real_one_has():
    steps = filled(lambda: BitFlipping(3), n_batches=30).sample(500)
    achieved, goal, _ = np.split(steps["next_observations"], 3, 1)
    reached = (achieved == goal).all(1)
    np.testing.assert_array_equal(steps["terminals"], reached)
    np.testing.assert_array_equal(steps["rewards"], reached - 1.0)
    assert 0.2 < reached.mean() < 0.8


def test_an_episode_that_goes_on_at_its_goal_disproves_that_goals_end_episodes():
    class Falls(BitFlipping):
        def step(self, action):
            obs, reward, _, _, info = super().step(action)
            return obs, reward, self.np_random.random() < 0.3, False, info

    steps = filled(lambda: Falls(2), n_batches=40).sample(2000)
    assert steps["terminals"].mean() == pytest.approx(0.3, abs=0.07)


@pytest.mark.parametrize("takes_batches", [False, True])
def test_a_reward_may_be_written_for_batches_alone_or_for_one_step_alone(takes_batches):
    class Strict(BitFlipping):
        def step(self, action):
            return BitFlipping.step(self.plain, action)

        def reset(self, **keywords):
            self.plain = BitFlipping(3)
            return self.plain.reset(**keywords)

        def compute_reward(self, achieved_goal, desired_goal, info):
            assert achieved_goal.ndim == 1 + takes_batches
            return super().compute_reward(achieved_goal, desired_goal, info)

    steps = filled(lambda: Strict(3)).sample(100)
    achieved, goal, _ = np.split(steps["next_observations"], 3, 1)
    np.testing.assert_array_equal(steps["rewards"], (achieved == goal).all(1) - 1.0)


def test_a_restored_buffer_draws_the_same_samples_after_it_has_wrapped_around():
    env = make_env(lambda: BitFlipping(3))
    buffer = filled(env, capacity=50, priority_exponent=0.5)
    buffer.save("replay.npz")
    restored = HindsightReplay(env, 50, priority_exponent=0.5)
    restored.load_state_dict(buffer.state_dict())
    expected = buffer.sample(100)
    assert_same(restored.sample(100), expected)
    assert_same(HindsightReplay.load("replay.npz", env).sample(100), expected)


def test_a_vector_env_lends_the_methods_of_its_rows():
    env = make_vec_env(lambda num_envs: SyncVectorEnv([Line] * num_envs))
    assert relabelled(filled(env))["rewards"].max() > 9


def test_an_env_that_is_no_goal_env_is_told_what_it_lacks():
    with pytest.raises(ValueError, match=r"Walk lacks .*'achieved_goal'.*and compute_reward"):
        HindsightReplay(Walk, 10)

    class Goalless(Line):
        observation_space = spaces.Dict(achieved_goal=spaces.Discrete(2))

    with pytest.raises(ValueError, match=r"Goalless lacks the observation 'desired_goal'$"):
        HindsightReplay(Goalless, 10)


def test_dqn_flips_bits_with_hindsight():
    env = make_env(lambda: BitFlipping(7))
    policy = MLPQPolicy(env, (128,))
    sizes = {"n_timesteps": 4000, "batch_size": 20, "warmup_steps": 200, "target_interval": 50}
    DQN(env, policy, her=True, learning_rate=3e-3, discount=0.8, **sizes).train()
    assert (evaluate(policy, env, 100)["returns"] > -7).mean() > 0.9
