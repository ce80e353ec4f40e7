"""The rewards and the endings of some common envs, as functions of batches of observations.

Each class takes a real env, and reads its settings from that.
"""

from typing import Any

import numpy as np

from rlkit.arrays import on_host
from rlkit.data.paths import PathBatch


class Pendulum:
    """The exact rewards. An observation is the angle's cosine and sine, and its velocity."""

    def __init__(self, env: Any) -> None:
        self.obs_dim = 3

    def reward(self, obs: np.ndarray, actions: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        angle = np.arctan2(obs[:, 1], obs[:, 0])
        return -(angle**2 + 0.1 * obs[:, 2] ** 2 + 0.001 * actions[:, 0] ** 2)


class InvertedPendulum:
    """The exact rewards and endings of InvertedPendulum."""

    def __init__(self, env: Any) -> None:
        self.obs_dim = 4

    def reward(self, obs: np.ndarray, actions: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        return 1.0 - self.done(next_obs)

    def done(self, next_obs: np.ndarray) -> np.ndarray:
        return abs(next_obs[:, 1]) > 0.2


class Point:
    """The exact rewards and endings, for the goal that the env has when it is made."""

    def __init__(self, env: Any) -> None:
        self.obs_dim, self.goal = 2, np.array(env.goal if hasattr(env, "goal") else env.goals[0])

    def reward(self, obs: np.ndarray, actions: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        return -np.linalg.norm(next_obs - self.goal, axis=1)

    def done(self, next_obs: np.ndarray) -> np.ndarray:
        return (abs(next_obs - self.goal) < 0.01).all(1)


class Runner:
    """HalfCheetah and Swimmer, which are rewarded for the distance that they cover in a step.

    An observation is the joints' positions and then their velocities. It usually leaves out the
    position along the track, and the distance is then approximated from the velocities before and
    after the step.
    """

    def __init__(self, env: Any) -> None:
        settings = vars(env)
        self.obs_dim, self.dt = env.observation_space.shape[0], env.dt
        self.n_positions = self.obs_dim - env.model.nv
        self.sees_position = self.n_positions == env.model.nq
        self.speed_weight = settings["_forward_reward_weight"]
        self.control_weight = settings["_ctrl_cost_weight"]

    def speed(self, obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        if self.sees_position:
            return (next_obs[:, 0] - obs[:, 0]) / self.dt
        return (obs[:, self.n_positions] + next_obs[:, self.n_positions]) / 2

    def reward(self, obs: np.ndarray, actions: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        effort = np.square(actions).sum(1)
        return self.speed_weight * self.speed(obs, next_obs) - self.control_weight * effort


class Walker(Runner):
    """Hopper and Walker2d, which are also rewarded for staying upright.

    Their observations clip velocities at 10, so Hopper's ending at a velocity of 100 is not seen.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        settings = vars(env)
        self.heights, self.angles = settings["_healthy_z_range"], settings["_healthy_angle_range"]
        self.others = settings.get("_healthy_state_range", (-np.inf, np.inf))
        self.healthy_reward = settings["_healthy_reward"]
        self.ends_in_a_fall = settings["_terminate_when_unhealthy"]

    def reward(self, obs: np.ndarray, actions: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        return super().reward(obs, actions, next_obs) + self.healthy_reward * self._is_up(next_obs)

    def done(self, next_obs: np.ndarray) -> np.ndarray:
        return ~self._is_up(next_obs) & self.ends_in_a_fall

    def _is_up(self, obs: np.ndarray) -> np.ndarray:
        obs = obs[:, int(self.sees_position) :]
        limited = (obs[:, :1], self.heights), (obs[:, 1:2], self.angles), (obs[:, 1:], self.others)
        return np.all([((low < x) & (x < high)).all(1) for x, (low, high) in limited], 0)


# By the env's very class, as a subclass may have other rewards.
KNOWN_RULES: dict[str, Any] = {
    "gymnasium.envs.classic_control.pendulum.PendulumEnv": Pendulum,
    "gymnasium.envs.mujoco.inverted_pendulum_v5.InvertedPendulumEnv": InvertedPendulum,
    "gymnasium.envs.mujoco.half_cheetah_v5.HalfCheetahEnv": Runner,
    "gymnasium.envs.mujoco.swimmer_v5.SwimmerEnv": Runner,
    "gymnasium.envs.mujoco.hopper_v5.HopperEnv": Walker,
    "gymnasium.envs.mujoco.walker2d_v5.Walker2dEnv": Walker,
    "rlkit.envs.tasks.point.PointEnvRandGoal": Point,
    "rlkit.envs.tasks.point.PointVectorEnv": Point,
}


def known_rules(env: Any, obs_dim: int) -> dict[str, Any]:
    """An unwrapped env's `reward` and `done`, unless a wrapper has given it other observations."""
    kind = KNOWN_RULES.get(f"{type(env).__module__}.{type(env).__name__}")
    if kind is None or (rules := kind(env)).obs_dim != obs_dim:
        return {}
    return {name: getattr(rules, name) for name in ("reward", "done") if hasattr(rules, name)}


def approximation_error(
    rules: object, obs: np.ndarray, next_obs: np.ndarray, paths: PathBatch
) -> np.ndarray | float | None:
    """The error that is to be expected in the rules' rewards for these real paths, (N,) or 0.

    A runner's env reports its true speed. None if a wrapper has dropped that.
    """
    if not isinstance(rules, Runner):
        return 0.0
    if (true_speed := paths.steps["env_infos"].get("x_velocity")) is None:
        return None
    return rules.speed_weight * (rules.speed(obs, next_obs) - on_host(true_speed))
