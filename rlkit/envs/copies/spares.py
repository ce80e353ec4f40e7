"""The copy of an env that was built to read its spaces stays open, as a spare.

The next build of the same env takes it over. So an expensive env is built once less, and a
connection that all its copies share is not closed before the training begins. A run must not depend
on this, so a spare stands in only for a build that would give the same env.
"""

import atexit
import copy
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, finalize

from gymnasium import Space
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.error import DependencyNotInstalled
from gymnasium.vector import SyncVectorEnv, VectorEnv

from rlkit.checks import InputError, missing_extra
from rlkit.envs.adapters.team import ParallelId, team_of
from rlkit.envs.config import EnvConfig, build_bare, wrap
from rlkit.envs.copies.code_scan import MAX_FOUND, reached_from
from rlkit.envs.layers import UserEnv, attribute_holders, layers
from rlkit.envs.registry import EnvSource, creator_of
from rlkit.envs.sources import is_instance
from rlkit.run.object_contents import SCALARS, is_users, kind_of, package_of
from rlkit.run.seeds import drawn_globals, global_states, isolated_globals, set_global_states

_ADVICE = (
    "If the simulator allows only one live copy, set n_envs=1, train without evaluation "
    "(eval_interval=None), and evaluate once the training is over, with n_episodes=1"
)

# The env's name, for each copy that a sampler has not closed.
open_copies: WeakKeyDictionary[object, str] = WeakKeyDictionary()
_spares: list["Spare"] = []  # there are several only of envs that stay open
_wanted: WeakSet[EnvConfig] = WeakSet()


class Spare:
    """A bare env that was built to be looked at, while the global generators were seeded with 0.

    is_unused: whether it is still what any other build would give, as far as its own code goes.
    stays_open: whether it is left open beside other copies, as its `close` may end what they share.
    """

    def __init__(self, config: EnvConfig, n_rows: int) -> None:
        self.config, self._pid = copy.copy(config), os.getpid()
        self.env = beside_spares(partial(build_bare, config, n_rows=n_rows))
        self._inputs = _inputs_of(config, self.env)
        self.is_unused = not (
            config.n_shards  # a sampler chooses the number of rows
            or drawn_globals(0)
            or any(kind_of(x) == "generator" or isinstance(x, Iterator) for x in self._inputs)
            or len(self._inputs) >= MAX_FOUND
            or team_of(self.env)  # rlkit's wrappers would change it in place
        )

    def is_of(self, config: EnvConfig) -> bool:
        first, second = (
            [x.source, *x.kwargs, *x.kwargs.values(), x.n_shards, x.atari, *x.wrappers]
            for x in (self.config, config)
        )
        return _are_same(first, second)

    def stands_in_for(self, config: EnvConfig) -> bool:
        is_alike = self.is_unused and self._pid == os.getpid() and self.is_of(config)
        return is_alike and _are_same(self._inputs, _inputs_of(config, self.env))

    @contextmanager
    def lent(self, is_returned: bool) -> Iterator[UserEnv]:
        """Give the env to the block, and afterwards keep it if that is of any use."""
        was_unused, self.is_unused = self.is_unused, False
        try:
            yield self.env
            self.is_unused = was_unused and is_returned
        finally:
            if not _is_kept_by(self.config.source, self.config.kwargs, self.env):
                self.stays_open = _may_close_for_all(self.config, self.env)
                _spares.append(self)
                _close(lambda spare: spare is self and not (self.is_unused or self.stays_open))

    def close(self) -> None:
        if self._pid == os.getpid():  # a fork leaves it to the process that built it
            close_env(self.env)


def build_env(config: EnvConfig) -> UserEnv:
    """Build a copy with all its wrappers, or take over the spare. A vector env has one row."""
    spare = _take_spare(config)
    return wrap(spare.env if spare else beside_spares(partial(build_bare, config)), config)


def borrowed(config: EnvConfig) -> AbstractContextManager[UserEnv]:
    """Lend a block the spare copy, which it must neither change nor keep any part of."""
    return probe(config, is_returned=True)


@contextmanager
def probe(
    config: EnvConfig, only_to_look: bool = True, is_returned: bool = False, n_rows: int = 1
) -> Iterator[UserEnv]:
    """Give the block a copy for a moment. Unless it `is_returned`, no sampler will get this copy.

    With `only_to_look`, the block must not change it, and an instance is not copied.
    """
    with isolated_globals(0), ExitStack() as stack:
        with building(config.name, "a copy to inspect"):
            if is_instance(config.source):  # its copy may share its simulator, so none is closed
                env = build_bare(config, copies=not only_to_look)
            else:
                # A block that only looks may be comparing two builds, and then needs a new one.
                spare = _take_spare(config) if is_returned or not only_to_look else None
                keep_spare_for(config)
                env = stack.enter_context((spare or Spare(config, n_rows)).lent(is_returned))
            env = wrap(env, config, only_to_look)
        yield env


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


def _take_spare(config: EnvConfig) -> Spare | None:
    """Take over the spare that can stand in for a new build, if there is one."""
    for spare in list(_spares):
        if spare.stands_in_for(config) and spare in _spares:
            _spares.remove(spare)
            return spare
    return None


def beside_spares(build: Callable[[], UserEnv]) -> UserEnv:
    """Build another copy. A simulator may allow only one, so the spares are closed first; those
    that should stay open are closed only if the build fails, which is then tried again."""
    _close(lambda spare: not spare.stays_open)
    states = global_states() if _spares else None
    try:
        return build()
    except Exception as error:
        if states is None or isinstance(error, InputError):
            raise
        close_spares()
        set_global_states(states)
        return build()


def keep_spare_for(config: EnvConfig) -> None:
    """Keep the env's spare open until this and all other such configs have been collected."""
    if config not in _wanted:
        _wanted.add(config)
        finalize(config, _close, lambda spare: not any(map(spare.is_of, list(_wanted))))


@atexit.register
def close_spares(source: EnvSource = None) -> None:
    """Close all the spares, or those of one source."""
    _close(lambda spare: source is None or spare.config.source is source)


def _close(is_chosen: Callable[[Spare], bool]) -> None:
    for spare in list(_spares):
        if is_chosen(spare) and spare in _spares:  # a collection may have closed it meanwhile
            _spares.remove(spare)
            spare.close()


def close_env(env: UserEnv) -> None:
    getattr(env, "close", lambda: None)()


def _is_kept_by(function: EnvSource, kwargs: dict[str, Any], env: UserEnv) -> bool:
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


def _may_close_for_all(config: EnvConfig, env: UserEnv) -> bool:
    """Whether the user wrote a `close` for the env, which refers to an object outside itself."""
    parts = layers(env)
    parts += layers(parts[-1].envs[0]) if isinstance(parts[-1], SyncVectorEnv) else []
    closers = (getattr(type(part), "close", None) for part in parts)
    return any(isinstance(x, FunctionType) and is_users(x.__module__) for x in closers) and any(
        kind_of(x) in ("object", "opaque", "dict") and not isinstance(x, Space)
        for x in _inputs_of(config, env)
    )


def _inputs_of(config: EnvConfig, env: UserEnv) -> list[object]:
    """List what a build can read: its arguments, and all that its code and the classes of `env`
    refer to."""
    code, arguments = config.source, [*config.kwargs.values()]
    if isinstance(code, Registration):
        arguments += [code.max_episode_steps, *code.kwargs.values()]
        code = creator_of(code.entry_point)
    package, within = package_of(getattr(code, "__module__", None)), layers(env)
    return reached_from([code, *arguments, *map(type, within)], package, but=within)


def _are_same(first: list[object], second: list[object]) -> bool:
    """Whether two lists hold equal numbers and strings, and otherwise the very same objects."""
    return len(first) == len(second) and all(
        a is b or (type(a) is type(b) and type(a) in {*SCALARS, ParallelId} and a == b)
        for a, b in zip(first, second, strict=True)
    )
