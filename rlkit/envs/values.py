"""What the values that an env returns mean, whether they are Python's, NumPy's or torch's.

Single envs, teams and vector envs all follow these rules.
"""

import math
import reprlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from rlkit.arrays import all_finite, as_array, is_numeric, on_host
from rlkit.checks import InputError
from rlkit.types import Array

# An observation or an action in the env's own form: a number, an array, or a dict or tuple of them.
# That of a vector env has a row for each env in each array.
Value: TypeAlias = Any
Task: TypeAlias = Any  # whatever an env's `sample_tasks` draws
Agent: TypeAlias = Hashable  # one of a PettingZoo env's `possible_agents`
Options: TypeAlias = dict[str, Any] | None  # of gymnasium's `reset`
StepResult: TypeAlias = tuple[Value, Any, Any, Any, Any]  # the rest are not yet checked

# Values of these types need no closer look, which spares ordinary envs the functions below.
USUAL_REWARDS = frozenset({float, int, bool, np.float32, np.float64, np.int32, np.int64})
USUAL_FLAGS = frozenset({bool, np.bool_, int, np.int64})
_SEQUENCES = tuple, list


class BadValue(InputError):
    """A value that has no clear meaning. The code that knows the env and the step adds them.

    In a batch of values, `row` is the one at fault, if it is only one.
    """

    def __init__(self, what: str, cause: str, row: int | None = None) -> None:
        super().__init__(f"bad {what}: {cause}")
        self.what, self.cause, self.row = what, cause, row

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.what, self.cause, self.row)

    def for_agent(self, agent: Agent) -> Self:
        return type(self)(f"{self.what} for {agent}", self.cause)

    def located(self, where: str) -> InputError:
        return InputError(f"bad {self.what} from {where}: {self.cause}")


def shown(value: object) -> str:
    """A value's repr on one short line."""
    short = reprlib.Repr()
    short.maxother = short.maxstring = 80
    return " ".join(short.repr(value).split())


def name_envs(indices: range) -> str:
    return f"env {indices[0]}" if len(indices) == 1 else f"envs {indices[0]} to {indices[-1]}"


def write_observation(space: Any, flat: np.ndarray, value: Value, row: int | None = None) -> None:
    """Flatten an observation into `flat`, (flat_dim,). An error names its `row` in a batch."""
    try:
        space.write_flat(flat, value)
        check_finite(flat)
    except (TypeError, ValueError) as error:
        raise BadValue("observation", getattr(error, "cause", str(error)), row) from None


def check_finite(flats: Array) -> Array:
    """Refuse nan and infinity in one flat observation, or in the rows of (n, flat_dim)."""
    if flats.itemsize > 1 and not all_finite(flats):
        *row, column = np.argwhere(~np.isfinite(flats := on_host(flats)))[0]
        raise BadValue("observation", f"it is {flats[*row, column]} in flat column {column}", *row)
    return flats


def one_number(value: object) -> float | None:
    """The number that a scalar, or an array or a list of one entry, holds. Else None."""
    array = as_array(value)
    return float(array.item()) if array.size == 1 and is_numeric(array) else None


def read_reward(value: Value, advice: str = "; a vector needs a reward_metric") -> float:
    """Read a reward as a finite float. The error for several numbers ends with `advice`."""
    number = float(value) if type(value) in USUAL_REWARDS else one_number(value)
    if number is None:
        is_vector = is_numeric(array := as_array(value)) and array.size > 1
        raise BadValue("reward", f"{shown(value)} is not one number{advice * is_vector}")
    if not math.isfinite(number):
        raise BadValue("reward", f"it is {number}")
    return number


def read_flag(name: str, value: object) -> bool:
    """Read a flag. As in Python, None and 0 are false, and any other whole number is true."""
    if type(value) in USUAL_FLAGS or value is None:
        return bool(value)
    if (number := one_number(value)) is None or not number.is_integer():
        raise BadValue(f"{name} flag", f"{shown(value)} is not one true or false value")
    return bool(number)


def read_info(value: object) -> Mapping[Any, Any]:
    """Read an info. None, and an empty list or tuple, stand for an empty one."""
    if type(value) is dict or isinstance(value, Mapping):
        return value
    if value is None or (isinstance(value, list | tuple) and not value):
        return {}
    raise BadValue("info", f"{shown(value)} is not a dict")


def read_reset(result: Any) -> tuple[Value, Mapping[Any, Any]]:
    """Check what `reset` returned, and give the observation and the info."""
    is_pair = isinstance(result, _SEQUENCES) and len(result) == 2
    if not (is_pair and (type(info := result[1]) is dict or isinstance(info, Mapping | None))):
        cause = f"reset must return (observation, info), as in gymnasium, not {shown(result)}"
        raise BadValue("result", cause)
    return result[0], info or {}


def reset_env(env: Any, seed: int | None, options: Any) -> tuple[Value, Mapping[Any, Any]]:
    """Reset an env, and read its observation and info. It gets `options` only if there are any."""
    return read_reset(env.reset(seed=seed, **({} if options is None else {"options": options})))


def check_step(result: object) -> Sequence[Any]:
    if not (isinstance(result, _SEQUENCES) and len(result) == 5):
        found = f"{len(result)} values" if isinstance(result, tuple | list) else shown(result)
        names = "(observation, reward, terminated, truncated, info)"
        raise BadValue("result", f"step must return {names}, as in gymnasium, not {found}")
    return result
