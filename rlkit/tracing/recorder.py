"""Running a call in torch, and noting each of its operations."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rlkit.tracing.code_names import LOOKUP_CODE
from rlkit.tracing.conversions import DTYPES, Operation, checked, each_call, holds, operation_of
from rlkit.tracing.effects import now
from rlkit.tracing.graph import CHECK, GRADIENT, Graph, Node, Ref, ref, substituted
from rlkit.tracing.marks import (
    Unmarked,
    Untraceable,
    author_at,
    describe,
    is_trusted,
    lacks_mark,
    refuse_tracing,
)
from rlkit.tracing.search import Search
from rlkit.tracing.writes import Writes, memory_of, place_in_memory

RECORDING = threading.RLock()  # a recording switches some of Python's and torch's global settings

# The keywords that say only where a result goes.
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "out"}
# These take values out of a tensor, or have effects, and the dispatcher may never hear of it.
_ESCAPES = {"item", "tolist", "numpy", "__array__", "__dlpack__", "__float__", "__int__"}
_ESCAPES |= {"__bool__", "__index__", "__repr__", "__format__", "register_hook", "retain_grad"}
_ESCAPES |= {"data_ptr", "untyped_storage"}
_UNWATCHED = {"grad", "_grad", "_version"}  # a tensor's properties
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
# The machinery of a recording, whose code reads nothing of the recorded call's. A gradient
# step tells the recorder itself what it depends on.
_MACHINERY = (
    *(
        "rlkit.tracing.",
        "rlkit.logger.",
        "rlkit.optimizers.gradient",
        "rlkit.optimizers.updates",
    ),
    *("torch._", "torch.overrides", "torch.utils.", "torch.autograd"),
)


class Output(NamedTuple):
    """Stands for the graph's output with this number."""

    number: int


class Recorder:
    """Notes what is computed from `inputs` in the block of `recording`.

    `roots` are where the search for the guards starts: the function, and what else it is given.
    The first thing that cannot be replayed is kept in `refusal`, and the call goes on, so that it
    never has to run twice. With `strict` the refusal is raised, before any unmarked code runs.
    """

    def __init__(self, inputs: Sequence[Tensor], *roots: Any, strict: bool = False) -> None:
        self.search = Search(*roots)
        self.guards = self.search.guards
        self.refusal: Untraceable | None = None
        self.unmarked: Unmarked | None = None
        self.captured: dict[Ref, Tensor] = {}
        self.strict, self._importing, self.is_paused = strict, False, False
        self.outputs: list[tuple[Ref, Tensor]] = []  # each with a copy of what torch gave
        self.gradients: list[list[Tensor]] = []  # of each step
        self.effects: list[tuple[Callable[..., None], Any, Any]] = []
        self.reads_input_late = False  # after a write to a weight or a buffer
        self.has_lasting_effect = False  # one that the next replay's does not supersede
        self.conditions: list[tuple[Callable[[], bool], str]] = []  # for when the call has ended
        self.writes = Writes()
        self._passed: dict[int, CodeType] = {}  # trusted code, which is looked at only once
        self._nodes: list[Node] = []
        # By id: each tensor's value, and the number of writes that had been made by then.
        self._refs: dict[int, tuple[Ref, int]] = {}
        self._tensors: list[Tensor] = []  # while these live, no id or address is used twice
        self._input_memory = set(map(memory_of, inputs))
        for tensor in inputs:
            self._register(tensor)
            if vars(tensor):
                self.refuse("it is given a tensor with attributes of its own", at_line=False)

    @property
    def has_refused(self) -> bool:
        return bool(self.refusal or self.unmarked)

    @contextmanager
    def recording(self) -> Iterator[None]:
        tracer, collects, outer = sys.gettrace(), gc.isenabled(), now.recorder
        with RECORDING, ExitStack() as modes:
            for mode in self._modes():
                modes.enter_context(mode)
            gc.disable()  # a finaliser that ran now would pass for a part of the call
            now.recorder = self
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(tracer)
                now.recorder = outer
                with torch._C.DisableTorchFunction():
                    self.search.finish()
                if collects:
                    gc.enable()
        if self.search.obstacle:
            self.unmarked = None  # a mark would not help
            self.refuse(self.search.obstacle, at_line=False)
        if not (self.has_refused or self.guards.hold()):
            self.refuse(f"it changes {self.guards.changed()}", at_line=False)
        for (_, name), layer in self.search.computed_weights.items():
            if not self.strict and id(weight := getattr(layer, name)) in self._refs:
                self.after_replay(_set_copy, layer, name, weight)
        for condition, reason in self.conditions:
            if not (self.has_refused or condition()):
                self.refuse(reason, at_line=False)

    def _modes(self) -> list[AbstractContextManager[Any]]:
        return [_Functions(self), _Operations(self)]

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        tracer, recorder, was_paused = sys.gettrace(), now.recorder, self.is_paused
        sys.settrace(None)
        now.recorder, self.is_paused = None, True
        try:
            with self._unseen():
                yield
        finally:
            now.recorder, self.is_paused = recorder, was_paused
            sys.settrace(tracer)

    def keep(self, value: Any) -> Any:
        """Make outputs of the tensors in nested containers, and put an `Output` in each's place."""

        def output(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            self.outputs.append((self._ref(leaf), leaf.detach().clone()))
            return Output(len(self.outputs) - 1)

        with self.noting():
            return None if self.has_refused else map_nested(output, value)

    def after_replay(self, function: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Have each replay end with this call, on its own values of the tensors."""
        if self.strict:
            self.refuse("it has an effect")
        if arguments := self.keep((args, kwargs)):
            self.effects.append((function, arguments[0], arguments[1]))

    def capture(self, tensors: Sequence[Tensor]) -> None:
        """Let the call use these tensors, whose memory the caller vouches for."""
        self.guards.tensors.update(zip(map(id, tensors), tensors, strict=True))

    def join_gradient(self, parts: list[Tensor]) -> Tensor:
        """A step's gradient as one vector. The check goes on from torch's value of it."""
        with self.noting():
            vector = torch.cat([part.reshape(-1) for part in parts])
            if not self.has_refused:
                self._add_node(GRADIENT, substituted([parts], self._ref), (), [vector])
                self.gradients.append([part.clone() for part in parts])
        return vector

    def graph(self) -> Graph:
        """The graph that computes the outputs. It raises the refusal, if there is one."""
        if refusal := self.unmarked or self.refusal:
            raise refusal
        written = [pair for pair in self.captured.items() if self.writes.have_touched(pair[1])]
        writes = tuple((name, self._ref(tensor)) for name, tensor in written)
        self._tensors.clear()  # so that a program can take their memory
        captured = {name: tensor.detach().numpy() for name, tensor in self.captured.items()}
        return Graph(tuple(self._nodes), captured, tuple(name for name, _ in self.outputs), writes)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """An unrecorded block, in which `Untraceable` becomes the refusal."""
        try:
            with self.paused():
                yield
        except Untraceable as error:
            self.refuse(str(error))

    def refuse(self, reason: str, at_line: bool = True) -> None:
        self.refusal = self.refusal or Untraceable(reason + _line_at_fault() * at_line)
        if self.strict:
            raise self.refusal

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        """Check a function that starts. This is the hook of `sys.settrace`."""
        if id(code := frame.f_code) in self._passed:
            return None
        module = frame.f_globals.get("__name__") or ""
        if code is refuse_tracing.__code__:
            self.refuse(frame.f_locals["reason"], at_line=False)
        elif module == "rlkit.logger.text":
            if frame.f_back and author_at(frame.f_back) == "user":
                self.refuse("it writes to the log")
        elif code.co_name == "_find_and_load":  # only a process's first call would import
            self._importing, was_importing = True, self._importing
            return None if was_importing else self._on_import
        elif is_trusted(module) and not self._importing:
            self._passed[id(code)] = code
        is_machinery = module.startswith(_MACHINERY) and code is not LOOKUP_CODE
        if self._importing or self.refusal or is_machinery:
            return None
        if not self.unmarked and lacks_mark(frame):
            self.unmarked = Unmarked(f"{describe(code)} is not marked @traceable")
            if self.strict:
                raise self.unmarked
        with torch._C.DisableTorchFunction():  # the search looks at tensors too
            return self._on_line if not self.unmarked and self.search.enter(frame) else None

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            with torch._C.DisableTorchFunction():
                self.search.follow_line(frame)
        return self._on_line

    def _on_import(self, frame: FrameType, event: str, _: Any) -> Any:
        self._importing = event != "return"
        return self._on_import

    def _register(self, tensor: Tensor) -> Ref:
        name = ref(len(self._tensors))
        self._refs[id(tensor)] = name, len(self.writes)
        self._tensors.append(tensor)
        return name

    def _ref(self, value: Any) -> Any:
        """What stands in the graph for an argument."""
        if known := self._refs.get(id(value)):
            name, n_writes = known
            return name if n_writes == len(self.writes) else self._updated(value, name, n_writes)
        if not isinstance(value, Tensor):
            if isinstance(value, torch.Generator):
                raise Untraceable("it draws from a generator of its own")
            return str(value) if isinstance(value, torch.dtype) else value
        if id(value) not in self.guards.tensors or value.grad_fn is not None:
            raise Untraceable("it reads a tensor that is neither an input nor a plain attribute")
        self.captured[name := self._register(self._checked(value))] = value
        self.writes.lasting.add(memory_of(value))
        return self._updated(value, name, 0)

    def _checked(self, tensor: Tensor) -> Tensor:
        return checked(tensor)

    def _updated(self, tensor: Tensor, name: Ref, n_writes: int) -> Ref:
        """The tensor's value now, given that which it had after so many writes.

        The graph has no writes within it: each makes a new value of every tensor that it touches.
        """
        if self.writes.are_lasting and memory_of(tensor) in self._input_memory:
            self.reads_input_late = True
        for written, value in self.writes.since(n_writes, tensor):
            self._refuse_input(tensor)
            if written == (place := place_in_memory(tensor)):
                name = value
            else:
                name = self._add_node("overwritten", (name, place, value, written), (), [tensor])
        self._refs[id(tensor)] = name, len(self.writes)
        return name

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Carry out one of torch's operations, and note it."""
        op = operation_of(func)
        targets = op.targets(args, kwargs) if op.targets else []
        if targets:
            self._note(self._prepare_write, targets)
        made = func(*args, **kwargs)
        if not op.is_foreach:
            self._note(self.add, op, args, kwargs, made, targets)
            return made
        for its_args, result in each_call(args, made):
            self._note(self.add, op, its_args, kwargs, result, [result] * bool(targets))
        return made

    def _note(self, function: Callable[..., None], *args: Any) -> None:
        if not (self.refusal or self.unmarked):
            try:
                with torch._C.DisableTorchFunction():  # `_Functions` may still be listening
                    function(*args)
            except Untraceable as error:
                self.refuse(str(error))

    def _prepare_write(self, targets: list[Tensor]) -> None:
        for target in targets:
            self._ref(target)  # a conversion may drop the tensor that is written to
            if self.strict and memory_of(target) in self.writes.lasting:
                raise Untraceable("it writes to a weight or a buffer")
            self._refuse_input(target)
            self.writes.save(target)

    def _refuse_input(self, written: Tensor) -> None:
        """Refuse a write to an input, or the use of one after a write to a weight that it views."""
        is_given = written.numel() and memory_of(written) in self._input_memory
        if is_given and id(written) not in map(id, self.captured.values()):
            raise Untraceable("it writes to an input")

    def add(self, op: Operation, args: Any, kwargs: Any, made: Any, targets: list[Tensor]) -> None:
        """Note an operation that torch has carried out."""
        name, results = op.name, made if isinstance(made, tuple | list) else [made]
        if op.convert:
            name, args, kwargs = op.convert(name, args, kwargs, results[0])
        named = [pair for pair in kwargs.items() if pair[0] not in _PLACEMENT]
        args, keywords = substituted(args, self._ref), substituted(named, self._ref)
        promotes = op.is_elementwise and results[0].is_floating_point()
        if targets and targets[0] is not results[0]:
            results = [*results, *targets]
        self._add_node(name, args, keywords, results, promotes)
        for target in targets:
            self.writes.add(target, value := self._refs[id(target)][0])
            self._refs[id(target)] = value, len(self.writes)

    def _add_node(
        self, op: Any, args: Any, kwargs: Any, results: Sequence[Any], promotes: bool = False
    ) -> Any:
        refs = [r if r is None else (self._register(checked(r)), DTYPES[r.dtype]) for r in results]
        self._nodes.append(Node(op, args, kwargs, tuple(refs), promotes))
        return refs[0] and refs[0][0]


def _set_copy(layer: object, name: str, weight: Tensor) -> None:
    setattr(layer, name, weight.clone())


def map_nested(change: Callable[[Any], Any], value: Any) -> Any:
    """Plain dicts, lists and tuples like those in `value`, with `change` applied to all else."""
    if type(value) is dict:
        return {key: map_nested(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_nested(change, item) for item in value)
    return change(value)


def with_copies(value: Any) -> Any:
    return map_nested(lambda x: x.clone() if isinstance(x, Tensor) else x, value)


class _Operations(TorchDispatchMode):
    """Sees the operations that torch's functions, and their gradients, come down to."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, tracer, kwargs = self.recorder, sys.gettrace(), kwargs or {}
        if recorder.is_paused:
            return func(*args, **kwargs)
        sys.settrace(None)
        try:
            return recorder.run(func, args, kwargs)
        finally:
            sys.settrace(tracer)


class _Functions(TorchFunctionMode):
    """Sees the calls of torch's functions themselves."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self.recorder.is_paused:
            pass
        elif name in _ESCAPES or func is Tensor.backward:
            self.recorder.refuse(f"it calls {name}() on a tensor")
        elif name == "__set__" and func.__self__.__name__ in ("data", "grad", "_grad"):
            self.recorder.refuse(f"it replaces a tensor's {func.__self__.__name__}")
        elif name == "__get__" and getattr(func.__self__, "__name__", "") in _UNWATCHED:
            self.recorder.refuse(f"it reads a tensor's {func.__self__.__name__}")
        elif name == CHECK:  # a distribution's check of its arguments, which a replay repeats
            passes = func(*args)
            with torch._C._DisableTorchDispatch():
                return bool(passes) or self.recorder.strict  # made-up rows need not pass
        elif name in _CONSTRUCTORS or name.endswith("etitem__"):
            data = [*args, *kwargs.values()]
            if holds(data, np.ndarray):
                self.recorder.refuse("it makes a tensor from NumPy data")
            if holds(
                [x for x in data if isinstance(x, list if "item" in name else Sequence)], Tensor
            ):
                self.recorder.refuse("it makes a tensor from a list of tensors")
        elif name == "one_hot" and (n := (*args, *kwargs.values(), -1)[1]) > 0:
            # torch's own reads the indices, to check their range.
            zeros = args[0].new_zeros((*args[0].shape, n))
            return zeros.scatter(-1, args[0].unsqueeze(-1), 1)
        return func(*args, **kwargs)


def _line_at_fault() -> str:
    """The innermost line of the user's within the recorded call, or else of rlkit's."""
    frame: FrameType | None = sys._getframe()
    ours = ""
    while frame and frame.f_code.co_name not in ("record", "record_on_gpu"):
        line = f", at {frame.f_code.co_filename}:{frame.f_lineno}"
        if author_at(frame) == "user":
            return line
        if author_at(frame) == "rlkit" and not frame.f_globals["__name__"].startswith(_MACHINERY):
            ours = ours or line
        frame = frame.f_back
    return ours
