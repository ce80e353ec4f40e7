"""The constrained step of TRPO: a natural gradient by conjugate gradients, and a line search."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkit.checks import check_float, check_int, check_positive
from rlkit.run.context import current
from rlkit.types import Summarized

Scalar = Callable[[], Tensor]  # a function of the parameters' current values
Product = Callable[[Tensor], Tensor]  # v -> F v, on flat vectors


class StepResult(NamedTuple):
    backtracks: int  # how often the step was shrunk
    rejected: bool  # whether the parameters are as they were


def flat_gradient(output: Tensor, params: Sequence[Tensor], **keywords: Any) -> Tensor:
    """The gradient as one vector, with zeros for parameters that have no part in `output`."""
    if not output.requires_grad:
        return torch.cat([torch.zeros_like(param).ravel() for param in params])
    gradients = torch.autograd.grad(output, params, materialize_grads=True, **keywords)
    return torch.cat([gradient.ravel() for gradient in gradients])


def hessian_product(terms: Sequence[Scalar], params: Sequence[Tensor]) -> Product:
    """Products with the Hessian of the sum of `terms`.

    One term keeps its graph for all products. Several are built again for each, one at a time, so
    that memory is that of one term.
    """

    def gradient(term: Scalar) -> Tensor:
        return flat_gradient(term(), params, create_graph=True)

    if len(terms) == 1:
        kept = gradient(terms[0])
        return lambda vector: flat_gradient(kept @ vector, params, retain_graph=True)
    return lambda vector: torch.stack(
        [flat_gradient(gradient(term) @ vector, params) for term in terms]
    ).sum(0)


def _pooled(own: Any) -> Any:
    return current().learners.batch_mean(own)


def _at_trial(function: Scalar) -> float:
    """The value on all learners' batches, which is nan if the weights are of no use."""
    try:
        own = float(function())
    except ValueError:  # torch's distributions refuse nan arguments
        own = math.nan
    return _pooled(own)


class ConjugateGradientOptimizer(Summarized):
    """Lowers a loss while a constraint, a KL divergence with Hessian F, stays within a bound.

    `reg_coeff` is added to F's diagonal. `subsample_factor` is the share of the batch on which the
    algorithm estimates F. `max_backtracks` counts the trials of the line search.

    With several learners, its methods pool each gradient, product, loss and constraint they get.
    """

    def __init__(
        self,
        cg_iters: int = 10,
        reg_coeff: float = 1e-5,
        subsample_factor: float = 1.0,
        backtrack_ratio: float = 0.8,
        max_backtracks: int = 15,
    ) -> None:
        self.cg_iters = check_int("cg_iters", cg_iters)
        self.reg_coeff = check_float("reg_coeff", reg_coeff, at_least=0)
        self.subsample_factor = check_positive("subsample_factor", subsample_factor, at_most=1)
        self.backtrack_ratio = check_positive("backtrack_ratio", backtrack_ratio, at_most=1)
        self.max_backtracks = check_int("max_backtracks", max_backtracks)

    def solve(self, product: Product, gradient: Tensor) -> Tensor:
        """x with (F + reg_coeff I) x = gradient. It stops where the curvature is not positive."""
        gradient = _pooled(gradient)
        x, residual, direction = torch.zeros_like(gradient), gradient, gradient
        norm = residual @ residual
        tolerance = 1e-10 * norm
        goes_on = norm > tolerance
        for _ in range(self.cg_iters):
            if goes_on.is_cpu and not goes_on:  # to ask a GPU, the host would have to wait for it
                break
            image = _pooled(product(direction)) + self.reg_coeff * direction
            goes_on = goes_on & ((curvature := direction @ image) > 0)
            x = torch.where(goes_on, x + norm / curvature * direction, x)
            residual = residual - norm / curvature * image
            norm, last_norm = residual @ residual, norm
            goes_on = goes_on & (norm > tolerance)
            direction = torch.where(goes_on, residual + norm / last_norm * direction, 0)
        return x

    def natural_step(self, product: Product, gradient: Tensor, bound: float) -> Tensor:
        """sqrt(2 bound / x'Fx) x for the solution x: where the quadratic model meets the bound."""
        x = self.solve(product, gradient)
        curvature = float(x @ (_pooled(product(x)) + self.reg_coeff * x))
        if not 0 < curvature < math.inf:
            return torch.zeros_like(x)
        return math.sqrt(2 * bound / curvature) * x

    @torch.no_grad()
    def line_search(
        self, params: Iterable[Tensor], step: Tensor, loss: Scalar, constraint: Scalar, bound: float
    ) -> StepResult:
        """Subtract `step`, shrunk until the loss falls and the constraint holds; else nothing."""
        params = [param for param in params if param.requires_grad]
        if not step.any():
            return StepResult(0, True)
        before = _pooled(float(loss()))
        starts = [param.clone() for param in params]
        parts = step.split([param.numel() for param in params])
        accepted = False
        try:
            for backtracks in range(self.max_backtracks):
                for param, start, part in zip(params, starts, parts, strict=True):
                    param.copy_(start - self.backtrack_ratio**backtracks * part.view_as(param))
                accepted = -math.inf < _at_trial(loss) < before and _at_trial(constraint) <= bound
                if accepted:
                    return StepResult(backtracks, False)
            return StepResult(self.max_backtracks, True)
        finally:
            if not accepted:
                for param, start in zip(params, starts, strict=True):
                    param.copy_(start)

    def optimize(
        self,
        params: Iterable[Tensor],
        loss: Scalar,
        constraint: Scalar,
        bound: float,
        product: Product | None = None,
    ) -> StepResult:
        """One whole step. Without `product`, F comes from differentiating `constraint` twice."""
        params = [param for param in params if param.requires_grad]
        gradient = flat_gradient(loss(), params)
        step = self.natural_step(product or hessian_product([constraint], params), gradient, bound)
        return self.line_search(params, step, loss, constraint, bound)

    def summarize_settings(self) -> dict[str, Any]:
        names = ("cg_iters", "reg_coeff", "subsample_factor", "backtrack_ratio", "max_backtracks")
        return {"class": type(self).__name__} | {name: getattr(self, name) for name in names}
