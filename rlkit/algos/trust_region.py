"""What TRPO and MAML's TRPO share."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from rlkit import logger
from rlkit._checks import InputError, check_positive
from rlkit.algos.batch_polopt import BatchPolopt
from rlkit.algos.divergence import require_stochastic
from rlkit.optimizers.conjugate_gradient import (
    ConjugateGradientOptimizer,
    Product,
    Scalar,
    flat_gradient,
)


class TrustRegion(BatchPolopt):
    """Lowers a loss within a bound on the KL divergence.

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
        if optimizer is None:
            optimizer = ConjugateGradientOptimizer(
                **self._optimizer_defaults | (optimizer_args or {})
            )
        elif optimizer_args is not None:
            raise InputError("give optimizer or optimizer_args, not both")
        if not isinstance(optimizer, ConjugateGradientOptimizer):
            raise InputError(f"optimizer must be a ConjugateGradientOptimizer, not {optimizer!r}")
        self.optimizer = optimizer
        super().__init__(env, policy, baseline, **kwargs)
        require_stochastic(self)

    def _take_step(self, loss: Scalar, kl: Scalar, fisher: Callable[[], Product]) -> None:
        """Take the step and record its columns."""
        params = list(self.policy._trainable().values())
        value = loss()
        loss_before, gradient = value.item(), flat_gradient(value, params)
        if not (math.isfinite(loss_before) and gradient.isfinite().all()):
            raise InputError("the loss or its gradient is nan or infinite before the update")
        step = self.optimizer.natural_step(fisher(), gradient, self.step_size)
        with torch.no_grad():
            loss, kl = _remembering(loss, params, value.detach()), _remembering(kl, params)
            kl_before = float(kl())
            result = self.optimizer.line_search(params, step, loss, kl, self.step_size)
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
