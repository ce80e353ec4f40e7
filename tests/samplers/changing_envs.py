"""Envs that are changed from outside, or draw from odd places. Workers import no torch for them."""

import random

import numpy as np
from gymnasium import spaces

from tests.faults import Fragile
from tests.toy_envs import Count, Walk
from tests.toy_teams import Signals


class Sampled(Walk):
    """Draws from spaces that all its copies share, and from generators of its own."""

    observation_space = spaces.Box(-9, 9, (2,), np.float64)

    def __init__(self):
        super().__init__()
        self.goals = spaces.Dict(x=spaces.Box(-1, 1, (2,)))
        self.numpy, self.python = np.random.default_rng(1), random.Random(1)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.observation_space.sample() + self.goals.sample()["x"]
        self.x += self.numpy.random() + self.python.random()
        return self.x, {}

    def step(self, action):
        return super().step(action + self.action_space.sample())


class Scored(Fragile):
    """Its wind moves the walk, and its model only changes the reward."""

    model = np.zeros(1)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + self.model[0], *rest


class Wide(Count):
    def __init__(self):
        super().__init__(end=None)
        self.action_space = spaces.Discrete(500)
        self.handle = (number for number in ())  # it is replayed, since nothing can save this


class Levelled(Signals):
    level = 0

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, dict.fromkeys(rewards, self.level), *rest
