"""Turning a graph into a list of NumPy calls on arrays that are allocated once."""

import operator
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from rlkit.tracing.graph import Constant, Graph, Node, Ref, RowCount, ref, substituted
from rlkit.tracing.ops import OPS
from rlkit.tracing.values import Changes, Tape, Value, arrays_of

Call = Callable[[], Any]
_TAKE_MASKS = ("where", "masked_fill")
_NEED_KEYWORD = (np.maximum, np.minimum)


class Program:
    """Computes a graph's outputs, for inputs of the shapes that `inputs` has.

    `held_constant` names the inputs and the captured tensors that keep their values from run to
    run, such as an actor's weights. What depends on those alone is computed only by `refresh`.
    The arrays in `outputs` are overwritten by every run.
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
    ) -> None:
        tape = Tape(by_row)
        sources = {ref(i): np.array(array, order="C") for i, array in enumerate(inputs)}
        values = {
            name: tape.source(
                array, Changes.ON_REFRESH if name in held_constant else Changes.EACH_RUN
            )
            for name, array in (sources | graph.captured).items()
        }

        def resolve(arg: Any) -> Any:
            if type(arg) is Ref:
                return values.get(arg, arg)
            if type(arg) is RowCount:
                return arg.factor * n_rows
            return tape.constant(arg.array()) if type(arg) is Constant else arg

        for node in graph.pruned().nodes:
            values.update(_translate(node, tape, resolve))
        outputs = [values[name] for name in graph.outputs]
        needed = _needed(tape, outputs)
        read = {arg.owner for value in [*needed, *outputs] for arg in (value, *_operands(value))}

        self.inputs = [
            (i, a)
            for i, a in enumerate(sources.values())
            if values[ref(i)] in read and ref(i) not in held_constant
        ]
        refreshed = [v for v in needed if v.changes is Changes.ON_REFRESH and v.kind != "view"]
        self._refresh_calls = list(map(_call, refreshed))
        self._refresh_sources = [
            source.array
            for source in {arg.owner for value in refreshed for arg in _operands(value)}
            if source.kind == "source" and source.changes is Changes.ON_REFRESH
        ]
        self._refresh_bytes: list[bytes] = []
        self._calls = _allocate([v for v in needed if v.changes is Changes.EACH_RUN], outputs)
        self.outputs = [value.array for value in outputs]
        tape.values.clear()  # they refer to the tape, and the cycle would hold their memory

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


def _operands(value: Value) -> list[Value]:
    return [arg for arg in value.args if type(arg) is Value]


def _needed(tape: Tape, outputs: list[Value]) -> list[Value]:
    """What the outputs depend on, the checks and the random draws, in the order of computing."""
    needed = set(outputs)
    for value in reversed(tape.values.values()):
        if value in needed or value.kind in ("check", "random"):
            needed.update([value, *_operands(value)])
    return [value for value in tape.values.values() if value in needed]


def _allocate(values: list[Value], outputs: list[Value]) -> list[Call]:
    """The calls that compute the values.

    A result takes the memory of one that is no longer needed, which is still in the cache.
    """
    last_reader: dict[Value, Value | None]
    last_reader = {arg.owner: value for value in values for arg in _operands(value)}
    last_reader |= {output.owner: None for output in outputs}
    free: dict[Any, list[np.ndarray]] = defaultdict(list)

    def layout(array: np.ndarray) -> Any:
        return array.shape, array.strides, array.dtype

    def release(operands: list[Value], reader: Value) -> None:
        for owner in (operand.owner for operand in operands):
            is_temporary = owner.changes is Changes.EACH_RUN and owner.kind != "source"
            if is_temporary and last_reader[owner] is reader:
                last_reader[owner] = None
                free[layout(owner.array)].append(owner.array)

    calls = []
    for value in values:
        operands = _operands(value)
        if value.kind == "view":
            value.array = value.function(*arrays_of(value.args))
            continue
        if value.kind == "elementwise":  # it may write over an operand
            release([operand for operand in operands if operand.owner is operand], value)
        if spare := free[layout(value.array)]:
            value.array = spare.pop()
        calls.append(_call(value))
        release(operands, value)
    return calls


def _call(value: Value) -> Call:
    if value.kind == "check":
        return partial(value.function, *arrays_of(value.args))
    if value.kind in ("return", "random"):
        return partial(_assign, value.array, value.function, arrays_of(value.args))
    if value.function is np.ndarray.dot or (
        value.kind == "elementwise" and value.function not in _NEED_KEYWORD
    ):
        return partial(value.function, *arrays_of(value.args), value.array)  # this is quicker
    return partial(value.function, *arrays_of(value.args), out=value.array)


def _assign(out: np.ndarray, function: Callable[..., Any], args: list[Any]) -> None:
    out[...] = function(*args)
