"""Running a call in torch, and noting each of its operations."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import compress
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from rlkit.tracing.code_names import LOOKUP_CODE
from rlkit.tracing.graph import CHECK, Constant, Graph, Node, Ref, ref, substituted
from rlkit.tracing.marks import (
    Unmarked,
    Untraceable,
    author_at,
    describe,
    lacks_mark,
    refuse_tracing,
)
from rlkit.tracing.ops import OPS
from rlkit.tracing.search import Search

RECORDING = threading.RLock()  # a recording switches some of Python's and torch's global settings

_DTYPE_NAMES = "float32 float64 int64 int32 int16 int8 uint8 bool"
_DTYPES = {getattr(torch, name): name for name in _DTYPE_NAMES.split()}
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "expand"}
_FILLS: dict[str, Any] = {"zeros": 0, "zero": 0, "empty": 0, "empty_strided": 0, "ones": 1}
_FILLS |= dict.fromkeys(["full", "fill", "scalar_tensor", "copy"])  # by an argument
_DRAWS = ("rand", "normal", "uniform", "bernoulli", "multinomial", "exponential")
# These take values out of a tensor, or have effects, and the dispatcher may never hear of it.
_ESCAPES = {"item", "tolist", "numpy", "__array__", "__dlpack__", "__float__", "__int__"}
_ESCAPES |= {"__bool__", "__index__", "__repr__", "__format__", "register_hook", "retain_grad"}
_ESCAPES |= {"data_ptr", "untyped_storage"}
_UNWATCHED = {"grad", "_grad", "_version"}  # a tensor's properties
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
# The machinery of a recording, whose code reads nothing of the recorded call's.
_MACHINERY = (
    *("rlkit.tracing.", "rlkit.logger."),
    *("torch._", "torch.overrides", "torch.utils.", "torch.autograd"),
)


class Recorder:
    """Notes what is computed from `inputs` in the block of `recording`.

    `roots` are where the search for the guards starts: the function, and what else it is given.
    The first thing that cannot be replayed is kept in `refusal`, and the call goes on, so that it
    never has to run twice. With `strict` the refusal is raised, before any unmarked code runs.
    """

    def __init__(self, inputs: Sequence[Tensor], *roots: Any, strict: bool = False) -> None:
        self.roots, self.search = roots, Search(*roots)
        self.guards = self.search.guards
        self.refusal: Untraceable | None = None
        self.unmarked: Unmarked | None = None
        self.captured: dict[Ref, Tensor] = {}
        self.strict, self._importing = strict, False
        self._nodes: list[Node] = []
        self._refs: dict[int, Ref | None] = {}  # by id; None once a write has outdated it
        self._tensors: list[Tensor] = []  # while these live, no id or address is used twice
        self._addresses: list[int] = []  # of their memory; found only once something is written
        self._inputs = inputs
        for tensor in inputs:
            self._register(tensor)
            if vars(tensor):
                self.refuse("it is given a tensor with attributes of its own", at_line=False)

    @contextmanager
    def recording(self) -> Iterator[None]:
        tracer, collects = sys.gettrace(), gc.isenabled()
        with RECORDING, _Functions(self), _Operations(self):
            gc.disable()  # a finaliser that ran now would pass for a part of the call
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(tracer)
                self.search.finish()
                if collects:
                    gc.enable()
        if self.search.obstacle:
            self.unmarked = None  # a mark would not help
            self.refuse(self.search.obstacle, at_line=False)
        if not (self.unmarked or self.guards.hold()):
            self.refuse(f"it changes {self.guards.changed()}", at_line=False)

    def graph(self, outputs: Sequence[Tensor]) -> Graph:
        """The graph that computes these outputs. It raises the refusal, if there is one."""
        if refusal := self.unmarked or self.refusal:
            raise refusal
        refs = substituted(outputs, self._ref)
        captured = {name: tensor.detach().numpy() for name, tensor in self.captured.items()}
        return Graph(tuple(self._nodes), captured, refs)

    def refuse(self, reason: str, at_line: bool = True) -> None:
        self.refusal = self.refusal or Untraceable(reason + _line_at_fault() * at_line)
        if self.strict:
            raise self.refusal

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        """Check a function that starts. This is the hook of `sys.settrace`."""
        module = frame.f_globals.get("__name__") or ""
        if frame.f_code is refuse_tracing.__code__:
            self.refuse(frame.f_locals["reason"], at_line=False)
        if module == "rlkit.logger.text" and frame.f_back and author_at(frame.f_back) == "user":
            self.refuse("it writes to the log")
        is_machinery = module.startswith(_MACHINERY) and frame.f_code is not LOOKUP_CODE
        if self._importing or self.refusal or is_machinery:
            return None
        if frame.f_code.co_name == "_find_and_load":  # only a process's first call would import
            self._importing = True
            return self._on_import
        if not self.unmarked and lacks_mark(frame):
            self.unmarked = Unmarked(f"{describe(frame.f_code)} is not marked @traceable")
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
        self._refs[id(tensor)] = name = ref(len(self._tensors))
        self._tensors.append(tensor)
        return name

    def _ref(self, value: Any) -> Any:
        """What stands in the graph for an argument."""
        if name := self._refs.get(id(value)):
            return name
        if not isinstance(value, Tensor):
            if isinstance(value, torch.Generator):
                raise Untraceable("it draws from a generator of its own")
            return str(value) if isinstance(value, torch.dtype) else value
        if id(value) in self._refs:
            raise Untraceable("it reads a tensor after writing to a part of it")
        if id(value) not in self.guards.tensors or value.grad_fn is not None:
            raise Untraceable("it reads a tensor that is neither an input nor a plain attribute")
        self.captured[name := self._register(_checked(value))] = value
        return name

    def add(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], made: Any) -> None:
        op, writes, is_pointwise, convert = _properties(func)
        results = made if isinstance(made, tuple | list) else [made]
        if writes:
            self._ref(args[0])  # a conversion may drop the tensor that is written to
        if convert:
            op, args, kwargs = convert(op, args, kwargs, results[0])
        named = [pair for pair in kwargs.items() if pair[0] not in _PLACEMENT]
        args, keywords = substituted(args, self._ref), substituted(named, self._ref)
        refs = [
            r if r is None else (self._register(_checked(r)), _DTYPES[r.dtype]) for r in results
        ]
        if writes:
            self._outdate_views_of(made)
        promotes = is_pointwise and results[0].is_floating_point()
        self._nodes.append(Node(op, args, keywords, tuple(refs), promotes))

    def _outdate_views_of(self, written: Tensor) -> None:
        """Forget the other views of a tensor that was written to, as a write makes a new value."""
        if not written.numel():
            return
        address, array = _memory(written), written.detach().numpy()
        if address in map(_memory, (*self._inputs, *self.captured.values())):
            raise Untraceable("it writes to a weight, a buffer or an input")
        self._addresses += map(_memory, self._tensors[len(self._addresses) :])
        for other in compress(self._tensors, map(address.__eq__, self._addresses)):
            if other.is_set_to(written):
                self._refs[id(other)] = self._refs[id(written)]
            elif np.shares_memory(array, other.detach().numpy()):
                self._refs[id(other)] = None


class _Operations(TorchDispatchMode):
    """Sees the operations that torch's functions, and their gradients, come down to."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            made = func(*args, **kwargs or {})
            if not (self.recorder.refusal or self.recorder.unmarked):
                try:
                    with torch._C.DisableTorchFunction():  # `_Functions` may still be listening
                        self.recorder.add(func, args, kwargs or {}, made)
                except Untraceable as error:
                    self.recorder.refuse(str(error))
            return made
        finally:
            sys.settrace(tracer)


class _Functions(TorchFunctionMode):
    """Sees the calls of torch's functions themselves."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _ESCAPES or func is Tensor.backward:
            self.recorder.refuse(f"it calls {name}() on a tensor")
        elif name == "__set__" and func.__self__.__name__ == "data":
            self.recorder.refuse("it replaces a tensor's data")
        elif name == "__get__" and getattr(func.__self__, "__name__", "") in _UNWATCHED:
            self.recorder.refuse(f"it reads a tensor's {func.__self__.__name__}")
        elif name == CHECK:  # a distribution's check of its arguments, which a replay repeats
            passes = func(*args)
            with _disable_current_modes():
                return bool(passes) or self.recorder.strict  # made-up rows need not pass
        elif name in _CONSTRUCTORS or name.endswith("etitem__"):
            data = [*args, *kwargs.values()]
            if _holds(data, np.ndarray):
                self.recorder.refuse("it makes a tensor from NumPy data")
            if _holds(
                [x for x in data if isinstance(x, list if "item" in name else Sequence)], Tensor
            ):
                self.recorder.refuse("it makes a tensor from a list of tensors")
        elif name == "one_hot" and (n := (*args, *kwargs.values(), -1)[1]) > 0:
            # torch's own reads the indices, to check their range.
            zeros = args[0].new_zeros((*args[0].shape, n))
            return zeros.scatter(-1, args[0].unsqueeze(-1), 1)
        return func(*args, **kwargs)


def _checked(tensor: Tensor) -> Tensor:
    if not (tensor.is_cpu and tensor.dtype in _DTYPES and tensor.layout is torch.strided):
        raise Untraceable(f"it uses a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}")
    return tensor


def _holds(value: Any, kind: type) -> bool:
    if isinstance(value, list | tuple):
        return any(_holds(item, kind) for item in value)
    return isinstance(value, kind)


@cache
def _properties(func: Any) -> tuple[Any, bool, bool, Callable[..., Any] | None]:
    """What the recorder needs to know of one of torch's operations.

    That is its name in the table, whether it writes, whether it is elementwise, and a function that
    brings a call into the table's form. The table has one entry for all reshapes, for example.
    """
    name = func.overloadpacket.__name__.removesuffix("_")
    writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
    kind, convert = name.removeprefix("new_").removesuffix("_like"), None
    if any(argument.is_out for argument in func._schema.arguments):
        return f"{name} with out=", writes, False, _unknown
    if torch.Tag.nondeterministic_seeded in func.tags and name.startswith(_DRAWS):
        return func, writes, False, _as_draw
    if kind in _FILLS:
        return kind, writes, False, _as_fill
    if name in _RESHAPES:
        return name, writes, False, _as_reshape
    if name in ("linspace", "eye"):
        return "lift_fresh", writes, False, _as_constant
    convert = {"index": _as_index, "lift_fresh": _as_constant}.get(name)
    return name, writes, torch.Tag.pointwise in func.tags, convert if name in OPS else _unknown


def _unknown(name: str, args: Any, kwargs: Any, made: Any) -> Any:
    is_value = isinstance(made, int | float)
    raise Untraceable("it reads a tensor's value" if is_value else f"{name} cannot be replayed")


def _as_index(name: str, args: Any, kwargs: Any, made: Tensor) -> Any:
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]):
        raise Untraceable("it selects by a mask, so a shape depends on values")
    return name, args, kwargs


def _as_constant(name: str, args: Any, kwargs: Any, made: Tensor) -> Any:
    if _holds([x for x in args if x is not made], Tensor):
        raise Untraceable("it reads a tensor's value")
    if not made.untyped_storage().resizable():
        raise Untraceable("it makes a tensor from NumPy data")
    return name, [Constant.of(_checked(made).numpy())], {}


def _as_reshape(name: str, args: Any, kwargs: Any, made: Tensor) -> Any:
    if isinstance(args[-1], torch.dtype):
        raise Untraceable("it views a tensor as another dtype")
    return "expand" if name == "expand" else "view", (args[0], made.shape), {}


def _as_fill(kind: str, args: Any, kwargs: Any, made: Tensor) -> Any:
    fill = args[1 if kind == "copy" else -1] if _FILLS[kind] is None else _FILLS[kind]
    return (
        "expand",
        (fill if torch.is_tensor(fill) else Constant.of(np.array(fill)), made.shape),
        {},
    )


def _as_draw(func: Any, args: Any, kwargs: dict[str, Any], made: Tensor) -> Any:
    if kwargs.get("generator") is not None:
        raise Untraceable("it draws from a generator of its own")
    if func._schema.is_mutable or "_like" in func.__name__:  # the first argument is only a layout
        return _Draw(func, kwargs, (made.shape, made.stride(), args[0].dtype)), args[1:], {}
    return _Draw(func, kwargs, None), args, {}


@dataclass(eq=True, unsafe_hash=True)
class _Draw:
    """A random draw. A replay makes the same call of torch, and so takes the same numbers."""

    func: Any
    kwargs: dict[str, Any] = field(hash=False)
    layout: Any

    def __call__(self, *args: Any) -> np.ndarray:
        given = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in args]
        if self.layout:
            given.insert(0, torch.empty_strided(*self.layout[:2], dtype=self.layout[2]))
        return self.func(*given, **self.kwargs).numpy()


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


def _line_at_fault() -> str:
    """The innermost line of the user's within the recorded call, or else of rlkit's."""
    frame: FrameType | None = sys._getframe()
    ours = ""
    while frame and frame.f_code.co_name != "_record":
        line = f", at {frame.f_code.co_filename}:{frame.f_lineno}"
        if author_at(frame) == "user":
            return line
        if author_at(frame) == "rlkit" and frame.f_globals is not globals():
            ours = ours or line
        frame = frame.f_back
    return ours
