"""One step of a torch optimizer on a loss.

The step is plain torch code, which is recorded and replayed like any other: alone, for a whole
epoch, or within a traceable function that takes it.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from itertools import takewhile
from operator import is_
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rlkit.checks import InputError, check_bool, check_optional_positive
from rlkit.data.minibatches import count_rows, minibatch_rows, take_steps
from rlkit.logger.state import Recorded
from rlkit.logger.state import state as logger_state
from rlkit.logger.table import collecting, read_cells, record_columns, record_mean
from rlkit.logger.text import log_once
from rlkit.networks.modules import layers_in_evaluation_mode, layers_not_trained
from rlkit.optimizers.gradients import (
    Gradients,
    clip_gradient,
    joined,
    moving_only_if,
    pool_gradients,
    refuse_not_finite,
    require_finite,
    set_gradients,
)
from rlkit.optimizers.untrained import leaves_of, note_weights_outside
from rlkit.optimizers.updates import Update, fits_a_vector, has_rule, needs_closure
from rlkit.run.context import current
from rlkit.tracing.batches import Layout
from rlkit.tracing.effects import now, unrecorded
from rlkit.tracing.marks import TryAgain, Untraceable, author_of, is_marked, refuse_tracing
from rlkit.tracing.record import Record
from rlkit.tracing.replayer import Replayer
from rlkit.tracing.units import is_called_by_traceable, note_step
from rlkit.tracing.unwaited import without_waiting
from rlkit.types import SamplesData

# Past these sizes a recording would take much memory, and the arithmetic is the cost anyway.
MAX_WEIGHTS, _MAX_ACTIVATIONS = 2**21, 2**20  # the second is rows times the weights' square root
_MANY_REPEATS = 4  # the second grows with an epoch's steps, which repay a recording, up to so many
_LARGER_ON_A_GPU = 32
_MAX_WEIGHTS_IN_TORCH = 2**14  # for which `Update` is as quick as torch's own step without a replay
_EARNINGS = 25, 1  # a recording costs as much as a few steps through autograd
Outputs = dict[str, Tensor]


class GradientStep:
    """`step(batch, **numbers)` takes one optimizer step on `loss(batch, **numbers)`, and returns
    the loss: as a float, or to a traceable function as a 0-d tensor.

    The numbers reach the loss as tensors. It returns a scalar, or that and a dict of tensors.
    A step on a `traceable` loss is replayed, which gives the same step many times faster.

    max_grad_norm: scale a longer gradient down to this length.
    name: the column for the iteration's mean loss, or None. A tensor that the loss gives to
        `logger.record_tabular` is averaged too.
    all_gradients: add to the `.grad` of every tensor that the loss reaches, as `backward()` does,
        and not only of the optimizer's weights.

    In a step that an algorithm takes, those of its networks which the optimizer does not train
    are in evaluation mode.

    With several learners, the loss must be a mean over the batch's rows. It and its gradient are
    averaged over all learners' rows before the clipping.

    On a GPU, the host must wait for a float. `take` and `take_epoch` return nothing, and so never
    wait. There, a nan or infinite loss or gradient moves no weight, and is an error when the next
    float or the row of the CSV is read.
    """

    _not_saved: tuple[str, ...] = ("_replayer", "_update", "_gradients", "_other_layers")
    _not_saved += ("_iteration", "_outputs", "_grad_norms", "_traced", "_recording")
    all_gradients = False
    _update: Update | None = None
    _iteration: object = None  # the last in which a gradient was taken
    _other_layers: tuple[Any, list[nn.Module]] = None, []  # with what they were found for
    _outputs: Outputs = {}  # noqa: RUF012  (each step replaces it)
    _grad_norms: Sequence[Any] = ()  # floats, or on a GPU 0-d tensors
    _traced = False
    _recording: object = None  # the guards of the recording that the last step was a part of

    def __init__(
        self,
        loss: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float | None = None,
        name: str | None = "Loss",
        *,
        all_gradients: bool = False,
    ) -> None:
        if not callable(loss):
            raise InputError(f"loss must be a function of a batch, not a {type(loss).__name__}")
        if isinstance(optimizer, type) or not hasattr(optimizer, "param_groups"):
            raise InputError(f"optimizer must be a torch optimizer, not {optimizer!r}")
        if not (name is None or isinstance(name, str)):
            raise InputError(f"name must be a column's name or None, not {name!r}")
        self.loss, self.optimizer, self.name = loss, optimizer, name
        self.max_grad_norm = check_optional_positive("max_grad_norm", max_grad_norm)
        if check_bool("all_gradients", all_gradients):
            self.all_gradients = True

    def __call__(self, batch: Any, /, **numbers: Any) -> Any:
        note_step(self._replayer)
        loss, _ = self._step(batch, numbers, may_wait=now.steps is not None)
        if is_called_by_traceable():
            return loss.clone().reshape(())
        if loss.is_cuda:
            read_cells()
        return loss.item()

    def take(self, batch: Any, /, **numbers: Any) -> None:
        """The same as a call, without its result."""
        note_step(self._replayer)
        self._step(batch, numbers, may_wait=now.steps is not None)

    def epoch(self, samples_data: SamplesData, size: int, /, **numbers: Any) -> float:
        """A step on each of `minibatches(samples_data, size)`. Returns the mean loss.

        It is quicker than that loop, because nothing else can run between its steps.
        """
        losses = _floats(self._epoch(samples_data, size, numbers))
        read_cells()
        return sum(losses) / len(losses)

    def take_epoch(self, samples_data: SamplesData, size: int, /, **numbers: Any) -> None:
        """The same as `epoch`, without its result."""
        self._epoch(samples_data, size, numbers)

    def _epoch(self, samples_data: SamplesData, size: int, numbers: dict[str, Any]) -> list[Any]:
        refuse_tracing("it takes an epoch, which is replayed by itself")
        note_step(self._replayer, is_epoch=True)
        losses: list[Any] = []
        norms: list[Any] = []
        groups = minibatch_rows(samples_data, size)
        may_repeat = all(map(np.isscalar, numbers.values()))  # a tensor may be a view of a weight
        while (done := len(losses)) < len(groups):
            repeats = len(groups) * _is_as_long(groups[0], groups[done])
            loss, _ = self._step(take_steps(samples_data, groups[done]), numbers, False, repeats)
            losses.append(_kept(loss))
            norms += self._grad_norms
            record = self._replayer.replayed if may_repeat and self._is_by_rule() else None
            is_alike = partial(_is_as_long, groups[done])
            if (
                record
                and record.takes_rows
                and (alike := list(takewhile(is_alike, groups[done + 1 :])))
            ):
                batch = Layout(take_steps(samples_data, slice(None))).tensors
                n_runs, more = record.replay_on_rows(batch, torch.stack(alike).numpy())
                if n_runs:
                    losses += more[0].ravel().tolist()
                    norms += more[1].tolist()
        self._grad_norms = norms
        return losses

    @property
    def outputs(self) -> Outputs:
        """The dict of tensors that the loss returned in the last step."""
        if now.recorder and now.recorder.guards is not self._recording:
            refuse_tracing("it reads a step's outputs before it has taken that step")
        return self._outputs

    @property
    def grad_norms(self) -> Sequence[float]:
        """The gradient's norm before clipping, for each step of the last call."""
        refuse_tracing("it reads grad_norms")
        return _floats(self._grad_norms)

    def _mean_grad_norm(self) -> float | Tensor:
        """The mean of `grad_norms`, which stays on a GPU."""
        norms = list(self._grad_norms)
        return torch.stack(norms).mean() if isinstance(norms[0], Tensor) else fmean(norms)

    @property
    def traced(self) -> bool:
        """Whether the last step was replayed."""
        refuse_tracing("it reads traced")
        return self._traced

    def _record_for(self, batch: Any) -> Record | None:
        """The record of a whole step that a call on this batch would replay, if there is one."""
        is_whole = self._is_by_rule()
        return self._replayer.find(self._step_by_rule, (batch, {})) if is_whole else None

    # The step

    def _is_by_rule(self) -> bool:
        """Whether the whole step is tensor code. If not, only its gradient can be replayed.

        Learners must keep the same bits, although one may replay a step that another does not. So
        they pool their gradients, and then all take the optimizer's own step.
        """
        return has_rule(self.optimizer) and not current().learners.are_pooling

    def _step(
        self, batch: Any, numbers: dict[str, Any], may_wait: bool = False, repeats: int = 1
    ) -> tuple[Tensor, Tensor]:
        """Take a step. Returns the loss and the gradient's norm, which the next may overwrite."""
        like = self.optimizer.param_groups[0]["params"][0] if numbers else None
        arguments = batch, {name: _as_tensor(name, x, like) for name, x in numbers.items()}
        if not self._is_by_rule():
            refuse_tracing(f"{type(self.optimizer).__name__} takes its own step")
            return self._step_with_optimizer(arguments, repeats)
        if now.recorder is None:
            may_record = partial(self._may_record, may_wait=may_wait, repeats=repeats)
            return self._replayer(self._step_by_rule, arguments, may_record=may_record)
        return self._step_within_recording(arguments)

    def _step_within_recording(self, arguments: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        """A step as a part of a traceable function, which must not renew the optimizer's state."""
        recorder, state = now.recorder, self._update and self._update.entries
        recorder.guards.keep_result(partial(has_rule, self.optimizer), "an optimizer")
        result = self._step_by_rule(*arguments)
        if not (self._update and self._update.entries is state):
            reason = "it makes an optimizer or replaces its state, or two steps share one"
            recorder.refusal = recorder.refusal or TryAgain(reason)
        return result

    def _step_by_rule(self, batch: Any, numbers: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        loss, outputs, columns = self._differentiate(batch, numbers)
        recorder = now.recorder
        with unrecorded():
            weights = self._weights()
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            update = self._prepared_update(weights)
        if update is None:
            refuse_tracing("its optimizer lists a weight twice, or they differ in dtype or layout")
            norm = clip_gradient(weights, self.max_grad_norm)
            with self._only_if_finite(loss, norm):
                self.optimizer.step()
            return self._finish(loss, norm, outputs, columns)

        if recorder:
            self._watch_update(update)
        with torch.no_grad():
            gradient = recorder.join_gradient(gradients) if recorder else joined(gradients)
            norm = torch.linalg.vector_norm(gradient)
            is_finite = require_finite(loss, norm) if norm.is_cuda else None
            if is_finite is None and not torch._is_all_true(loss.abs() + norm < math.inf):
                refuse_not_finite(loss.item(), norm.item())
            update.step(gradient := update.clip(gradient, norm), is_finite)
        if recorder:
            recorder.after_replay(self._after_replay, self._gradients, gradient, norm, outputs)
        with unrecorded():
            self._leave_gradient(self._gradients, gradient)
        return self._finish(loss, norm, outputs, columns)

    def _step_with_optimizer(
        self, arguments: tuple[Any, ...], repeats: int
    ) -> tuple[Tensor, Tensor]:
        """A step that the optimizer takes itself, on a gradient that may still be replayed."""
        rows = count_rows(arguments[0]) if current().learners.are_pooling else None
        may_record = partial(self._may_record, repeats=repeats)

        def evaluate() -> tuple[Tensor, Tensor, Outputs, Recorded]:
            self.optimizer.zero_grad()  # this may leave gradients, to accumulate them
            kept = [weight.grad for weight in self._weights()]
            if rows == 0:
                loss, outputs, columns = self._without_rows()
            elif now.recorder:
                loss, outputs, columns = self._differentiate(*arguments)
            else:
                with collecting() as columns:
                    loss, outputs = self._replayer(self._gradient, arguments, may_record=may_record)
            if rows is not None:
                loss = pool_gradients(self._weights(), loss, rows).reshape(())
            for weight, earlier in zip(self._weights(), kept, strict=True):
                if earlier is not None:
                    weight.grad = earlier if weight.grad is None else earlier.add_(weight.grad)
            columns = [(name, _copied(value), is_mean) for name, value, is_mean in columns]
            outputs = {name: output.clone() for name, output in outputs.items()}
            norm = clip_gradient(self._weights(), self.max_grad_norm)
            return loss.clone(), norm, outputs, columns

        def closure(known: list[tuple[Tensor, Tensor, Outputs, Recorded]]) -> float:
            loss, norm, *_ = known.pop() if known else evaluate()
            refuse_not_finite(value := loss.item(), norm.item())
            return value

        first = evaluate()
        if needs_closure(self.optimizer):
            closure([first])
            known = [first] if isinstance(self.optimizer, torch.optim.LBFGS) else []
            self.optimizer.step(partial(closure, known))
        else:
            with self._only_if_finite(*first[:2]):
                self.optimizer.step()
        result = self._finish(*first)
        self._traced = not now.recorder and self._replayer.replayed is not None
        return result

    def _without_rows(self) -> tuple[Tensor, Outputs, Recorded]:
        """What stands for the loss in a learner that has no share of a minibatch."""
        for weight in self._weights():
            weight.grad = None
        outputs = {name: x[:0] if x.ndim else x for name, x in self._outputs.items()}
        return torch.zeros((), device=self._device()), outputs, []

    def _gradient(self, batch: Any, numbers: dict[str, Tensor]) -> tuple[Tensor, Outputs]:
        """The part of a step that is replayed if the optimizer takes its own step."""
        loss, outputs, columns = self._differentiate(batch, numbers)
        record_columns(columns)
        if recorder := now.recorder:
            with unrecorded():
                gradients = [weight.grad for weight in self._weights()]
            recorder.after_replay(set_gradients, self._weights, gradients)
        return loss, outputs

    def _differentiate(
        self, batch: Any, numbers: dict[str, Tensor]
    ) -> tuple[Tensor, Outputs, Recorded]:
        """Evaluate the loss, and leave its gradient in `.grad`."""
        with unrecorded():
            weights, layers = self._weights(), self._layers_of_others()
            trained = [weight for weight in weights if weight.requires_grad]
        if now.recorder:
            self._watch(Layout(batch, numbers), layers)
        with layers_in_evaluation_mode(layers), torch.enable_grad(), collecting() as columns:
            with without_waiting(weights[0].is_cuda):
                loss, outputs = _loss_and_outputs(self.loss(batch, **numbers))
            with unrecorded():
                for weight in weights:
                    weight.grad = None
            torch.autograd.backward(loss, inputs=None if self.all_gradients else trained)
        recorder = now.recorder
        with unrecorded():
            if self._iteration is not (iteration := logger_state().iteration):
                self._iteration = iteration
                note_weights_outside(loss, weights)
            if recorder and self.all_gradients and leaves_of(loss) - set(weights):
                recorder.refuse("a tensor outside the optimizer gets a gradient", at_line=False)
        averaged = [(k, value, is_mean or torch.is_tensor(value)) for k, value, is_mean in columns]
        return loss.detach(), outputs, averaged

    def _prepared_update(self, weights: list[Tensor]) -> Update | None:
        """The update for the gradients that the weights have, or None if torch's is better."""
        reached = [weight for weight in weights if weight.grad is not None]
        limit = _MAX_WEIGHTS_IN_TORCH if self._replayer.has_refused else MAX_WEIGHTS
        is_small = weights[0].is_cuda or sum(weight.numel() for weight in reached) <= limit
        if not (is_small and fits_a_vector(reached)) or current().compiler == "none":
            return None
        update = self._update
        if not (
            update
            and update.optimizer is self.optimizer
            and len(update.weights) == len(reached)
            and all(map(is_, update.weights, reached))
            and update.prepare(self.max_grad_norm)
        ):
            update = self._update = Update(self.optimizer, reached)
            update.prepare(self.max_grad_norm)
            self._gradients = Gradients(reached, [w for w in weights if w.grad is None])
        return update

    def _only_if_finite(self, loss: Tensor, norm: Tensor) -> AbstractContextManager[None]:
        """A block for the optimizer's own step, which is an error unless both are finite."""
        weights = self._weights()
        if norm.is_cuda and not any(w.grad is not None and w.grad.is_sparse for w in weights):
            return moving_only_if(require_finite(loss, norm), weights)
        refuse_not_finite(loss.item(), norm.item())
        return nullcontext()

    def _finish(
        self, loss: Tensor, norm: Tensor, outputs: Outputs, columns: Recorded
    ) -> tuple[Tensor, Tensor]:
        record_columns(columns)
        if self.name is not None:
            record_mean(self.name, loss)
        self._outputs, self._traced = outputs, False
        self._recording = now.recorder and now.recorder.guards
        with unrecorded():
            self._grad_norms = [_kept(norm)]
        return loss, norm

    def _after_replay(
        self, gradients: Gradients, gradient: Tensor, norm: Tensor, outputs: Outputs
    ) -> None:
        self._leave_gradient(gradients, gradient)
        self._iteration = logger_state().iteration
        self._outputs = {name: output.clone() for name, output in outputs.items()}
        self._grad_norms, self._traced = [_kept(norm)], True

    def _leave_gradient(self, gradients: Gradients, gradient: Tensor) -> None:
        gradients.leave(gradient)
        vars(self.optimizer)["_opt_called"] = True  # a scheduler checks that a step came first

    def _weights(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def _algorithm(self) -> object:
        owner = getattr(self.loss, "__self__", None)
        return owner if hasattr(owner, "optimize_policy") else logger_state().algorithm

    def _layers_of_others(self) -> list[nn.Module]:
        algo, weights = self._algorithm(), self._weights()
        key = logger_state().iteration, id(algo), *map(id, weights)
        if key != self._other_layers[0]:
            self._other_layers = key, [] if algo is None else layers_not_trained(algo, weights)
        return self._other_layers[1]

    # What a record of the step depends on

    @cached_property
    def _replayer(self) -> Replayer:
        return Replayer(self._report, _EARNINGS, self._device)

    def _device(self) -> torch.device:
        return self.optimizer.param_groups[0]["params"][0].device

    def _may_record(self, layout: Layout, may_wait: bool = False, repeats: int = 1) -> bool:
        """`repeats` counts the steps of an epoch, but is 0 for its smaller last minibatch."""
        weights = self._weights()
        if any(map(is_lazy, weights)):
            return False  # this call gives them their shapes
        size = sum(weight.numel() for weight in weights if weight.requires_grad)
        rows = max((len(tensor) for tensor in layout.tensors if tensor.ndim), default=1)
        if not is_marked(self.loss):
            raise Untraceable("it is not marked @traceable")
        if len({tensor.device for tensor in (*weights, *layout.tensors)}) > 1:
            raise Untraceable("its weights and its batch are not on one device")
        is_on_gpu, activations = weights[0].is_cuda, rows * math.sqrt(size) / _MAX_ACTIVATIONS
        if not repeats and (is_on_gpu or activations > 1):
            return False  # its size may differ in each iteration
        factor = _LARGER_ON_A_GPU if is_on_gpu else 1
        if size > factor * MAX_WEIGHTS or activations > max(factor, min(repeats, _MANY_REPEATS)):
            raise Untraceable("at this size a replay would gain nothing")
        # A marked function that takes this step may be recorded whole at its next call.
        return not (may_wait and self._iteration is not logger_state().iteration)

    def _watch(self, layout: Layout, layers: list[nn.Module]) -> None:
        with (recorder := now.recorder).noting():
            for attributes in map(vars, layers):  # before the step switches them
                if "training" in attributes:
                    recorder.guards.keep_item(attributes, "training")
            recorder.guards.keep_result(self._settings, "a step's loss or optimizer")
            with torch.enable_grad():
                recorder.search.watch(self.loss, self._weights())
            self._may_record(layout, repeats=_MANY_REPEATS)

    def _settings(self) -> tuple[Any, ...]:
        ids = map(id, (self._algorithm(), *self._weights()))
        return self.loss, self.optimizer, self.name, self.all_gradients, *ids

    def _watch_update(self, update: Update) -> None:
        with (recorder := now.recorder).noting():
            recorder.capture(update.tensors())
            revision, reason = update.revision, "it changes an optimizer, or two steps share one"
            # This guard also fills in the optimizer's numbers, before each replay.
            recorder.guards.keep_result(lambda: update.prepare(self.max_grad_norm), "an optimizer")
            recorder.conditions.append((lambda: update.revision == revision, reason))

    def _report(self, reason: str) -> None:
        """Log why a loss is not replayed. A built-in loss goes by the class that it belongs to."""
        loss, name = self.loss, getattr(self.loss, "__qualname__", "the loss")
        if author_of(getattr(loss, "__module__", None)) == "rlkit":
            if not is_marked(loss):
                return
            name = f"the loss of {type(loss.__self__).__name__}" if inspect.ismethod(loss) else name
        log_once(f"The gradient step on {name} runs through autograd and is not traced: {reason}")

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in GradientStep._not_saved}


def _is_as_long(rows: Tensor, other: Tensor) -> bool:
    return rows.shape == other.shape


def _kept(number: Tensor) -> Any:
    """A float, or on a GPU a 0-d copy."""
    return number.clone().reshape(()) if number.is_cuda else number.item()


def _floats(kept: Sequence[Any]) -> Sequence[float]:
    return torch.stack(list(kept)).tolist() if kept and isinstance(kept[0], Tensor) else kept


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _loss_and_outputs(result: object) -> tuple[Tensor, Outputs]:
    loss, outputs = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        given = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss))
        raise InputError(f"a loss must return a tensor with one number, not {given}")
    if not (isinstance(outputs, dict) and all(map(torch.is_tensor, outputs.values()))):
        raise InputError("what a loss returns beside the loss must be a dict of tensors")
    return loss, {name: output.detach().clone() for name, output in outputs.items()}


def _as_tensor(name: str, number: object, like: Any) -> Tensor:
    if isinstance(number, Tensor):
        return number
    if (array := np.asarray(number)).dtype.kind not in "biuf":
        raise InputError(f"{name} must be a number, not {number!r}")
    dtype = like.dtype if array.dtype.kind == "f" else None
    if like.is_cuda and not array.ndim:  # a copy from the host would wait for the GPU
        return torch.full((), array.item(), dtype=dtype, device=like.device)
    return torch.tensor(array if array.ndim else array.item(), dtype=dtype, device=like.device)
