"""What decides, besides the code and its tensors, which kernels a GPU runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_in_bfloat16 = [False]


@contextmanager
def with_bfloat16(is_on: bool) -> Iterator[None]:
    """Say for the block whether hidden layers compute in bfloat16."""
    _in_bfloat16.append(is_on)
    try:
        yield
    finally:
        _in_bfloat16.pop()


def is_bfloat16_on() -> bool:
    return _in_bfloat16[-1]


def tf32_switches() -> list[Any]:
    """The objects whose `fp32_precision` says whether a kind of product is TF32."""
    cudnn: Any = torch.backends.cudnn
    return [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]


def gpu_settings() -> tuple[Any, ...]:
    return (
        *(switch.fp32_precision for switch in tf32_switches()),
        *(torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark),
        *(torch.are_deterministic_algorithms_enabled(), torch.is_autocast_enabled("cuda")),
        is_bfloat16_on(),
    )
