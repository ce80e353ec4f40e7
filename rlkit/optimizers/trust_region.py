"""The trust-region step: lower a loss while the KL divergence from the old policy stays small."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from rlkit import logger
from rlkit.checks import InputError
from rlkit.networks.modules import trainable_weights
from rlkit.optimizers.conjugate_gradient import (
    ConjugateGradientOptimizer,
    Product,
    Scalar,
    flat_gradient,
)
from rlkit.optimizers.untrained import note_weights_outside
from rlkit.run.context import current


def trust_region_step(
    optimizer: ConjugateGradientOptimizer,
    policy: nn.Module,
    loss: Scalar,
    kl: Scalar,
    max_kl: float,
    fisher: Callable[[], Product] | None = None,
) -> None:
    """Move the policy's trainable weights, and record the step's columns.

    `loss` and `kl` are functions of those weights, on any sampler's paths. `fisher()` may give
    a quicker v -> F v for the Hessian F of `kl` than differentiating that twice.
    """
    weights = list(trainable_weights(policy).values())
    noted_loss, noted_kl = _Noted(loss, weights), _Noted(kl, weights)
    loss_before, kl_before = noted_loss.value(), noted_kl.value()
    result = optimizer.optimize(weights, noted_loss, noted_kl, max_kl, fisher and fisher())
    if result.rejected and not (
        math.isfinite(loss_before) and flat_gradient(loss(), weights).isfinite().all()
    ):
        raise InputError("the loss or its gradient is nan or infinite before the update")
    measures = np.array([loss_before, kl_before, noted_loss.value(), noted_kl.value()])
    loss_before, kl_before, loss_after, kl_after = current().learners.batch_mean(measures).tolist()
    logger.record_tabular("LossBefore", loss_before)
    logger.record_tabular("LossAfter", loss_after)
    logger.record_tabular("dLoss", loss_before - loss_after)
    logger.record_tabular("MeanKLBefore", kl_before)
    logger.record_tabular("MeanKL", kl_after)
    logger.record_tabular("Backtracks", result.backtracks)
    logger.record_tabular("StepRejected", result.rejected)


class _Noted:
    """A function of the weights that notes its last value, which the columns can then reuse."""

    def __init__(self, function: Scalar, weights: list[torch.Tensor]) -> None:
        self._function, self._weights = function, weights
        self._at, self._value, self._has_noted_reach = torch.empty(0), torch.empty(0), False

    def __call__(self) -> torch.Tensor:
        result = self._function()
        if result.requires_grad and not self._has_noted_reach:
            self._has_noted_reach = True
            note_weights_outside(result, self._weights)
        self._at, self._value = self._flat_weights(), result.detach().clone()
        return result

    @torch.no_grad()
    def value(self) -> float:
        """The function's value at the present weights."""
        is_known = len(self._at) and self._at.equal(self._flat_weights())
        return float(self._value if is_known else self())

    def _flat_weights(self) -> torch.Tensor:
        return torch.cat([weight.detach().ravel() for weight in self._weights])


def check_optimizer(
    optimizer: object, optimizer_args: dict[str, Any] | None, **defaults: Any
) -> ConjugateGradientOptimizer:
    """The optimizer that an algorithm was given, or else a new one."""
    if optimizer is None:
        return ConjugateGradientOptimizer(**defaults | (optimizer_args or {}))
    if optimizer_args is not None:
        raise InputError("give optimizer or optimizer_args, not both")
    if not isinstance(optimizer, ConjugateGradientOptimizer):
        raise InputError(f"optimizer must be a ConjugateGradientOptimizer, not {optimizer!r}")
    return optimizer
