"""One step of a torch optimizer on a loss."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.checks import InputError, check_optional_positive
from rlkit.logger.table import record_columns, record_mean
from rlkit.optimizers.gradient_record import Evaluation
from rlkit.optimizers.gradients import Gradients
from rlkit.optimizers.minibatches import minibatch_rows, take_steps
from rlkit.optimizers.updates import FlatUpdate, has_rule
from rlkit.run.keys import Keys
from rlkit.tracing.batches import Layout
from rlkit.types import SamplesData


class GradientStep:
    """`step(batch, **numbers)` takes one optimizer step on `loss(batch, **numbers)`, and returns
    the loss as a float.

    The numbers reach the loss as tensors. It returns a scalar, or that and a dict of tensors.
    A loss that is `traceable` is replayed in NumPy, which gives the same step several times faster.

    max_grad_norm: scale a longer gradient down to this length.
    name: the column for the iteration's mean loss, or None. A tensor that the loss gives to
        `logger.record_tabular` is averaged too.

    After a step, `outputs` is the loss's dict, and `traced` says whether the step was replayed.
    `grad_norms` has the gradient's norm before clipping, for each step of the last call.
    """

    __rlkit_keys__ = Keys(transient=("_gradients", "_update", "outputs", "grad_norms", "traced"))
    _fills_all_gradients = False
    _gradients: Gradients | None = None
    _update: FlatUpdate | None = None
    outputs: dict[str, Tensor] = {}  # noqa: RUF012  (each step replaces it)
    grad_norms: Sequence[float] = ()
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
        return self._step(batch, numbers).loss

    def epoch(self, samples_data: SamplesData, size: int, /, **numbers: Any) -> float:
        """A step on each of `minibatches(samples_data, size)`. Returns the mean loss.

        It is quicker than that loop, because nothing else can run between its steps.
        """
        norms: list[float] = []
        losses, arrays, record, n_rows = [], None, None, 0
        for rows in minibatch_rows(samples_data, size):
            if record and self._update and len(rows) == n_rows:
                if arrays is None:
                    tensors = Layout(take_steps(samples_data, slice(None))).tensors
                    arrays = [tensor.contiguous().numpy() for tensor in tensors]
                evaluation = record.replay_on_rows(arrays, rows.numpy())
                self._clip(evaluation, self._update)
                self._log(evaluation)
                self._update.repeat()
            else:
                evaluation, n_rows = self._step(take_steps(samples_data, rows), numbers), len(rows)
                record = evaluation.record if self._update and self._update.can_repeat else None
            losses.append(evaluation.loss)
            norms += self.grad_norms
        self.grad_norms = norms
        return sum(losses) / len(losses)

    def _step(self, batch: Any, numbers: dict[str, Any]) -> Evaluation:
        evaluation = self._evaluate(batch, numbers)
        self._log(evaluation)
        if isinstance(self.optimizer, torch.optim.LBFGS):  # it evaluates several points
            known = [evaluation]
            self.optimizer.step(lambda: (known or [self._evaluate(batch, numbers)]).pop().loss)
        elif self._update and evaluation.record:
            self._update.step()
        else:
            self.optimizer.step()
        return evaluation

    def _evaluate(self, batch: Any, numbers: dict[str, Any]) -> Evaluation:
        """Leave the clipped gradient in `.grad`."""
        if not has_rule(self.optimizer):
            self.optimizer.zero_grad()  # one of a user's may do more there
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        if self._gradients is None:
            self._gradients = Gradients(self._fills_all_gradients)
        tensors = {name: _as_tensor(name, value, weights[0]) for name, value in numbers.items()}
        evaluation = self._gradients(self.loss, weights, batch, tensors)
        if evaluation.record is None:
            self.grad_norms = [clip_gradient(evaluation.weights, self.max_grad_norm)]
            return evaluation
        update = self._update
        if update and update.serves(self.optimizer, evaluation.weights):
            update.set_grads()
        else:
            update = None
        if update is None or update.is_gradient_kept():
            update = self._update = FlatUpdate(self.optimizer, evaluation.weights)
        self._clip(evaluation, update)
        return evaluation

    def _clip(self, evaluation: Evaluation, update: FlatUpdate) -> None:
        gradient = np.concatenate(evaluation.gradients, None, out=update.gradient)
        norm = _finite(math.sqrt(np.vdot(gradient, gradient)))
        self.grad_norms = [norm]
        if (max_norm := self.max_grad_norm) and norm > max_norm:
            gradient *= max_norm / norm

    def _log(self, evaluation: Evaluation) -> None:
        self.outputs, self.traced = evaluation.outputs, evaluation.record is not None
        record_columns(evaluation.columns)
        if self.name is not None:
            record_mean(self.name, evaluation.loss)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in self.__rlkit_keys__.transient}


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
