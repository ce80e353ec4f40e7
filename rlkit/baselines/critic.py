"""Critics: value functions that an actor-critic algorithm trains in its own gradient steps."""

from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rlkit.baselines.base import BatchedBaseline
from rlkit.checks import InputError
from rlkit.data.paths import PathBatch
from rlkit.networks.layers import run_trial
from rlkit.networks.modules import trainable_weights
from rlkit.networks.statistics import RunningStats
from rlkit.types import Baseline, HasDistribution, Path


class Critic(BatchedBaseline, nn.Module):
    """A baseline that PPO, A2C, A3C and ACKTR train in the policy's gradient steps.

    `NeuralBaseline` and `SharedBaseline` are critics. For another kind, subclass this and write
    `distribution_and_values` and `predict`.

    A critic learns returns that are standardised by `return_stats`, which has their running `mean`
    and `std`, so the same settings suit any scale of reward. `predict` is in the rewards' units.
    With `trains_with_policy` false, an algorithm calls its `fit` instead, as for any baseline.
    """

    trains_with_policy = True

    def __init__(self) -> None:
        super().__init__()
        self.return_stats = RunningStats(1)

    def distribution_and_values(
        self, policy: HasDistribution, samples_data: Mapping[str, Any]
    ) -> tuple[Distribution, Tensor]:
        """Return the policy's distribution and the standardised values (N,) at the steps.

        One call gives both, because the two may share layers.
        """
        raise NotImplementedError(f"{type(self).__name__} must define distribution_and_values")

    def update_running_stats(self, paths: list[Path]) -> None:
        """Add the paths to the running statistics. An algorithm calls this in place of `fit`."""
        self.return_stats.update(PathBatch.from_paths(paths).steps["returns"])

    def fit(self, paths: list[Path]) -> None:
        raise InputError(
            f"a {type(self).__name__} is trained by A2C, A3C, PPO or ACKTR, and has no fit of its "
            "own"
        )

    def trial_outputs(self, rows: list[int]) -> Tensor:
        """The standardised values of made-up steps, by which A3C finds the output layer."""
        return torch.empty(0)

    def _in_reward_units(self, values: Tensor) -> Tensor:
        return values * self.return_stats.std + self.return_stats.mean


def is_critic(baseline: Baseline) -> TypeGuard[Critic]:
    """Whether an actor-critic algorithm trains this baseline in the policy's steps."""
    return isinstance(baseline, Critic) and bool(baseline.trains_with_policy)


def value_targets(critic: Critic, returns: Tensor) -> Tensor:
    """The returns (N,) in the units that the critic learns."""
    stats = critic.return_stats
    return ((returns.to(stats.mean) - stats.mean) / stats.std).to(next(critic.parameters()))


@torch.no_grad()
def update_statistics_preserving_values(critic: Critic, paths: list[Path]) -> None:
    """Update the statistics, and rescale the last layer so that no value changes (PopArt)."""
    stats = critic.return_stats
    old_mean, old_std = stats.mean.item(), stats.std.item()
    critic.update_running_stats(paths)
    if (last := _output_layer(critic)) is not None:
        last.weight *= old_std / stats.std.item()
        last.bias.mul_(old_std).add_(old_mean - stats.mean.item()).div_(stats.std.item())


def _output_layer(critic: Critic) -> nn.Linear | None:
    """The trainable linear layer whose outputs are the values, or None if there is none."""
    values, calls = run_trial(critic)
    for layer, _, _, output in calls:
        is_trained = trainable_weights(layer).keys() == {"weight", "bias"}
        if type(layer) is nn.Linear and is_trained and output.ravel().equal(values):
            return layer
    return None
