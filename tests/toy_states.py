"""Envs that know more than a policy is shown. No torch here."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.toy_envs import Count, Walk
from tests.toy_teams import Shifts


class CountWithState(Count):
    """Its state after step t is [10 t, -t], always in the same array."""

    buffer = np.zeros(2)

    def state(self):
        self.buffer[:] = 10 * self.t, -self.t
        return self.buffer


class WalkWithState(Walk):
    def state(self):
        return np.append(self.x, self.wind)


class ShiftsWithState(Shifts):
    def state(self):
        return np.float32([100 + self.t])


class Secret(gymnasium.Env):
    """Pays a number that only the entry `secret` and the state tell. Action t % 3 is barred."""

    observation_space = spaces.Dict(
        [
            ("seen", spaces.Box(-1, 1, (2,))),
            ("secret", spaces.Box(-1, 1, (1,))),
            ("arm", spaces.Dict(angle=spaces.Box(-1, 1, (1,)), grip=spaces.Discrete(2))),
            ("action_mask", spaces.MultiBinary(3)),
        ]
    )
    action_space = spaces.Discrete(3)
    max_path_length = 4

    def observe(self):
        *seen, self.secret, angle = self.np_random.uniform(-1, 1, 4)
        arm, mask = {"angle": [angle], "grip": self.t % 2}, np.arange(3) != self.t % 3
        return {"seen": seen, "secret": [self.secret], "arm": arm, "action_mask": mask}

    def state(self):
        return np.float32([self.secret])

    def sample_tasks(self, n):
        return [0] * n

    def set_task(self, task):
        pass

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert action != self.t % 3
        self.t, reward = self.t + 1, self.secret
        return self.observe(), reward, False, False, {}
