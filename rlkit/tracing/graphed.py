"""Replaying a function of tensors on a GPU, such as a step of acting."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlkit.logger.text import log_once
from rlkit.tracing.recorder import with_copies
from rlkit.tracing.replayer import Replayer
from rlkit.tracing.unwaited import without_waiting

_EARNINGS = 1, 0


class Graphed:
    """Called, it gives `function(*tensors)`: new tensors, which may be in dicts, lists or tuples.

    On a GPU the call is a CUDA graph's replay, for as long as the guards hold. It is recorded
    for each shape, so keep this object for the whole run. If it cannot be, the
    log says why, under `name`. Either way, a distribution's errors come from the next `read_cells`.
    """

    def __init__(self, function: Callable[..., Any], name: str, device: torch.device) -> None:
        self._function, self._is_on_gpu = function, device.type == "cuda"

        def report(reason: str) -> None:
            log_once(f"{name} is not replayed as a CUDA graph: {reason}")

        def call(_: bool, *tensors: Tensor) -> Any:
            with without_waiting(True):
                return function(*tensors)

        device = torch.empty(0, device=device).device  # with its index
        self._call, self._replayer = call, Replayer(report, _EARNINGS, lambda: device)

    def __call__(self, *tensors: Tensor) -> Any:
        if not self._is_on_gpu:
            return self._function(*tensors)
        result = self._replayer(self._call, (torch.is_grad_enabled(), *tensors), self._function)
        return with_copies(result)
