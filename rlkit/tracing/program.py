"""Turning a graph into a list of calls on arrays that are allocated once."""

import operator
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from rlkit.tracing.graph import Constant, Graph, Node, Ref, RowCount, ref, substituted
from rlkit.tracing.native.fusion import fused
from rlkit.tracing.native.instructions import Instructions, joined
from rlkit.tracing.native.translation import translated
from rlkit.tracing.ops import OPS, joined_gradient
from rlkit.tracing.values import Changes, Tape, Value, arrays_of, at, copy

Call = Callable[[], Any]
REFUSALS = ValueError, IndexError  # what a program raises where torch would raise an error too
_TAKE_MASKS = ("where", "masked_fill")
_NEED_KEYWORD = (np.maximum, np.minimum)


class Program:
    """Computes a graph's outputs and makes its writes, for inputs of the shapes that `inputs` has.

    `held_constant` names the inputs and the captured tensors that keep their values from run to
    run, such as an actor's weights. What depends on those alone is computed only by `refresh`.
    The arrays in `outputs` are overwritten by every run. The writes come after all that can fail,
    so a run that raises has written nothing.

    The calls are NumPy's. With `is_compiled`, those that native/ knows become machine code.
    """

    @np.errstate(all="ignore")
    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[np.ndarray],
        held_constant: Collection[Ref],
        *,
        n_rows: int = 0,
        by_row: bool = False,
        is_compiled: bool = False,
    ) -> None:
        tape = Tape(by_row, is_compiled)
        arrays = {ref(i): np.array(array, order="C") for i, array in enumerate(inputs)}
        sources = {
            name: tape.source(
                array, Changes.ON_REFRESH if name in held_constant else Changes.EACH_RUN
            )
            for name, array in (arrays | graph.captured).items()
        }
        self.sources = {name: source.array for name, source in sources.items()}
        outputs, writes = _lower(graph, tape, sources, n_rows)
        needed = _needed(tape, [*outputs, *writes.values()])
        tape.values.clear()  # they refer to the tape, and the cycle would hold their memory
        read = {arg.owner for value in [*needed, *outputs] for arg in (value, *value.operands)}
        self.inputs = [
            (i, array)
            for i, array in enumerate(arrays.values())
            if sources[ref(i)] in read and ref(i) not in held_constant
        ]

        refreshed = [v for v in needed if v.changes is Changes.ON_REFRESH and v.kind != "view"]
        self._refresh_calls = [call for value in refreshed for call in _numpy_calls(value)]
        self._refresh_sources = [
            source.array
            for source in {arg.owner for value in refreshed for arg in value.operands}
            if source.kind == "source" and source.changes is Changes.ON_REFRESH
        ]
        self._refresh_bytes: list[bytes] = []

        values = [value for value in needed if value.changes is Changes.EACH_RUN]
        values = fused(values, [*outputs, *writes.values()]) if is_compiled else values
        values += _stores(values, outputs, writes, list(sources.values()))
        self._values = list(_allocated(values, outputs, in_place=not is_compiled))
        self._calls_by_value = [
            (is_compiled and translated(value)) or _numpy_calls(value) for value in self._values
        ]
        self._calls = joined([call for calls in self._calls_by_value for call in calls])
        self.draws = any(value.kind == "random" for value in values)
        self.outputs = [value.array for value in outputs]

    @np.errstate(all="ignore")
    def refresh(self) -> None:
        """Compute again what depends only on the values that are held constant."""
        for call in self._refresh_calls:
            call()

    def refresh_if_changed(self) -> None:
        now = [array.tobytes() for array in self._refresh_sources]
        if now != self._refresh_bytes:
            self._refresh_bytes = []  # in case a check fails
            self.refresh()
            self._refresh_bytes = now

    @np.errstate(all="ignore")  # torch overflows without a warning
    def run(self) -> list[np.ndarray]:
        """Compute the outputs from what the caller has written to the arrays in `inputs`.

        Each of those is listed with its place among the graph's inputs.
        """
        deque(map(operator.call, self._calls), 0)  # a loop, without the interpreter
        return self.outputs

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        for index, array in self.inputs:
            array[...] = inputs[index]
        return self.run()

    @np.errstate(all="ignore")
    def run_with_stops(self, at_gradient: Callable[[list[np.ndarray]], None]) -> None:
        """Run, and show the parts of each step's gradient to a function, which may change them."""
        waiting: list[Any] = []
        for value, calls in zip(self._values, self._calls_by_value, strict=True):
            waiting += calls
            if value.function is joined_gradient or value is self._values[-1]:
                deque(map(operator.call, joined(waiting)), 0)
                waiting = []
            if value.function is joined_gradient:
                at_gradient([at(value.array, place) for place in value.args[0]])

    @np.errstate(all="ignore")
    def run_on_rows(
        self, batch: Sequence[np.ndarray], rows: np.ndarray, kept: Sequence[int], before_draws: Call
    ) -> tuple[int, dict[int, np.ndarray]]:
        """Run once for each of `rows` (runs, size), with those of `batch` as the first inputs.

        Returns the number of runs before one was refused, and their values of the outputs `kept`.
        `before_draws` is called before each run that may draw random numbers.
        """
        taken = [(batch[index], array) for index, array in self.inputs if index < len(batch)]
        outputs = [self.outputs[index] for index in kept]
        stacks = [np.empty((len(rows), *output.shape), output.dtype) for output in outputs]
        stacked, n_runs = list(zip(stacks, outputs, strict=True)), 0
        if len(self._calls) == 1 and isinstance(code := self._calls[0], Instructions):
            n_runs = code.run_on_rows(taken, rows, stacked)
        else:
            with suppress(*REFUSALS):
                for picked in rows:
                    before_draws()
                    for array, minibatch in taken:
                        array.take(picked, 0, minibatch, "clip")  # a check would cost a copy
                    deque(map(operator.call, self._calls), 0)
                    for stack, output in stacked:
                        stack[n_runs] = output
                    n_runs += 1
        return n_runs, {index: stack[:n_runs] for index, stack in zip(kept, stacks, strict=True)}


def _lower(
    graph: Graph, tape: Tape, sources: dict[Ref, Value], n_rows: int
) -> tuple[list[Value], dict[Value, Value]]:
    """Note the graph's calls on the tape. Returns the outputs, and each written source's value."""
    values = dict(sources)

    def resolve(arg: Any) -> Any:
        if type(arg) is Ref:
            return values.get(arg, arg)
        if type(arg) is RowCount:
            return arg.factor * n_rows
        return tape.constant(arg.array()) if type(arg) is Constant else arg

    for node in graph.pruned().nodes:
        values.update(_translate(node, tape, resolve))
    targets = {sources[name] for name, _ in graph.writes}

    def apart(value: Value) -> Value:
        """The value in plain memory that no write changes."""
        is_plain = value.array.flags.writeable and min(value.array.strides, default=0) >= 0
        return value if is_plain and value.owner not in targets else value.copy(value.dtype)

    outputs = [apart(values[name]) for name in graph.outputs]
    return outputs, {sources[target]: apart(values[name]) for target, name in graph.writes}


def _translate(node: Node, tape: Tape, resolve: Callable[[Any], Any]) -> dict[Ref, Value]:
    args, kwargs = substituted(node.args, resolve), dict(substituted(node.kwargs, resolve))
    made: Any
    if node.promotes and node.results[0]:
        dtype, kept = node.results[0][1], bool if node.op in _TAKE_MASKS else object
        args = [x.astype(dtype) if type(x) is Value and x.dtype != kept else x for x in args]
    made = (
        tape.note("random", node.op, *args) if callable(node.op) else OPS[node.op](*args, **kwargs)
    )
    if isinstance(made, np.ndarray):
        made = tape.constant(made)
    pairs = zip(node.results, [made] if type(made) is Value else made, strict=False)
    return {result[0]: value.astype(result[1]) for result, value in pairs if result}


def _needed(tape: Tape, results: list[Value]) -> list[Value]:
    """What the results depend on, the checks and the random draws, in the order of computing."""
    needed = set(results)
    for value in reversed(tape.values.values()):
        if value in needed or value.kind in ("check", "random"):
            needed.update([value, *value.operands])
    return [value for value in tape.values.values() if value in needed]


def _stores(
    values: list[Value], outputs: list[Value], writes: dict[Value, Value], sources: list[Value]
) -> list[Value]:
    """The copies that end a program, from each new value into the tensor that it is written to.

    A value needs none if it can be computed right there. Either way, the target owns its memory.
    """
    position = {value: i for i, value in enumerate(values)}
    last_read = {arg.owner: i for i, value in enumerate(values) for arg in value.operands}
    can_fail = (i for i, value in enumerate(values) if value.kind in ("check", "return", "random"))
    last_failure, stores = max(can_fail, default=-1), []
    for target, value in writes.items():
        if (
            value.kind == "elementwise"
            and value.owner is value
            and position.get(value, -1) > max(last_failure, last_read.get(target, 0) - 1)
            and all(arg is target for arg in value.operands if arg.owner is target)
            and _layout(value.array) == _layout(target.array)
            and sum(np.shares_memory(other.array, target.array) for other in sources) == 1
            and all(output.owner is not value for output in outputs)
        ):
            store = value
        else:
            store = Value(value.tape, target.array, Changes.EACH_RUN, "out", copy)
            store.args = value, target.dtype
            stores.append(store)
        store.base, store.array = target, target.array
    return stores


def _layout(array: np.ndarray) -> Any:
    return array.shape, array.strides, array.dtype


def _allocated(values: list[Value], outputs: list[Value], in_place: bool) -> Iterator[Value]:
    """Give each value its memory, and yield those that take a call to compute.

    A result takes the memory of one that is no longer needed, which is still in the cache.
    With `in_place`, that may be one of its own operands.
    """
    last_reader: dict[Value, Value | None]
    last_reader = {arg.owner: value for value in values for arg in value.operands}
    last_reader |= {output.owner: None for output in outputs}
    free: dict[Any, list[np.ndarray]] = defaultdict(list)

    def release(operands: list[Value], reader: Value) -> None:
        for owner in (operand.owner for operand in operands):
            is_temporary = owner.changes is Changes.EACH_RUN and owner.kind != "source"
            if is_temporary and last_reader[owner] is reader and owner.owner is owner:
                last_reader[owner] = None
                free[_layout(owner.array)].append(owner.array)

    for value in values:
        operands = value.operands
        if value.kind == "view":
            value.array = value.function(*arrays_of(value.args))
            continue
        if in_place and value.kind == "elementwise":
            release([operand for operand in operands if operand.owner is operand], value)
        if value.owner is value and (spare := free[_layout(value.array)]):
            value.array = spare.pop()
        yield value
        release(operands, value)


def _numpy_calls(value: Value) -> list[Call]:
    function, args, out = value.function, arrays_of(value.args), value.array
    if value.kind == "parts":
        places = zip(args[0], args[1:], strict=True)
        return [partial(operator.setitem, at(out, place), ..., part) for place, part in places]
    if value.kind == "check":
        return [partial(function, *args)]
    if value.kind == "return":
        return [partial(_assign, out, function, args)]
    if value.kind == "random":
        return [function.into(out, *args)]
    if function is copy:
        return [partial(operator.setitem, out, ..., args[0])]
    if function is np.ndarray.dot or (
        value.kind == "elementwise" and function not in _NEED_KEYWORD
    ):
        return [partial(function, *args, out)]  # this is quicker
    return [partial(function, *args, out=out)]


def _assign(out: np.ndarray, function: Callable[..., Any], args: list[Any]) -> None:
    out[...] = function(*args)
