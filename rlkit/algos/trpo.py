"""Trust region policy optimisation (Schulman et al., 2015), and its truncated form."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from rlkit import logger
from rlkit._checks import InputError, check_positive
from rlkit.algos.batch_polopt import BatchPolopt
from rlkit.algos.divergence import kl_from_now, require_stochastic
from rlkit.algos.samples import SamplesData, minibatches
from rlkit.optimizers.conjugate_gradient import (
    ConjugateGradientOptimizer,
    Product,
    Scalar,
    flat_gradient,
    hessian_product,
)
from rlkit.policies.stochastic import evaluation_mode

# A Fisher product holds the graph of at most this many steps, and of fewer for large observations.
_CHUNK_STEPS, _CHUNK_NUMBERS = 2**15, 2**24


class TRPO(BatchPolopt):
    """Minimises `loss` subject to mean KL(old policy, new policy) <= `step_size`.

    step_size: the bound on the mean KL divergence of an update.
    optimizer: a ConjugateGradientOptimizer to use.
    optimizer_args: or else the arguments of one.
    """

    _optimizer_defaults: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        env: Any,
        policy: Any,
        baseline: Any,
        *,
        step_size: float = 0.01,
        optimizer: ConjugateGradientOptimizer | None = None,
        optimizer_args: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.step_size = check_positive("step_size", step_size)
        self.optimizer = trust_region_optimizer(optimizer, optimizer_args, self._optimizer_defaults)
        super().__init__(env, policy, baseline, **kwargs)
        require_stochastic(self)

    def loss(self, samples_data: SamplesData) -> Tensor:
        """-mean(new probability / old probability * advantage)"""
        log_prob = self.policy.distribution(samples_data).log_prob(samples_data["actions"])
        ratio = (log_prob - samples_data["old_log_prob"]).exp()
        return -(ratio * samples_data["advantages"]).mean()

    def constraint(self, samples_data: SamplesData) -> Scalar:
        """A function that gives the mean KL divergence from the policy as it is now."""
        kl = kl_from_now(self.policy, samples_data)
        return lambda: kl().mean()

    def fisher_product(self, samples_data: SamplesData) -> Product:
        """v -> F v, where F is the constraint's Hessian at the current trainable weights."""
        if self.optimizer.subsample_factor < 1:
            size = math.ceil(self.optimizer.subsample_factor * len(samples_data["observations"]))
            samples_data = next(minibatches(samples_data, size))
        n, width = samples_data["observations"].shape
        size = max(1, min(_CHUNK_STEPS, _CHUNK_NUMBERS // width))

        def term(chunk: SamplesData) -> Scalar:
            kl, share = self.constraint(chunk), len(chunk["observations"]) / n
            return lambda: share * kl()

        chunks = [samples_data] if n <= size else minibatches(samples_data, size)
        return hessian_product(list(map(term, chunks)), list(self.policy._trainable().values()))

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        with evaluation_mode(self.policy):  # with dropout on, no step could keep to the bound
            loss, kl = partial(self.loss, samples_data), self.constraint(samples_data)
            trust_region_step(self, loss, kl, partial(self.fisher_product, samples_data))


class TNPG(TRPO):
    """Truncated natural policy gradient: TRPO with one trial step and no backtracking."""

    _optimizer_defaults: ClassVar[dict[str, Any]] = {"max_backtracks": 1}


def trust_region_optimizer(given: Any, args: Any, defaults: dict[str, Any]) -> Any:
    if given is None:
        return ConjugateGradientOptimizer(**defaults | (args or {}))
    if args is not None:
        raise InputError("give optimizer or optimizer_args, not both")
    if not isinstance(given, ConjugateGradientOptimizer):
        raise InputError(f"optimizer must be a ConjugateGradientOptimizer, not {given!r}")
    return given


def trust_region_step(algo: Any, loss: Scalar, kl: Scalar, fisher: Callable[[], Product]) -> None:
    """Take the step with the algorithm's optimizer, and record its columns."""
    params = list(algo.policy._trainable().values())
    value = loss()
    loss_before, gradient = value.item(), flat_gradient(value, params)
    if not (math.isfinite(loss_before) and gradient.isfinite().all()):
        raise InputError("the loss or its gradient is nan or infinite before the update")
    step = algo.optimizer.natural_step(fisher(), gradient, algo.step_size)
    with torch.no_grad():
        loss, kl = _remembering(loss, params, value.detach()), _remembering(kl, params)
        kl_before = float(kl())
        result = algo.optimizer.line_search(params, step, loss, kl, algo.step_size)
        loss_after, kl_after = (
            (loss_before, kl_before) if result.rejected else (float(loss()), float(kl()))
        )
    logger.record_tabular("LossBefore", loss_before)
    logger.record_tabular("LossAfter", loss_after)
    logger.record_tabular("dLoss", loss_before - loss_after)
    logger.record_tabular("MeanKLBefore", kl_before)
    logger.record_tabular("MeanKL", kl_after)
    logger.record_tabular("Backtracks", result.backtracks)
    logger.record_tabular("StepRejected", result.rejected)


def _remembering(function: Scalar, params: list[Tensor], known: Tensor | None = None) -> Scalar:
    """Computes again only after the weights have been written to."""
    values = {} if known is None else {params[0]._version: known}

    def remembered() -> Tensor:
        if params[0]._version not in values:
            values[params[0]._version] = function()
        return values[params[0]._version]

    return remembered
