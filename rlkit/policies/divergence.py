"""How far an update has moved a policy."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributions import Distribution, kl_divergence

from rlkit.checks import InputError
from rlkit.policies.networks import evaluation_mode
from rlkit.policies.stochastic import StochasticPolicy
from rlkit.types import SamplesData


def require_stochastic(algo: Any) -> None:
    name = type(algo).__name__
    if not isinstance(algo.policy, StochasticPolicy):
        raise InputError(f"{name} needs a StochasticPolicy, not a {type(algo.policy).__name__}")
    if not algo.policy._trainable():
        raise InputError(f"{name} needs a policy with trainable weights")


def kl_from_now(policy: StochasticPolicy, samples_data: SamplesData) -> Callable[[], torch.Tensor]:
    """A function giving KL(the policy as it is now, the policy as it is then) at each step."""
    with torch.no_grad(), evaluation_mode(policy):
        # Copies, because a distribution may hold a view of a weight that is about to change.
        weights = {name: weight.clone() for name, weight in policy.named_parameters()}
        old = policy.distribution(samples_data, weights)

    def kl() -> torch.Tensor:
        with evaluation_mode(policy):
            return kl_between(old, policy.distribution(samples_data), samples_data["actions"])

    return kl


def kl_between(old: Distribution, new: Distribution, actions: torch.Tensor) -> torch.Tensor:
    """Exact where torch has a formula, else estimated from `actions`, which `old` drew."""
    try:
        return kl_divergence(old, new)
    except NotImplementedError:
        # With r = new / old, the mean of r - 1 - log r is the KL.
        log_ratio = new.log_prob(actions) - old.log_prob(actions)
        return log_ratio.expm1() - log_ratio
