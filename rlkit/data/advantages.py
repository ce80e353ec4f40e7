"""Generalised advantage estimation (Schulman et al., 2016), on NumPy's arrays or torch's tensors.

delta[t] = r[t] + discount * V(s[t + 1]) - V(s[t])
A[t] = the sum over k of (discount * gae_lambda)^k * delta[t + k], to the end of the path
"""

import numpy as np

from rlkit.arrays import all_finite, as_array, astype, is_tensor, library_of
from rlkit.checks import InputError
from rlkit.run.context import current
from rlkit.types import Array


def generalized_advantages(
    rewards: Array,
    values: Array,
    next_values: Array,
    stops: np.ndarray,
    discount: float,
    gae_lambda: float,
) -> Array:
    """The advantages (N,) of paths that end at `stops`, (P,). The other arrays are (N,) too."""
    return discounted_sums(rewards + discount * next_values - values, stops, discount * gae_lambda)


def discounted_sums(values: Array, stops: np.ndarray, discount: float) -> Array:
    """The discounted sum from each step to the end of its path, (N,). The paths end at `stops`.

    Each round doubles the number of steps that a sum covers, so nothing loops over steps or paths.
    """
    sums = as_float64(values)
    decay = library_of(sums).full_like(sums, discount)
    decay[stops - 1] = 0
    span, longest = 1, (stops[1:] - stops[:-1]).max(initial=stops[0])
    while span < longest:
        sums[:-span] += decay[:-span] * sums[span:]
        decay[:-span] = decay[:-span] * decay[span:]
        span *= 2
    return sums


def standardized(values: Array) -> Array:
    """The values, shifted and scaled to mean 0 and standard deviation 1 over all learners."""
    learners, n = current().learners, len(values)
    centred = values - learners.mean(values.mean(), n)
    return centred / (learners.mean((centred * centred).mean(), n) ** 0.5 + 1e-8)


def variance(values: Array) -> Array:
    return ((values - values.mean()) ** 2).mean()


def explained_variance(of_errors: float, of_targets: float) -> float:
    """1 - Var(errors) / Var(targets). Constant targets give 1 if the errors are constant too."""
    return float(of_errors <= 1e-20) if of_targets <= 1e-20 else 1 - of_errors / of_targets


def one_per_step(values: Array, n: int, what: str) -> Array:
    """Check that `values` are n finite numbers, and copy them to float64, (n,)."""
    array = as_float64(values)
    if array.shape not in ((n,), (n, 1)):
        shape = tuple(array.shape)
        raise InputError(f"{what} must have one number for each of {n} steps, not {shape}")
    if not all_finite(array):
        raise InputError(f"{what} hold a nan or an infinite number")
    return array.reshape(n)


def as_float64(array: Array) -> Array:
    """A float64 copy. A tensor stays one, on its device."""
    if isinstance(array, np.ndarray) or not is_tensor(array):
        return as_array(array).astype(float)
    return astype(array.detach(), float)
