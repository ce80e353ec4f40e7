"""A run's identity: what stands built when `train()` begins.

It holds the algorithm's arguments, the env's classes and plain attributes, and each schedule's
values. It holds no source code and no name of a user's function, so these are free to change.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from rlkit.envs.config import EnvConfig
from rlkit.envs.copies.spares import probe
from rlkit.envs.description import describe_array, describe_env
from rlkit.envs.function_values import OWN_FUNCTION, describe_values, is_own_function
from rlkit.envs.layers import layers
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.sources import is_instance
from rlkit.run.arguments import MAY_CHANGE, Changes, changes_between, summarize
from rlkit.training.schedules import value_at
from rlkit.training.signature import schedules_of
from rlkit.types import Summarized

_PROGRESS = [step / 100 for step in range(101)]


def identity_of(algo: object, arguments: dict[str, Any]) -> dict[str, Any]:
    """JSON for the algorithm's arguments, without those that a resume may change."""
    kept = {name: value for name, value in arguments.items() if name not in MAY_CHANGE}
    if isinstance(options := kept.get("sampler_args"), dict):
        kept["sampler_args"] = {name: options[name] for name in options if name not in MAY_CHANGE}
    if kept.get("eval_env") is kept.get("env"):
        kept["eval_env"] = "the training env"
    return {"algorithm": type(algo).__name__} | summarize(_with_values(type(algo), kept), _as_built)


def _with_values(cls: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a class, with each schedule's values in its place."""
    return arguments | {
        name: describe_values(value if callable(value) else partial(value_at, value), _PROGRESS)
        for name in schedules_of(cls)
        if callable(value := arguments.get(name)) or isinstance(value, list | tuple)
    }


def _as_built(value: Any) -> Any:
    """Describe a value whose ordinary summary says too little, or holds a name."""
    if isinstance(value, EnvRecipe):
        summary, description = value.summarize_settings(), _description(value)
        del summary["name"]
        env_id = description["id"] or getattr(value.origin.source, "id", None)
        return summary | description | {"id": env_id}
    if isinstance(value, torch.Tensor) and value.numel() > 100:
        return describe_array(value.detach().cpu().float().numpy())
    if isinstance(value, np.ndarray) and value.size > 100 and value.dtype != object:
        return describe_array(value)
    if isinstance(value, Summarized):
        summary = value.summarize_settings()
        return _with_values(type(value), summary) if isinstance(summary, dict) else summary
    if isinstance(value, torch.nn.Module):
        shapes = [weights.shape for weights in value.parameters()]
        return {"class": type(value).__name__, "shapes": shapes}
    if isinstance(value, torch.optim.Optimizer):
        groups = [
            {name: item for name, item in group.items() if isinstance(item, float | tuple)}
            for group in value.param_groups
        ]
        return {"class": type(value).__name__} | dict(enumerate(groups))
    return OWN_FUNCTION if is_own_function(value) else value


def _description(recipe: EnvRecipe) -> dict[str, Any]:
    """Describe the env. An instance is read anew, as it may have changed since `make_env`."""
    known = None if is_instance(recipe.origin.source) else recipe.inspection.description
    return known or _describe_copy(recipe.origin)


def _describe_copy(origin: EnvConfig, is_reset: bool = False) -> dict[str, Any]:
    with probe(replace(origin, normalized=False, masked=False), only_to_look=not is_reset) as env:
        if is_reset:
            env.reset(seed=0)
        return describe_env(env)


def without_chance(changes: Changes, arguments: dict[str, Any]) -> Changes:
    """The changes, less an env's attributes that differ between any two builds, as a port does."""
    for name, recipe in arguments.items():
        if not isinstance(recipe, EnvRecipe):
            continue
        tasks = {f"{name}.tasks.{task}": its for task, its in recipe.tasks.items()}
        changes = without_chance(changes, tasks)
        comparisons = _differences_between_builds(recipe)
        while any(changed.startswith(f"{name}.built.") for changed in changes):
            if (differences := next(comparisons, None)) is None:
                break
            by_chance = {f"{name}.{attribute}" for attribute in differences}
            changes = {key: pair for key, pair in changes.items() if key not in by_chance}
    return changes


def _differences_between_builds(recipe: EnvRecipe) -> Iterator[Changes]:
    """Yield what differs between fresh copies of the env. Each item costs one more copy."""
    origin, first = recipe.origin, _description(recipe)
    if origin.is_vector_instance:
        return
    with suppress(Exception):  # an env that cannot be built again is compared as it is
        if is_instance(origin.source):
            # Its copies all agree, so see what a reset overwrites, and then build its class anew.
            yield changes_between(first, _describe_copy(origin, is_reset=True))
            bare = layers(origin.source)[-1]
            kwargs = getattr(getattr(bare, "spec", None), "kwargs", {})
            origin = EnvConfig(origin.name, type(bare), kwargs)
            first = _describe_copy(origin)
        yield (differences := changes_between(first, _describe_copy(origin)))
        time.sleep(1)  # for a timestamp in whole seconds
        for _ in range(20 if differences else 1):  # a draw among a few values often repeats
            yield changes_between(first, _describe_copy(origin))
