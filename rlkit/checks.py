"""Checks on what users pass in."""

import difflib
import importlib
import math
import numbers
import re
from collections.abc import Collection, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from rlkit.limits import LIMITS

# The extra of rlkit that brings each optional package.
_EXTRAS = {
    "numba": "fast",
    "scipy": "fast",
    "mujoco": "mujoco",
    "ale_py": "atari",
    "cv2": "atari",
    "pettingzoo": "multiagent",
    "mpe2": "multiagent",
    "minari": "offline",
    "h5py": "offline",
    "ray": "ray",
    "optuna": "tune",
    "matplotlib": "plot",
    "plotext": "plot",
    "plotly": "plot",
    "av": "video",
    "pil": "video",
    "pygame": "video",
    "tensorboard": "tensorboard",
    "wandb": "wandb",
    "mlflow": "mlflow",
    "onnx": "onnx",
    "onnxscript": "onnx",
}


class InputError(ValueError):
    """A user's mistake. The command line prints its message without a traceback."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())  # it may quote a file


def printable(text: str) -> str:
    """Spell out control characters, so that they break no line and steer no terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    """Spell out control characters, apart from line breaks and tabs."""
    return re.sub(r"[^\n\t -~]+", lambda match: printable(match[0]), text)


def check_limit(name: str, size: float, limit: str | None = None) -> None:
    """Refuse a size above the entry `limit` of `LIMITS`, which by default is the entry `name`."""
    if size > (largest := LIMITS[limit or name]):
        raise InputError(f"{name} is {size:,}, and the limit is {largest:,}")


def check_int(name: str, value: Any, at_least: int = 1, limit: str | None = None) -> int:
    """Return the value as an int. A whole float passes too, because budgets are written as 1e6.

    The entry `limit` of `LIMITS` bounds it, or else the entry `name` if there is one.
    """
    whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if not whole or isinstance(value, bool) or value < at_least:
        raise InputError(f"{name} must be a whole number of at least {at_least}, not {value!r}")
    if limit or name in LIMITS:
        check_limit(name, int(value), limit)
    return int(value)


def check_optional_int(name: str, value: object, at_least: int = 1) -> int | None:
    return None if value is None else check_int(name, value, at_least)


def check_float(
    name: str, value: object, at_least: float = -math.inf, at_most: float = math.inf
) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}")
    if not at_least <= float(value) <= at_most:
        bounds = (
            f"at least {at_least:g}" if at_most == math.inf else f"from {at_least:g} to {at_most:g}"
        )
        raise InputError(f"{name} must be {bounds}, not {value!r}")
    return float(value)


def check_positive(name: str, value: object, at_most: float = math.inf) -> float:
    if not 0 < (number := check_float(name, value)) <= at_most:
        limit = "" if at_most == math.inf else f" and at most {at_most:g}"
        raise InputError(f"{name} must be above 0{limit}, not {value!r}")
    return number


def check_optional_positive(name: str, value: object) -> float | None:
    return None if value is None else check_positive(name, value)


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message that offers the nearest known word, if one is near."""
    near = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {near[0]!r}?" if near else ""


def missing_extra(error: Exception) -> InputError:
    """Turn an error about a missing package into one that names the extra to install."""
    for package, extra in _EXTRAS.items():
        if re.search(rf"\b{package}\b", str(error).lower()):
            return InputError(
                f"{package} is not installed; it comes with rlkit's extra {extra!r}: "
                f'pip install ".[{extra}]" in a clone of rlkit'
            )
    return InputError(str(error))


def import_extra(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error) from None
