"""How a sampler shares the work of a batch among its envs."""

import math
from typing import Any

import numpy as np

from rlkit.checks import InputError, check_int


def default_n_envs(batch_size: int, max_path_length: int | None, whole_paths: bool) -> int:
    """With quotas just under the time limit, the episodes that reach it overshoot little."""
    n_envs = math.ceil(batch_size / (max_path_length or math.inf))
    if not whole_paths:
        n_envs = max(n_envs, min(16, batch_size // 128))
    return max(min(n_envs, 100), 1)


def count_tasks(reset_args: Any, params: Any, n_envs: int) -> int | None:
    """The number of equal groups of envs that have a task or weights of their own, if any do."""
    counts = {len(given) for given in (reset_args, params) if given is not None}
    if len(counts) > 1:
        raise InputError(f"there are {len(reset_args)} reset_args, but {len(params)} params")
    n_tasks = counts.pop() if counts else None
    if n_tasks is not None and (n_tasks == 0 or n_envs % n_tasks):
        raise InputError(f"{n_envs} envs cannot be split evenly among {n_tasks} tasks")
    return n_tasks


def episode_quotas(n_paths: Any, n_envs: int, n_tasks: int) -> np.ndarray:
    """The episodes of each env, (n_envs,), from their total or from a count for each."""
    if np.ndim(n_paths) == 0:
        per_task = spread(check_int("n_paths", n_paths), n_tasks)
        return np.concatenate([spread(n, n_envs // n_tasks) for n in per_task])
    if len(n_paths) != n_envs:
        raise InputError(f"n_paths has {len(n_paths)} counts for {n_envs} envs")
    return np.array([check_int("each of n_paths", n, at_least=0, limit="n_paths") for n in n_paths])


def spread(total: int, n: int) -> np.ndarray:
    """Split `total` into n whole parts, of which the first may have one more."""
    return total // n + (np.arange(n) < total % n)
