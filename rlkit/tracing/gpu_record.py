"""Recording a call on a GPU, and replaying it as a CUDA graph.

The guards are those of any record. The operations are kept just as torch ran them, views and
writes included, so any will do that neither makes the host wait nor involves the CPU.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlkit.logger.table import collecting
from rlkit.tracing.check import check_replay, check_write
from rlkit.tracing.cuda_graph import CudaGraph, has_cuda_graphs
from rlkit.tracing.gpu_settings import gpu_settings
from rlkit.tracing.graph import Node, Ref, leaves, substituted
from rlkit.tracing.marks import Untraceable
from rlkit.tracing.record import Record
from rlkit.tracing.recorder import Recorder
from rlkit.tracing.reuse import memory_layout, reused
from rlkit.tracing.writes import memory_of

_NOT_ON_THE_GPU = "it uses a tensor that is not on its GPU"


def record_on_gpu(
    device: torch.device, function: Callable[[], Any], inputs: Sequence[Tensor], *roots: Any
) -> "GpuRecord":
    """Call a function of these inputs in torch, and note what it does."""
    generator = torch.cuda.get_rng_state(device)
    recorder = GpuRecorder(device, inputs, *roots)
    with collecting() as columns, recorder.recording():
        result = function()
    return GpuRecord(recorder, inputs, generator, result, columns)


def require_capturable(device: torch.device, inputs: Sequence[Tensor]) -> None:
    """Refuse what is not even worth a recording."""
    if not has_cuda_graphs():
        raise Untraceable("this build of torch has no CUDA graphs")
    if any(tensor.device != device for tensor in inputs):
        raise Untraceable(_NOT_ON_THE_GPU)


class GpuRecorder(Recorder):
    """`saved` has each part of a weight or a buffer that was written to, and its old values."""

    def __init__(self, device: torch.device, inputs: Sequence[Tensor], *roots: Any) -> None:
        super().__init__(inputs, *roots)
        self.device, self.saved = device, list[tuple[Tensor, Tensor]]()
        self._devices: set[torch.device] = set()
        self.guards.keep_result(gpu_settings, "torch's settings for CUDA")

    def _modes(self) -> list[AbstractContextManager[Any]]:
        # The backward pass would else run in a thread that the search for guards does not see.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        return [*super()._modes(), _Devices(self), one_thread]

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        yield  # the modes stay on, and only pass on what they get

    def keep(self, value: Any) -> Any:
        first, kept = len(self.outputs), super().keep(value)
        for index, (name, copy) in enumerate(self.outputs[first:], first):
            # A later operation may write to the tensor.
            results = ((self._register(copy), str(copy.dtype)),)
            self._nodes.append(Node(torch.ops.aten.clone.default, (name,), (), results, False))
            self.outputs[index] = results[0][0], copy
        return kept

    def join_gradient(self, parts: list[Tensor]) -> Tensor:
        return torch.cat([part.reshape(-1) for part in parts])

    def nodes(self) -> tuple[Node, ...]:
        """The operations. It raises the refusal, if there is one."""
        if refusal := self.unmarked or self.refusal:
            raise refusal
        self._tensors.clear()  # so that the graph can take their memory
        return tuple(self._nodes)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._note(self._save_targets, func, args, kwargs)
        made = func(*args, **kwargs)
        self._note(self._add, func, args, kwargs, made)
        return made

    def _save_targets(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        written = [args[i] if i < len(args) else kwargs.get(name) for i, name in _written(func)]
        for target in _tensors_in(written):
            self._ref(target)
            if target.numel() and memory_of(target) in self._input_memory:
                raise Untraceable("it writes to an input")
            if memory_of(target) in self.writes.lasting:
                self.saved.append((target.detach(), target.detach().clone()))

    def _add(self, func: Any, args: Any, kwargs: dict[str, Any], made: Any) -> None:
        _refuse_waits(func, args, kwargs, made)
        tensors = _tensors_in((args, *kwargs.values(), made))
        self._devices.update(tensor.device for tensor in tensors if tensor.numel())
        if len(self._devices) > 1:
            raise Untraceable(_NOT_ON_THE_GPU)
        if any(tensor.layout is not torch.strided for tensor in tensors):
            raise Untraceable("it uses a sparse tensor")
        args, named = substituted(args, self._ref), substituted(kwargs.items(), self._ref)
        results = [
            None if x is None or id(x) in self._refs else (self._register(x), str(x.dtype))
            for x in leaves(made)
        ]
        self._nodes.append(Node(func, args, named, tuple(results), False))

    def _ref(self, value: Any) -> Any:
        return value if isinstance(value, torch.dtype) else super()._ref(value)

    def _checked(self, tensor: Tensor) -> Tensor:
        return tensor


@cache
def _written(func: Any) -> list[tuple[int, str]]:
    """The places and names of the arguments that an operation may write to."""
    return [
        (index, argument.name)
        for index, argument in enumerate(func._schema.arguments)
        # Batch normalisation's schema does not own up to its writes.
        if argument.is_write or argument.name in ("running_mean", "running_var")
    ]


def _refuse_waits(func: Any, args: Any, kwargs: dict[str, Any], made: Any) -> None:
    name = func.overloadpacket.__name__
    if name == "lift_fresh":
        raise Untraceable("it copies numbers from the host")
    if not all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves(made)):
        raise Untraceable("it reads a tensor's value")
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        if any(index.dtype in (torch.bool, torch.uint8) for index in _tensors_in(args[1])):
            raise Untraceable("it selects by a mask, so a shape depends on values")
    elif torch.Tag.dynamic_output_shape in func.tags and not kwargs.get("output_size"):
        raise Untraceable(f"the shape that {name} gives depends on values")


def _tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(values) if isinstance(leaf, Tensor)]


class _Devices(TorchFunctionMode):
    """Sees the copies between host and GPU that never become operations."""

    def __init__(self, recorder: GpuRecorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made, recorder = func(*args, **(kwargs or {})), self.recorder
        if not (recorder.is_paused or recorder.has_refused):
            tensors = [x for x in (*args, made) if isinstance(x, Tensor)]
            if any(x.device != recorder.device and x.numel() for x in tensors):
                recorder.refuse(_NOT_ON_THE_GPU)
        return made


class GpuRecord(Record):
    takes_rows = False
    recorder: GpuRecorder
    _cuda_graph: CudaGraph

    def build(self) -> None:
        """Capture the graph, or take that of an equal record, and check a replay against torch."""
        recorder, device = self.recorder, self.recorder.device
        nodes, captured, inputs = recorder.nodes(), recorder.captured, self._inputs
        outputs: list[Ref] = [name for name, _ in recorder.outputs]
        key = nodes, outputs, [(x.shape, x.stride(), x.dtype) for x in inputs], gpu_settings()
        after = [(part, part.clone()) for part, _ in recorder.saved]
        generator = torch.cuda.get_rng_state(device)
        try:
            self._undo()
            capture = partial(CudaGraph, nodes, captured, inputs, outputs, device)
            self._cuda_graph = reused(self, memory_layout(captured.values()), key, capture)
            self._undo()
            self._check_graph(after, generator)
        except (Untraceable, RuntimeError) as error:
            self._restore(after, generator)
            # A run must not depend on what the machine lacks.
            if isinstance(error, Untraceable | torch.OutOfMemoryError):
                raise
            raise Untraceable(f"it could not be captured as a CUDA graph: {error!r}") from error
        self._undo()
        memory = {memory_of(part) for part, _ in after}
        written = [tensor for tensor in captured.values() if memory_of(tensor) in memory]
        self.outlives_iteration = not recorder.search.has_seen_users_code
        recorder.reads_input_late = True  # so no later input may view what the graph writes
        self._bind(written, self._cuda_graph.outputs, self._cuda_graph.outputs)

    def _undo(self) -> None:
        self._restore(self.recorder.saved[::-1], self._generator)

    def _restore(self, parts: list[tuple[Tensor, Tensor]], generator: Tensor) -> None:
        for part, values in parts:  # one by one, as they may overlap
            part.copy_(values)
        torch.cuda.set_rng_state(generator, self.recorder.device)

    def _check_graph(self, after: list[tuple[Tensor, Tensor]], generator: Tensor) -> None:
        """Replay the call from where it began. The arguments are where torch ended."""
        recorder, replayed = self.recorder, self._cuda_graph(self._inputs)
        if not generator.equal(torch.cuda.get_rng_state(recorder.device)):
            raise Untraceable("its replay drew other random numbers than torch")
        computed = [tensor for _, tensor in recorder.outputs]
        pairs = [*zip(replayed, computed, strict=True), *after]
        if not pairs or _joined([x for x, _ in pairs]).equal(_joined([x for _, x in pairs])):
            return
        # There is a nan, or a kernel whose rounding does not repeat.
        check_replay([_on_host(x).numpy() for x in replayed], list(map(_on_host, computed)), 1e-4)
        for (_, before), pair in zip(recorder.saved, after, strict=True):
            check_write(*(_on_host(x).numpy() for x in (before, *pair)))

    def _run(self, inputs: Sequence[Tensor]) -> bool:
        self._cuda_graph(inputs)
        return True


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1).double() for tensor in tensors])


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.cpu().double()
