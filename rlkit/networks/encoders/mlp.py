"""The multilayer perceptron, and the checks and the initialisation that all encoders share."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlkit.checks import InputError, check_choice, check_int, check_limit
from rlkit.networks.modules import has_hooks, only_values_count
from rlkit.networks.precision import lowered

# A batch runs in a fixed number of blocks if the first layer would have more activations than this.
_MAX_ACTIVATIONS, _N_BLOCKS = 2**20, 4
_LARGE_BATCH = 2**14  # activations

Activation = str | Callable[[Tensor], Tensor]  # one of the names below, or a function
Nonlinearity = Activation | type[nn.Module]  # as a user may give it
_Layer = TypeVar("_Layer", bound=nn.Module)


def _tanh(x: Tensor) -> Tensor:
    """On a large batch NumPy's is many times as fast as torch's, where only its values count."""
    if only_values_count() and x.is_cpu and x.dtype == torch.float32 and x.numel() >= _LARGE_BATCH:
        return torch.from_numpy(np.tanh(x.detach().numpy()))
    return torch.tanh(x)


# A snapshot stores these by name. The first spelling is the one that is called.
_SPELLINGS: dict[str, tuple[Any, ...]] = {
    "tanh": (_tanh, torch.tanh, functional.tanh, nn.Tanh),
    "relu": (torch.relu, functional.relu, nn.ReLU),
    "elu": (functional.elu, nn.ELU),
    "silu": (functional.silu, nn.SiLU),
    "sigmoid": (torch.sigmoid, functional.sigmoid, nn.Sigmoid),
}


def check_nonlinearity(nonlinearity: Nonlinearity) -> Activation:
    """The name of a known nonlinearity, however it was spelt, or else a function to call."""
    if not callable(nonlinearity):
        return check_choice("hidden_nonlinearity", nonlinearity, _SPELLINGS)
    for name, spellings in _SPELLINGS.items():
        usual = type(nonlinearity) in spellings and getattr(nonlinearity, "alpha", 1) == 1
        if usual or nonlinearity in spellings:
            return name
    return nonlinearity() if isinstance(nonlinearity, type) else nonlinearity


def check_sizes(name: str, sizes: object) -> tuple[int, ...]:
    if not isinstance(sizes, Sequence | np.ndarray) or isinstance(sizes, str):
        raise InputError(f"{name} must be a sequence such as (64, 64), not {sizes!r}")
    check_limit(f"the length of {name}", len(sizes), "layers")
    return tuple(check_int(f"each of {name}", size, limit=name) for size in sizes)


def check_weights(n_weights: int) -> None:
    check_limit("the network's number of weights", n_weights, "weights")


def initialized(layer: _Layer, gain: float = math.sqrt(2)) -> _Layer:
    """The layer, with orthogonal weights and zero biases."""
    nn.init.orthogonal_(layer.get_parameter("weight"), gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


class MLP(nn.Module):
    """(N, sizes[0]) -> (N, sizes[-1]), with the nonlinearity between its linear layers."""

    def __init__(self, sizes: Sequence[int], nonlinearity: Activation, output_gain: float) -> None:
        super().__init__()
        check_weights(sum(n_in * n_out for n_in, n_out in pairwise(sizes)))
        gains = [math.sqrt(2)] * (len(sizes) - 2) + [output_gain]
        self.layers = nn.ModuleList(
            initialized(nn.Linear(*shape), gain)
            for shape, gain in zip(pairwise(sizes), gains, strict=True)
        )
        self.nonlinearity = nonlinearity

    def initialize(self, output_gain: float) -> None:
        """Draw new weights."""
        for layer in self.layers[:-1]:
            initialized(layer)
        initialized(self.layers[-1], output_gain)

    def forward(self, x: Tensor) -> Tensor:
        """Run the layers. A large batch runs in blocks of rows, which stay in the CPU's cache.

        That is faster, and it spares the allocator many arrays as large as the batch.
        """
        # An export makes this symbolic.
        size = x.shape[0] * getattr(next(iter(self.layers)), "out_features", 0)
        if type(size) is int and size > _MAX_ACTIVATIONS and self._may_run_in_blocks(x):
            return torch.cat([self._through_layers(block) for block in x.chunk(_N_BLOCKS)])
        return self._through_layers(x)

    def _may_run_in_blocks(self, x: Tensor) -> bool:
        """Whether no code of the user's, such as a hook, would notice."""
        is_plain = all(type(layer) is nn.Linear and not has_hooks(layer) for layer in self.layers)
        return is_plain and isinstance(self.nonlinearity, str) and x.is_cpu and x.ndim == 2

    def _through_layers(self, x: Tensor) -> Tensor:
        *hidden, last = self.layers
        return last(lowered(self._through_hidden, x, hidden))

    def _through_hidden(self, x: Tensor, hidden: list[nn.Module]) -> Tensor:
        for layer in hidden:
            x = self.activate(layer(x))
        return x

    def activate(self, x: Tensor) -> Tensor:
        return activate(self.nonlinearity, x)


class LayerNormMLP(MLP):
    """Each row of a hidden layer gets mean 0 and variance 1 before the nonlinearity.

    This is layer normalisation (Ba et al., 2016) without its learned gain and bias.
    """

    def activate(self, x: Tensor) -> Tensor:
        return super().activate(functional.layer_norm(x, x.shape[-1:]))


def activate(nonlinearity: Activation, x: Tensor) -> Tensor:
    """Apply a nonlinearity that `check_nonlinearity` has returned."""
    return (_SPELLINGS[nonlinearity][0] if isinstance(nonlinearity, str) else nonlinearity)(x)
