"""Cheap envs with images and with goals, which need nothing that a peer's environment lacks."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Catch(gymnasium.Env):
    """Move a paddle under a falling ball, in a square picture with its channels first."""

    def __init__(self, side):
        self.observation_space = spaces.Box(0, 255, (3, side, side), np.uint8)
        self.action_space, self.side = spaces.Discrete(3), side

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.depth, self.ball, self.paddle = 0, *self.np_random.integers(self.side, size=2).tolist()
        return self._picture(), {}

    def step(self, action):
        self.depth += 1
        self.paddle = min(max(self.paddle + int(action) - 1, 0), self.side - 1)
        has_landed = self.depth == self.side - 1
        reward = float(has_landed and abs(self.ball - self.paddle) <= self.side // 8)
        return self._picture(), reward, has_landed, False, {}

    def _picture(self):
        picture = np.full(self.observation_space.shape, 40, np.uint8)
        picture[0, self.depth, self.ball] = picture[1, -1, self.paddle] = 255
        return picture


class Reach(gymnasium.Env):
    """Move a point to a goal, with the sparse reward and the interface of the Fetch tasks."""

    def __init__(self):
        keys = "achieved_goal", "desired_goal", "observation"
        self.observation_space = spaces.Dict({key: spaces.Box(-1, 1, (3,)) for key in keys})
        self.action_space = spaces.Box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.goal = self.np_random.uniform(-1, 1, (2, 3)).astype(np.float32)
        return self._observation(), {}

    def step(self, action):
        self.point = (self.point + 0.1 * action).clip(-1, 1).astype(np.float32)
        reward = float(self.compute_reward(self.point, self.goal))
        return self._observation(), reward, False, False, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info=None):
        return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.1).astype(np.float32)

    def _observation(self):
        return {"achieved_goal": self.point, "desired_goal": self.goal, "observation": self.point}


gymnasium.register("Catch64-v0", Catch, kwargs={"side": 64})
gymnasium.register("Catch12-v0", Catch, kwargs={"side": 12})
gymnasium.register("Reach-v0", Reach, max_episode_steps=50)
