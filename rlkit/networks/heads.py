"""Heads: from an encoder's outputs to a distribution of actions, or to their values."""

import torch
from torch import Tensor
from torch import distributions as td

from rlkit.envs.spaces import Part
from rlkit.envs.wrappers.masks import MASKED_LOGIT
from rlkit.networks.distributions import (
    Bernoulli,
    DiagonalGaussian,
    Joint,
    categorical,
    one_hot_of_largest,
)


def distribution_head(parts: list[Part], outputs: Tensor, log_std: Tensor) -> td.Distribution:
    """A distribution that is Gaussian, categorical or Bernoulli in each of the action's parts.

    `outputs`, (N, action_dim), holds the means and the logits. `log_std` has the Gaussian columns
    alone, for all rows or for each.
    """
    factors: list[td.Distribution] = []
    n_gaussian = 0
    for kind, columns in parts:
        part = outputs if len(parts) == 1 else outputs[..., columns]
        if kind == "categorical":
            factors.append(categorical(part, is_checked=False))
        elif kind == "bernoulli":
            factors.append(td.Independent(Bernoulli(logits=part, validate_args=False), 1, False))
        else:
            factors.append(_gaussian(part, log_std[..., n_gaussian : n_gaussian + part.shape[-1]]))
            n_gaussian += part.shape[-1]
    return factors[0] if len(factors) == 1 else Joint(factors)


def _gaussian(mean: Tensor, log_std: Tensor) -> td.Distribution:
    dist = DiagonalGaussian(td.Normal(mean, log_std.exp(), validate_args=False), 1, False)
    dist.log_std = log_std
    return dist


def dueling_head(advantages: Tensor, values: Tensor) -> Tensor:
    """Q = V + A - mean(A), from A (N, n_actions) and V (N, 1) (Wang et al., 2016)."""
    return values + advantages - advantages.mean(1, keepdim=True)


def epsilon_greedy_head(q_values: Tensor, epsilon: Tensor) -> td.Distribution:
    """The best action for `q_values` (N, n_actions), or with chance epsilon any allowed one."""
    allowed, best = (q_values != MASKED_LOGIT).to(q_values), one_hot_of_largest(q_values)
    epsilon = epsilon.clamp(max=1 - 1e-5).to(q_values)  # so that the best stays the likeliest
    probs = epsilon * allowed / allowed.sum(1, keepdim=True) + (1 - epsilon) * best
    return categorical(torch.log(probs).clamp(min=MASKED_LOGIT), mode=best)
