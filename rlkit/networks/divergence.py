"""How far an update has moved a policy."""

from collections.abc import Callable

import torch
from torch.distributions import Distribution, kl_divergence

from rlkit.networks.modules import evaluation_mode
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.types import SamplesData


def probability_ratio(dist: Distribution, samples_data: SamplesData) -> torch.Tensor:
    """pi(a | s) / pi_old(a | s) at each step, (N,), where `dist` is pi."""
    return (dist.log_prob(samples_data["actions"]) - samples_data["old_log_prob"]).exp()


def kl_from_now(policy: StochasticPolicy, samples_data: SamplesData) -> Callable[[], torch.Tensor]:
    """A function that gives KL(old, new), (N,): old is the policy now, and new at that call."""
    with torch.no_grad(), evaluation_mode(policy):
        # Copies, because a distribution may hold a view of a weight that is about to change.
        weights = {name: weight.clone() for name, weight in policy.named_parameters()}
        old = policy.distribution(samples_data, weights)

    def kl() -> torch.Tensor:
        with evaluation_mode(policy):
            return kl_between(old, policy.distribution(samples_data), samples_data["actions"])

    return kl


def kl_between(old: Distribution, new: Distribution, actions: torch.Tensor) -> torch.Tensor:
    """KL(old, new), (N,). Where torch has no formula, `actions` from `old` give an estimate."""
    try:
        return kl_divergence(old, new)
    except NotImplementedError:
        # With r = new / old, the mean of r - 1 - log r is the KL.
        log_ratio = new.log_prob(actions) - old.log_prob(actions)
        return log_ratio.expm1() - log_ratio
