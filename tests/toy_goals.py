"""Goal envs in gymnasium-robotics' convention."""

import gymnasium
import numpy as np
from gymnasium import spaces


def goal_space(part):
    return spaces.Dict(achieved_goal=part, desired_goal=part, observation=part)


class BitFlipping(gymnasium.Env):
    """Andrychowicz et al.'s task: flip one bit at a time, from a random row to a random goal.

    Each step that misses the goal costs 1, and an episode has at most as many steps as bits.
    """

    def __init__(self, n_bits=10):
        self.n_bits = self.max_path_length = n_bits
        self.observation_space = goal_space(spaces.MultiBinary(n_bits))
        self.action_space = spaces.Discrete(n_bits)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = self.goal = self.np_random.integers(2, size=self.n_bits, dtype=np.int8)
        while (self.bits == self.goal).all():
            self.bits = self.np_random.integers(2, size=self.n_bits, dtype=np.int8)
        return self.observe(), {}

    def observe(self):
        return {"observation": self.bits, "achieved_goal": self.bits, "desired_goal": self.goal}

    def step(self, action):
        self.bits = self.bits ^ (np.arange(self.n_bits) == action)
        reward = float(self.compute_reward(self.bits, self.goal, {}))
        return self.observe(), reward, reward == 0, False, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (achieved_goal != desired_goal).any(-1)


class Line(gymnasium.Env):
    """Moves one unit with each step, from a start that no other episode has, and never reaches
    its own goal. A step's info has its cost, which the reward reads."""

    observation_space = goal_space(spaces.Box(-np.inf, np.inf, (1,)))
    action_space = spaces.Box(-1, 1, (1,))
    max_path_length = 7

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = 10.0 * self.np_random.integers(1, 10**5)
        return self.observe(), {}

    def observe(self):
        x, goal = np.float32([self.x]), np.float32([-1])
        return {"observation": x, "achieved_goal": x, "desired_goal": goal}

    def step(self, action):
        self.x += 1
        obs, info = self.observe(), {"cost": {"fuel": self.x % 10 / 8}}
        reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info)
        return obs, float(reward), False, False, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        fuel = info["cost"]["fuel"] if isinstance(info, dict) else [i["cost"]["fuel"] for i in info]
        return 10.0 * (achieved_goal == desired_goal).all(-1) - fuel
