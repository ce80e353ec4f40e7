"""One step of a torch optimizer on a loss."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.checks import InputError, check_optional_positive
from rlkit.data.minibatches import minibatch_rows, take_steps
from rlkit.logger.state import state as logger_state
from rlkit.logger.table import record_columns, record_mean
from rlkit.networks.modules import layers_in_evaluation_mode, layers_not_trained
from rlkit.optimizers.gradient_record import Evaluation, Record
from rlkit.optimizers.gradients import Gradients
from rlkit.optimizers.updates import FlatUpdate, has_rule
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

    In a step that an algorithm takes, those of its networks which the optimizer does not train
    are in evaluation mode.

    After a step, `outputs` is the loss's dict, and `traced` says whether the step was replayed.
    `grad_norms` has the gradient's norm before clipping, for each step of the last call.
    """

    _not_saved = ("_gradients", "_update", "_other_layers", "outputs", "grad_norms", "traced")
    _fills_all_gradients = False
    _gradients: Gradients | None = None
    _update: FlatUpdate | None = None
    _other_layers: tuple[Any, list[nn.Module]] = None, []  # with what they were found for
    outputs: dict[str, Tensor] = {}  # noqa: RUF012  (each step replaces it)
    grad_norms: Sequence[float] = ()
    traced = False

    def __init__(
        self,
        loss: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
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
        with self._other_networks_in_evaluation_mode():
            return self._step(batch, numbers).loss

    def epoch(self, samples_data: SamplesData, size: int, /, **numbers: Any) -> float:
        """A step on each of `minibatches(samples_data, size)`. Returns the mean loss.

        It is quicker than that loop, because nothing else can run between its steps.
        """
        norms: list[float] = []
        losses, record, n_rows = [], None, 0
        arrays = cache(partial(_arrays_of, samples_data))
        are_constant = all(map(np.isscalar, numbers.values()))  # a tensor may be a view of a weight
        with self._other_networks_in_evaluation_mode():
            for rows in minibatch_rows(samples_data, size):
                evaluation = None
                if are_constant and record is not None and len(rows) == n_rows:
                    evaluation = self._repeat(record, arrays(), rows)
                if evaluation is None:
                    evaluation = self._step(take_steps(samples_data, rows), numbers)
                    record, n_rows = self._record_to_repeat(evaluation), len(rows)
                losses.append(evaluation.loss)
                norms += self.grad_norms
        self.grad_norms = norms
        return sum(losses) / len(losses)

    def _record_to_repeat(self, evaluation: Evaluation) -> Record | None:
        """The record of a step that ran no code of the user's, and changed nothing that it read."""
        record, update = evaluation.record, self._update
        return record if record and update and update.can_repeat and record.guards.hold() else None

    def _repeat(self, record: Record, arrays: list[np.ndarray], rows: Tensor) -> Evaluation | None:
        """The last step again, on other rows. None if torch may refuse those."""
        assert self._update
        if evaluation := record.replay_on_rows(arrays, rows.numpy()):
            self._clip(evaluation, self._update)
            self._log(evaluation)
            self._update.repeat()
        return evaluation

    def _other_networks_in_evaluation_mode(self) -> AbstractContextManager[None]:
        algo, weights = self._algorithm(), self._weights()
        key = logger_state().iteration, id(algo), *map(id, weights)
        if key != self._other_layers[0]:
            self._other_layers = key, [] if algo is None else layers_not_trained(algo, weights)
        return layers_in_evaluation_mode(self._other_layers[1])

    def _algorithm(self) -> object:
        owner = getattr(self.loss, "__self__", None)
        return owner if hasattr(owner, "optimize_policy") else logger_state().algorithm

    def _weights(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def _step(self, batch: Any, numbers: dict[str, Any]) -> Evaluation:
        evaluation = self._evaluate(batch, numbers)
        self._log(evaluation)
        if self._update and evaluation.record:
            self._update.step()
        elif not has_rule(self.optimizer) and _needs_closure(self.optimizer):
            known = [evaluation] if isinstance(self.optimizer, torch.optim.LBFGS) else []
            self.optimizer.step(lambda: (known or [self._evaluate(batch, numbers)]).pop().loss)
        else:
            self.optimizer.step()
        return evaluation

    def _evaluate(self, batch: Any, numbers: dict[str, Any]) -> Evaluation:
        """Evaluate the loss, and leave its clipped gradient in `.grad`."""
        kept: list[Tensor | None] = []
        if not (is_usual := has_rule(self.optimizer)):
            self._update = None
            self.optimizer.zero_grad()  # this may leave gradients, to accumulate them
            kept = [weight.grad for weight in self._weights()]
        weights = self._weights()
        if self._gradients is None:
            self._gradients = Gradients(self._fills_all_gradients)
        tensors = {name: _as_tensor(name, value, weights[0]) for name, value in numbers.items()}
        evaluation = self._gradients(self.loss, weights, batch, tensors)
        if is_usual and evaluation.record:
            self._clip(evaluation, self._flat_update(evaluation.weights))
            return evaluation
        if evaluation.record:
            _copy_into_grads(evaluation, weights)
        for weight, earlier in zip(weights, kept, strict=False):
            if earlier is not None:
                weight.grad = earlier if weight.grad is None else earlier.add_(weight.grad)
        self.grad_norms = [clip_gradient(weights, self.max_grad_norm)]
        _check_loss(evaluation.loss)
        return evaluation

    def _flat_update(self, weights: Sequence[Tensor]) -> FlatUpdate:
        if (update := self._update) and update.serves(self.optimizer, weights):
            update.set_grads()
            if not update.is_gradient_taken():
                return update
        self._update = FlatUpdate(self.optimizer, weights)
        return self._update

    def _clip(self, evaluation: Evaluation, update: FlatUpdate) -> None:
        gradient = np.concatenate(evaluation.gradients, None, out=update.gradient)
        norm = _finite(math.sqrt(np.vdot(gradient, gradient)))
        _check_loss(evaluation.loss)
        self.grad_norms = [norm]
        if (max_norm := self.max_grad_norm) and norm > max_norm:
            gradient *= max_norm / norm

    def _log(self, evaluation: Evaluation) -> None:
        self.outputs, self.traced = evaluation.outputs, evaluation.record is not None
        record_columns(evaluation.columns)
        if self.name is not None:
            record_mean(self.name, evaluation.loss)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in GradientStep._not_saved}


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it evaluates the loss at several points in a step, as L-BFGS does."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return isinstance(optimizer, torch.optim.LBFGS) or bool(
        closure and closure.default is closure.empty
    )


def _arrays_of(samples_data: SamplesData) -> list[np.ndarray]:
    tensors = Layout(take_steps(samples_data, slice(None))).tensors
    return [tensor.contiguous().numpy() for tensor in tensors]


def _copy_into_grads(replayed: Evaluation, weights: Sequence[Tensor]) -> None:
    """Give the weights new tensors as gradients, as autograd would."""
    for weight in weights:
        weight.grad = None
    for weight, gradient in zip(replayed.weights, replayed.gradients, strict=True):
        weight.grad = torch.from_numpy(gradient.copy())


def _as_tensor(name: str, number: object, like: Tensor) -> Tensor:
    if isinstance(number, Tensor):
        return number
    if (array := np.asarray(number)).dtype.kind not in "biuf":
        raise InputError(f"{name} must be a number, not {number!r}")
    dtype = like.dtype if array.dtype.kind == "f" else None
    return torch.tensor(array, dtype=dtype, device=like.device)


def clip_gradient(weights: Sequence[Tensor], max_norm: float | None) -> float:
    """Clip the weights' gradients, and return the norm that they had.

    torch's own function takes longer than a small network's step.
    """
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


def _check_loss(loss: float) -> None:
    if not math.isfinite(loss):
        raise InputError(f"the loss is {loss}; check it, or take smaller steps")
