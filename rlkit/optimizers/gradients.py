"""The weights' gradients: as one vector, pooled, clipped, and left in `.grad`."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from rlkit.checks import InputError
from rlkit.logger.table import require_later
from rlkit.run.context import current

_grad_of = attrgetter("grad")
_NOT_FINITE = "the loss or its gradient is nan or infinite; check the loss, or take smaller steps"


def joined(gradients: list[Any]) -> Tensor:
    return torch.cat([gradient.ravel() for gradient in gradients])


def shared(tensor: Tensor) -> Any:
    """A tensor's memory, in the form that is quickest to write to: on a CPU, an array."""
    return tensor if tensor.is_cuda else tensor.numpy()


def set_gradients(weights: Callable[[], list[Tensor]], gradients: list[Tensor | None]) -> None:
    """Give the weights new tensors as gradients, as autograd would."""
    for weight, gradient in zip(weights(), gradients, strict=True):
        weight.grad = None if gradient is None else torch.empty_like(weight).copy_(gradient)


@torch.no_grad()
def pool_gradients(weights: Sequence[Tensor], loss: Tensor, rows: int) -> Tensor:
    """Average the gradients and the loss over all learners' rows, at once. Returns that loss.

    A weight gets a gradient if any learner's loss has reached it.
    """
    weights = [weight for weight in weights if weight.requires_grad and not is_lazy(weight)]
    is_reached = weights[0].new_ones(len(weights))
    parts = [loss.to(is_reached), is_reached]
    for index, weight in enumerate(weights):
        if weight.grad is None:
            is_reached[index].zero_()
        part = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        parts.append(part.to(is_reached.device))
    loss, is_reached, *means = shaped_like(parts, current().learners.mean(joined(parts), rows))
    for index, (weight, mean) in enumerate(zip(weights, means, strict=True)):
        if weight.grad is None:
            weight.grad = torch.empty_like(weight).copy_(mean) if is_reached[index] else None
        elif weight.grad.is_sparse:
            weight.grad = mean.to(weight).to_sparse(weight.grad.sparse_dim())
        else:
            weight.grad.copy_(mean)
    return loss


def clip_gradient(weights: Sequence[Tensor], max_norm: float | None) -> Tensor:
    """Clip the weights' gradients, and return the norm that they had, as a 0-d tensor.

    torch's own function takes longer than a small network's step.
    """
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    parts = [(g.coalesce().values() if g.is_sparse else g) for g in gradients]
    norm = joined(parts).norm() if parts else torch.zeros(())
    if max_norm and norm.is_cuda:
        torch._foreach_mul_(gradients, (max_norm / norm).clamp(max=1))
    elif max_norm and max_norm < (length := norm.item()) < math.inf:
        torch._foreach_mul_(gradients, max_norm / length)
    return norm


def require_finite(loss: Tensor, norm: Tensor) -> Tensor:
    """Whether a loss on a GPU and its gradient's norm are finite. If not, that raises later."""
    is_finite = (loss.abs() + norm < math.inf).reshape(())
    require_later(is_finite, _NOT_FINITE)
    return is_finite


@contextmanager
def moving_only_if(is_finite: Tensor, weights: list[Tensor]) -> Iterator[None]:
    """Unless a 0-d tensor is true, give the block gradients of 0 and take its step back."""
    before = [(weight.detach(), weight.detach().clone()) for weight in weights]
    is_bad = ~is_finite
    for weight in weights:
        if weight.grad is not None:
            weight.grad.masked_fill_(is_bad, 0)
    yield
    for weight, values in before:
        torch.where(is_bad, values, weight, out=weight)


def refuse_not_finite(loss: float, norm: float) -> None:
    if not math.isfinite(norm):
        raise InputError(
            "the loss's gradient is nan or infinite; check the loss, or take smaller steps"
        )
    if not math.isfinite(loss):
        raise InputError(f"the loss is {loss}; check it, or take smaller steps")


def shaped_like(weights: Sequence[Tensor], vector: Tensor) -> list[Tensor]:
    parts = vector.split([weight.numel() for weight in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]


class Gradients:
    """Leaves a gradient vector in the weights' `.grad`, in the same memory from step to step."""

    def __init__(self, weights: list[Tensor], without: list[Tensor]) -> None:
        self._weights, self._all = weights, [*weights, *without]
        self._allocate()

    def leave(self, gradient: Tensor) -> None:
        self._assign()
        if self._usage() != self._own_usage:  # other code holds on to one, or replaced its data
            self._allocate()
        self._array[...] = shared(gradient)

    def _allocate(self) -> None:
        vector = self._weights[0].new_empty(sum(weight.numel() for weight in self._weights))
        self._views = [view.detach() for view in shaped_like(self._weights, vector)]
        self._wanted = [*self._views, *[None] * (len(self._all) - len(self._views))]
        self._array, self._storage = shared(vector), vector.untyped_storage()
        del vector
        self._assign()
        self._own_usage = self._usage()

    def _assign(self) -> None:
        if not all(map(is_, map(_grad_of, self._all), self._wanted)):
            for weight, grad in zip(self._all, self._wanted, strict=True):
                weight.grad = grad

    def _usage(self) -> tuple[Any, ...]:
        references = sum(map(sys.getrefcount, self._views))
        views = torch._C._storage_Use_Count(self._storage._cdata)
        return references, views, *map(Tensor.data_ptr, self._views)
