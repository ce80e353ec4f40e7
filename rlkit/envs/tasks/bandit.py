"""The RL² paper's multi-armed bandits."""

import gymnasium
import numpy as np

from rlkit.checks import InputError, check_int
from rlkit.envs.values import Options, Task, Value


class BernoulliBandit(gymnasium.Env):
    """An episode is one pull of an arm, whose reward is 1 with that arm's probability, or else 0.

    A task is the arms' probabilities, each uniform in [0, 1]. The observation is always 0.
    """

    max_path_length = 1

    def __init__(self, n_arms: int = 5, render_mode: str | None = None) -> None:
        self.n_arms = check_int("n_arms", n_arms)
        self.render_mode = render_mode  # gymnasium passes it to every env; this one draws nothing
        self.observation_space = gymnasium.spaces.Box(0, 1, (1,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(self.n_arms)
        self.probabilities = np.arange(1, self.n_arms + 1) / (self.n_arms + 1)

    def sample_tasks(self, n: int) -> list[np.ndarray]:
        return list(self.np_random.random((n, self.n_arms)))

    def set_task(self, task: Task) -> None:
        chances = np.array(task, float)
        if chances.shape != (self.n_arms,) or not 0 <= chances.min() <= chances.max() <= 1:
            raise InputError(f"a task is {self.n_arms} probabilities from 0 to 1, not {task!r}")
        self.probabilities = chances

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action: Value) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = 1.0 if self.np_random.random() < self.probabilities[action] else 0.0
        return np.zeros(1, np.float32), reward, True, False, {}
