"""Updating a policy's observation statistics, and logging how far that moves the policy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rlkit import logger
from rlkit.logger.state import state as logger_state
from rlkit.networks.divergence import kl_between
from rlkit.networks.modules import evaluation_mode, frozen_tensors
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.networks.statistics import update_obs_stats
from rlkit.training.samples_data import concatenate_paths
from rlkit.types import Path

_POLICY_INPUTS = ("observations", "actions", "timesteps", "agent_infos")


@contextmanager
def updating_obs_stats(algo: Any, paths: list[Path]) -> Iterator[None]:
    """Update the statistics after the block, so that its update sees the very policy that acted.

    New statistics move the policy too. So where the block records MeanKL, this adds TotalMeanKL:
    the mean KL divergence from the policy before the block to the one that will act next.
    """
    old_policy = algo.policy
    is_normalized = isinstance(old_policy, StochasticPolicy) and old_policy.obs_stats is not None
    old_tensors = frozen_tensors(old_policy) if is_normalized else None
    yield
    update_obs_stats(algo.policy, paths)
    if old_tensors and "MeanKL" in logger_state().row:
        inputs = [{key: path[key] for key in _POLICY_INPUTS if key in path} for path in paths]
        steps = concatenate_paths(inputs, algo.device)
        with torch.no_grad(), evaluation_mode(old_policy), evaluation_mode(algo.policy):
            old, new = old_policy.distribution(steps, old_tensors), algo.policy.distribution(steps)
            logger.record_tabular("TotalMeanKL", kl_between(old, new, steps["actions"]).mean())
