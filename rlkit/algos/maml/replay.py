"""A function of one task, recorded on the first and replayed in NumPy for all the others."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rlkit.algos.maml.groups import TaskGroup, single_tasks
from rlkit.optimizers.fisher import MAX_WEIGHTS
from rlkit.tracing.batches import Layout
from rlkit.tracing.marks import Untraceable
from rlkit.tracing.rows import record_strictly

# Steps times weights, over all tasks but the first. With fewer, a recording does not pay.
FEWEST_NUMBERS = 2**26


def replay_for_tasks(
    function: Callable[..., Tensor], groups: list[TaskGroup], *inputs: Tensor
) -> Callable[..., Tensor] | None:
    """A function of `inputs` that gives `function(task, *inputs)` for each task, (tasks, ...).

    `task` is a group of one, and no gradient passes through the result. None if a replay is not
    possible, or would gain nothing.
    """
    first, n_tasks = groups[0], sum(group.size for group in groups)
    n_weights = sum(weight.numel() for weight in first.weights[0].values()) // first.size
    n_steps = sum(batch["step_weights"].numel() for batch in first.batches) // first.size
    is_worth_it = n_weights <= MAX_WEIGHTS and (n_tasks - 1) * n_steps * n_weights >= FEWEST_NUMBERS
    if not (is_worth_it and all(weight.is_cpu for weight in tree_leaves(first.weights))):
        return None
    tasks = single_tasks(groups)
    layouts = [Layout(task.batches, task.weights) for task in tasks]
    if any(layout.key != layouts[0].key for layout in layouts):
        return None
    arrays = [[tensor.detach().numpy() for tensor in layout.tensors] for layout in layouts]
    call = partial(_on_task, function, tasks[0], len(inputs))
    try:
        program = record_strictly(call, [*inputs, *layouts[0].tensors]).checked_function()
    except Untraceable:
        return None

    def replay(*given: Tensor) -> Tensor:
        shared = [tensor.detach().numpy() for tensor in given]
        return torch.from_numpy(np.stack([program(*shared, *task)[0].copy() for task in arrays]))

    return replay


def _on_task(
    function: Callable[..., Tensor], task: TaskGroup, n_inputs: int, *tensors: Tensor
) -> dict[str, Tensor]:
    """Call `function` on a task. `tensors` are the inputs, and then those that the task holds."""
    return {"result": function(task, *tensors[:n_inputs])}
