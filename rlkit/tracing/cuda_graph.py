"""Capturing a list of torch's operations as a CUDA graph, which the host launches in one call."""

import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rlkit.tracing.graph import Node, Ref, leaves, ref, substituted


def has_cuda_graphs() -> bool:
    return torch.backends.cuda.is_built()


class CudaGraph:
    """Computes `outputs` and makes the operations' writes, for inputs like `inputs`.

    Making one runs the operations once. It is they that are captured, and not the Python that made
    them, so neither autograd nor any code of the user's runs during the capture.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        captured: dict[Ref, Tensor],
        inputs: Sequence[Tensor],
        outputs: Sequence[Ref],
        device: torch.device,
    ) -> None:
        self._nodes, self._wanted = nodes, outputs
        self._last_reader: dict[Ref, int] = {}
        for index, node in enumerate(nodes):
            self._last_reader |= dict.fromkeys(_refs_in(node), index)
        self._last_reader |= dict.fromkeys(outputs, len(nodes))
        self._inputs = {i: x.clone() for i, x in enumerate(inputs) if ref(i) in self._last_reader}
        # The graph holds addresses, so these must keep their memory for as long as it lives.
        self._sources = {name: tensor.detach() for name, tensor in captured.items()}
        self._sources |= {ref(i): tensor for i, tensor in self._inputs.items()}
        self._graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), _on_side_stream(device) as stream:
            with _refusing_waits():  # an error here is harmless, and one in a capture may not be
                self._run()
            capture = torch.cuda.graph(self._graph, None, stream, "thread_local")
            with _without_finalisers(), capture:
                self.outputs = self._run()

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Replay. The next call overwrites the results."""
        for index, own in self._inputs.items():
            own.copy_(inputs[index])
        self._graph.replay()
        return self.outputs

    def _run(self) -> list[Tensor]:
        values = dict(self._sources)

        def resolve(arg: Any) -> Any:
            return values.get(arg, arg) if type(arg) is Ref else arg

        for index, node in enumerate(self._nodes):
            assert callable(node.op)
            made = node.op(
                *substituted(node.args, resolve), **dict(substituted(node.kwargs, resolve))
            )
            for result, tensor in zip(node.results, leaves(made), strict=True):
                if result and result[0] in self._last_reader:
                    values[result[0]] = tensor
            for name in _refs_in(node):
                if self._last_reader[name] == index:
                    del values[name]  # so that later results can take its memory
        return [values[name] for name in self._wanted]


def _refs_in(node: Node) -> set[Ref]:
    return {x for x in leaves((node.args, node.kwargs)) if type(x) is Ref and x[:1] == "%"}


@cache
def _side_stream(device: torch.device) -> Any:
    """One for all captures, as cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[Any]:
    with torch.cuda.device(device):
        main, side = torch.cuda.current_stream(), _side_stream(device)
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                yield side
        finally:
            main.wait_stream(side)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Have torch raise where one of its own kernels makes the host wait for the GPU."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _without_finalisers() -> Iterator[None]:
    """To free another graph would spoil a capture."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()
