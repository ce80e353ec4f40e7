"""Reaching into a vector env between batches: its methods, attributes and generators."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlkit.checks import InputError
from rlkit.envs.vector import holds_single_envs, layer_with, vector_layers
from rlkit.run.seeds import derive_generator, isolated_globals


def call_rows(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """A result for each row: the vector env's, repeated, or else those of the rows' own envs."""
    if (holder := layer_with(env, name)) is not None:
        found = getattr(holder, name)
        return [found(*args, **kwargs) if callable(found) else found] * env.num_envs
    base = vector_layers(env)[-1]
    if holds_single_envs(base) and all(base.call("has_wrapper_attr", name)):
        return list(base.call(name, *args, **kwargs))
    raise InputError(f"the env has no method {name!r}")


def set_attribute(env: Any, name: str, value: Any) -> None:
    """On the outermost layer that has it; or else on the rows' own envs, or the innermost layer."""
    holder, base = layer_with(env, name), vector_layers(env)[-1]
    if holder is None and holds_single_envs(base):
        base.set_attr(name, [copy.deepcopy(value) for _ in range(env.num_envs)])
    else:
        setattr(base if holder is None else holder, name, value)


def seed_generators(env: Any, seed: int) -> None:
    """Give the vector env a new `np_random`, or one to each of the envs that it holds."""
    base = vector_layers(env)[-1]
    if holds_single_envs(base):
        base.set_attr("np_random", [derive_generator(seed, row) for row in range(env.num_envs)])
    else:
        base.np_random = derive_generator(seed)


@contextmanager
def seeded(env: Any, seed: int) -> Iterator[None]:
    """What an env draws outside its episodes must be the same after a resume as before."""
    base = vector_layers(env)[-1]
    generators = base.np_random
    seed_generators(env, seed)
    with isolated_globals(seed):
        yield
    if holds_single_envs(base):
        base.set_attr("np_random", generators)
    else:
        base.np_random = generators
