"""A loss and its gradient: through autograd, or by replaying an earlier call of this iteration."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from rlkit.checks import InputError
from rlkit.logger.state import Recorded
from rlkit.logger.state import state as logger_state
from rlkit.logger.table import collecting
from rlkit.logger.text import log_once
from rlkit.optimizers.gradient_record import Evaluation, Record
from rlkit.optimizers.untrained import leaves_of, note_weights_outside
from rlkit.tracing.batches import Layout
from rlkit.tracing.marks import Untraceable, author_of, is_marked
from rlkit.tracing.record import Recorder

# Past these sizes the arithmetic is the cost, and torch is at least as good at that as NumPy.
MAX_WEIGHTS, _MAX_WEIGHTS_TIMES_ROWS = 2**18, 2**26

# A recording costs several calls through autograd, so where shapes or attributes keep changing it
# must not be made each time. An iteration starts with some credit, and other calls earn more.
_FIRST_CREDIT, _RECORDING_COST, _EARNED_BY_REPLAY, _EARNED_BY_AUTOGRAD = 300, 100, 25, 1
_MAX_RECORDS_OF_A_LAYOUT = 4


class Gradients:
    """Evaluates a loss and its gradient, by a replay where that is possible and pays.

    It keeps records for one iteration only, so that a resumed run makes the same choices.
    With `fills_all`, tensors that are not among the weights get their gradients too.
    """

    def __init__(self, fills_all: bool) -> None:
        self._fills_all = fills_all
        self._iteration: object = None
        self._records: dict[Hashable, list[Record]] = {}

    def __call__(
        self,
        loss: Callable[..., Any],
        weights: list[Tensor],
        batch: Any,
        numbers: dict[str, Tensor],
    ) -> Evaluation:
        state = logger_state()
        if self._iteration is not state.iteration:
            self._iteration, self._credit, self._refused = state.iteration, _FIRST_CREDIT, False
            self._earlier, self._records = self._records, defaultdict(list)
            self._is_first_call = True
        if not self._refused:
            layout = Layout(batch, numbers)
            key = id(loss), layout.key, *state.tabular_prefixes, *map(id, weights)
            records = self._records[key]
            for record in records:
                if record.holds(layout):
                    self._credit += _EARNED_BY_REPLAY
                    return record.replay(layout) or self._evaluated(
                        *self._differentiate(loss, weights, batch, numbers), weights
                    )
            if self._credit < _RECORDING_COST:
                self._credit += _EARNED_BY_AUTOGRAD
                if len(records) > 1:
                    _report(loss, f"it reads {records[0].guards.changed()}, which keeps changing")
                elif not records and layout.has_plain_entries:
                    _report(loss, "the shapes or the plain values in its batch keep changing")
            elif self._may_record(loss, weights, layout):
                self._credit -= _RECORDING_COST
                return self._record(loss, weights, batch, numbers, layout, key)
        return self._evaluated(*self._differentiate(loss, weights, batch, numbers), weights)

    def _may_record(self, loss: Callable[..., Any], weights: list[Tensor], layout: Layout) -> bool:
        if any(map(is_lazy, weights)):
            return False  # this call gives them their shapes
        size = sum(weight.numel() for weight in weights if weight.requires_grad)
        rows = max((len(tensor) for tensor in layout.tensors if tensor.ndim), default=1)
        if not is_marked(loss):
            if author_of(getattr(loss, "__module__", None)) != "rlkit":
                _report(loss, "it is not marked @traceable")
        elif not all(tensor.is_cpu for tensor in (*weights, *layout.tensors)):
            _report(loss, "it is on a GPU")
        elif size > MAX_WEIGHTS or size * rows > _MAX_WEIGHTS_TIMES_ROWS:
            _report(loss, "at this size a replay would gain nothing")
        else:
            return True
        self._refused = True
        return False

    def _differentiate(
        self,
        loss: Callable[..., Any],
        weights: list[Tensor],
        batch: Any,
        numbers: dict[str, Tensor],
    ) -> tuple[Tensor, dict[str, Tensor], Recorded]:
        with torch.enable_grad(), collecting() as columns:
            value, outputs = _loss_and_outputs(loss(batch, **numbers))
        for weight in weights:
            weight.grad = None
        trained = [weight for weight in weights if weight.requires_grad]
        torch.autograd.backward(value, inputs=None if self._fills_all else trained)
        return value, outputs, columns

    def _record(
        self,
        loss: Callable[..., Any],
        weights: list[Tensor],
        batch: Any,
        numbers: dict[str, Tensor],
        layout: Layout,
        key: Hashable,
    ) -> Evaluation:
        generator = torch.get_rng_state()
        with torch.enable_grad():
            recorder = Recorder(layout.tensors, loss)
        with recorder.recording():
            results = self._differentiate(loss, weights, batch, numbers)
        try:
            if not Layout(batch, numbers).is_just(layout):
                recorder.refuse("it changes its batch", at_line=False)
            if self._fills_all and leaves_of(results[0]) - set(weights):
                recorder.refuse("a tensor outside the optimizer gets a gradient", at_line=False)
            record = Record(recorder, layout, weights, *results)
            evaluation = record.check(layout, generator, self._earlier.get(key, []))
        except Untraceable as refusal:
            _report(loss, str(refusal))
            self._refused = True
            return self._evaluated(*results, weights)
        self._records[key] = [record, *self._records[key]][:_MAX_RECORDS_OF_A_LAYOUT]
        self._note_reach(results[0], weights)
        # The replay's result is the step's, so that its bits do not depend on when it is recorded.
        return evaluation

    def _evaluated(
        self, loss: Tensor, outputs: dict[str, Tensor], columns: Recorded, weights: list[Tensor]
    ) -> Evaluation:
        self._note_reach(loss, weights)
        reached = [weight for weight in weights if weight.grad is not None]
        return Evaluation(loss.item(), outputs, columns, reached)

    def _note_reach(self, loss: Tensor, weights: list[Tensor]) -> None:
        if self._is_first_call:  # of the iteration
            self._is_first_call = False
            note_weights_outside(loss, weights)


def _loss_and_outputs(result: object) -> tuple[Tensor, dict[str, Tensor]]:
    loss, outputs = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        given = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss))
        raise InputError(f"a loss must return a tensor with one number, not {given}")
    if not (isinstance(outputs, dict) and all(map(torch.is_tensor, outputs.values()))):
        raise InputError("what a loss returns beside the loss must be a dict of tensors")
    return loss, {name: output.detach().clone() for name, output in outputs.items()}


def _report(loss: Callable[..., Any], reason: str) -> None:
    """Log why a loss is not replayed. A built-in loss goes by the class that it belongs to."""
    name = getattr(loss, "__qualname__", "the loss")
    if author_of(getattr(loss, "__module__", None)) == "rlkit" and hasattr(loss, "__self__"):
        name = f"the loss of {type(loss.__self__).__name__}"
    log_once(f"The gradient step on {name} runs through autograd and is not traced: {reason}")
