"""A graph for any number of rows, from recordings on two small batches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkit.tracing.graph import Graph, Node, Ref, RowCount
from rlkit.tracing.marks import Untraceable
from rlkit.tracing.record import record
from rlkit.tracing.search import Search

FEW_ROWS, N_ROWS = 3, 5
_MAX_KEPT = 64
_for_any_rows: dict[object, tuple[Node, ...]] = {}  # by the recording on N_ROWS rows


class Recording(NamedTuple):
    graph: Graph
    search: Search
    captured: dict[Ref, Tensor]
    results: dict[str, Tensor]  # what torch gave for N_ROWS rows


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
    return recording._replace(graph=replace(graph, nodes=_for_any_rows[key]))


def record_strictly(function: Callable[..., dict[str, Tensor]], inputs: list[Tensor]) -> Recording:
    """Record one call, which is given up before it runs unmarked code, and has no effects."""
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
    return Recording(
        made.recorder.graph(), made.recorder.search, made.recorder.captured, made.result
    )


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
