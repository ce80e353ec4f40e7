"""`precision="bfloat16"`: where the networks compute in it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlkit.tracing.gpu_settings import is_bfloat16_on


def lowered(layers: Callable[..., Tensor], inputs: Tensor, *others: Any) -> Tensor:
    """`layers(inputs, *others)`, with products in bfloat16 if that is on, and on a GPU.

    The result has the inputs' dtype. A network's last layer does not belong here: bfloat16 has
    under three digits, too few for a mean or a value.
    """
    if not (is_bfloat16_on() and inputs.is_cuda and inputs.dtype == torch.float32):
        return layers(inputs, *others)
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        return layers(inputs, *others).float()
