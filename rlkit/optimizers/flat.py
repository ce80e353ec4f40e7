"""MLPs and Adam in NumPy, on a flat copy of torch's weights.

With small networks the cost of an update is the number of calls, and autograd's are the dearest.
Nothing here outlives an update: torch's modules and optimizer hold all the state.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.optimizers.adam import Adam
from rlkit.policies.networks import MLP, to_numpy
from rlkit.policies.stock import is_unpatched
from rlkit.run.context import one_blas_thread

_MOST_WEIGHTS = 2**17  # in a larger network arithmetic is the cost, and torch is as good at that

# A function that works in place, and its slope in terms of its own output.
_NONLINEARITIES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "tanh": (lambda x: np.tanh(x, out=x), lambda y: 1 - y * y),
    "relu": (lambda x: np.maximum(x, 0, out=x), np.sign),
}


def _has_global_hooks(home: str) -> bool:
    names = vars(sys.modules[home]).items()
    return any(value for name, value in names if name.startswith("_global_") and "hooks" in name)


def is_plain(module: Any, *classes: type) -> bool:
    """Whether a module is one of these very classes, and does nothing that `FlatMLP` would not."""
    if type(module) not in classes or not module._is_as_built():
        return False
    weights = [weight for _, weight in module.named_parameters(remove_duplicate=False)]
    return (
        module.network.nonlinearity in _NONLINEARITIES
        and not any(map(callable, vars(module).values()))  # a method replaced on the instance
        and is_unpatched(type(module), "forward", "distribution", "q_values")
        and is_unpatched(MLP, "forward", "activate")
        and not _has_global_hooks("torch.nn.modules.module")
        and not any(part._backward_hooks or part._backward_pre_hooks for part in module.modules())
        and sum(weight.numel() for weight in weights) <= _MOST_WEIGHTS
        and _are_plain(weights)
    )


def _are_plain(weights: Sequence[Tensor]) -> bool:
    return (
        len(set(weights)) == len(weights)
        and {weight.dtype for weight in weights} in ({torch.float32}, {torch.float64})
        and all(weight.is_cpu and weight.requires_grad for weight in weights)
        and not any(w._backward_hooks or w._post_accumulate_grad_hooks for w in weights)
    )


class Flat:
    """One vector, and in `of` a view of it for each weight, in that weight's shape."""

    def __init__(self, weights: Sequence[Tensor], parts: Sequence[Tensor] | None = None) -> None:
        """It starts as a copy of `parts`, or as zeros."""
        vector = np.concatenate([to_numpy(part).ravel() for part in parts or weights])
        self.vector = vector if parts else np.zeros_like(vector)
        self.of: dict[Tensor, np.ndarray] = {}
        start = 0
        for weight in weights:
            self.of[weight] = self.vector[start : (start := start + weight.numel())].reshape(
                weight.shape
            )

    def layers(self, network: MLP) -> list[tuple[np.ndarray, np.ndarray]]:
        layers: Any = network.layers
        return [(self.of[layer.weight], self.of[layer.bias]) for layer in layers]

    def copy_to(self, parts: Sequence[Tensor]) -> None:
        for part, view in zip(parts, self.of.values(), strict=True):
            part.detach().copy_(torch.from_numpy(view))


class FlatMLP:
    """`network` with the weights in `values`. Derivatives are those at the last `forward`."""

    def __init__(self, network: MLP, values: Flat, gradient: Flat) -> None:
        self.layers, self.gradients = values.layers(network), gradient.layers(network)
        self.activate, self.slope = _NONLINEARITIES[network.nonlinearity]

    def forward(self, x: np.ndarray) -> np.ndarray:
        self.inputs, self.slopes = [], []
        for index, (weight, bias) in enumerate(self.layers):
            if index:
                self.slopes.append(self.slope(self.activate(x)))
            self.inputs.append(x)
            x = x.dot(weight.T)
            x += bias
        self.ones = np.ones(len(x), x.dtype)  # a product with these is the fastest sum over rows
        return x

    def backward(self, delta: np.ndarray) -> None:
        """Write J' delta into the gradient, where J is the Jacobian of the outputs."""
        for index in reversed(range(len(self.layers))):
            of_weight, of_bias = self.gradients[index]
            delta.T.dot(self.inputs[index], out=of_weight)
            self.ones.dot(delta, out=of_bias)
            if index:
                delta = delta.dot(self.layers[index][0])
                delta *= self.slopes[index - 1]

    def along(self, direction: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """J direction: how the outputs change as the weights move that way."""
        moved = self.inputs[0].dot(direction[0][0].T)
        moved += direction[0][1]
        for index, (of_weight, of_bias) in enumerate(direction[1:], 1):
            moved *= self.slopes[index - 1]
            moved = moved.dot(self.layers[index][0].T)
            moved += self.inputs[index].dot(of_weight.T)
            moved += of_bias
        return moved


def is_plain_adam(optimizer: Any, weights: Sequence[Tensor]) -> bool:
    """Whether `FlatAdam` takes the steps that `optimizer` would, and on just these weights."""
    if type(optimizer) not in (Adam, torch.optim.Adam) or len(optimizer.param_groups) != 1:
        return False
    (group,) = optimizer.param_groups
    return (
        list(map(id, group["params"])) == list(map(id, weights))
        and _are_plain(weights)
        and not any(group[key] for key in ("weight_decay", "amsgrad", "maximize", "differentiable"))
        and "step" not in vars(optimizer)  # a scheduler wraps it, to count its calls
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not _has_global_hooks("torch.optim.optimizer")
        and len({float(optimizer.state.get(w, {}).get("step", 0)) for w in weights}) == 1
    )


class FlatAdam:
    """Goes on from where a `torch.optim.Adam` stands. Write `gradient`, then call `step`."""

    def __init__(self, optimizer: torch.optim.Adam) -> None:
        (group,) = optimizer.param_groups
        self.weights = weights = group["params"]
        self.rate, self.eps = float(group["lr"]), float(group["eps"])
        self.betas = tuple(map(float, group["betas"]))
        self.states = [optimizer.state[weight] for weight in weights]
        for weight, state in zip(weights, self.states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32)
                state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        self.count = int(self.states[0]["step"])
        self.values, self.gradient = Flat(weights, weights), Flat(weights)
        self.mean, self.square = (
            Flat(weights, [state[key] for state in self.states])
            for key in ("exp_avg", "exp_avg_sq")
        )

    def clip(self, most: float | None) -> float:
        """Scale a longer gradient down to this length. Returns its length before."""
        gradient = self.gradient.vector
        norm = math.sqrt(gradient.dot(gradient))
        if most is not None and norm > most:
            gradient *= most / norm
        return norm

    def step(self) -> None:
        self.count += 1
        first, second = self.betas
        gradient, mean, square = self.gradient.vector, self.mean.vector, self.square.vector
        work = gradient * (1 - first)
        mean *= first
        mean += work
        np.multiply(gradient, gradient, out=work)
        work *= 1 - second
        square *= second
        square += work
        # rate * mean / (1 - first^t) / (sqrt(square) / root + eps), with the scalars gathered
        root = math.sqrt(1 - second**self.count)
        np.sqrt(square, out=work)
        work += self.eps * root
        np.divide(mean, work, out=work)
        work *= self.rate * root / (1 - first**self.count)
        self.values.vector -= work

    def hand_back(self) -> None:
        self.values.copy_to(self.weights)
        self.mean.copy_to([state["exp_avg"] for state in self.states])
        self.square.copy_to([state["exp_avg_sq"] for state in self.states])
        for weight, state in zip(self.weights, self.states, strict=True):
            state["step"].fill_(self.count)
            weight.grad = torch.from_numpy(self.gradient.of[weight])


@contextmanager
def like_torch() -> Iterator[None]:
    """Overflow without a warning, as torch does, and the same bits on any number of cores."""
    with one_blas_thread(), np.errstate(all="ignore"):
        yield


@contextmanager
def flat_adam(optimizer: torch.optim.Adam) -> Iterator[FlatAdam]:
    """After the block, the weights and the optimizer are as if it had taken the steps itself."""
    adam = FlatAdam(optimizer)
    with like_torch():
        yield adam
    adam.hand_back()


def shuffled(size: int, *columns: np.ndarray) -> Iterator[list[np.ndarray]]:
    """One pass over the rows, `size` at a time, in the order that `minibatches` would draw."""
    order = torch.randperm(len(columns[0])).numpy()
    mixed = [column.take(order, 0) for column in columns]
    for start in range(0, len(order), size):
        yield [column[start : start + size] for column in mixed]
