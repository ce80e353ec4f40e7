"""Recording a function without effects on trial rows, also as a graph for any number of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.run.context import current
from rlkit.tracing.check import check_replay, refusing_on_error
from rlkit.tracing.graph import Graph, Node, Ref, RowCount, ref
from rlkit.tracing.marks import Untraceable
from rlkit.tracing.program import Program
from rlkit.tracing.record import is_compiled, record
from rlkit.tracing.reuse import reused
from rlkit.tracing.search import Search

FEW_ROWS, N_ROWS = 3, 5
_MAX_KEPT = 64
_for_any_rows: dict[object, tuple[Node, ...]] = {}  # by the recording on N_ROWS rows


@dataclass(eq=False)
class Recording:
    graph: Graph
    search: Search
    captured: dict[Ref, Tensor]
    inputs: list[np.ndarray]  # those of the trial
    results: dict[str, Tensor]  # what torch gave for them

    def function_for(
        self, inputs: Sequence[np.ndarray], n_constant: int = 0, by_row: bool = False
    ) -> Callable[..., list[np.ndarray]]:
        """A replay for inputs of these shapes, whose results the next call overwrites.

        It keeps the values that the weights, and the first `n_constant` inputs, have now.
        """

        def replay(*given: np.ndarray) -> list[np.ndarray]:
            return program(*given)

        graph, compiled = self.graph, is_compiled(inputs) and not by_row
        arrays = {ref(i): array for i, array in enumerate(inputs)} | graph.captured
        constant = {*graph.captured, *map(ref, range(n_constant))}
        options: dict[str, Any] = {"by_row": by_row, "is_compiled": compiled}
        options["n_rows"] = max((len(array) for array in inputs[:1] if array.ndim), default=0)
        shapes = [(array.shape, array.strides, array.dtype) for array in graph.captured.values()]
        shapes += [(array.shape, (), array.dtype) for array in inputs]
        key = graph.nodes, graph.outputs, shapes, constant, options
        purpose = [node.op for node in graph.nodes], options["n_rows"] <= N_ROWS

        def build() -> Program:
            return Program(graph.frozen(), inputs, constant, **options)

        with refusing_on_error():
            program = reused(replay, purpose, key, build)
            for name, array in program.sources.items():
                array[...] = arrays[name]
            program.refresh()
        return replay

    def checked_function(self) -> Callable[..., list[np.ndarray]]:
        """The replay for the trial's inputs, if it gives what torch gave."""
        replay = self.function_for(self.inputs)
        with refusing_on_error():
            check_replay(replay(*self.inputs), list(self.results.values()), floor=1e-6)
        return replay


def record_for_any_rows(
    function: Callable[..., dict[str, Tensor]], rows: Sequence[Tensor], *others: Tensor
) -> Recording:
    """Record `function(*rows, *others)`, where each of `rows` has N_ROWS rows.

    These calls are not a part of training, so they draw no random number and run no unmarked code.
    """
    recording = record_strictly(function, [*rows, *others])
    graph = recording.graph
    if any(callable(node.op) for node in graph.nodes):
        raise Untraceable("it draws random numbers")
    if (key := (graph.nodes, graph.outputs)) not in _for_any_rows:
        few = record_strictly(function, [*(tensor[:FEW_ROWS] for tensor in rows), *others]).graph
        nodes = tuple(map(Node._make, _merged(few.nodes, graph.nodes)))
        if len(_for_any_rows) > _MAX_KEPT:
            _for_any_rows.clear()
        _for_any_rows[key] = replace(graph, nodes=nodes).pruned().nodes
    return replace(recording, graph=replace(graph, nodes=_for_any_rows[key]))


def record_strictly(function: Callable[..., dict[str, Tensor]], inputs: list[Tensor]) -> Recording:
    """Record one call, which is given up before it runs unmarked code, and has no effects."""
    if current().compiler == "none":
        raise Untraceable("the run's compiler is 'none'")
    # With oneDNN, an LSTM is one operation that the table lacks.
    generator, onednn = torch.get_rng_state(), torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        made = record(partial(function, *inputs), inputs, function, strict=True)
    except Untraceable:
        raise
    except Exception as error:  # if real rows cause it too, torch will raise it for them
        raise Untraceable(f"it failed on {len(inputs[0])} trial rows with {error!r}") from error
    finally:
        torch.backends.mkldnn.enabled = onednn
        torch.set_rng_state(generator)
    recorder, arrays = made.recorder, [tensor.detach().numpy() for tensor in inputs]
    return Recording(recorder.graph(), recorder.search, recorder.captured, arrays, made.result)


def _merged(few: Any, more: Any) -> Any:
    """Merge two recordings, which may differ only in numbers in proportion to the rows."""
    if type(few) is type(more):
        if isinstance(few, list | tuple):
            if len(few) == len(more):
                return tuple(map(_merged, few, more))
        elif few == more:
            return few
        elif type(few) is int and few * N_ROWS == more * FEW_ROWS:
            return RowCount(few // FEW_ROWS)
    raise Untraceable("what it computes depends on the number of rows")
