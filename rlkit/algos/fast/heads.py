"""A policy's distribution as a function of its network's outputs, (N, action_dim), in NumPy."""

import math
from typing import Any

import numpy as np

from rlkit.optimizers.flat import Flat, is_plain
from rlkit.policies.mlp import CategoricalMLPPolicy, GaussianMLPPolicy, MLPPolicy
from rlkit.policies.networks import to_numpy
from rlkit.policies.stock import is_unpatched


class GaussianHead:
    """The outputs are means. The methods that give derivatives also write that of `log_std`."""

    def __init__(self, policy: Any, values: Flat, gradient: Flat) -> None:
        self.weight, self.least = policy.log_std, policy.min_log_std
        self.log_std = values.of.get(self.weight, to_numpy(self.weight))
        self.gradient = gradient.of.get(self.weight, np.zeros_like(self.log_std))
        self.ones = np.ones_like(self.log_std)

    def at(self, outputs: np.ndarray) -> None:
        self.means, self.free = outputs, self.log_std >= self.least
        self.clamped = np.maximum(self.log_std, self.least)
        self.inverse_std = np.exp(-self.clamped)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        self.z = (actions - self.means) * self.inverse_std
        self.squares = self.z * self.z
        constant = float(self.clamped.dot(self.ones)) + len(self.ones) * math.log(2 * math.pi) / 2
        return -0.5 * self.squares.dot(self.ones) - constant

    def backward(self, slopes: np.ndarray, entropy_coeff: float) -> np.ndarray:
        """The derivative of sum(slopes * the last log_prob) - entropy_coeff * mean(entropy)."""
        self.gradient[:] = (slopes.dot(self.squares - 1) - entropy_coeff) * self.free
        return self.z * self.inverse_std * slopes[:, None]

    def metric(self, moved: np.ndarray, direction: Flat) -> np.ndarray:
        """The mean KL's Hessian is 1 / (N std^2) in each mean, and 2 in each log std."""
        self.gradient[:] = 2 * direction.of.get(self.weight, 0) * self.free
        return moved * (self.inverse_std**2 / len(moved))


class CategoricalHead:
    """The outputs are logits, and actions are one-hot."""

    def __init__(self, policy: Any, values: Flat, gradient: Flat) -> None:
        self.ones = np.ones((policy.action_space.flat_dim, 1), values.vector.dtype)

    def at(self, outputs: np.ndarray) -> None:
        shifted = outputs - outputs.max(1, keepdims=True)
        self.log_probs = shifted - np.log(np.exp(shifted).dot(self.ones))
        self.probs = np.exp(self.log_probs)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        self.actions = actions
        return (self.log_probs * actions).dot(self.ones)[:, 0]

    def backward(self, slopes: np.ndarray, entropy_coeff: float) -> np.ndarray:
        delta = (self.actions - self.probs) * slopes[:, None]
        if entropy_coeff:
            delta += self._times_covariance(self.log_probs) * (entropy_coeff / len(delta))
        return delta

    def metric(self, moved: np.ndarray, direction: Flat) -> np.ndarray:
        return self._times_covariance(moved) / len(moved)

    def _times_covariance(self, rows: np.ndarray) -> np.ndarray:
        """(diag(p) - p p') row: the KL's Hessian, and the softmax's Jacobian too."""
        return self.probs * (rows - (self.probs * rows).dot(self.ones))


_HEADS: dict[str, Any] = {"real": GaussianHead, "choice": CategoricalHead}


def has_closed_form(policy: Any) -> bool:
    return (
        is_plain(policy, MLPPolicy, GaussianMLPPolicy, CategoricalMLPPolicy)
        and policy.std_network is None
        and policy._mask is None
        and len(policy._parts) == 1
        and policy._parts[0].kind in _HEADS
    )


def head_of(policy: Any, values: Flat, gradient: Flat) -> GaussianHead | CategoricalHead:
    return _HEADS[policy._parts[0].kind](policy, values, gradient)


def inherits(algo: Any, base: type, *methods: str) -> bool:
    """Whether these methods are still `base`'s, on the class and on the instance."""
    return all(
        getattr(getattr(algo, name), "__func__", None) is getattr(base, name)
        and is_unpatched(base, name)
        for name in methods
    )
