"""`reward_metric`: one number from a team's returns, or from a vector reward."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from rlkit.arrays import as_array, is_numeric
from rlkit.checks import InputError, check_choice
from rlkit.envs.values import BadValue, check_step, one_number, read_info, shown

_NAMED: dict[str, Any] = {"mean": np.mean, "sum": np.sum, "min": np.min, "max": np.max}


def check_metric(metric: Any) -> Any:
    return metric if callable(metric) else check_choice("reward_metric", metric, _NAMED)


def reduce_rewards(metric: Any, vector: np.ndarray) -> float:
    value = (metric if callable(metric) else _NAMED[metric or "mean"])(vector.copy())
    if (number := one_number(value)) is None:
        raise InputError(f"reward_metric must return one number, not {value!r}")
    return number


def team_return(metric: Any, returns: np.ndarray) -> float:
    """`returns` has an entry for each agent, which is nan if the agent took no part."""
    is_absent = np.isnan(returns)
    if not is_absent.any():
        return reduce_rewards(metric, returns)
    if not callable(metric):
        return reduce_rewards(metric, returns[~is_absent])
    # A function may pick agents by their places, so these are kept.
    result = np.ma.filled(metric(np.ma.masked_invalid(returns)), np.nan)
    if math.isnan(number := reduce_rewards(lambda _: result, returns)):
        raise InputError(
            "reward_metric gave nan for an episode in which some agents took no part. Their "
            "returns are masked in the array that it gets, and returns.filled(0) makes them 0"
        )
    return number


class ReducedReward(gymnasium.Wrapper, RecordConstructorArgs):
    def __init__(self, env: Any, metric: Any) -> None:
        RecordConstructorArgs.__init__(self, metric=metric, _disable_deepcopy=True)
        super().__init__(env)
        self._metric = metric

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = check_step(self.env.step(action))
        if not (is_numeric(array := as_array(reward)) and array.size):
            raise BadValue("reward", f"{shown(reward)} is not a vector of numbers")
        vector = np.array(array, float, ndmin=1)
        info = {**read_info(info), "reward_vector": vector}
        return observation, reduce_rewards(self._metric, vector), terminated, truncated, info
