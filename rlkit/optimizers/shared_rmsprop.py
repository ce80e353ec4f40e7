"""RMSprop on weights and statistics that several processes write to at once, without locks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class SharedRMSprop(torch.optim.Optimizer):
    """Takes gradients from a process's own weights, and applies them to flat, shared ones.

    `weights` and `square_avg` are plain tensors until a process points them at shared memory.
    """

    def __init__(self, params: Sequence[Tensor], alpha: float, eps: float) -> None:
        super().__init__(params, {"lr": 0.0, "alpha": alpha, "eps": eps})
        self._restore(torch.zeros_like(self._own_weights()))

    def _restore(self, square_avg: Tensor) -> None:
        self.weights, self.square_avg = self._own_weights(), square_avg

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"square_avg": self.square_avg.clone()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._restore(state.get("square_avg", torch.zeros_like(self._own_weights())))

    def state_dict(self) -> dict[str, Any]:
        return {"square_avg": self.square_avg}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.square_avg.copy_(state_dict["square_avg"])

    def _own_weights(self) -> Tensor:
        return torch.cat([weight.detach().ravel() for weight in self.param_groups[0]["params"]])

    def push(self) -> None:
        """Overwrite the shared weights with this process's."""
        self.weights.copy_(self._own_weights())

    @torch.no_grad()
    def pull(self) -> None:
        """Overwrite this process's weights with the shared ones."""
        local = self.param_groups[0]["params"]
        for weight, shared in zip(
            local, self.weights.split([w.numel() for w in local]), strict=True
        ):
            weight.copy_(shared.view_as(weight))

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        parts = [torch.zeros_like(w) if w.grad is None else w.grad for w in group["params"]]
        gradient = torch.cat([part.ravel() for part in parts])
        # Each entry is read once and written once, so another process can only make it stale.
        square_avg = self.square_avg.lerp(gradient.square(), 1 - group["alpha"])
        self.square_avg.copy_(square_avg)
        self.weights.addcdiv_(gradient, square_avg.sqrt_().add_(group["eps"]), value=-group["lr"])
        self.pull()
