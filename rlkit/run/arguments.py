"""Recording a run's arguments, and telling whether a resume has changed them."""

import json
from argparse import Namespace
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from rlkit.checks import InputError

MAY_CHANGE = frozenset(
    {"n_itr", "n_timesteps", "n_parallel", "backend", "timeout", "max_restarts", "device"}
)


def summarize(value: Any) -> Any:
    """JSON for an argument: the same in every process, and enough to tell when it changed."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        small = np.prod(value.shape) <= 100
        return value.tolist() if small else f"array of shape {tuple(value.shape)}"
    if value is None:
        return None
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, dict):
        return {str(key): summarize(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [summarize(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((summarize(item) for item in value), key=repr)
    if isinstance(value, PurePath | torch.device):
        return str(value)
    if hasattr(type(value), "__rlkit_summary__"):
        return summarize(value.__rlkit_summary__())
    if isinstance(value, Enum):
        return str(value)
    if isinstance(value, partial):
        return summarize({"function": value.func, "args": value.args, **value.keywords})
    if isinstance(value, Namespace | SimpleNamespace):
        return summarize(vars(value))
    if is_dataclass(value) and not isinstance(value, type):
        return summarize({field.name: getattr(value, field.name) for field in fields(value)})
    return getattr(value, "__name__", None) or type(value).__name__


def _changes(old: Any, new: Any, name: str) -> list[str]:
    if isinstance(old, dict | None) and isinstance(new, dict | None):
        old, new = old or {}, new or {}
        return [
            change
            for key in {**old, **new}
            if key not in MAY_CHANGE
            for change in _changes(old.get(key), new.get(key), f"{name}.{key}" if name else key)
        ]
    same = old == new or json.dumps(old) == json.dumps(new)  # as text, nan equals nan
    return [] if same else [f"{name} was {old!r} and is now {new!r}"]


def refuse_changes(old: dict[str, Any], new: dict[str, Any], run: PurePath) -> None:
    """Both dicts are summaries."""
    if changes := _changes(old, new, ""):
        raise InputError(
            f"cannot resume {run}: {'; '.join(changes)}. A resume may change the run's length and "
            "where it runs; for other settings, start a run in another directory"
        )
