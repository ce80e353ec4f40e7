"""The MAML paper's cheetah tasks, on gymnasium's HalfCheetah-v5."""

from typing import Any

import gymnasium

from rlkit.checks import missing_extra
from rlkit.envs.values import StepResult, Value

try:
    from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv
except gymnasium.error.DependencyNotInstalled as error:
    raise missing_extra(error) from None


class _CheetahTask(HalfCheetahEnv):
    """The reward is `_forward_reward(velocity) - 0.05 * |action|^2`.

    The task is a number, and is not observed.
    """

    max_path_length = 200

    def __init__(self, **kwargs: Any) -> None:
        kwargs.setdefault("ctrl_cost_weight", 0.05)
        super().__init__(**kwargs)
        gymnasium.utils.EzPickle.__init__(self, **kwargs)
        self.task = 1.0

    def set_task(self, task: float) -> None:
        self.task = float(task)

    def _forward_reward(self, velocity: float) -> float:
        raise NotImplementedError

    def step(self, action: Value) -> StepResult:
        observation, _, terminated, truncated, info = super().step(action)
        info["reward_forward"] = self._forward_reward(info["x_velocity"])
        return (
            observation,
            info["reward_forward"] + info["reward_ctrl"],
            terminated,
            truncated,
            info,
        )


class HalfCheetahRandDirec(_CheetahTask):
    """Run forwards (task 1) or backwards (task -1): the reward is task * velocity."""

    def sample_tasks(self, n: int) -> list[float]:
        return self.np_random.choice([-1.0, 1.0], n).tolist()

    def _forward_reward(self, velocity: float) -> float:
        return self.task * velocity


class HalfCheetahRandVel(_CheetahTask):
    """Run at a goal velocity, uniform in [0, 2]: the reward is -|velocity - task|."""

    def sample_tasks(self, n: int) -> list[float]:
        return self.np_random.uniform(0, 2, n).tolist()

    def _forward_reward(self, velocity: float) -> float:
        return -abs(velocity - self.task)
