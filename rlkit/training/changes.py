"""Following what a subclass or a callback changes on an algorithm that is already built."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rlkit.checks import InputError
from rlkit.networks.modules import to_numpy
from rlkit.types import Policy


class ChangeWatch:
    """Sees to it that a change takes effect, or else is refused."""

    settings: Mapping[str, Any] = {}
    weights: Collection[torch.Tensor] | None = None

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def pass_on_settings(
        self, algo: Any, names: Sequence[str], apply: Callable[[str], bool]
    ) -> None:
        """Call `apply(name)` for each attribute that has changed. If that is false, refuse."""
        for name, before in self.settings.items():
            if getattr(algo, name) != before and not apply(name):
                raise InputError(
                    f"{name} cannot change from {before} once the algorithm is built; pass it to "
                    "the constructor"
                )
        self.settings = {name: getattr(algo, name) for name in names}

    def pass_on_policy(self, policy: Policy, samplers: Sequence[Any]) -> None:
        """A subclass may put another object in `algo.policy`, as when it undoes an update."""
        for sampler in samplers:
            if getattr(sampler, "policy", None) is self.policy:
                sampler.policy = policy
        self.policy = policy

    def refuse_stale_optimizers(self, algo: Any) -> None:
        """Weights that replace those which an optimizer holds would never move."""
        networks = algo.policy, getattr(algo, "baseline", None)
        modules = [network for network in networks if isinstance(network, torch.nn.Module)]
        weights = {weight for module in modules for weight in module.parameters()}
        before = weights if self.weights is None else set(self.weights)
        if before != weights:
            optimizers = [v for v in vars(algo).values() if isinstance(v, torch.optim.Optimizer)]
            groups = [group for optimizer in optimizers for group in optimizer.param_groups]
            held = {weight for group in groups for weight in group["params"]}
            if held & (before - weights) and any(w.requires_grad for w in weights - before - held):
                raise InputError(
                    "the policy or the baseline has other weights than the optimizer was made for, "
                    "so they would never learn. Pass it to the algorithm's constructor, copy its "
                    "weights with load_state_dict, or replace the optimizer too"
                )
        self.weights = weights

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"weights": None}


def refuse_diverged(policy: Policy, itr: int) -> None:
    """Stop before a useless policy replaces the last good snapshot."""
    for name, weight in policy.named_parameters() if isinstance(policy, torch.nn.Module) else ():
        if not np.isfinite(to_numpy(weight.float())).all():
            raise InputError(
                f"the update of iteration {itr} made the policy's {name} nan or infinite; "
                "check the loss, or take smaller steps"
            )
