"""Seeds, calls and saved state of vector envs, the real ones among them."""

import mmap
import pickle
import threading
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from rlkit import GaussianMLPPolicy, RandomPolicy, VectorizedSampler, make_vec_env
from tests.envs.adapters.test_vector_paths import check_against_list, every_mode
from tests.helpers import assert_same, sample
from tests.toy_envs import Walk
from tests.toy_vectors import (
    NEXT_STEP,
    SAME_STEP,
    Clock,
    Drift,
    Locked,
    Pool,
    Saving,
    sync,
    vector_of,
)


def sampler_of(env, whole_paths=False, **arguments):
    arguments = {"n_envs": 4, "seed": 1} | arguments
    return VectorizedSampler(env, RandomPolicy(env), 12, whole_paths=whole_paths, **arguments)


def batches(sampler, n=3):
    return [sampler.obtain_samples(log=False) for _ in range(n)]


def check_resume(env, between=lambda sampler: None, **arguments):
    """From after each of several batches, so that some rows are between two episodes."""
    with sampler_of(env, **arguments) as sampler:
        states, expected = [], []
        for _ in range(5):
            expected += batches(sampler, 1)
            between(sampler)
            states.append(sampler.state_dict())
    for start, state in enumerate(states[:-1], 1):
        with sampler_of(env, **arguments) as sampler:
            sampler.load_state_dict(state)
            for batch in expected[start : start + 2]:
                assert_same(batches(sampler, 1), [batch])
                between(sampler)


def blow(sampler):
    sampler.set("wind", 0.3)
    sampler.set("wind", 0.1)
    sampler.call("add_wind", 0.5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("source", "whole_paths"),
    [(Drift, False), (Saving, False), (Locked, True), (Pool, True)]
    + [(partial(sync, single=Walk, mode=mode), False) for mode in gymnasium.vector.AutoresetMode],
)
def test_a_sampler_goes_on_exactly_from_its_state(source, whole_paths):
    check_resume(make_vec_env(source, 2), blow, whole_paths=whole_paths, max_path_length=7)


def test_a_wrapper_without_state_dict_works_after_a_resume():
    env = make_vec_env(lambda n: RecordEpisodeStatistics(Saving(n)))
    with sampler_of(env) as sampler, sampler_of(env) as other:
        batches(sampler, 1)
        other.load_state_dict(sampler.state_dict())
        assert_same(*([path["rewards"] for path in batches(s)[-1]] for s in (sampler, other)))


class Viewed(Drift):
    """As in many simulators, `position` and `speed` are views of the array that it steps."""

    single_observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, num_envs, zeros=np.zeros):
        super().__init__(num_envs)
        self.state = zeros((3, num_envs)).T
        self.body = SimpleNamespace(position=self.state[:, 1], speed=self.state[:, 2])

    def reset(self, **keywords):
        self.state[:] = 0
        return self.state[:, 1:], super().reset(**keywords)[1]

    def step(self, actions):
        x, *outcome = super().step(np.asarray(actions))
        for row in range(self.num_envs):
            self.body.speed[row] = x[row, 0]
        self.body.position += self.body.speed
        return self.state[:, 1:], *outcome


class Delegating(Drift):
    """It holds a bound method of itself."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.observe = self.with_clock

    def with_clock(self):
        return self.x + self.t[:, None]

    def step(self, actions):
        outcome = super().step(actions)[1:]
        return self.observe(), *outcome


class Counting(VectorWrapper):
    """It has a state of its own and no `state_dict`, and holds a part of the env."""

    def __init__(self, env):
        super().__init__(env)
        self.n_steps, self.handle = 0, env.handle

    def step(self, actions):
        self.n_steps += 1
        obs, *outcome = self.env.step(actions)
        return obs + self.n_steps, *outcome


class SavedCounting(Counting):
    def state_dict(self):
        return {"n_steps": self.n_steps}

    def load_state_dict(self, state):
        vars(self).update(state)


class Reopening(Locked):
    """Its pickle leaves the handle out."""

    def __getstate__(self):
        return [pair for pair in vars(self).items() if pair[0] != "handle"]

    def __setstate__(self, pairs):
        vars(self).update(pairs, handle=threading.Lock())


class Slotted(Drift):
    __slots__ = ("x",)


class Easy(Drift, EzPickle):
    def __init__(self, num_envs):
        Drift.__init__(self, num_envs)
        EzPickle.__init__(self, num_envs)


class OnlySaving(Drift):
    def state_dict(self):
        return {}


class Compiled(Drift, mmap.mmap):
    """Like EnvPool's envs, it inherits from a compiled class, whose state is in no attribute."""

    def __new__(cls, num_envs):
        return mmap.mmap.__new__(cls, -1, 8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("source", "whole_paths"),
    [
        *((source, False) for source in (Reopening, Slotted, Easy, OnlySaving)),
        (Viewed, False),
        (Viewed, True),
        (partial(Viewed, zeros=torch.zeros), False),
        (Delegating, False),
        (lambda n: Counting(Saving(n)), False),
        (lambda n: SavedCounting(Locked(n)), True),
    ],
)
def test_views_references_and_wrappers_are_as_they_were_after_each_resume(source, whole_paths):
    env, state = make_vec_env(source), None
    with sampler_of(env, whole_paths) as sampler:
        expected = batches(sampler, 3)
    for batch in expected:
        with sampler_of(env, whole_paths) as sampler:
            if state:
                sampler.load_state_dict(state)
            assert_same(batches(sampler, 1), [batch])
            state = pickle.loads(pickle.dumps(sampler.state_dict()))


def test_a_function_may_keep_its_time_limit_to_itself():
    env = make_vec_env(lambda n, max_episode_steps: Drift(n), max_episode_steps=3)
    assert len(sample(env, 12, n_envs=2)) >= 2


def test_the_time_limit_of_unregistered_envs_in_processes_is_found():
    def limited():
        return gymnasium.wrappers.TimeLimit(Clock(), 4)

    assert make_vec_env(lambda n: AsyncVectorEnv([limited] * n)).spec.max_path_length == 4


@pytest.mark.parametrize("source", [Locked, Pool, Compiled])
def test_episodes_that_cannot_be_saved_begin_again_with_a_warning(source):
    with sampler_of(make_vec_env(source)) as sampler:
        batches(sampler, 1)
        sampler.load_state_dict(sampler.state_dict())
        with pytest.warns(UserWarning, match="state cannot be saved, so it begins new episodes"):
            assert {path["timesteps"][0] for path in batches(sampler, 1)[0]} == {0}


def test_a_state_of_other_shards_is_refused():
    with sampler_of(make_vec_env(Drift, 2)) as sampler, pytest.raises(ValueError, match="was 2"):
        sampler_of(make_vec_env(Drift)).load_state_dict(sampler.state_dict())


@pytest.mark.parametrize("source", [Drift, Pool, "CartPole-v1"])
def test_every_seed_shard_and_batch_has_starts_of_its_own(source):
    starts = []
    for seed in 1, 2:
        with sampler_of(make_vec_env(source, 2), True, seed=seed) as sampler:
            starts += [path["observations"][0, 0] for batch in batches(sampler) for path in batch]
    assert len(set(starts)) == len(starts)


@pytest.mark.parametrize("source", [Drift, Pool])
def test_call_and_set_reach_a_vector_env_and_give_a_result_for_each_row(source):
    with sampler_of(make_vec_env(source, 2), True) as sampler:
        sampler.set("wind", 1.0)
        sampler.set("wind", 50.0)
        first, second, third, fourth = winds = sampler.call("add_wind", 1.0)
        assert 50 < first == second != third == fourth < 51
        assert all(path["last_observation"] > 40 for path in batches(sampler)[-1])
        assert sampler.call("wind") == winds


def in_processes(num_envs, mode=NEXT_STEP):
    return AsyncVectorEnv([Clock] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize("source", [sync, in_processes])
def test_call_and_set_reach_the_envs_that_gymnasium_holds(source):
    def pays():
        with sampler_of(make_vec_env(source), True) as sampler:
            sampler.set("pay", 5.0)
            pays = sampler.call("raise_pay")
            assert all(p["rewards"][0] == pays[p["env_index"]] for p in batches(sampler)[0])
        return pays

    assert (first := pays()) == pays() and len(set(first)) == 4 and min(first) > 5


@every_mode
def test_gymnasiums_async_env_gives_the_paths_of_a_list(mode):
    vector, policy = make_vec_env(in_processes, mode=mode), GaussianMLPPolicy(Clock, (4,))
    assert vector.spec.max_path_length == 6
    check_against_list(vector, Clock, policy, max_path_length=4)


def test_an_instance_is_stepped_itself_and_left_open():
    env = sync(3)
    with VectorizedSampler(env, RandomPolicy(env), 12, seed=1, n_parallel=2) as sampler:
        paths = sampler.obtain_samples()
    assert not env.closed and max(env.get_attr("t")) > 0
    assert_same(paths, sample(vector_of(), 12, n_envs=3, seed=1))


@pytest.mark.parametrize("limit", [None, 12])
def test_each_step_of_the_native_cartpole_is_one_of_the_single_env(limit):
    single, env = gymnasium.make("CartPole-v1").unwrapped, make_vec_env("CartPole-v1")
    paths = sample(env, 300, n_envs=4, max_path_length=limit)
    for path in paths:
        seen = np.vstack([path["observations"], path["last_observation"]])
        assert abs(seen[0]).max() <= 0.05 and path["rewards"].all()
        for step, action in enumerate(path["actions"].argmax(1).tolist()):
            single.state, single.steps_beyond_terminated = seen[step].astype(float), None
            obs, _, terminated, *_ = single.step(action)
            np.testing.assert_allclose(obs, seen[step + 1], atol=1e-5)
            assert terminated == path["terminals"][step]
        assert path["truncated"] == (len(path["rewards"]) == limit and not terminated)
    assert any(path["truncated"] for path in paths) == bool(limit)


@pytest.mark.filterwarnings("error")
def test_the_native_cartpole_goes_on_exactly_from_its_state():
    check_resume(make_vec_env("CartPole-v1", 2), max_path_length=5)


@pytest.mark.parametrize(("mode", "limit"), [(NEXT_STEP, None), (SAME_STEP, None), (NEXT_STEP, 9)])
def test_ales_vector_env_gives_whole_episodes_of_stacked_frames(mode, limit):
    env = make_vec_env("ALE/Breakout-v5", autoreset_mode=mode, max_num_frames_per_episode=60)
    assert env.spec.max_path_length == 15
    with VectorizedSampler(env, RandomPolicy(env), 1, limit, n_envs=2, seed=1) as sampler:
        paths = sampler.obtain_samples(n_paths=4)
    for path in paths:
        stacks = np.vstack([path["observations"], path["last_observation"]]).reshape(-1, 4, 84 * 84)
        assert stacks.dtype == np.uint8 and path["truncated"]
        assert not stacks[0, 0].any() and np.array_equal(stacks[1:, :-1], stacks[:-1, 1:])
        assert len(path["rewards"]) == (limit or 15)
