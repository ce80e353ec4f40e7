"""What TRPO and MAML's TRPO share."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from rlkit import logger
from rlkit.algos.batch_polopt import BatchPolopt
from rlkit.checks import InputError
from rlkit.optimizers.conjugate_gradient import (
    ConjugateGradientOptimizer,
    Product,
    Scalar,
    flat_gradient,
)
from rlkit.policies.divergence import require_stochastic
from rlkit.training.schedules import check_schedule, value_at
from rlkit.types import Schedule


class TrustRegion(BatchPolopt):
    """Lowers a loss within a bound on the KL divergence.

    step_size: the bound on the mean KL divergence of an update, or a schedule.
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
        step_size: Schedule = 0.01,
        optimizer: ConjugateGradientOptimizer | None = None,
        optimizer_args: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.step_size = check_schedule("step_size", step_size, 1e-12)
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
        if type(self.optimizer) is ConjugateGradientOptimizer:  # a subclass may change the loss
            loss, kl = _remembering(loss, params), _remembering(kl, params)
        with torch.no_grad():
            loss_before, kl_before = float(loss()), float(kl())
        bound = value_at(self.step_size, self.progress)
        result = self.optimizer.optimize(params, loss, kl, bound, fisher())
        if result.rejected and not (
            math.isfinite(loss_before) and flat_gradient(loss(), params).isfinite().all()
        ):
            raise InputError("the loss or its gradient is nan or infinite before the update")
        with torch.no_grad():
            loss_after, kl_after = float(loss()), float(kl())
        logger.record_tabular("LossBefore", loss_before)
        logger.record_tabular("LossAfter", loss_after)
        logger.record_tabular("dLoss", loss_before - loss_after)
        logger.record_tabular("MeanKLBefore", kl_before)
        logger.record_tabular("MeanKL", kl_after)
        logger.record_tabular("Backtracks", result.backtracks)
        logger.record_tabular("StepRejected", result.rejected)


def _remembering(function: Scalar, params: list[Tensor]) -> Scalar:
    """Computes again only for other weights than last time, or where a gradient may be wanted."""
    last: list[Tensor] = []

    def remembered() -> Tensor:
        if torch.is_grad_enabled():
            return function()
        weights = torch.cat([param.ravel() for param in params])
        if not (last and weights.equal(last[0])):
            last[:] = weights, function()
        return last[1]

    return remembered
