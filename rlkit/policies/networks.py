"""Networks for policies and baselines."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlkit.checks import InputError, check_choice, check_int, check_limit
from rlkit.run.keys import Keys
from rlkit.run.names import stable_name

# A snapshot stores these by name. The first spelling is the one that is called.
_SPELLINGS: dict[str, tuple[Any, ...]] = {
    "tanh": (torch.tanh, functional.tanh, nn.Tanh),
    "relu": (torch.relu, functional.relu, nn.ReLU),
    "elu": (functional.elu, nn.ELU),
    "silu": (functional.silu, nn.SiLU),
    "sigmoid": (torch.sigmoid, functional.sigmoid, nn.Sigmoid),
}


def check_nonlinearity(nonlinearity: Any) -> Any:
    """Its name if it is a known one, however it was spelt; else something to call."""
    if not callable(nonlinearity):
        return check_choice("hidden_nonlinearity", nonlinearity, _SPELLINGS)
    for name, spellings in _SPELLINGS.items():
        usual = type(nonlinearity) in spellings and getattr(nonlinearity, "alpha", 1) == 1
        if usual or nonlinearity in spellings:
            return name
    return nonlinearity() if isinstance(nonlinearity, type) else nonlinearity


def check_sizes(name: str, sizes: Any) -> tuple[int, ...]:
    if not isinstance(sizes, Sequence | np.ndarray) or isinstance(sizes, str):
        raise InputError(f"{name} must be a sequence such as (64, 64), not {sizes!r}")
    check_limit(f"the length of {name}", len(sizes), "layers")
    return tuple(check_int(f"each of {name}", size) for size in sizes)


def check_weights(n_weights: int) -> None:
    check_limit("the network's number of weights", n_weights)


def initialized(layer: Any, gain: float = math.sqrt(2)) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Switch dropout and batch statistics off for the block."""
    training = [part for part in module.modules() if part.training]
    for part in training:
        vars(part)["training"] = False
    try:
        yield
    finally:
        for part in training:
            vars(part)["training"] = True


class MLP(nn.Module):
    _keys = Keys(saved={"nonlinearity": "nonlinearity"})

    def __init__(self, sizes: Sequence[int], nonlinearity: Any, output_gain: float) -> None:
        super().__init__()
        check_weights(sum(n_in * n_out for n_in, n_out in pairwise(sizes)))
        gains = [math.sqrt(2)] * (len(sizes) - 2) + [output_gain]
        self.layers = nn.ModuleList(
            initialized(nn.Linear(*shape), gain)
            for shape, gain in zip(pairwise(sizes), gains, strict=True)
        )
        self.nonlinearity = nonlinearity

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = layer(self.activate(x) if index else x)
        return x

    def activate(self, x: Tensor) -> Tensor:
        named = isinstance(self.nonlinearity, str)
        return (_SPELLINGS[self.nonlinearity][0] if named else self.nonlinearity)(x)


def _class_name(cls: type) -> tuple[str, str]:
    return ("rlkit", name) if (name := stable_name(cls)) else (cls.__module__, cls.__name__)


def structure(module: nn.Module) -> list[Any]:
    """Differs from its earlier value once a user has replaced, added or hooked a part."""
    return [
        (
            name,
            _class_name(type(part)),
            bool(part._forward_hooks or part._forward_pre_hooks),
            "forward" in vars(part) or "activate" in vars(part),
            [(key, tuple(p.shape)) for key, p in part._parameters.items() if p is not None],
            list(part._buffers),
            part.nonlinearity if isinstance(getattr(part, "nonlinearity", 0), str) else None,
        )
        for name, part in module.named_modules()
    ]
