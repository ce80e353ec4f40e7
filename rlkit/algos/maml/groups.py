"""Functions of each task's weights and steps, for several tasks in one call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from rlkit.data.minibatches import take_steps
from rlkit.networks.modules import Weights
from rlkit.types import SamplesData

# Small tasks cost calls, and vmap makes one call of many. The gain fades as tasks grow
# (python -m benchmarks maml-batching), while the padded copies of a group grow with them.
GROUP_NUMBERS = 2**26  # steps times weights, over a group
FEWEST_TO_BATCH = 3


def task_mean(values: Tensor, batch: SamplesData) -> Tensor:
    """The mean over one task's steps, without its padding."""
    return (values * batch["step_weights"]).sum()


def _padded(batch: SamplesData, length: int) -> SamplesData:
    """Bring a batch to this length, by repeating its last step with a weight of 0."""
    n, steps = len(batch["observations"]), torch.arange(length)
    if "step_weights" not in batch:
        batch = batch | {"step_weights": torch.full_like(batch["advantages"], 1 / n)}
    elif n == length:
        return batch
    padded = take_steps(batch, steps.clamp(max=n - 1))
    padded["step_weights"][n:] = 0
    return padded


def _equally_long(batches: Sequence[SamplesData]) -> list[SamplesData]:
    length = max(len(batch["observations"]) for batch in batches)
    return [_padded(batch, length) for batch in batches]


def _stacked(trees: Sequence[Any]) -> Any:
    """Stack tensors along a new first axis. An info that only some tasks reported is left out."""
    if not isinstance(trees[0], dict):
        return torch.stack(list(trees))
    shared = [key for key in trees[0] if all(key in tree for tree in trees)]
    return {key: _stacked([tree[key] for tree in trees]) for key in shared}


@dataclass
class TaskGroup:
    """Some tasks' batches, and the weights that drew them, before each inner step and after all.

    With more than one task, each tensor has a first axis for the tasks.
    """

    size: int
    batches: list[SamplesData]
    weights: list[Weights]

    @classmethod
    def of(
        cls, batches: Sequence[Sequence[SamplesData]], weights: Sequence[Sequence[Weights]]
    ) -> Self:
        """Make a group of all the tasks. Both arguments are indexed [step][task]."""
        size = len(batches[0])
        join = _stacked if size > 1 else itemgetter(0)
        return cls(size, [join(_equally_long(step)) for step in batches], list(map(join, weights)))

    def map(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` on each task's part of the arguments, and stack the results."""
        return (torch.func.vmap(function) if self.size > 1 else function)(*arguments)

    def split(self, tree: Any) -> list[Any]:
        """Split a result of `map` into one for each task."""
        if self.size == 1:
            return [tree]
        leaves, structure = tree_flatten(tree)
        return [structure.unflatten(its) for its in zip(*map(torch.unbind, leaves), strict=True)]


def make_groups(
    batches: Sequence[Sequence[SamplesData]], weights: Sequence[Sequence[Weights]], batched: bool
) -> list[TaskGroup]:
    n_tasks = len(batches[0])
    longest = max(len(batch["observations"]) for step in batches for batch in step)
    size = GROUP_NUMBERS // (longest * sum(weight.numel() for weight in weights[0][0].values()))
    if not batched or size < FEWEST_TO_BATCH:
        size = 1
    return [
        TaskGroup.of([step[first:stop] for step in batches], [step[first:stop] for step in weights])
        for first, stop in pairwise([*range(0, n_tasks, size), n_tasks])
    ]


def single_tasks(groups: list[TaskGroup]) -> list[TaskGroup]:
    """A group of one for each task, all with batches of the same lengths."""
    batches = [task for group in groups for task in group.split(group.batches)]
    weights = [task for group in groups for task in group.split(group.weights)]
    by_step = map(_equally_long, zip(*batches, strict=True))
    pairs = zip(zip(*by_step, strict=True), weights, strict=True)
    return [TaskGroup(1, list(its_batches), its_weights) for its_batches, its_weights in pairs]
