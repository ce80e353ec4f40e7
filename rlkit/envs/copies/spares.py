"""The copy of an env that was built to read its spaces stays open, as a spare.

The next build of the same env takes it over. So an expensive env is built once less, and a
connection that all its copies share is not closed before the training begins. A run must not depend
on this, so a spare stands in only for a build that would give the same env.
"""

import atexit
import copy
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType
from typing import Any, Protocol
from weakref import WeakSet, finalize

import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.vector import SyncVectorEnv

from rlkit.arrays import as_array
from rlkit.checks import InputError
from rlkit.envs.adapters.team import ParallelId, team_of
from rlkit.envs.copies.collisions import close_env, is_kept_by
from rlkit.envs.layers import UserEnv, layers
from rlkit.envs.registry import EnvSource, creator_of
from rlkit.run.object_contents import (
    SCALARS,
    is_users,
    kind_of,
    package_of,
    read_attributes,
    referred_to_by,
)
from rlkit.run.seeds import drawn_globals, global_states, set_global_states
from rlkit.run.stable_names import is_ours

_MAX_INPUTS = 20_000  # an env may refer to a whole data set, which is not compared

_spares: list["Spare"] = []  # there are several only of envs that stay open
_wanted: WeakSet["Blueprint"] = WeakSet()


class Blueprint(Protocol):
    """What a spare needs to know of a recipe's origin."""

    @property
    def source(self) -> EnvSource: ...

    @property
    def kwargs(self) -> dict[str, Any]: ...

    def bare_inputs(self) -> list[object]:
        """List all that decides the env within rlkit's own wrappers."""


class Spare:
    """A bare env that `build` makes while the global generators are fresh from `seed`.

    is_unused: whether it is still what any other build would give, as far as its own code goes.
    stays_open: whether it is left open beside other copies. That is so if its `close` may end
        something that they all share, and it has visibly taken nothing for itself.
    """

    def __init__(self, blueprint: Blueprint, build: Callable[[], UserEnv], seed: int) -> None:
        self.blueprint, self._pid = copy.copy(blueprint), os.getpid()
        before = _inputs_of(blueprint)
        self.env = beside_spares(build)
        self._inputs = _inputs_of(blueprint, self.env)
        kinds = {kind_of(value) for value in self._inputs if not isinstance(value, Space)}
        self.is_unused = not (
            drawn_globals(seed)
            or "generator" in kinds
            or any(isinstance(value, Iterator) for value in self._inputs)
            or len(self._inputs) >= _MAX_INPUTS
            or team_of(self.env)  # rlkit's wrappers would change it in place
        )
        parts = layers(self.env)
        if isinstance(parts[-1], SyncVectorEnv):
            parts += layers(parts[-1].envs[0])
        closers = (getattr(type(part), "close", None) for part in parts)
        self.stays_open = (
            any(isinstance(x, FunctionType) and is_users(x.__module__) for x in closers)
            and bool(kinds & {"object", "opaque", "dict"})
            and _are_same(before, _inputs_of(blueprint))
        )

    def is_of(self, blueprint: Blueprint) -> bool:
        return _are_same(self.blueprint.bare_inputs(), blueprint.bare_inputs())

    def stands_in_for(self, blueprint: Blueprint) -> bool:
        is_alike = self.is_unused and self._pid == os.getpid() and self.is_of(blueprint)
        return is_alike and _are_same(self._inputs, _inputs_of(blueprint, self.env))

    @contextmanager
    def lent(self, is_returned: bool) -> Iterator[UserEnv]:
        """Give the env to the block, and afterwards keep it if that is of any use."""
        was_unused, self.is_unused = self.is_unused, False
        try:
            yield self.env
            self.is_unused = was_unused and is_returned
            if self.stays_open and not is_returned:  # a reset may have taken something
                self.stays_open = _are_same(self._inputs, _inputs_of(self.blueprint, self.env))
        finally:
            if not is_kept_by(self.blueprint.source, self.blueprint.kwargs, self.env):
                _spares.append(self)
                _close(lambda spare: spare is self and not (self.is_unused or self.stays_open))

    def close(self) -> None:
        if self._pid == os.getpid():  # a fork leaves it to the process that built it
            close_env(self.env)


def take_spare(blueprint: Blueprint) -> Spare | None:
    """Take over the spare that can stand in for a new build, if there is one."""
    for spare in list(_spares):
        if spare.stands_in_for(blueprint) and spare in _spares:
            _spares.remove(spare)
            return spare
    return None


def trial_copy(
    blueprint: Blueprint, build: Callable[[], UserEnv]
) -> AbstractContextManager[UserEnv]:
    """Lend a block a new copy that no sampler will get. It is closed as early as a spare may be."""
    keep_spare_for(blueprint)
    return Spare(blueprint, build, seed=0).lent(is_returned=False)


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


def keep_spare_for(blueprint: Blueprint) -> None:
    """Keep the env's spare open until this and all other such blueprints have been collected."""
    if blueprint not in _wanted:
        _wanted.add(blueprint)
        finalize(blueprint, _close, _is_unwanted)


@atexit.register
def close_spares(source: EnvSource = None) -> None:
    """Close all the spares, or those of one source."""
    _close(lambda spare: source is None or spare.blueprint.source is source)


def _is_unwanted(spare: Spare) -> bool:
    return not any(map(spare.is_of, list(_wanted)))


def _close(is_chosen: Callable[[Spare], bool]) -> None:
    for spare in list(_spares):
        if is_chosen(spare) and spare in _spares:  # a collection may have closed it meanwhile
            _spares.remove(spare)
            spare.close()


def _inputs_of(blueprint: Blueprint, env: UserEnv = None) -> list[object]:
    """List what a build can read: its arguments, and all that its code and the classes of `env`
    refer to. Of libraries, only the source's own is followed."""
    code, arguments = blueprint.source, [*blueprint.kwargs.values()]
    if isinstance(code, Registration):
        arguments += [code.max_episode_steps, *code.kwargs.values()]
        code = creator_of(code.entry_point)
    package = package_of(getattr(code, "__module__", None))
    within = [] if env is None else layers(env)
    found: list[object] = []
    seen = {id(layer): layer for layer in within}
    waiting = [code, *arguments, *map(type, within)]
    while waiting and len(found) < _MAX_INPUTS:
        value = waiting.pop()
        # `self.env` in a method counts as a use of the launcher's `env`, which is often the recipe.
        if id(value) in seen or (is_ours(value) and kind_of(value) in ("constant", "function")):
            continue
        if type(value) not in SCALARS:
            seen[id(value)] = value
        if not isinstance(value, tuple):  # reading an object makes new tuples
            found.append(value)
        waiting += _held_by(value, package)
    return found


def _held_by(value: Any, package: str) -> Iterable[object]:
    kind = kind_of(value)
    if any(value is reader for reader in (os, os.environ, os.getenv)):
        return os.getcwd(), *os.environ.items()
    if isinstance(value, type | FunctionType):
        if not (is_users(value.__module__) or package_of(value.__module__) == package):
            return ()
        if isinstance(value, FunctionType):
            defaults = value.__defaults__, *(value.__kwdefaults__ or {}).values()
            return *referred_to_by(value), *defaults
        members = referred_to_by(value, but=["metadata"])
        return [x.fget if isinstance(x, property) else getattr(x, "__func__", x) for x in members]
    if kind in ("array", "tensor"):
        return [zlib.crc32(np.ascontiguousarray(as_array(value)).tobytes())]
    if isinstance(value, dict):
        return *value, *value.values()
    if kind == "collection" or isinstance(value, tuple):
        return value
    if kind in ("object", "module", "callable") and not isinstance(value, Space):
        return type(value), *read_attributes(kind, value).values()
    return ()


def _are_same(first: list[object], second: list[object]) -> bool:
    """Whether two lists hold equal numbers and strings, and otherwise the very same objects."""
    return len(first) == len(second) and all(
        a is b or (type(a) is type(b) and type(a) in {*SCALARS, ParallelId} and a == b)
        for a, b in zip(first, second, strict=True)
    )
