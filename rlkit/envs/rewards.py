"""`reward_metric`: one number from a team's returns, or from a vector reward."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from rlkit.checks import InputError, check_choice
from rlkit.run.keys import Keys

_NAMED: dict[str, Any] = {"mean": np.mean, "sum": np.sum, "min": np.min, "max": np.max}


def check_metric(metric: Any) -> Any:
    return metric if callable(metric) else check_choice("reward_metric", metric, _NAMED)


def reduce_rewards(metric: Any, vector: np.ndarray) -> float:
    value = (metric if callable(metric) else _NAMED[metric or "mean"])(vector.copy())
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise InputError(f"reward_metric must return one number, not {value!r}") from None


class ReducedReward(gymnasium.Wrapper, RecordConstructorArgs):
    __rlkit_keys__ = Keys(fixed={"metric": "_metric"})

    def __init__(self, env: Any, metric: Any) -> None:
        RecordConstructorArgs.__init__(self, metric=metric, _disable_deepcopy=True)
        super().__init__(env)
        self._metric = metric

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        vector = np.array(reward, float, ndmin=1)
        reduced = reduce_rewards(self._metric, vector)
        return observation, reduced, terminated, truncated, {**info, "reward_vector": vector}
