"""One recorded call: the program that is built from it, the check of that, and the replays."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.logger.state import Recorded
from rlkit.logger.table import collecting, record_columns
from rlkit.run.context import current
from rlkit.tracing.check import check_parts, check_replay, check_write, refusing_on_error
from rlkit.tracing.graph import Graph, Ref
from rlkit.tracing.marks import Untraceable
from rlkit.tracing.program import REFUSALS, Program
from rlkit.tracing.recorder import Output, Recorder, map_nested
from rlkit.tracing.reuse import memory_layout, reused
from rlkit.tracing.writes import memory_of, refuse_hidden_aliases


def record(
    function: Callable[[], Any], inputs: Sequence[Tensor], *roots: Any, strict: bool = False
) -> "Record":
    """Call a function of these inputs in torch, and note what it does. See `Recorder`."""
    generator = torch.get_rng_state()
    recorder = Recorder(inputs, *roots, strict=strict)
    with collecting() as columns, recorder.recording():
        result = function()
    return Record(recorder, inputs, generator, result, columns)


def is_compiled(inputs: Iterable[Any]) -> bool:
    """Whether a program for these inputs is compiled. One row would need kernels of its own."""
    return current().compiler == "numba" and [x.shape[:1] for x in inputs if x.ndim][:1] != [(1,)]


class Record:
    """A call that torch has run. `result` and `columns` are what it returned and logged.

    `build` makes it ready for replays, or raises `Untraceable`. A replay returns tensors that the
    next one overwrites.
    """

    graph: Graph
    program: Program
    takes_rows = True  # whether it has `replay_on_rows`
    outlives_iteration = False  # whether a later iteration may take it in place of recording

    def __init__(
        self,
        recorder: Recorder,
        inputs: Sequence[Tensor],
        generator: Tensor,
        result: Any,
        columns: Recorded,
    ) -> None:
        self.result, self.columns = result, columns
        self.recorder, self.guards, self._inputs = recorder, recorder.guards, inputs
        self._generator = generator
        first = len(recorder.outputs)
        self._results = recorder.keep((result, [] if recorder.strict else columns))
        self._kept = range(first, len(recorder.outputs))
        # An input that the call can also reach in another way must stay that very tensor.
        ids = list(map(id, inputs))
        self._pinned = {
            index: tensor
            for index, tensor in enumerate(inputs)
            if id(tensor) in self.guards.tensors or ids.count(id(tensor)) > 1
        }

    def build(self) -> None:
        """Build the program, or take that of an equal record, and check it against torch.

        If it passes, the call's writes and draws are taken back, so that a replay can follow.
        """
        graph = self.graph = self.recorder.graph()
        captured, written = self.recorder.captured, dict(graph.writes)
        arrays = [tensor.detach().numpy() for tensor in self._inputs]
        compiled = is_compiled(arrays)
        constant = {name for name, tensor in captured.items() if not tensor.requires_grad}
        constant = set() if compiled else constant - written.keys()
        shapes = [(array.shape, array.dtype) for array in arrays]
        key = graph.nodes, graph.outputs, written, constant, shapes, compiled

        def build() -> Program:
            refuse_hidden_aliases([captured[name] for name in written], list(captured.values()))
            return Program(graph, arrays, constant, is_compiled=compiled)

        after = {name: graph.captured[name].copy() for name in written}, torch.get_rng_state()
        try:
            with refusing_on_error():
                self._undo()
                self.program = reused(self, memory_layout(captured.values()), key, build)
                self._check(*after)
        except Untraceable:
            for name, values in after[0].items():
                graph.captured[name][...] = values
            torch.set_rng_state(after[1])
            raise
        self._undo()
        outputs = self.program.outputs
        tensors = list(map(torch.from_numpy, outputs))
        self._bind([captured[name] for name in written], tensors, outputs)

    def _undo(self) -> None:
        self.recorder.writes.undo()
        torch.set_rng_state(self._generator)

    def _check(self, written: dict[Ref, np.ndarray], generator: Tensor) -> None:
        """Replay the call from where it began. The arguments are where torch ended."""
        recorder, arrays = self.recorder, self.graph.captured
        before, gradients = (
            {name: arrays[name].copy() for name in written},
            iter(recorder.gradients),
        )

        def at_gradient(parts: list[np.ndarray]) -> None:
            """Go on from torch's gradient, as Adam makes whole steps of mere rounding errors."""
            check_parts(parts, computed := next(gradients))
            for part, tensor in zip(parts, computed, strict=True):
                part[...] = tensor.numpy()

        torch.set_rng_state(self._generator)  # building a program makes its draws too
        self._take_inputs(self._inputs)
        self.program.run_with_stops(at_gradient)
        if not generator.equal(torch.get_rng_state()):
            raise Untraceable("its replay drew other random numbers than torch")
        check_replay(self.program.outputs, [tensor for _, tensor in recorder.outputs], floor=1e-4)
        for name, wanted in written.items():
            check_write(before[name], arrays[name], wanted)

    def _bind(self, written: list[Tensor], tensors: list[Tensor], arrays: list[Any]) -> None:
        """Give the result, the columns and the effects the program's outputs, and free the rest."""
        result, columns = self._results
        self.result = _filled(result, tensors.__getitem__)
        self.columns = _filled(columns, arrays.__getitem__)
        self._effects = [partial(torch.autograd.graph.increment_version, written)]
        for function, *arguments in self.recorder.effects:
            args, kwargs = _filled(arguments, tensors.__getitem__)
            self._effects.append(partial(function, *args, **kwargs))
        # A program copies its inputs at the start, so none may view what it writes before a read.
        self._written_first = set(map(memory_of, written if self.recorder.reads_input_late else ()))
        self._has_lasting_effect = self.recorder.has_lasting_effect
        del self.recorder, self._inputs

    def holds(self, inputs: Sequence[Tensor]) -> bool:
        """Whether a call on these inputs would still do what was recorded."""
        pinned = map(inputs.__getitem__, self._pinned)
        return (
            self.guards.hold()
            and all(map(is_, pinned, self._pinned.values()))
            and (not self._written_first or self._written_first.isdisjoint(map(memory_of, inputs)))
        )

    def replay(self, inputs: Sequence[Tensor]) -> bool:
        """Do all that the call does. False, with nothing done, where torch may raise an error."""
        if not self._run(inputs):
            return False
        record_columns(self.columns)
        for effect in self._effects:
            effect()
        return True

    def _run(self, inputs: Sequence[Tensor]) -> bool:
        self._note_generator()
        try:
            self._take_inputs(inputs)
            self.program.run()
        except REFUSALS:
            self._take_back_draws()
            return False
        return True

    def replay_on_rows(self, batch: Sequence[Tensor], rows: np.ndarray) -> tuple[int, Any]:
        """Replay the call for each of `rows` (n, size), which picks from the first inputs.

        The guards must hold throughout. Returns the number of replays, which is less than n
        where `replay` would return False, and the result with an array (n, ...) for each tensor.
        """
        if self._has_lasting_effect:
            return 0, None
        try:
            self.program.refresh_if_changed()
        except REFUSALS:
            return 0, None
        arrays = [tensor.contiguous().numpy() for tensor in batch]
        n_runs, stacks = self.program.run_on_rows(arrays, rows, self._kept, self._note_generator)
        if n_runs < len(rows):
            self._take_back_draws()
        result, columns = self._results
        if n_runs:
            record_columns(_filled(columns, lambda i: stacks[i].sum(dtype=float) / n_runs), n_runs)
        for effect in self._effects if n_runs == len(rows) else ():
            effect()
        return n_runs, _filled(result, stacks.__getitem__)

    def _note_generator(self) -> None:
        if self.program.draws:
            self._generator = torch.get_rng_state()

    def _take_back_draws(self) -> None:
        """Let torch meet the same random numbers as the run that has failed, and so its error."""
        if self.program.draws:
            torch.set_rng_state(self._generator)

    def _take_inputs(self, inputs: Sequence[Tensor]) -> None:
        self.program.refresh_if_changed()
        for index, array in self.program.inputs:
            array[...] = inputs[index].numpy()


def _filled(value: Any, output: Callable[[int], Any]) -> Any:
    return map_nested(lambda x: output(x.number) if type(x) is Output else x, value)
