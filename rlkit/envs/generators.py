"""The random generators that an env holds: its own, its spaces' and its helpers'.

A seeded reset starts only `np_random` again, so restoring an env must restore the others.
"""

import copy
import inspect
import random
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, reduce
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlkit.envs.batch.team import team_of
from rlkit.envs.spec import layers
from rlkit.run.seeds import derive_generator, derive_seed

_SPACES = ("observation_space", "action_space")
_MAX_DEPTH, _MAX_MEMBERS = 3, 100  # an env may hold a whole data set, which is not searched
_GLOBAL_GENERATORS = [getattr(draw, "__self__", None) for draw in (np.random.rand, random.random)]
_in_use: weakref.WeakValueDictionary[int, Space] = weakref.WeakValueDictionary()


def attribute_holders(env: Any) -> list[Any]:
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
    """None for an unseeded space. Reading the public `np_random` would seed it at random."""
    return space._np_random  # noqa: SLF001


def seed_spaces(env: Any, seed: int) -> None:
    """A space that the env shares with its class or with another env is copied first."""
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


def _attributes(env: Any) -> Iterator[tuple[str, Any, tuple[Any, ...], Any]]:
    """Each value in or near the env's attributes: its path, a layer, and the keys from there."""
    holders = attribute_holders(env)[::-1]
    seen = set(map(id, holders))
    level: list[tuple[str, Any, tuple[Any, ...], Mapping[Any, Any]]]
    level = [(f"{n}", x, (), getattr(x, "__dict__", {})) for n, x in enumerate(holders)]
    for _ in range(_MAX_DEPTH):
        found = [
            (f"{path}.{key}", holder, (*keys, key), value)
            for path, holder, keys, members in level
            for key, value in members.items()
            if isinstance(key, str | int) and not isinstance(value, str | int | float)
        ]
        yield from found
        level = []
        for path, holder, keys, value in found:
            if id(value) not in seen:
                seen.add(id(value))
                level.append((path, holder, keys, _members(value)))


def _at(holder: Any, keys: tuple[Any, ...]) -> Any:
    return reduce(lambda at, key: _members(at).get(key), keys[1:], getattr(holder, keys[0], None))


def _put(holder: Any, keys: tuple[Any, ...], value: Any) -> None:
    parent = _at(holder, keys[:-1]) if keys[1:] else holder
    (parent if isinstance(parent, dict | list) else vars(parent))[keys[-1]] = value


def _all_spaces(env: Any) -> list[tuple[str, Space]]:
    found: dict[int, tuple[str, Space]] = {}
    for path, _, _, value in _attributes(env):
        for pair in _spaces_in(path, value):
            found.setdefault(id(pair[1]), pair)
    return list(found.values())


class EnvGenerators:
    """Finds the generators of a new env, and reads and writes their states."""

    def __init__(self, env: Any) -> None:
        kinds: tuple[type, ...] = (np.random.Generator, np.random.RandomState, random.Random)
        if torch := sys.modules.get("torch"):
            kinds += (torch.Generator,)
        self._kinds = kinds
        # An env may replace a generator, so each is looked up again whenever it is needed.
        self._places = {
            path: (holder, keys)
            for path, holder, keys, value in _attributes(env)
            if isinstance(value, kinds) and value not in _GLOBAL_GENERATORS
        }
        self._getters: dict[str, Callable[[], Any]] = {
            path: partial(_at, *place) for path, place in self._places.items()
        }
        self._getters |= {path: partial(_generator_of, space) for path, space in _all_spaces(env)}

    def get_states(self) -> dict[str, Any]:
        found = {path: get() for path, get in self._getters.items()}
        return {path: _state_of(rng) for path, rng in found.items() if isinstance(rng, self._kinds)}

    def set_states(self, states: dict[str, Any]) -> None:
        for path in states.keys() & self._getters.keys():
            rng, state = self._getters[path](), states[path]
            if rng is None:
                continue
            try:
                _set_state(rng, state)
            except (TypeError, ValueError, LookupError):  # the env had put another kind there
                _set_state(rng := _generator_for(state), state)
                _put(*self._places[path], rng)


def _generator_for(state: Any) -> Any:
    if isinstance(state, dict):
        return np.random.Generator(getattr(np.random, state["bit_generator"])())
    if isinstance(state, tuple):
        return np.random.RandomState() if isinstance(state[0], str) else random.Random()
    return sys.modules["torch"].Generator()


def _set_state(rng: Any, state: Any) -> None:
    if isinstance(rng, np.random.Generator):
        rng.bit_generator.state = state
    else:
        (rng.setstate if isinstance(rng, random.Random) else rng.set_state)(state)


def _state_of(rng: Any) -> Any:
    if isinstance(rng, np.random.Generator):
        return rng.bit_generator.state
    return rng.getstate() if isinstance(rng, random.Random) else rng.get_state()


@contextmanager
def drawing_from(env: Any, seed: int) -> Iterator[None]:
    """What an env draws outside its episodes must be the same after a resume as before."""
    generator, env.np_random = env.np_random, derive_generator(seed)
    try:
        yield
    finally:
        env.np_random = generator
