"""The MAML paper's 2D navigation."""

import math
from collections.abc import Sequence

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rlkit.envs.values import Options, Task, Value


class PointEnvRandGoal(gymnasium.Env):
    """A point starts at the origin and must reach a goal that it does not observe.

    A task is a goal, uniform in [-0.5, 0.5]^2. A move is 0.1 * clip(action, -1, 1), and its reward
    is minus the distance to the goal after it. The episode ends within 0.01 of the goal on both
    axes.
    """

    max_path_length = 100

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode  # gymnasium passes it to every env; this one draws nothing
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)
        self.goal = 0.5, 0.5
        self._position = 0.0, 0.0

    def sample_tasks(self, n: int) -> list[np.ndarray]:
        return list(self.np_random.uniform(-0.5, 0.5, (n, 2)))

    def set_task(self, task: Task) -> None:
        x, y = task
        self.goal = float(x), float(y)

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._position = 0.0, 0.0
        return np.zeros(2, np.float32), {}

    def step(self, action: Value) -> tuple[np.ndarray, float, bool, bool, dict]:
        (x, y), (move_x, move_y) = self._position, np.asarray(action).tolist()
        x += 0.1 * min(max(move_x, -1), 1)
        y += 0.1 * min(max(move_y, -1), 1)
        self._position = x, y
        off_x, off_y = abs(x - self.goal[0]), abs(y - self.goal[1])
        arrived = off_x < 0.01 and off_y < 0.01
        return np.array((x, y), np.float32), -math.hypot(off_x, off_y), arrived, False, {}


class PointVectorEnv(VectorEnv):
    """`num_envs` points at once, each with a goal of its own. It has no autoreset."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012

    def __init__(self, num_envs: int = 1, max_episode_steps: int = 100) -> None:
        single = PointEnvRandGoal()
        self.num_envs, self.max_episode_steps = num_envs, max_episode_steps
        self.single_observation_space = single.observation_space
        self.single_action_space = single.action_space
        self.observation_space = batch_space(single.observation_space, num_envs)
        self.action_space = batch_space(single.action_space, num_envs)
        self.goals = np.full((num_envs, 2), 0.5)
        self.positions, self.steps = np.zeros((num_envs, 2)), np.zeros(num_envs, int)

    def sample_tasks(self, n: int) -> list[np.ndarray]:
        return list(self.np_random.uniform(-0.5, 0.5, (n, 2)))

    def set_tasks(self, tasks: Sequence[Task]) -> None:
        self.goals = np.array(tasks, float).reshape(self.num_envs, 2)

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        rows = (options or {}).get("reset_mask", slice(None))
        self.positions[rows], self.steps[rows] = 0, 0
        return self.positions.astype(np.float32), {}

    def step(self, actions: Value) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        self.positions += 0.1 * np.clip(np.asarray(actions, float), -1, 1)
        self.steps += 1
        off_x, off_y = abs(self.positions - self.goals).T
        arrived, at_limit = (off_x < 0.01) & (off_y < 0.01), self.steps >= self.max_episode_steps
        return self.positions.astype(np.float32), -np.hypot(off_x, off_y), arrived, at_limit, {}

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"goals": self.goals, "positions": self.positions, "steps": self.steps}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self.goals, self.positions, self.steps = state["goals"], state["positions"], state["steps"]
