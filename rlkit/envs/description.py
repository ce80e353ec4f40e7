"""What a newly built env consists of, as JSON: its classes and their plain attributes."""

import inspect
import json
import math
import os
import re
import zlib
from collections import deque
from collections.abc import Iterator
from enum import Enum
from functools import partial
from operator import attrgetter
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import (
    OrderEnforcing,
    PassiveEnvChecker,
    TransformAction,
    TransformObservation,
    TransformReward,
)

from rlkit.envs.adapters.simulator import simulator_in
from rlkit.envs.batch import EnvBatch
from rlkit.envs.function_values import OWN_FUNCTION, describe_values, is_library, is_own_function
from rlkit.envs.layers import UserEnv, attribute_holders
from rlkit.envs.wrappers.reward_reduction import ReducedReward
from rlkit.run.object_contents import not_saved
from rlkit.run.stable_names import is_ours

# The first two only check the calls, and a recipe's `reward_metric` stands for the third.
_LEFT_OUT_WRAPPERS = (OrderEnforcing, PassiveEnvChecker, ReducedReward)
_BOOKKEEPING = {
    *("env", "spec", "metadata", "not_saved", "_cached_spec", "_saved_kwargs", "_is_protocol"),
    *("_np_random", "_np_random_seed", "_ezpickle_args", "_ezpickle_kwargs"),
}
# A MuJoCo model does not list its attributes, and many of them change with MuJoCo's version.
_MUJOCO_PHYSICS = (
    *("opt.gravity", "opt.timestep", "opt.wind", "opt.density", "opt.viscosity"),
    *("body_mass", "geom_size", "geom_friction", "jnt_range", "jnt_stiffness"),
    *("dof_damping", "dof_armature", "dof_frictionloss", "actuator_gear"),
)
_REWARDS = [step / 4 for step in range(-40, 41)]
_SHARES = (0, 0.3, 0.51, 0.8, 1)  # of the way through a space, where a transform is looked at
_MAX_DEPTH, _MAX_SHOWN = 5, 16
# An env may hold a whole data set, of which only this many items and numbers are read.
_MAX_ITEMS, _MAX_NUMBERS = 20_000, 2**20


def describe_env(env: UserEnv) -> dict[str, Any]:
    """The env's `id`, its `classes` from the outside in, and under `built` their attributes.

    Attributes that a class lists in `not_saved` are left out. The env is only read.
    """
    layers = [layer for layer in attribute_holders(env) if type(layer) not in _LEFT_OUT_WRAPPERS]
    built: dict[str, Any] = {}
    read = _settings_of_simulator if simulator_in(env) else _attributes
    for layer in reversed(layers):
        name = type(layer).__name__
        built[f"{name} {len(built)}" if name in built else name] = _each(read(layer))
    registration = getattr(layers[-1], "spec", None)
    kwargs, left_out = getattr(registration, "kwargs", {}), not_saved(layers[-1])
    built["made_with"] = _each({key: kwargs[key] for key in kwargs if key not in left_out})
    classes = [type(layer).__name__ for layer in layers]
    return {"id": getattr(registration, "id", None), "classes": classes, "built": built}


def describe_array(array: np.ndarray) -> Any:
    """A small array's numbers, or a large one's shape and a checksum."""
    numbers = array.flat[:: 1 + array.size // _MAX_NUMBERS]
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            numbers = numbers.astype(np.float32)  # the last bits of a double differ among machines
        if array.size <= _MAX_SHOWN:
            return [float(str(n)) if np.isfinite(n) else str(n) for n in numbers]
    elif array.size <= _MAX_SHOWN and array.dtype.kind in "biuU":
        return numbers.tolist()
    return f"an array of shape {array.shape} (checksum {zlib.crc32(numbers.tobytes()):08x})"


def _each(attributes: dict[str, Any]) -> dict[str, Any]:
    described = {}
    for name, value in attributes.items():
        try:
            described[name] = _describe(value, _MAX_DEPTH, iter(range(_MAX_ITEMS)))
        except Exception:  # a proxy, say, need not let itself be read
            described[name] = type(value).__name__
    return described


def _attributes(owner: Any) -> dict[str, Any]:
    """An object's own attributes, its classes' constants, and a gymnasium wrapper's arguments."""
    own = dict(getattr(owner, "__dict__", {}))
    constants = {
        name: value
        for base in reversed(type(owner).__mro__)
        for name, value in vars(base).items()
        if isinstance(value, int | float | str | tuple) and not name.startswith("__")
    }
    found = own.get("_saved_kwargs", {}) | constants | own
    if isinstance(owner, EnvBatch):
        names = "observation_space", "action_space", "max_path_length"
        found |= {name: getattr(owner.spec, name) for name in names}
    elif isinstance(owner, TransformReward):
        found["func"] = describe_values(owner.func, _REWARDS)
    elif isinstance(owner, TransformObservation | TransformAction) and is_own_function(
        own.get("func")
    ):
        is_of_actions = isinstance(owner, TransformAction)
        space = owner.action_space if is_of_actions else owner.env.observation_space
        if isinstance(space, gymnasium.spaces.Box):
            low, high = np.maximum(space.low, -100), np.minimum(space.high, 100)
            points = [(low + share * (high - low)).astype(space.dtype) for share in _SHARES]
            found["func"] = describe_values(owner.func, points)
    left_out, hides_private = _BOOKKEEPING | not_saved(owner), is_ours(type(owner))
    return {
        name: value
        for name, value in found.items()
        if name not in left_out and not (hides_private and name.startswith("_"))
    }


def _settings_of_simulator(layer: UserEnv) -> dict[str, Any]:
    """Its configuration, spaces and plain numbers. The rest is its state, and its engine's."""
    kinds = int, float, str, tuple, gymnasium.Space
    found = {key: value for key, value in _attributes(layer).items() if isinstance(value, kinds)}
    config = _describe(getattr(layer, "cfg", None), _MAX_DEPTH, iter(range(_MAX_ITEMS)))
    if isinstance(config, dict):
        found |= {f"cfg.{key}": value for key, value in config.items()}
    return _without_place(found)


def _without_place(settings: Any) -> Any:
    """Leave out the settings that say where and when a simulator runs, not what it does."""
    if not isinstance(settings, dict):
        return settings
    kept = (key for key in settings if key.rpartition(".")[2] not in ("device", "log_dir", "seed"))
    return {key: _without_place(settings[key]) for key in kept}


def _describe(value: Any, depth: int, budget: Iterator[int]) -> Any:
    """A value as JSON. `budget` runs out when enough items have been read."""
    kind = type(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    if isinstance(value, Enum | gymnasium.Space):
        return re.sub(r" at 0x\w+", "", repr(value))
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return float(f"{value:.12g}") if math.isfinite(value) else str(value)
    if isinstance(value, str | PurePath):  # a run may go on where its files lie in other folders
        return os.path.basename(value) if os.path.isabs(value) else str(value)
    if isinstance(value, type) or inspect.isroutine(value):
        return OWN_FUNCTION if is_own_function(value) else getattr(value, "__name__", kind.__name__)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return describe_array(value)
    parts = _parts(value) if depth else None
    if parts is None:
        return kind.__name__
    items = parts.items() if isinstance(parts, dict) else enumerate(parts)
    described = {
        str(_describe(key, 1, budget)): _describe(item, depth - 1, budget)
        for _, (key, item) in zip(budget, items, strict=False)
    }
    # A list of objects keeps its indices, so that each of their attributes is compared by itself.
    has_keys = isinstance(parts, dict) or dict in map(type, described.values())
    whole: Any = described if has_keys else list(described.values())
    if isinstance(parts, set | frozenset):
        whole = sorted(described.values(), key=repr)
    if parts is not value or len(parts) <= _MAX_SHOWN:
        return whole
    checksum = zlib.crc32(json.dumps(whole, sort_keys=True).encode())
    return f"{len(parts)} items (checksum {checksum:08x})"


def _parts(value: Any) -> Any:
    """What a container or a helper object holds. None for an object that is known by its class."""
    kind = type(value)
    if isinstance(value, set | frozenset):  # their order differs among processes
        return value if len(value) <= _MAX_ITEMS // 10 else None
    if isinstance(value, dict | list | tuple | deque):
        return value
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, **value.keywords}
    if kind.__name__ == "MjModel":
        return {name: attrgetter(name)(value) for name in _MUJOCO_PHYSICS}
    if kind.__name__ == "Tensor" and is_library(kind):
        return {"tensor": np.array(value.flatten()[:_MAX_NUMBERS].tolist())}
    is_plain = isinstance(value, SimpleNamespace | gymnasium.Env) or kind.__name__ == "Namespace"
    if is_plain or not (is_library(kind) or isinstance(value, ModuleType)):
        inner = {"env": value.env} if isinstance(value, gymnasium.Wrapper) else {}
        return {"class": kind.__name__} | _attributes(value) | inner
    return None
