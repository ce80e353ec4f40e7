"""An optimizer's step, without the Python around it.

For a small network, `Adam.step` spends ten times longer on its bookkeeping than on its arithmetic,
and it imports torch's compiler. So Adam and AdamW go straight to torch's fused kernel, on the
optimizer's own state and with the settings that it has at that moment.
"""

import importlib
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, optim

from rlkit.optimizers.adam import Adam

_BASE: Any = importlib.import_module("torch.optim.optimizer")
_OTHER_SETTINGS = ("amsgrad", "maximize", "differentiable", "capturable")
_ONE = torch.ones(())


def is_plain_adam(optimizer: Any) -> bool:
    """Whether its step runs no code of a user's. A scheduler's wrapper only notes the call."""
    own_step = vars(optimizer).get("step")
    return type(optimizer) in (Adam, optim.Adam, optim.AdamW) and not (
        (own_step and not hasattr(own_step, "_wrapped_by_lr_sched"))
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _BASE._global_optimizer_pre_hooks
        or _BASE._global_optimizer_post_hooks
    )


def fused_update(optimizer: Any) -> Callable[[], None] | None:
    """A function that does what `optimizer.step` does, or None if only that can.

    It may be called again for as long as nothing but the numbers in `.grad` changes.
    """
    if not is_plain_adam(optimizer):
        return None
    kernels, counts = [], []
    for group in optimizer.param_groups:
        if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
            continue
        gradients = [weight.grad for weight in weights]
        if any(map(group.get, _OTHER_SETTINGS)) or not _are_plain(weights, gradients):
            return None
        states = [optimizer.state[weight] or _start(optimizer, weight) for weight in weights]
        steps, means, squares = ([s[k] for s in states] for k in ("step", "exp_avg", "exp_avg_sq"))
        decoupled = type(optimizer) is optim.AdamW or group.get("decoupled_weight_decay")
        kernel = partial(
            torch._fused_adamw_ if decoupled else torch._fused_adam_,
            *(weights, gradients, means, squares, [], steps),
            **{name: float(group[name]) for name in ("lr", "eps", "weight_decay")},
            **{"beta1": float(group["betas"][0]), "beta2": float(group["betas"][1])},
            **{"amsgrad": False, "maximize": False},
        )
        kernels.append((kernel, weights))
        counts += steps
    optimizer._opt_called = True  # a scheduler checks that steps come before its own

    def update() -> None:
        with torch.no_grad():
            torch._foreach_add_(counts, _ONE, alpha=1)
            for kernel, weights in kernels:
                kernel()
                torch.autograd.graph.increment_version(weights)

    return update if kernels else None


def _are_plain(weights: list[Tensor], gradients: list[Tensor]) -> bool:
    """The kernel takes dense real tensors on the CPU, each of them once."""
    return (
        len(set(map(id, weights))) == len(weights)
        and all([weight.is_cpu and weight.is_floating_point() for weight in weights])
        and all(map(Tensor.is_contiguous, chain(weights, gradients)))
    )


def _start(optimizer: Any, weight: Tensor) -> dict[str, Tensor]:
    moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
    optimizer.state[weight].update(step=torch.zeros((), dtype=torch.float32), **moments)
    return optimizer.state[weight]
