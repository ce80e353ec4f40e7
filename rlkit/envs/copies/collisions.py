"""The copies of envs that are open in this process, and the ways in which they can collide."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.error import DependencyNotInstalled
from gymnasium.vector import VectorEnv

from rlkit.checks import InputError, missing_extra
from rlkit.envs.copies.generators import attribute_holders
from rlkit.envs.layers import UserEnv
from rlkit.envs.registry import EnvSource, creator_of

# The env's name, for each copy that a sampler has not closed.
open_copies: WeakKeyDictionary[object, str] = WeakKeyDictionary()
_last_users: WeakValueDictionary[int, object] = WeakValueDictionary()  # by the id of each env

_ADVICE = (
    "If the simulator allows only one live copy, set n_envs=1, train without evaluation "
    "(eval_interval=None), and evaluate once the training is over, with n_episodes=1"
)


def close_env(env: UserEnv) -> None:
    getattr(env, "close", lambda: None)()


@contextmanager
def building(name: str, which: str, may_have_rivals: bool = False) -> Iterator[None]:
    """Name the copy in any error. `may_have_rivals` says that other processes may hold copies."""
    try:
        yield
    except InputError:
        raise
    except (ModuleNotFoundError, DependencyNotInstalled) as error:
        raise InputError(f"cannot make {name}: {missing_extra(error)}") from error
    except Exception as error:
        if n_open := list(open_copies.values()).count(name):
            others = "another copy was" if n_open == 1 else f"{n_open} other copies were"
            raise InputError(
                f"{name} raised {type(error).__name__}: {error}, when {which} was being built "
                f"and {others} open. {_ADVICE}"
            ) from error
        advice = f" {_ADVICE}." * may_have_rivals
        error.add_note(f"It was raised by {name}, when {which} was being built.{advice}")
        raise


def claim(env: UserEnv, user: object, goes_on: bool) -> None:
    """Note who steps the env. With `goes_on`, it continues an episode, so nobody else may have."""
    if _last_users.get(id(env)) is user:
        return
    if goes_on:
        raise InputError(
            "another sampler or an evaluation has used this very env, so its episode cannot go "
            "on; pass a function that builds a new env each time it is called"
        )
    _last_users[id(env)] = user


def is_kept_by(function: EnvSource, kwargs: dict[str, Any], env: UserEnv) -> bool:
    """Whether a function, or a registration's, handed out an env that it holds on to, as
    `lambda: robot` does."""
    held = list(kwargs.values())
    if isinstance(function, Registration) and not isinstance(env, VectorEnv):
        function = creator_of(function.entry_point)
    while isinstance(function, partial):
        held += [*function.args, *function.keywords.values()]
        function = function.func
    if inspect.ismethod(function):
        held += [function.__self__, *getattr(function.__self__, "__dict__", {}).values()]
    with suppress(TypeError, ValueError):  # it is a class, or is not written in Python
        names = inspect.getclosurevars(function)
        held += [*names.nonlocals.values(), *names.globals.values(), *(function.__defaults__ or ())]
    return any(value is layer for value in held for layer in attribute_holders(env))
