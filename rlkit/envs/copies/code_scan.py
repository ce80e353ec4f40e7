"""What an env's code refers to outside the env: packages, globals, closures and class attributes.

No run of the env shows these in time. So the scan decides whether a copy that was built earlier may
be taken over, which global generators an env needs, and whether its attributes are all its state.
"""

import os
import random
import sys
import zlib
from collections.abc import Iterable
from functools import lru_cache
from inspect import isroutine
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from gymnasium import Space

from rlkit.arrays import as_array
from rlkit.run import object_contents as contents
from rlkit.run.object_contents import SCALARS, is_users, kind_of, package_of, referred_to_by
from rlkit.run.stable_names import is_ours

MAX_FOUND = 20_000  # an env may refer to a whole data set, which is not read to its end
_STATELESS = {"numpy", "scipy", "torch", "gymnasium", "pettingzoo", "rlkit"}
_STATELESS |= {"pygame", *sys.stdlib_module_names}  # pygame only draws pictures
_SPACES = ("observation_space", "action_space")  # each copy of an env gets its own


def reached_from(roots: list[Any], package: str, but: Iterable[object] = ()) -> list[Any]:
    """List the roots and all that they lead to. Of libraries' code, only `package` is followed."""
    found: list[Any] = []
    seen, waiting = {id(value): value for value in but}, list(roots)
    while waiting and len(found) < MAX_FOUND:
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
        members = referred_to_by(value, but=["metadata", "not_saved"])
        return [x.fget if isinstance(x, property) else getattr(x, "__func__", x) for x in members]
    if kind in ("array", "tensor"):
        return [zlib.crc32(np.ascontiguousarray(as_array(value)).tobytes())]
    if isinstance(value, dict):
        return *value, *value.values()
    if kind == "collection" or isinstance(value, tuple):
        return value
    if kind in ("object", "module", "callable") and not isinstance(value, Space):
        return type(value), *contents.read_attributes(kind, value).values()
    return ()


@lru_cache(maxsize=1024)
def used_by(code: type | FunctionType) -> frozenset[str]:
    """The packages that the code uses, and "state" if it may keep some outside its attributes."""
    package, used = package_of(code.__module__), set()
    own_spaces = [vars(base).get(x) for base in getattr(code, "__mro__", ()) for x in _SPACES]
    for value in reached_from([code], "" if package in _STATELESS else package, but=own_spaces):
        if isinstance(value, random.Random):
            used.add("random")
        elif isinstance(value, ModuleType | type) or isroutine(value):
            is_module = isinstance(value, ModuleType)
            name = value.__name__ if is_module else getattr(value, "__module__", None)
            used.add(its := package_of(name))
            if not (its in _STATELESS or is_users(name) or (its == package and not is_module)):
                used.add("state")
        elif kind_of(value) not in ("value", "constant"):
            used.add("state")
    return frozenset(used)
