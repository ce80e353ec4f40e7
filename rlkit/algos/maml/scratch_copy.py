"""A copy of an algorithm, on which an evaluation runs the user's hooks."""

import copy
from contextlib import suppress
from typing import Any, TypeVar

from rlkit.envs.recipe import EnvRecipe
from rlkit.samplers.vectorized import VectorizedSampler
from rlkit.training.evaluation import Evaluator
from rlkit.training.snapshots import TrainingState

_Algorithm = TypeVar("_Algorithm")


def scratch_copy(algo: _Algorithm) -> _Algorithm:
    """Copy an algorithm, so that its hooks can run without changing the original.

    It shares the policy, the envs, the samplers, the run's saved state, and whatever cannot be
    copied. A subclass's own models and statistics are copied, even if their class is rlkit's.
    """
    scratch = object.__new__(type(algo))
    attributes = vars(algo)
    kinds = EnvRecipe, VectorizedSampler, Evaluator, TrainingState
    shared = [
        v for k, v in attributes.items() if isinstance(v, kinds) or k in ("policy", "sampler")
    ]
    copies: dict[int, Any] = {id(algo): scratch} | {id(part): part for part in shared}
    for name, value in attributes.items():
        vars(scratch)[name] = _copied(value, copies)
    return scratch


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """A deep copy. Where that fails, as for a file, a container's other items are still copied."""
    finished = dict(copies)
    with suppress(Exception):
        return copy.deepcopy(value, copies)
    copies.clear()  # a failed copy leaves unfinished ones there
    copies.update(finished)
    if type(value) is dict:
        return {key: _copied(item, copies) for key, item in value.items()}
    return [_copied(item, copies) for item in value] if type(value) is list else value
