"""Keeping torch's own checks from making the host wait for a GPU."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlkit.logger.table import require_later
from rlkit.tracing.graph import CHECK

_OUT_OF_RANGE = (
    "a distribution got a parameter or a value that it does not allow, such as a nan mean or a "
    "negative scale; with device='cpu', torch says which"
)


def without_waiting(is_on_gpu: bool) -> AbstractContextManager[object]:
    """A block in which a distribution on a GPU that torch would refuse is an error only later."""
    return _LaterChecks() if is_on_gpu else nullcontext()


class _LaterChecks(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == CHECK and args[0].is_cuda:
            require_later(args[0].all(), _OUT_OF_RANGE)
            return True
        if func is torch.normal and len(args) == 2 and not kwargs:
            mean, std = args
            if isinstance(std, Tensor) and std.is_cuda:
                require_later((std >= 0).all(), _OUT_OF_RANGE)
                with torch.no_grad():
                    return torch.empty_like(mean + std).normal_().mul_(std).add_(mean)
        # A distribution makes a tensor of a plain number so, which is a copy from the host.
        if func is torch.tensor and kwargs.get("device") and args and type(args[0]) in (int, float):
            return torch.full((), *args, **kwargs)
        return func(*args, **kwargs)
