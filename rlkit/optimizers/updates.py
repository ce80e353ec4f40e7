"""Clipping, and the rules of Adam, AdamW, RMSprop and SGD, as tensor code that can be recorded.

Gradients and moments each lie in one vector, so a step takes a dozen operations, however many
weights there are. The tensors in `optimizer.state` are views of such vectors.
"""

import importlib
import inspect
import math
from collections.abc import Callable, Sequence
from itertools import chain, groupby
from operator import is_
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from rlkit.optimizers.adam import Adam
from rlkit.optimizers.gradients import shaped_like, shared

Group = dict[str, Any]
State = dict[str, Tensor]


def _adam(
    group: Group, state: State, gradient: Tensor, rate: Tensor, eps: Tensor, *betas: Tensor
) -> Tensor:
    """rate * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)"""
    (beta1, beta2), t = betas, state["step"].add_(1)[0]
    correction = (1 - beta2**t).sqrt()
    size, floor = rate * correction / (1 - beta1**t), eps * correction
    m = state["exp_avg"].lerp_(gradient, 1 - beta1)
    v = state["exp_avg_sq"].lerp_(gradient * gradient, 1 - beta2)
    return m / (v.sqrt() + floor) * size


def _rmsprop(
    group: Group, state: State, gradient: Tensor, rate: Tensor, eps: Tensor, alpha: Tensor
) -> Tensor:
    """rate * gradient / (sqrt(v) + eps)"""
    state["step"].add_(1)
    v = state["square_avg"].lerp_(gradient * gradient, 1 - alpha)
    return gradient / (v.sqrt() + eps) * rate


def _sgd(group: Group, state: State, gradient: Tensor, rate: Tensor, momentum: Tensor) -> Tensor:
    if group["momentum"]:
        velocity = state["momentum_buffer"].mul_(momentum).add_(gradient)
        gradient = gradient + momentum * velocity if group["nesterov"] else velocity
    return gradient * rate


class _Rule(NamedTuple):
    change: Callable[..., Tensor]  # what is subtracted from the weights
    numbers: Callable[[Group], Sequence[Any]]  # the last arguments of that
    state: tuple[str, ...]
    lacking: tuple[str, ...]  # the settings that it does not cover


_LACKING = "maximize", "differentiable", "capturable"
_ADAM = _Rule(
    _adam,
    lambda group: (group["eps"], *group["betas"]),
    ("step", "exp_avg", "exp_avg_sq"),
    ("amsgrad", *_LACKING),
)
_RULES: dict[type, _Rule] = dict.fromkeys([Adam, optim.Adam, optim.AdamW], _ADAM) | {
    optim.RMSprop: _Rule(
        _rmsprop,
        lambda group: (group["eps"], group["alpha"]),
        ("step", "square_avg"),
        ("momentum", "centered", *_LACKING),
    ),
    optim.SGD: _Rule(
        _sgd, lambda group: (group["momentum"],), ("momentum_buffer",), ("dampening", *_LACKING)
    ),
}
_SWITCHES = "weight_decay", "decoupled_weight_decay", "momentum", "nesterov"  # of a rule's form
_BASE: Any = importlib.import_module("torch.optim.optimizer")
# What torch itself sets on an optimizer, or on one that has a scheduler.
_USUAL_ATTRIBUTES = {
    *vars(Adam([torch.zeros(())])),
    *("step", "_opt_called", "_step_supports_amp_scaling", "_warned_capturable_if_run_uncaptured"),
}


def has_rule(optimizer: Any) -> bool:
    """Whether a rule here covers the optimizer, which runs no code but torch's own."""
    if (rule := _RULES.get(type(optimizer))) is None:
        return False
    return (
        vars(optimizer).keys() <= _USUAL_ATTRIBUTES
        and _is_torchs(optimizer.step)
        and _is_torchs(optimizer.zero_grad)
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (_BASE._global_optimizer_pre_hooks or _BASE._global_optimizer_post_hooks)
        and not any([any(map(group.get, rule.lacking)) for group in optimizer.param_groups])
    )


def _is_torchs(method: Any) -> bool:
    """Whether a method is torch's through all its wrappers, of which a scheduler adds one."""
    function = getattr(method, "__func__", method)
    while type(function) is FunctionType and function.__globals__["__name__"].startswith("torch."):
        if (function := vars(function).get("__wrapped__")) is None:
            return True
    return False


def fits_a_vector(weights: list[Any]) -> bool:
    """Whether an `Update` can step these weights."""
    return (
        all(w.is_contiguous() and w.grad.layout is torch.strided for w in weights)
        and len({weight.device for weight in weights}) == 1
        and {weight.dtype for weight in weights} in ({torch.float32}, {torch.float64})
        and len(set(map(id, weights))) == len(weights)
    )


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it evaluates the loss at several points in a step, as L-BFGS does."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return isinstance(optimizer, torch.optim.LBFGS) or bool(
        closure and closure.default is closure.empty
    )


class Update:
    """An optimizer's step on those of its `weights` that have a gradient, in their order.

    The optimizer must pass `has_rule`. Its numbers, such as the learning rate, are 0-d tensors
    that `prepare` fills, so that one record serves for all their values. `revision` counts the
    times that `prepare` has had something to do.
    """

    def __init__(self, optimizer: optim.Optimizer, weights: list[Tensor]) -> None:
        self.optimizer, self.weights, self.revision = optimizer, weights, 0
        self._rule, self._form = _RULES[type(optimizer)], self._present_form()
        self._blocks: list[_Block] = []
        reached = set(weights)
        for index, group in enumerate(optimizer.param_groups):
            names = () if self._rule.change is _sgd and not group["momentum"] else self._rule.state
            of_group = [weight for weight in group["params"] if weight in reached]
            for _, alike in groupby(of_group, self._steps_taken):
                self._blocks.append(_Block(index, list(alike), names))
        self.entries: list[Any] | None = None  # of the optimizer's state, once that is here
        self._views = [view for block in self._blocks for view in chain(*block.views.values())]
        self._values: list[Any] = []
        self._vector = weights[0].new_zeros(len(self._present_numbers(None)), dtype=torch.float64)
        self._max_norm, *self._numbers = self._vector.unbind()

    def tensors(self) -> list[Tensor]:
        """All that `clip` and `step` read and write."""
        states = (vector for block in self._blocks for vector in block.state.values())
        return [*self.weights, *states, self._max_norm, *self._numbers]

    def clip(self, gradient: Tensor, norm: Tensor) -> Tensor:
        return gradient * (self._max_norm / norm).clamp(max=1)

    def step(self, gradient: Tensor, is_finite: Tensor | None = None) -> None:
        """Apply the rule. If `is_finite`, a 0-d tensor, is false, no weight moves."""
        if is_finite is not None:
            gradient = gradient.where(is_finite, 0)
        groups, n = self.optimizer.param_groups, len(self._numbers) // len(self._form)
        parts = gradient.split([sum(block.sizes) for block in self._blocks])
        for block, part in zip(self._blocks, parts, strict=True):
            group, weights = groups[block.group], block.weights
            decay, rate, *others = self._numbers[block.group * n :][:n]
            rate = rate if is_finite is None else rate * is_finite
            if group["weight_decay"] and group.get("decoupled_weight_decay"):
                torch._foreach_mul_(weights, [(1 - rate * decay).to(part.dtype)] * len(weights))
            elif group["weight_decay"]:
                part = part + decay * torch.cat([weight.ravel() for weight in weights])
            change = self._rule.change(group, block.state, part, rate, *others)
            torch._foreach_sub_(weights, shaped_like(weights, change))

    def prepare(self, max_norm: float | None) -> bool:
        """Take up the optimizer's numbers and state. False if that needs another `Update`."""
        if self._present_form() != self._form:
            return False
        if not self._holds_state():
            for block in self._blocks:
                block.take_state(self.optimizer.state)
            self.entries, self._addresses = self._present_state()
            self.revision += 1
        if (values := self._present_numbers(max_norm)) != self._values:
            self._fill(values)
            self.revision += 1
        return all([block.is_in_step() for block in self._blocks])

    def _fill(self, values: list[float]) -> None:
        if self._vector.is_cuda:  # a plain copy from the host would wait for the GPU
            self._vector.copy_(torch.tensor(values, dtype=torch.float64), non_blocking=True)
        else:
            self._vector.numpy()[:] = values
        self._values = values

    def _steps_taken(self, weight: Tensor) -> float:
        return float(self.optimizer.state.get(weight, {}).get("step", 0))

    def _present_form(self) -> list[Any]:
        return [
            (*map(id, group["params"]), *map(bool, map(group.get, _SWITCHES)))
            for group in self.optimizer.param_groups
        ]

    def _present_numbers(self, max_norm: float | None) -> list[float]:
        numbers = [max_norm or math.inf]
        for group in self.optimizer.param_groups:
            numbers += group["weight_decay"], group["lr"], *self._rule.numbers(group)
        return list(map(float, numbers))

    def _present_state(self) -> tuple[list[Any], list[int]]:
        entries = chain.from_iterable(map(dict.values, self.optimizer.state.values()))
        return list(entries), list(map(Tensor.data_ptr, self._views))

    def _holds_state(self) -> bool:
        if (kept := self.entries) is None:
            return False
        entries, addresses = self._present_state()
        is_same = len(entries) == len(kept) and all(map(is_, entries, kept))
        return is_same and addresses == self._addresses


class _Block:
    """Neighbouring weights of one group that have taken as many steps, with their joint state."""

    def __init__(self, group: int, weights: list[Tensor], names: Sequence[str]) -> None:
        self.group, self.weights = group, weights
        self.sizes = [weight.numel() for weight in weights]
        self.state = {name: weights[0].new_zeros(sum(self.sizes)) for name in names}
        if "step" in names:
            self.state["step"] = weights[0].new_zeros(len(weights), dtype=torch.float32)
        self._counts = shared(self.state.get("step", torch.zeros(0)))
        self.views = {name: self._parts(name) for name in names}
        self._versions: list[int] | None = None  # of the counts on a GPU, when they were last read

    def is_in_step(self) -> bool:
        """Whether the weights have still taken as many steps.

        On a GPU the counts are read only if other code has written to the optimizer's state.
        """
        if isinstance(self._counts, Tensor):
            if (versions := [count._version for count in self.views["step"]]) == self._versions:
                return True
            self._versions = versions
        return len(set(self._counts.tolist())) < 2

    def _parts(self, name: str) -> list[Tensor]:
        vector = self.state[name]
        parts = vector.unbind() if name == "step" else shaped_like(self.weights, vector)
        # Each is saved on its own, and counts only the writes that go through it.
        return [part.data if part.is_cuda else torch.from_numpy(part.numpy()) for part in parts]

    def take_state(self, states: dict[Tensor, Any]) -> None:
        """Move the weights' state here from the optimizer's. What is missing starts at zero."""
        self._versions = None
        for name, views in self.views.items():
            for weight, view, part in zip(self.weights, views, self._parts(name), strict=True):
                entry = states[weight].get(name)
                part.copy_(torch.as_tensor(0 if entry is None else entry).detach())
                view.data = part
                states[weight][name] = view
