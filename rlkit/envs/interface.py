"""Envs whose interface is not quite today's gymnasium's: what is bridged, and what is refused."""

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from gymnasium import Wrapper
from gymnasium.utils import seeding
from gymnasium.wrappers import PassiveEnvChecker

from rlkit.checks import InputError
from rlkit.envs.values import check_step

_RESET_KEYWORDS = frozenset({"seed", "options"})


def is_from_old_gym(value: Any) -> bool:
    """`value` is a class or an instance."""
    classes = (value if isinstance(value, type) else type(value)).__mro__
    return any(cls.__module__.startswith("gym.") for cls in classes)


def is_old_gym_id(env_id: str) -> bool:
    registry = getattr(sys.modules.get("gym.envs"), "registry", ())
    return env_id in getattr(registry, "env_specs", registry)


def old_gym_error(name: str) -> InputError:
    return InputError(
        f"{name} is from the old gym package, and rlkit takes gymnasium's envs. Install shimmy, "
        "and pass or register a function that returns shimmy.GymV26CompatibilityV0(env=your_env); "
        "or GymV21CompatibilityV0 if its step returns four values"
    )


def bridge(layers: Iterable[Any]) -> None:
    """Let each of an env's layers be reset with `seed` and `options`, as its wrappers will do."""
    for layer in layers:
        if _is_stock_wrapper(layer) and not _is_stock_wrapper(layer.env):
            _check_first_step(layer.env)
        if isinstance(layer, PassiveEnvChecker):
            # rlkit checks every result, and understands values that this wrapper fails on.
            layer.checked_reset = layer.checked_step = layer.checked_data_reuse = True
        elif missing := _missing_keywords(getattr(layer, "reset", None)):
            layer.reset = partial(_reset_without, missing, layer, layer.reset)


def _is_stock_wrapper(layer: Any) -> bool:
    return isinstance(layer, Wrapper) and type(layer).__module__.startswith("gymnasium.")


def _check_first_step(env: Any) -> None:
    """gymnasium's wrappers unpack a step's result before rlkit can say what is wrong with it."""
    if "step" not in vars(env):
        env.step = partial(_first_step, env)


def _first_step(env: Any, action: Any) -> Any:
    if getattr(env.step, "func", None) is _first_step:  # a user may have wrapped it meanwhile
        del env.step
    return check_step(type(env).step(env, action))


def _missing_keywords(reset: Any) -> frozenset[str]:
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(reset).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            return _RESET_KEYWORDS.difference(parameters)
    return frozenset()


def _reset_without(
    missing: frozenset[str],
    layer: Any,
    reset: Callable[..., Any],
    seed: int | None = None,
    options: Any = None,
) -> Any:
    if "options" in missing and options:
        raise InputError(
            f"the reset of {type(layer).__name__} has no parameter `options`, so it cannot be "
            f"given {list(options)}"
        )
    if "seed" in missing and seed is not None:
        getattr(layer, "unwrapped", layer).np_random = seeding.np_random(seed)[0]
        if callable(set_seed := getattr(layer, "seed", None)):
            set_seed(seed)
    keywords = {"seed": seed, "options": options}
    return reset(**{name: value for name, value in keywords.items() if name not in missing})
