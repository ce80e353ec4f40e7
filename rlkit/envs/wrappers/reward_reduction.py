"""`reward_metric`: one number from a team's returns, or from a vector reward."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from rlkit.arrays import as_array, is_numeric
from rlkit.checks import InputError, check_choice
from rlkit.envs.adapters.infos import take_rows
from rlkit.envs.values import BadValue, Value, check_step, one_number, read_info, shown
from rlkit.types import Columns

# The name of a statistic, a function from a vector to a number, or None for the default.
RewardMetric = str | Callable[[np.ndarray], float] | None
_NAMED: dict[str, Any] = {"mean": np.mean, "sum": np.sum, "min": np.min, "max": np.max}


def check_metric(metric: Any) -> RewardMetric:
    return metric if callable(metric) else check_choice("reward_metric", metric, _NAMED)


def _reduce(metric: RewardMetric, vectors: np.ndarray) -> np.ndarray:
    """One number for each row of `vectors`, (n, k). A user's function is called on each row."""
    if not callable(metric):
        return _NAMED[metric or "mean"](vectors.reshape(len(vectors), -1), axis=1)
    return np.array([_one_reward(metric(vector.copy())) for vector in vectors])


def reduced(metric: RewardMetric, rewards: np.ndarray) -> tuple[np.ndarray, Columns]:
    """One reward for each row of `rewards`, (n, ...), and the info that keeps the vectors."""
    if not (is_numeric(rewards) and rewards.size):
        raise BadValue("reward", f"{shown(rewards[0])} is not a vector of numbers")
    vectors = (rewards[:, None] if rewards.ndim == 1 else rewards).astype(float)
    return _reduce(metric, vectors), {"reward_vector": vectors}


def _one_reward(value: Any) -> float:
    if (number := one_number(value)) is None:
        raise InputError(f"reward_metric must return one number, not {value!r}")
    return number


def team_return(metric: RewardMetric, returns: np.ndarray) -> float:
    """Reduce the agents' returns to the team's. That of an agent which took no part is nan."""
    is_absent = np.isnan(returns)
    if not (callable(metric) and is_absent.any()):
        return float(_reduce(metric, returns[None, ~is_absent])[0])
    # A function may pick agents by their places, so these are kept.
    result = np.ma.filled(metric(np.ma.masked_invalid(returns)), np.nan)
    if math.isnan(number := _one_reward(result)):
        raise InputError(
            "reward_metric gave nan for an episode in which some agents took no part. Their "
            "returns are masked in the array that it gets, and returns.filled(0) makes them 0"
        )
    return number


class ReducedReward(gymnasium.Wrapper, RecordConstructorArgs):
    """An env whose vector of rewards is reduced by the metric at each step."""

    def __init__(self, env: gymnasium.Env, metric: RewardMetric) -> None:
        RecordConstructorArgs.__init__(self, metric=metric, _disable_deepcopy=True)
        super().__init__(env)
        self._metric = metric

    def step(self, action: Value) -> tuple[Value, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = check_step(self.env.step(action))
        rewards, added = reduced(self._metric, as_array(reward)[None])
        info = {**read_info(info), **take_rows(added, 0)}
        return observation, float(rewards[0]), terminated, truncated, info
