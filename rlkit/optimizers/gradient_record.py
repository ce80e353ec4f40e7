"""One recorded call of a loss and its gradient, and the replays of it."""

from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkit.logger.state import Recorded
from rlkit.tracing.batches import Layout
from rlkit.tracing.check import check_replay, refusing_on_error
from rlkit.tracing.marks import Untraceable
from rlkit.tracing.program import Program
from rlkit.tracing.record import Recorder


class Evaluation(NamedTuple):
    """The results of a loss.

    A replay gives an array in `gradients` for each of `weights`. Autograd sets `.grad` instead.
    """

    loss: float
    outputs: dict[str, Tensor]
    columns: Recorded
    weights: Sequence[Tensor]
    gradients: Sequence[np.ndarray] = ()
    record: "Record | None" = None  # the one that was replayed


class Record:
    """A recorded call of a loss and its gradient.

    A replay gives None where torch may raise an error, so that autograd can raise it.
    """

    program: Program

    def __init__(
        self,
        recorder: Recorder,
        layout: Layout,
        weights: list[Tensor],
        loss: Tensor,
        outputs: dict[str, Tensor],
        columns: Recorded,
    ) -> None:
        self.guards, self._output_names = recorder.guards, list(outputs)
        self._keyed = recorder.roots, weights  # the key of this record has their ids
        self._weights = [weight for weight in weights if weight.grad is not None]
        self._means = [name for name, value in columns if isinstance(value, Tensor)]
        self._constants = [column for column in columns if not isinstance(column[1], Tensor)]
        self._computed: list[Any] = [
            loss,
            *(value for _, value in columns if isinstance(value, Tensor)),
            *outputs.values(),
            *(weight.grad for weight in self._weights),
        ]
        self._graph = recorder.graph(self._computed)
        self._held_constant = {
            ref for ref, held in recorder.captured.items() if not held.requires_grad
        }
        memory = [(t.data_ptr(), t.shape, t.stride(), t.dtype) for t in recorder.captured.values()]
        self.identity = self._graph.nodes, self._graph.outputs, self._held_constant, memory
        if others := layout.others - ({"paths", "episodes"} - self.guards.texts):
            raise Untraceable(f"it is given {min(others)!r}, which is not a tensor")
        if len(set(self._weights)) < len(self._weights):
            raise Untraceable("its optimizer lists a weight twice")
        if any(tensor.requires_grad for tensor in layout.tensors):
            raise Untraceable("a tensor of its batch requires a gradient")
        if len({weight.dtype for weight in self._weights}) != 1:
            raise Untraceable("its weights do not have one dtype")
        # An input that the loss can also reach in another way must stay that very tensor.
        ids = list(map(id, layout.tensors))
        self._pinned = {
            index: tensor
            for index, tensor in enumerate(layout.tensors)
            if id(tensor) in self.guards.tensors or ids.count(id(tensor)) > 1
        }

    def check(self, layout: Layout, generator: Tensor, earlier: list["Record"]) -> Evaluation:
        """Replay the recorded call, with the same random numbers. An equal one of the `earlier`
        records saves building the program again, but not this check."""
        after = torch.get_rng_state()
        try:
            with refusing_on_error():
                inputs = [tensor.numpy() for tensor in layout.tensors]
                built = (other.program for other in earlier if other.identity == self.identity)
                self.program = next(built, None) or Program(
                    self._graph, inputs, self._held_constant
                )
                torch.set_rng_state(generator)
                self._write_inputs(layout)
                evaluation = self._run()
            if not after.equal(torch.get_rng_state()):
                raise Untraceable("its replay drew other random numbers than torch")
        finally:
            torch.set_rng_state(after)
        first_gradient = -len(self._weights)
        replayed, computed, self._computed = self.program.outputs, self._computed, []
        check_replay(replayed[:first_gradient], computed[:first_gradient], floor=1e-4)
        largest = max(np.abs(array).max(initial=0) for array in replayed[first_gradient:])
        check_replay(replayed[first_gradient:], computed[first_gradient:], 1e-5 * largest + 1e-6)
        return evaluation

    def holds(self, layout: Layout) -> bool:
        pinned = map(layout.tensors.__getitem__, self._pinned)
        return self.guards.hold() and all(map(is_, pinned, self._pinned.values()))

    def replay(self, layout: Layout) -> Evaluation | None:
        self._write_inputs(layout)
        return self._run_unless_refused()

    def replay_on_rows(self, arrays: Sequence[np.ndarray], rows: np.ndarray) -> Evaluation | None:
        """Replay with these rows of `arrays` as the first inputs. The others stay as they were."""
        for index, array in self.program.inputs:
            if index < len(arrays):
                arrays[index].take(rows, 0, array, "clip")  # checking the rows would cost a copy
        return self._run_unless_refused()

    def _write_inputs(self, layout: Layout) -> None:
        for index, array in self.program.inputs:
            array[...] = layout.tensors[index].numpy()

    def _run_unless_refused(self) -> Evaluation | None:
        try:
            return self._run()
        except (ValueError, IndexError):
            return None

    def _run(self) -> Evaluation:
        self.program.refresh_if_changed()
        results = iter(self.program.run())
        loss = next(results).item()
        columns = [*self._constants, *zip(self._means, results, strict=False)]
        outputs = {name: torch.from_numpy(next(results).copy()) for name in self._output_names}
        return Evaluation(loss, outputs, columns, self._weights, list(results), self)
