"""Seeding the random generators that an env holds: its own, and those of its spaces."""

import copy
import inspect
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlkit.envs.adapters.team import team_of
from rlkit.envs.layers import UserEnv, layers
from rlkit.run.seeds import derive_generator, derive_seed

_SPACES = ("observation_space", "action_space")
_MAX_DEPTH, _MAX_MEMBERS = 3, 100  # an env may hold a whole data set, which is not searched
_in_use: weakref.WeakValueDictionary[int, Space] = weakref.WeakValueDictionary()


def attribute_holders(env: UserEnv) -> list[UserEnv]:
    """The env's wrappers from the outside in, the env, and for a team the envs within."""
    team = team_of(env)
    return [*layers(env), *(team.inner_envs() if team else ())]


def _spaces_in(path: str, value: Any) -> Iterator[tuple[str, Space]]:
    """A space and its members; or those of a dict of spaces, as PettingZoo's envs have."""
    if isinstance(value, Space):
        yield path, value
        value = value.spaces if isinstance(value, spaces.Dict | spaces.Tuple) else None
        value = dict(enumerate(value)) if isinstance(value, tuple) else value
    if isinstance(value, dict) and isinstance(next(iter(value.values()), None), Space):
        for key, member in value.items():
            yield from _spaces_in(f"{path}[{key}]", member)


def _generator_of(space: Space) -> np.random.Generator | None:
    """The space's generator, or None. Reading the public `np_random` would seed it at random."""
    return space._np_random  # noqa: SLF001


def seed_spaces(env: UserEnv, seed: int) -> None:
    """Seed the env's spaces. One that it shares with its class or another env is copied first."""
    copies: dict[int, Any] = {}
    for depth, holder in enumerate(attribute_holders(env)):
        for name in _SPACES:
            space = inspect.getattr_static(holder, name, None)
            if isinstance(space, Space) and (name not in vars(holder) or id(space) in _in_use):
                vars(holder)[name] = copy.deepcopy(space, copies)
                vars(holder)[name].seed(derive_seed(seed, name, depth))
    env.action_space.seed(derive_seed(seed, "actions"))
    env.observation_space.seed(derive_seed(seed, "observations"))
    for path, space in _all_spaces(env):
        _in_use[id(space)] = space
        if _generator_of(space) is None:
            space.seed(derive_seed(seed, path))


def _members(value: Any) -> Mapping[Any, Any]:
    """What a short container or a helper object holds."""
    if isinstance(value, dict | list | tuple):
        if len(value) > _MAX_MEMBERS:
            return {}
        return value if isinstance(value, dict) else dict(enumerate(value))
    if isinstance(value, Space | type | ModuleType) or inspect.isroutine(value):
        return {}
    return vars(value) if type(value).__dictoffset__ else {}


def _attributes(env: UserEnv) -> Iterator[tuple[str, Any]]:
    """Each value in or near the env's attributes, with its path."""
    holders = attribute_holders(env)[::-1]
    seen = set(map(id, holders))
    level: list[tuple[str, Mapping[Any, Any]]]
    level = [(f"{n}", getattr(x, "__dict__", {})) for n, x in enumerate(holders)]
    for _ in range(_MAX_DEPTH):
        found = [
            (f"{path}.{key}", value)
            for path, members in level
            for key, value in members.items()
            if isinstance(key, str | int) and not isinstance(value, str | int | float)
        ]
        yield from found
        level = []
        for path, value in found:
            if id(value) not in seen:
                seen.add(id(value))
                level.append((path, _members(value)))


def _all_spaces(env: UserEnv) -> list[tuple[str, Space]]:
    found: dict[int, tuple[str, Space]] = {}
    for path, value in _attributes(env):
        for pair in _spaces_in(path, value):
            found.setdefault(id(pair[1]), pair)
    return list(found.values())


@contextmanager
def drawing_from(env: UserEnv, seed: int) -> Iterator[None]:
    """Seed what an env draws in the block, outside its episodes, so that a resume repeats it."""
    generator, env.np_random = env.np_random, derive_generator(seed)
    try:
        yield
    finally:
        env.np_random = generator
