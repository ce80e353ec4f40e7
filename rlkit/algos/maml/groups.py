"""Functions of each task's weights and steps, for several tasks in one call."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from rlkit.optimizers.minibatches import take_steps
from rlkit.policies.modules import Weights
from rlkit.types import SamplesData

# Small tasks cost calls, and vmap makes one call of many. The gain fades as tasks grow
# (benchmarks/benchmark_maml.py --batching), while the padded copies of a group grow with them.
GROUP_NUMBERS = 2**26  # steps times weights, over a group
FEWEST_TO_BATCH = 3


def task_mean(values: Tensor, batch: SamplesData) -> Tensor:
    """The mean over one task's steps, without its padding."""
    return (values * batch["step_weights"]).sum()


def _padded(batch: SamplesData, length: int) -> SamplesData:
    n, steps = len(batch["observations"]), torch.arange(length)
    weights = ((steps < n) / n).to(batch["advantages"])
    return take_steps(batch, steps.clamp(max=n - 1)) | {"step_weights": weights}


def _stacked(trees: Sequence[Any]) -> Any:
    """Along a new first axis. An info that only some tasks reported is left out."""
    if not isinstance(trees[0], dict):
        return torch.stack(list(trees))
    shared = [key for key in trees[0] if all(key in tree for tree in trees)]
    return {key: _stacked([tree[key] for tree in trees]) for key in shared}


class TaskGroup:
    """Some tasks' batches, and the weights that drew them, before each inner step and after all."""

    def __init__(
        self, batches: Sequence[Sequence[SamplesData]], weights: Sequence[Sequence[Weights]]
    ):
        """Both arguments are indexed [step][task]."""
        self.size = len(batches[0])
        self.batches, self.weights = [], []
        for task_batches, task_weights in zip(batches, weights, strict=True):
            length = max(len(batch["observations"]) for batch in task_batches)
            padded = [_padded(batch, length) for batch in task_batches]
            self.batches.append(_stacked(padded) if self.size > 1 else padded[0])
            self.weights.append(_stacked(task_weights) if self.size > 1 else task_weights[0])

    def map(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function` of each task's share of the arguments, stacked as they are."""
        return (torch.func.vmap(function) if self.size > 1 else function)(*arguments)

    def split(self, tree: Any) -> list[Any]:
        """What `map` gave, task by task."""
        if self.size == 1:
            return [tree]
        return [tree_map(lambda x, task=task: x[task], tree) for task in range(self.size)]


def make_groups(
    batches: Sequence[Sequence[SamplesData]], weights: Sequence[Sequence[Weights]], batched: bool
) -> list[TaskGroup]:
    n_tasks = len(batches[0])
    longest = max(len(batch["observations"]) for step in batches for batch in step)
    size = GROUP_NUMBERS // (longest * sum(weight.numel() for weight in weights[0][0].values()))
    if not batched or size < FEWEST_TO_BATCH:
        size = 1
    return [
        TaskGroup([step[first:stop] for step in batches], [step[first:stop] for step in weights])
        for first, stop in pairwise([*range(0, n_tasks, size), n_tasks])
    ]
