"""Deciding whether a call is replayed, recorded, or simply run in torch."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlkit.logger.state import state as logger_state
from rlkit.logger.table import record_columns
from rlkit.run.context import current
from rlkit.tracing.batches import Layout
from rlkit.tracing.gpu_record import record_on_gpu, require_capturable
from rlkit.tracing.marks import TryAgain, Untraceable
from rlkit.tracing.record import Record, record
from rlkit.tracing.recorder import map_nested
from rlkit.tracing.watchable import PLAIN

# A recording costs many calls, so where shapes or attributes keep changing it must not be made each
# time. An iteration starts with some credit, and other calls earn more.
_FIRST_CREDIT, _RECORDING_COST = 300, 100
_MAX_RECORDS_OF_A_LAYOUT = 4


class Replayer:
    """The records of one function in this iteration.

    Each iteration decides anew when to record, so that a resumed run makes the same choices. Equal
    records share a program. On a GPU, where a recording costs about as much as an iteration's
    replays, one that ran none of the user's code is not made again while its guards hold.
    `replayed` is the record that the last call replayed, or None.

    report: is given the reason why calls are not replayed.
    earnings: the credit for a replay, and for a call that finds no record and makes none.
    device: gives the device that the function computes on.
    """

    def __init__(
        self,
        report: Callable[[str], None],
        earnings: tuple[int, int],
        device: Callable[[], torch.device],
    ) -> None:
        self._report, self._earnings, self.device = report, earnings, device
        self.dependents: dict[Hashable, object] = {}  # these are kept alive with it
        self._iteration: object = None
        self._records: dict[Hashable, list[Record]] = {}
        self._earlier: dict[Hashable, list[Record]] = {}  # of the last iteration
        self.replayed: Record | None = None
        self.has_refused = False  # in this iteration

    def __call__(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        *roots: Any,
        may_record: Callable[[Layout], bool] = lambda layout: True,
    ) -> Any:
        """Give `function(*arguments)`. Guards start from the `roots`.

        `may_record` is asked before a recording, and may raise `Untraceable`.
        """
        state, self.replayed = logger_state(), None
        if self._iteration is not state.iteration:
            self._iteration, self._credit = state.iteration, _FIRST_CREDIT
            self._earlier = {
                key: [each for each in records if each.outlives_iteration]
                for key, records in self._records.items()
            }
            self._records, self.has_refused = defaultdict(list), False
        if self.has_refused or current().compiler == "none":
            return function(*arguments)
        records, holding = self._look_up(function, layout := Layout(*arguments))
        if holding:
            self._credit += self._earnings[0]
            return self._replay(holding, layout, function, arguments)
        if self._credit < _RECORDING_COST:
            self._credit += self._earnings[1]
            if len(records) > 1:
                self._report(f"it reads {records[0].guards.changed()}, which keeps changing")
            elif not records and layout.has_plain_entries:
                self._report("the shapes or the plain values in its batch keep changing")
            return function(*arguments)

        is_on_gpu = (device := self.device()).type == "cuda"
        try:
            if is_on_gpu:
                require_capturable(device, layout.tensors)
            is_due = may_record(layout)
        except Untraceable as refusal:
            is_due = False
            self._refuse(refusal)
        if not is_due:
            return function(*arguments)
        self._credit -= _RECORDING_COST
        if not (new := _holding(self._earlier.get(_key(function, layout), []), layout)):
            self._earlier = {}  # which frees their programs for an equal record
            recorded: Callable[..., Record]
            recorded = partial(record_on_gpu, device) if is_on_gpu else record
            new = recorded(partial(function, *arguments), layout.tensors, *roots)
            try:
                if self._iteration is not state.iteration:
                    new.recorder.refuse("it ends an iteration", at_line=False)
                _check_arguments(new, layout, Layout(*arguments))
                new.build()
            except Untraceable as refusal:
                if not isinstance(refusal, TryAgain) or self._credit < _RECORDING_COST:
                    self._refuse(refusal)
                record_columns(new.columns)
                return new.result
        records[:] = [new, *records][:_MAX_RECORDS_OF_A_LAYOUT]
        # The replay's result is the call's, so that its bits do not depend on when it is recorded.
        return self._replay(new, layout, function, arguments)

    def find(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Record | None:
        """The record that this call would replay, if there is one already that takes rows."""
        if self._iteration is not logger_state().iteration or self.has_refused:
            return None
        if self.replayed and not self.replayed.takes_rows:
            return None  # and the guards need not be asked
        found = self._look_up(function, Layout(*arguments))[1]
        return found if found and found.takes_rows else None

    def _look_up(self, function: Hashable, layout: Layout) -> tuple[list[Record], Record | None]:
        """The records of calls like this one, and the first of them that still holds."""
        records = self._records[_key(function, layout)]
        return records, _holding(records, layout)

    def _replay(
        self, record: Record, layout: Layout, function: Callable[..., Any], arguments: Any
    ) -> Any:
        if not record.replay(layout.tensors):
            return function(*arguments)  # which raises torch's own error
        self.replayed = record
        return record.result

    def _refuse(self, refusal: Untraceable) -> None:
        self.has_refused = True
        self._report(str(refusal))


def _key(function: Hashable, layout: Layout) -> Hashable:
    return function, layout.key, *logger_state().tabular_prefixes


def _holding(records: list[Record], layout: Layout) -> Record | None:
    for each in records:
        if each.holds(layout.tensors):
            return each
    return None


def _check_arguments(record: Record, before: Layout, after: Layout) -> None:
    """Refuse a call whose arguments or result a replay could not stand in for."""
    refuse = partial(record.recorder.refuse, at_line=False)
    if not after.is_just(before):
        refuse("it changes its batch")
    if others := before.others - ({"paths", "episodes"} - record.guards.texts):
        refuse(f"it is given {min(others)!r}, which is not a tensor")
    if any(tensor.requires_grad for tensor in before.tensors):
        refuse("a tensor of its batch requires a gradient")

    def check_result(value: object) -> None:
        if value.requires_grad if isinstance(value, Tensor) else type(value) not in PLAIN:
            refuse("it returns something other than plain values and detached tensors")

    map_nested(check_result, record.result)
