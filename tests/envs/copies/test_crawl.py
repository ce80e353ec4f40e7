"""An env and its wrappers are saved without their help, and what is saved stays small."""

import enum
import pickle
import random
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformReward

from rlkit import RandomPolicy, VectorizedSampler, make_env, make_vec_env
from tests.helpers import assert_same
from tests.toy_envs import Growing, Walk

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Bonus(gymnasium.Wrapper):
    """Its bonus depends on counters of several kinds, which last across episodes."""

    def __init__(self, env):
        super().__init__(env)
        self.episodes, self.visits, self.recent = 0, {}, np.zeros(3)

    def reset(self, **keywords):
        self.episodes += 1
        return super().reset(**keywords)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        cell = round(float(observation[0]), 1)
        self.visits[cell] = self.visits.get(cell, 0) + 1
        self.recent[self.episodes % 3] += 1
        return observation, reward + self.episodes + self.recent[0] / self.visits[cell], *rest


def with_a_closure(env):
    rewards = []
    return TransformReward(env, lambda reward: rewards.append(reward) or sum(rewards[-3:]))


class Careless(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + np.random.normal() + random.random() + torch.rand(()).item()


class LateSimulator(Walk):
    """Its first reset makes something that cannot be saved, and notes that it has."""

    is_ready = False

    def reset(self, **keywords):
        if not self.is_ready:
            self.is_ready, self.lock = True, threading.Lock()
        with self.lock:
            return super().reset(**keywords)


POSITIONS = {}


class Remote(Walk):
    """Its state is kept outside it, as that of a simulator with a global interface is."""

    def reset(self, **keywords):
        POSITIONS[id(self)] = 0
        return super().reset(**keywords)

    def step(self, action):
        POSITIONS[id(self)] += 1
        observation, _, *rest = super().step(action)
        return observation, POSITIONS[id(self)], *rest


class Moody(Walk):
    """It goes by the identity of a local class's members, and of the parts of a table."""

    def __init__(self):
        super().__init__()

        class Mood(enum.Enum):
            CALM, WILD = 1, 2

        self.moods, self.levels = list(Mood), [{"visits": [0]} for _ in range(70)]

    def reset(self, **keywords):
        result = super().reset(**keywords)
        self.mood = self.moods[self.np_random.integers(2)]
        self.visits = self.levels[self.np_random.integers(2)]["visits"]
        self.seen = None
        return result

    def step(self, action):
        observation, _, *rest = super().step(action)
        self.visits[0] += self.seen is not None
        self.seen = observation
        return observation, (self.mood is self.moods[0]) + 2 * self.levels[0]["visits"][0], *rest


class Picking(Walk):
    def reset(self, **keywords):
        self.free = set(range(40))
        self.free -= set(range(1, 36))
        return super().reset(**keywords)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, list(self.free)[1], *rest


def mujoco_env():
    pytest.importorskip("mujoco")
    return gymnasium.make("InvertedPendulum-v5")


def rows(num_envs):
    return gymnasium.vector.SyncVectorEnv([lambda: Careless(Bonus(Walk()))] * num_envs)


ENVS = {
    "a counter": lambda: make_env(Growing),
    "a wrapper": lambda: make_env(lambda: Bonus(Walk())),
    "a closure": lambda: make_env(lambda: with_a_closure(Walk())),
    "global generators": lambda: make_env(lambda: Careless(Walk())),
    "a late simulator": lambda: make_env(lambda: Bonus(LateSimulator())),
    "identities": lambda: make_env(Moody),
    "the order of a set": lambda: make_env(Picking),
    "outside state": lambda: make_env(Remote),
    "mujoco": lambda: make_env(lambda: Careless(Bonus(mujoco_env()))),
    "a vector env": lambda: make_vec_env(rows, n_shards=2),
}


def sampler_of(env, whole_paths=False, n_parallel=1, batch_size=6):
    return VectorizedSampler(
        env, RandomPolicy(env), batch_size, 11, 2, whole_paths, n_parallel, seed=1
    )


def batch(sampler):
    paths = sampler.obtain_samples(log=False)
    return [[path[key] for key in ("observations", "rewards", "timesteps")] for path in paths]


@pytest.mark.parametrize("whole_paths", [False, True])
@pytest.mark.parametrize("name", ENVS)
def test_a_restored_sampler_goes_on_exactly_from_any_batch(name, whole_paths):
    env = ENVS[name]()
    with sampler_of(env, whole_paths) as original:
        state = original.state_dict()
        for _ in range(9):
            with sampler_of(env, whole_paths) as restored:
                restored.load_state_dict(pickle.loads(pickle.dumps(state)))
                assert_same(batch(restored), batch(original))
                state = restored.state_dict()


@pytest.mark.parametrize("name", ["global generators", "a vector env"])
def test_draws_from_the_global_generators_do_not_depend_on_the_workers(name):
    env, before = ENVS[name](), np.random.get_state()[1].copy()
    with sampler_of(env) as one, sampler_of(env, n_parallel=2) as two:
        batches = [(batch(one), batch(two)) for _ in range(3)]
    for found, expected in batches:
        assert_same(found, expected)
    assert np.array_equal(np.random.get_state()[1], before)


class Market(Walk):
    def __init__(self):
        super().__init__(stop_chance=0)
        self.prices = np.random.default_rng(0).random(10**6)[:950_000]
        self.table = [[day, 0.5] for day in range(10**4)]

    def step(self, action):
        self.window = self.prices[7:900_000]
        self.glimpse = np.zeros(10**5)[:3]
        return super().step(action)


def test_what_an_env_only_reads_is_not_stored():
    with sampler_of(make_env(Market)) as sampler:
        batch(sampler)
        assert len(pickle.dumps(sampler.state_dict())) < 10_000


def assert_second_batch_is_restored(env):
    with sampler_of(env) as original, sampler_of(env) as restored:
        batch(original)
        restored.load_state_dict(original.state_dict())
        assert_same(batch(restored), batch(original))


def test_a_resume_says_so_if_the_env_draws_from_a_space_that_its_copies_share():
    class Aiming(Walk):
        goals = gymnasium.spaces.Box(-1, 1, (2,), seed=0)

        def step(self, action):
            observation, *rest = super().step(action)
            return observation + self.goals.sample(), *rest

    env = make_env(Aiming, stop_chance=0)
    with sampler_of(env) as original, sampler_of(env) as restored:
        batch(original)
        restored.load_state_dict(original.state_dict())
        with pytest.warns(UserWarning, match="did not replay"):
            batch(restored)


def test_small_views_of_a_large_array_that_a_reset_makes_stay_views():
    class Viewing(Walk):
        def reset(self, **keywords):
            self.first = (block := np.zeros(10**4))[:2]
            self.second, self.block = block[1:3], block
            return super().reset(**keywords)

        def step(self, action):
            self.first += 1
            observation, _, *rest = super().step(action)
            return observation, self.second[0] + self.block[0], *rest

    assert_second_batch_is_restored(make_env(Viewing))


def test_a_change_within_a_large_array_or_table_is_stored():
    class Trading(Market):
        def step(self, action):
            self.prices[-1] += 1
            self.table[-1][1] += 1
            observation, _, *rest = super().step(action)
            return observation, self.prices[-1] + self.table[-1][1], *rest

    assert_second_batch_is_restored(make_env(Trading))


def test_a_simulator_is_replayed_and_an_env_that_is_seen_whole_is_not():
    pytest.importorskip("mujoco")
    sizes = {}
    for name, env in ("whole", "Pendulum-v1"), ("simulator", "HalfCheetah-v5"):
        env = make_env(env)
        with VectorizedSampler(env, RandomPolicy(env), 60, None, 1, False, seed=1) as sampler:
            sizes[name] = [
                batch(sampler) and len(pickle.dumps(sampler.state_dict())) for _ in range(3)
            ]
    assert np.ptp(sizes["whole"]) < 20
    assert 1000 < sizes["simulator"][1] - sizes["simulator"][0] < sizes["simulator"][2] < 10_000
