"""Recording a run's arguments, and telling whether a resume has changed them."""

import json
from argparse import Namespace
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from rlkit.run.nested import Settings
from rlkit.types import Summarized

LENGTHS = ("n_itr", "n_timesteps")
OFFLINE_LENGTH = "offline_updates"  # a new one leaves the other lengths as they are
MAY_CHANGE = frozenset(
    {*LENGTHS, OFFLINE_LENGTH, "n_parallel", "backend", "timeout", "max_restarts", "device"}
)
SCHEDULE_LENGTH = "schedule_length"  # in an extended run's variant, the length that it first had
ANY_FUNCTION = "a function"  # it matches whichever name is on record
Changes = dict[str, tuple[Any, Any]]  # the old and the new value, by a name such as `env.kwargs.g`


def summarize(value: Any, convert: Callable[[Any], Any] = lambda value: value) -> Any:
    """Describe an argument in JSON, alike in every process. Each part goes through `convert`."""
    value, again = convert(value), partial(summarize, convert=convert)
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        small = np.prod(value.shape) <= 100
        return value.tolist() if small else f"array of shape {tuple(value.shape)}"
    if value is None:
        return None
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, dict):
        return {str(key): again(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [again(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((again(item) for item in value), key=repr)
    if isinstance(value, PurePath | torch.device):
        return str(value)
    if isinstance(value, Summarized):
        return again(value.summarize_settings())
    if isinstance(value, Enum):
        return str(value)
    if isinstance(value, partial):
        return again({"function": value.func, "args": value.args, **value.keywords})
    if isinstance(value, Namespace | SimpleNamespace):
        return again(vars(value))
    if is_dataclass(value) and not isinstance(value, type):
        return again({field.name: getattr(value, field.name) for field in fields(value)})
    return getattr(value, "__name__", None) or type(value).__name__


def fixed_part(settings: Settings) -> Settings:
    """The settings that a resume may not change, among which are all of an env's arguments."""
    return {
        key: fixed_part(value) if holds_run_options(key, value) else value
        for key, value in settings.items()
        if key not in MAY_CHANGE
    }


def holds_run_options(key: str, value: object) -> bool:
    """Whether an `n_itr` or a `timeout` within this entry of a variant would be the run's own."""
    return isinstance(value, dict) and "env" not in key.lower() and key != SCHEDULE_LENGTH


def changes_between(old: Any, new: Any, name: str = "") -> Changes:
    """List where two summaries differ. A missing entry counts as None."""
    if isinstance(old, dict | None) and isinstance(new, dict | None):
        old, new = old or {}, new or {}
        changes: Changes = {}
        for key in {**old, **new}:
            changes |= changes_between(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
        return changes
    same = old == new or json.dumps(old) == json.dumps(new)  # as text, nan equals nan
    return {} if same or (new == ANY_FUNCTION and isinstance(old, str)) else {name: (old, new)}


def describe_changes(changes: Changes) -> str:
    told = [f"{name} was {old!r} and is now {new!r}" for name, (old, new) in changes.items()]
    return "; ".join(told[:6]) + f"; and {len(told) - 6} more" * (len(told) > 6)
