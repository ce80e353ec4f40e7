"""A task that needs a memory."""

from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv


class CartPoleWithoutVelocities(CartPoleEnv):
    """CartPole, of which only the cart's position and the pole's angle are seen."""

    def __init__(self):
        super().__init__()
        full = self.observation_space
        self.observation_space = spaces.Box(full.low[::2], full.high[::2])

    def reset(self, seed=None, options=None):
        obs, info = super().reset(seed=seed, options=options)
        return obs[::2].copy(), info

    def step(self, action):
        obs, *rest = super().step(action)
        return obs[::2].copy(), *rest
