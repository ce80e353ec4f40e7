"""Trust region policy optimisation (Schulman et al., 2015), and its truncated form."""

import math
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from rlkit.algos.trust_region import TrustRegion
from rlkit.logger.text import log_once
from rlkit.optimizers.conjugate_gradient import (
    Product,
    Scalar,
    hessian_product,
)
from rlkit.optimizers.fisher import MeanKL, traced_fisher_product
from rlkit.optimizers.minibatches import minibatches
from rlkit.policies.networks import evaluation_mode
from rlkit.tracing.marks import Untraceable
from rlkit.types import SamplesData

# A Fisher product holds the graph of at most this many steps, and of fewer for large observations.
_CHUNK_STEPS, _CHUNK_NUMBERS = 2**15, 2**24


def _chunk_size(width: int) -> int:
    return max(1, min(_CHUNK_STEPS, _CHUNK_NUMBERS // width))


def _weighted(share: float, kl: Scalar) -> Tensor:
    return share * kl()


class TRPO(TrustRegion):
    """Minimises `loss` subject to mean KL(old policy, new policy) <= `step_size`."""

    def loss(self, samples_data: SamplesData) -> Tensor:
        """-mean(new probability / old probability * advantage)"""
        log_prob = self.policy.distribution(samples_data).log_prob(samples_data["actions"])
        ratio = (log_prob - samples_data["old_log_prob"]).exp()
        return -(ratio * samples_data["advantages"]).mean()

    def constraint(self, samples_data: SamplesData) -> Scalar:
        """A function that gives the mean KL divergence from the policy as it is now."""
        return MeanKL(self.policy, samples_data)

    def fisher_product(self, samples_data: SamplesData) -> Product:
        """v -> F v, where F is the constraint's Hessian at the current trainable weights."""
        if self.optimizer.subsample_factor < 1:
            size = math.ceil(self.optimizer.subsample_factor * len(samples_data["observations"]))
            samples_data = next(minibatches(samples_data, size))
        n, width = samples_data["observations"].shape
        size = _chunk_size(width)
        chunks = [samples_data] if n <= size else list(minibatches(samples_data, size))
        kls: list[Any] = list(map(self.constraint, chunks))
        shares = [len(chunk["observations"]) / n for chunk in chunks]
        if all(type(kl) is MeanKL for kl in kls):
            try:
                return traced_fisher_product(kls, shares)
            except Untraceable as refusal:
                log_once(f"Fisher products run through autograd and are not traced: {refusal}")
        terms = [partial(_weighted, *pair) for pair in zip(shares, kls, strict=True)]
        return hessian_product(terms, list(self.policy._trainable().values()))

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        with evaluation_mode(self.policy):  # with dropout on, no step could keep to the bound
            loss, kl = partial(self.loss, samples_data), self.constraint(samples_data)
            self._take_step(loss, kl, partial(self.fisher_product, samples_data))


class TNPG(TRPO):
    """Truncated natural policy gradient: TRPO with one trial step and no backtracking."""

    _optimizer_defaults: ClassVar[dict[str, Any]] = {"max_backtracks": 1}
