"""The columns that every algorithm records."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from rlkit import logger
from rlkit.baselines.critic import joined
from rlkit.checks import suggestion
from rlkit.envs.tasks.rl2 import FIRST_RETURN, LAST_RETURN
from rlkit.networks.distributions import entropy, gaussian_std
from rlkit.types import Episode, SamplesData


def _statistic(statistic: Callable[[Any], Any], values: Sequence[float]) -> float:
    return float(statistic(values)) if len(values) else math.nan


def record_episodes(episodes: Sequence[Episode], log_infos: Sequence[str] = ()) -> None:
    returns = [episode["return"] for episode in episodes]
    logger.record_tabular("AverageReturn", _statistic(np.mean, returns))
    logger.record_tabular("StdReturn", _statistic(np.std, returns))
    logger.record_tabular("MaxReturn", _statistic(np.max, returns))
    logger.record_tabular("MinReturn", _statistic(np.min, returns))
    for column, key in ("DiscountedReturn", "discounted_return"), ("PathLength", "length"):
        logger.record_tabular(f"Average{column}", _statistic(np.mean, [e[key] for e in episodes]))
    logger.record_tabular("NumTrajs", len(episodes))
    for agent in episodes[0].get("agent_returns", ()) if episodes else ():
        agent_returns = [episode["agent_returns"][agent] for episode in episodes]
        when_playing = [value for value in agent_returns if not math.isnan(value)]
        logger.record_tabular(f"AverageReturn/{agent}", _statistic(np.mean, when_playing))
    for column, key in ("First", FIRST_RETURN), ("Last", LAST_RETURN):
        if of_trials := [episode[key] for episode in episodes if key in episode]:
            logger.record_tabular(f"Average{column}EpisodeReturn", np.mean(of_trials))
    if any("success" in episode for episode in episodes):
        logger.record_tabular("SuccessRate", np.mean([e.get("success", 0) for e in episodes]))
    known = {key for episode in episodes for key in episode["info_sums"]}
    for key in log_infos:
        if episodes and key not in known:
            hint = suggestion(key, known)
            warnings.warn(f"log_infos: the env reported no number {key!r}{hint}", stacklevel=2)
        sums = [episode["info_sums"].get(key, 0.0) for episode in episodes if key in known]
        logger.record_tabular_misc_stat(key, sums)


def record_task_episodes(by_task: list[list[Episode]], log_infos: Sequence[str]) -> float:
    """The same columns, over each task's mean episode. Returns the mean return."""

    def mean(entries: list[dict[str, Any]]) -> dict[str, Any]:
        keys = dict.fromkeys(key for entry in entries for key in entry)
        return {
            key: (mean if key == "info_sums" else np.mean)([entry.get(key, 0) for entry in entries])
            for key in keys
        }

    means = [mean(episodes) for episodes in by_task]
    record_episodes(means, log_infos)
    logger.record_tabular("NumTrajs", sum(map(len, by_task)))
    return float(np.mean([episode["return"] for episode in means]))


@torch.no_grad()
def batch_columns(samples_data: SamplesData, dist: Distribution | None) -> dict[str, float]:
    """How well the baseline predicted the batch, and how random the policy's `dist` is on it."""
    returns, advantages = (joined(samples_data["paths"], key) for key in ("returns", "advantages"))
    columns = {"ExplainedVariance": explained_variance(returns - advantages, returns)}
    if dist is not None:
        mean_entropy = entropy(dist, samples_data["actions"]).mean()
        columns.update(Entropy=float(mean_entropy), Perplexity=float(mean_entropy.double().exp()))
        if (std := gaussian_std(dist)) is not None:
            columns["AveragePolicyStd"] = float(std.mean())
    return columns


def explained_variance(predicted: np.ndarray, target: np.ndarray) -> float:
    """1 - Var(target - predicted) / Var(target); for a constant target, 1 or 0."""
    if np.isclose(target.var(), 0, atol=1e-20):
        return float(np.isclose(predicted.var(), 0, atol=1e-20))
    return float(1 - (target - predicted).var() / target.var())
