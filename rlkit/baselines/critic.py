"""Critics: value functions that an actor-critic algorithm trains in its own gradient steps.

A critic learns returns in units of their running standard deviation, so that the same settings
suit any scale of reward. Its `predict` gives values in the rewards' own units.
"""

from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.baselines.inputs import Inputs
from rlkit.networks.layers import run_trial
from rlkit.networks.modules import to_numpy, trainable_weights
from rlkit.networks.statistics import RunningStats
from rlkit.types import Baseline, Critic, Path


class ValueModule(nn.Module):
    """The base of the critics."""

    value_inputs = Inputs()
    trains_with_policy = True

    def __init__(self) -> None:
        super().__init__()
        self.return_stats = RunningStats(1)

    def _in_reward_units(self, values: Tensor) -> np.ndarray:
        return to_numpy(values * self.return_stats.std + self.return_stats.mean)


def is_critic(baseline: Baseline) -> TypeGuard[Critic]:
    return isinstance(baseline, ValueModule) and bool(baseline.trains_with_policy)


def value_targets(critic: Critic, returns: Tensor) -> Tensor:
    """The returns (N,) in the units that the critic learns."""
    stats = critic.return_stats
    return ((returns.to(stats.mean) - stats.mean) / stats.std).to(next(critic.parameters()))


def joined(paths: Sequence[Path], key: str) -> np.ndarray:
    return np.concatenate([path[key] for path in paths])


def update_statistics(critic: Critic, paths: list[Path]) -> None:
    """Update the statistics of the returns, and of the inputs if the critic has any."""
    critic.return_stats.update(joined(paths, "returns"))
    if (obs_stats := getattr(critic, "obs_stats", None)) is not None:
        obs_stats.update(critic.value_inputs.of_paths(paths))


@torch.no_grad()
def update_statistics_preserving_values(critic: Critic, paths: list[Path]) -> None:
    """Also rescale the last layer, so that the new units change no value (PopArt)."""
    stats = critic.return_stats
    old_mean, old_std = stats.mean.item(), stats.std.item()
    update_statistics(critic, paths)
    if (last := _output_layer(critic)) is not None:
        last.weight *= old_std / stats.std.item()
        last.bias.mul_(old_std).add_(old_mean - stats.mean.item()).div_(stats.std.item())


def _output_layer(critic: Critic) -> Any:
    """The trainable linear layer whose outputs are the values; None if there is none."""
    values, calls = run_trial(critic)
    for layer, _, _, output in calls:
        is_plain = type(layer) is nn.Linear and trainable_weights(layer).keys() == {
            "weight",
            "bias",
        }
        if is_plain and output.ravel().equal(values):
            return layer
    return None
