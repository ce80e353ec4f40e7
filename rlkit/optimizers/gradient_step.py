"""One step of a torch optimizer on a loss."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._utils import _unflatten_dense_tensors

from rlkit._checks import InputError, check_optional_positive
from rlkit.logger._table import record_columns, record_mean
from rlkit.optimizers.gradient_record import Evaluation
from rlkit.optimizers.gradients import Gradients
from rlkit.optimizers.minibatches import SamplesData, minibatch_rows, take_steps
from rlkit.optimizers.updates import fused_update, is_plain_adam
from rlkit.run.keys import Keys
from rlkit.tracing.batches import Layout


class GradientStep:
    """`step(batch, **numbers)` takes one optimizer step on `loss(batch, **numbers)`, and returns
    the loss as a float.

    The numbers reach the loss as tensors. It returns a scalar, or that and a dict of tensors.
    A loss that is `traceable` is replayed in NumPy, which gives the same step several times faster.

    max_grad_norm: scale a longer gradient down to this length.
    name: the column for the iteration's mean loss, or None. A tensor that the loss gives to
        `logger.record_tabular` is averaged too.

    After a step, `outputs` is the loss's dict, `grad_norm` is the gradient's length before
    clipping, and `traced` says whether the step was replayed.
    """

    _keys = Keys(transient=("_gradients", "_flat_gradient", "outputs", "grad_norm", "traced"))
    _fills_all_gradients = False
    _gradients: Gradients | None = None
    _flat_gradient: np.ndarray  # after a replay, each `.grad` is a view of it
    outputs: dict[str, Tensor] = {}  # noqa: RUF012  (each step replaces it)
    grad_norm = math.nan
    traced = False

    def __init__(
        self,
        loss: Callable[..., Any],
        optimizer: Any,
        max_grad_norm: float | None = None,
        name: str | None = "Loss",
    ) -> None:
        if not callable(loss):
            raise InputError(f"loss must be a function of a batch, not a {type(loss).__name__}")
        if isinstance(optimizer, type) or not hasattr(optimizer, "param_groups"):
            raise InputError(f"optimizer must be a torch optimizer, not {optimizer!r}")
        if not (name is None or isinstance(name, str)):
            raise InputError(f"name must be a column's name or None, not {name!r}")
        self.loss, self.optimizer, self.name = loss, optimizer, name
        self.max_grad_norm = check_optional_positive("max_grad_norm", max_grad_norm)

    def __call__(self, batch: Any, /, **numbers: Any) -> float:
        return self._step(batch, numbers)[0].loss

    def epoch(self, samples_data: SamplesData, size: int, /, **numbers: Any) -> float:
        """A step on each of `minibatches(samples_data, size)`. Returns the mean loss, and leaves
        the mean of the gradients' lengths in `grad_norm`.

        It is quicker than that loop, because nothing else can run between its steps.
        """
        losses, norms, arrays, record, update, n_rows = [], [], None, None, None, 0
        for rows in minibatch_rows(samples_data, size):
            if record and update and len(rows) == n_rows:
                if arrays is None:
                    tensors = Layout(take_steps(samples_data, slice(None))).tensors
                    arrays = [tensor.contiguous().numpy() for tensor in tensors]
                evaluation = record.replay_on_rows(arrays, rows.numpy())
                self._clip_flat(np.concatenate(evaluation.gradients, None, out=self._flat_gradient))
                self._log(evaluation)
                update()
            else:
                evaluation, update = self._step(take_steps(samples_data, rows), numbers)
                record, n_rows = evaluation.record, len(rows)
            losses.append(evaluation.loss)
            norms.append(self.grad_norm)
        self.grad_norm = sum(norms) / len(norms)
        return sum(losses) / len(losses)

    def _step(self, batch: Any, numbers: dict[str, Any]) -> tuple[Evaluation, Any]:
        """Also returns the optimizer's update as a function, if that can be repeated."""
        evaluation = self._evaluate(batch, numbers)
        self._log(evaluation)
        if update := fused_update(self.optimizer):
            update()
        elif isinstance(self.optimizer, torch.optim.LBFGS):  # it evaluates several points
            known = [evaluation]
            self.optimizer.step(lambda: (known or [self._evaluate(batch, numbers)]).pop().loss)
        else:
            self.optimizer.step()
        return evaluation, update

    def _evaluate(self, batch: Any, numbers: dict[str, Any]) -> Evaluation:
        """Leave the clipped gradient in `.grad`."""
        if not is_plain_adam(self.optimizer):
            self.optimizer.zero_grad()
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        if self._gradients is None:
            self._gradients = Gradients(self._fills_all_gradients)
        tensors = {name: _as_tensor(name, value, weights[0]) for name, value in numbers.items()}
        evaluation = self._gradients(self.loss, weights, batch, tensors)
        if evaluation.record is None:
            self.grad_norm = clip_gradient(evaluation.weights, self.max_grad_norm)
            return evaluation
        self._flat_gradient = np.concatenate(evaluation.gradients, None)
        self._clip_flat(self._flat_gradient)
        for weight in weights if len(weights) > len(evaluation.weights) else ():
            weight.grad = None
        views = _unflatten_dense_tensors(torch.from_numpy(self._flat_gradient), evaluation.weights)
        for weight, view in zip(evaluation.weights, views, strict=True):
            weight.grad = view
        return evaluation

    def _clip_flat(self, gradient: np.ndarray) -> None:
        self.grad_norm = norm = _finite(math.sqrt(np.vdot(gradient, gradient)))
        if (max_norm := self.max_grad_norm) and norm > max_norm:
            gradient *= max_norm / norm

    def _log(self, evaluation: Evaluation) -> None:
        self.outputs, self.traced = evaluation.outputs, evaluation.record is not None
        record_columns(evaluation.columns)
        if self.name is not None:
            record_mean(self.name, evaluation.loss)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in GradientStep._keys.transient}


def _as_tensor(name: str, number: Any, like: Tensor) -> Tensor:
    if isinstance(number, Tensor):
        return number
    if (array := np.asarray(number)).dtype.kind not in "biuf":
        raise InputError(f"{name} must be a number, not {number!r}")
    dtype = like.dtype if array.dtype.kind == "f" else None
    return torch.tensor(array, dtype=dtype, device=like.device)


def clip_gradient(weights: Sequence[Tensor], max_norm: float | None) -> float:
    """Returns the norm before clipping. torch's own takes longer than a small network's step."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    parts = [(g.coalesce().values() if g.is_sparse else g).ravel() for g in gradients]
    norm = _finite(torch.cat(parts).norm().item()) if parts else 0.0
    if max_norm and norm > max_norm:
        torch._foreach_mul_(gradients, max_norm / norm)
    return norm


def _finite(norm: float) -> float:
    if not math.isfinite(norm):
        raise InputError(
            "the loss's gradient is nan or infinite; check the loss, or take smaller steps"
        )
    return norm
