"""The steps of Adam, AdamW, RMSprop and SGD in NumPy, on the optimizer's own weights and state.

A group's gradients and moments each lie in one vector, so a step takes a dozen calls, however many
tensors there are. The tensors in `.grad` and in `optimizer.state` are views of those vectors.
"""

import importlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from operator import attrgetter, is_
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim

from rlkit.optimizers.adam import Adam
from rlkit.tracing.values import aligned

Group = dict[str, Any]
State = dict[str, np.ndarray]


def _adam(group: Group, state: State, gradient: np.ndarray, change: np.ndarray) -> None:
    """change = lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)"""
    (beta1, beta2), t = map(float, group["betas"]), state["step"].item(0)
    m, v = state["exp_avg"], state["exp_avg_sq"]
    m *= beta1
    m += np.multiply(gradient, 1 - beta1, change)
    _average_squares(v, gradient, beta2, change)
    correction = math.sqrt(1 - beta2**t)
    np.sqrt(v, change)
    change += float(group["eps"]) * correction
    np.divide(m, change, change)
    change *= float(group["lr"]) * correction / (1 - beta1**t)


def _rmsprop(group: Group, state: State, gradient: np.ndarray, change: np.ndarray) -> None:
    """change = lr * gradient / (sqrt(v) + eps)"""
    _average_squares(state["square_avg"], gradient, float(group["alpha"]), change)
    np.sqrt(state["square_avg"], change)
    change += float(group["eps"])
    np.divide(gradient, change, change)
    change *= float(group["lr"])


def _sgd(group: Group, state: State, gradient: np.ndarray, change: np.ndarray) -> None:
    if momentum := float(group["momentum"]):
        velocity = state["momentum_buffer"]
        velocity *= momentum
        velocity += gradient
        gradient = gradient + momentum * velocity if group["nesterov"] else velocity
    np.multiply(gradient, float(group["lr"]), change)


def _average_squares(v: np.ndarray, gradient: np.ndarray, decay: float, work: np.ndarray) -> None:
    np.square(gradient, work)
    work *= 1 - decay
    v *= decay
    v += work


# For each optimizer: its rule, the names of its state, and the settings that the rule lacks.
_ADAM = _adam, ("step", "exp_avg", "exp_avg_sq"), ("amsgrad",)
_RULES: dict[type, tuple[Callable[..., None], tuple[str, ...], tuple[str, ...]]] = {
    Adam: _ADAM,
    optim.Adam: _ADAM,
    optim.AdamW: _ADAM,
    optim.RMSprop: (_rmsprop, ("step", "square_avg"), ("momentum", "centered")),
    optim.SGD: (_sgd, ("momentum_buffer",), ("dampening",)),
}
_BASE: Any = importlib.import_module("torch.optim.optimizer")
# What torch itself sets on an optimizer, or on one that has a scheduler.
_USUAL_ATTRIBUTES = {
    *vars(Adam([torch.zeros(())])),
    *("step", "_opt_called", "_step_supports_amp_scaling", "_warned_capturable_if_run_uncaptured"),
}
_grad_of = attrgetter("grad")


class FlatUpdate:
    """An optimizer's step on the replayed gradients of `weights`.

    Those are in the order of the optimizer's groups, and the optimizer must pass `has_rule`.
    """

    def __init__(self, optimizer: optim.Optimizer, weights: Sequence[Tensor]) -> None:
        self.optimizer, self.weights, self._memory = optimizer, weights, _memory_of(weights)
        self.can_repeat = False  # whether the last step ran no code but the rules here
        vector = torch.cat([weight.detach().ravel() for weight in weights])
        parts = vector.split([weight.numel() for weight in weights])
        self._grads = [part.view_as(w).detach() for part, w in zip(parts, weights, strict=True)]
        self.gradient, self._storage = vector.numpy(), vector.untyped_storage()
        del vector, parts
        self.set_grads()
        self._own_references = self._references()
        self._grad_addresses = list(map(Tensor.data_ptr, self._grads))
        self._groups: list[_FlatGroup] = []
        self._owners: list[Any] = []
        self._addresses: list[int] = []

    def serves(self, optimizer: optim.Optimizer, weights: Sequence[Tensor]) -> bool:
        """Whether it is for this optimizer and these weights.

        Each record has its own list of weights, and guards their memory while it holds.
        """
        if weights is not self.weights and _memory_of(weights) == self._memory:
            self.weights = weights
        return optimizer is self.optimizer and weights is self.weights

    def is_gradient_taken(self) -> bool:
        """Whether other code holds on to a `.grad` or a view of it, or has replaced its data.

        Call `set_grads` first.
        """
        is_moved = list(map(Tensor.data_ptr, self._grads)) != self._grad_addresses
        return is_moved or self._references() > self._own_references

    def _references(self) -> int:
        of_tensors = sum(map(sys.getrefcount, self._grads))
        return of_tensors + torch._C._storage_Use_Count(self._storage._cdata)

    def set_grads(self) -> None:
        """Leave `gradient` in the weights' `.grad`, and None in that of the optimizer's others."""
        groups = self.optimizer.param_groups
        if sum([len(group["params"]) for group in groups]) > len(self.weights):
            for weight in (weight for group in groups for weight in group["params"]):
                weight.grad = None
        if not all(map(is_, map(_grad_of, self.weights), self._grads)):
            for weight, grad in zip(self.weights, self._grads, strict=True):
                weight.grad = grad

    def step(self) -> None:
        """Take a step. With a setting that no update rule here covers, the optimizer takes it."""
        if not self._is_current():
            self._groups, self._owners = list(self._flattened()), self._present_owners()
            self._addresses = self._present_addresses()
        self.can_repeat = all([group.is_covered() for group in self._groups])
        if not self.can_repeat:
            return self.optimizer.step()
        self.repeat()
        vars(self.optimizer)["_opt_called"] = True  # a scheduler checks that a step came first
        torch.autograd.graph.increment_version(self.weights)

    @np.errstate(all="ignore")
    def repeat(self) -> None:
        """Another step, when only `gradient` has changed since the last."""
        for group in self._groups:
            group.step()

    def _is_current(self) -> bool:
        """Whether the optimizer still has the groups and the state that were flattened."""
        owners = self._present_owners()
        same = len(owners) == len(self._owners) and all(map(is_, owners, self._owners))
        return same and self._present_addresses() == self._addresses

    def _present_owners(self) -> list[Any]:
        groups = self.optimizer.param_groups
        firsts = [weight for group in groups for weight in group["params"][:1]]
        return [*groups, *firsts, *self.optimizer.state.values()]

    def _present_addresses(self) -> list[int]:
        entries = chain.from_iterable(map(dict.values, self.optimizer.state.values()))
        return [entry.data_ptr() for entry in entries if type(entry) is Tensor]

    def _flattened(self) -> Iterator["_FlatGroup"]:
        start, reached = 0, set(map(id, self.weights))
        for group in self.optimizer.param_groups:
            if weights := [weight for weight in group["params"] if id(weight) in reached]:
                stop = start + sum(weight.numel() for weight in weights)
                yield _FlatGroup(self.optimizer, group, weights, self.gradient[start:stop])
                start = stop


def _memory_of(weights: Sequence[Tensor]) -> list[Any]:
    return [(id(weight), weight.data_ptr(), weight.shape) for weight in weights]


def has_rule(optimizer: Any) -> bool:
    """Whether the optimizer is one of those above, and runs no code but torch's own."""
    if type(optimizer) not in _RULES:
        return False
    methods = (getattr(each, "__func__", each) for each in (optimizer.step, optimizer.zero_grad))
    return (
        vars(optimizer).keys() <= _USUAL_ATTRIBUTES
        and all(map(_is_torchs, methods))
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (_BASE._global_optimizer_pre_hooks or _BASE._global_optimizer_post_hooks)
    )


def _is_torchs(function: Any) -> bool:
    """Whether a function is torch's through all its wrappers, of which a scheduler adds one."""
    while type(function) is FunctionType and function.__globals__["__name__"].startswith("torch."):
        if (function := vars(function).get("__wrapped__")) is None:
            return True
    return False


class _FlatGroup:
    def __init__(
        self, optimizer: optim.Optimizer, group: Group, weights: list[Tensor], gradient: np.ndarray
    ) -> None:
        self._rule, names, lacking = _RULES[type(optimizer)]
        self._lacking = (*lacking, "maximize", "differentiable", "capturable")
        self._group, self._gradient, self._change = group, gradient, aligned(gradient)
        self._arrays = [weight.detach().numpy() for weight in weights]
        self._pairs = list(zip(self._arrays, _views(self._change, weights), strict=True))
        self._state: State = {}
        self._is_flat = not any(map(group.get, self._lacking)) and all(
            weight.is_contiguous() for weight in weights
        )
        if self._is_flat and (self._rule is not _sgd or group["momentum"]):
            for name in names:
                self._flatten(name, [optimizer.state[weight] for weight in weights], weights)

    def _flatten(self, name: str, states: list[Any], weights: list[Tensor]) -> None:
        """Join one entry of the weights' states in a vector. A missing one starts at zero."""
        templates = [torch.zeros(())] * len(weights) if name == "step" else weights
        parts = [
            torch.zeros_like(template) if state.get(name) is None else state[name].detach()
            for state, template in zip(states, templates, strict=True)
        ]
        self._state[name] = vector = aligned(np.concatenate([part.numpy() for part in parts], None))
        for state, view in zip(states, _views(vector, templates), strict=True):
            state[name] = torch.from_numpy(view)

    def is_covered(self) -> bool:
        if "step" in self._state:
            fits = len(set(self._state["step"].tolist())) == 1
        else:
            fits = bool(self._state) or not self._group.get("momentum")
        return fits and self._is_flat and not any(map(self._group.get, self._lacking))

    def step(self) -> None:
        group, gradient = self._group, self._gradient
        if decay := float(group["weight_decay"]):
            if group.get("decoupled_weight_decay"):
                for array in self._arrays:
                    array *= 1 - float(group["lr"]) * decay
            else:
                gradient = gradient + decay * np.concatenate(self._arrays, None)
        if "step" in self._state:
            self._state["step"] += 1
        self._rule(group, self._state, gradient, self._change)
        for array, change in self._pairs:
            array -= change


def _views(vector: np.ndarray, tensors: Sequence[Tensor]) -> list[np.ndarray]:
    ends = pairwise(accumulate((tensor.numel() for tensor in tensors), initial=0))
    return [vector[a:b].reshape(t.shape) for (a, b), t in zip(ends, tensors, strict=True)]
