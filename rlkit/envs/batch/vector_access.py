"""Reaching into a vector env between batches: its methods, attributes, generators and state."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlkit.checks import InputError
from rlkit.envs.generators import EnvGenerators
from rlkit.envs.vector import holds_single_envs, layer_with, vector_layers
from rlkit.run.seeds import derive_generator, isolated_globals
from rlkit.run.stored import dump_stored, load_stored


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


def _remembering(env: Any) -> list[Any]:
    return [layer for layer in vector_layers(env) if hasattr(type(layer), "state_dict")]


def state_of(env: Any) -> dict[str, Any] | None:
    """The layers' `state_dict`s if the innermost has one, or else a pickle; None if that fails."""
    base = vector_layers(env)[-1]
    if hasattr(type(base), "state_dict"):
        memory = [copy.deepcopy(layer.state_dict()) for layer in _remembering(env)]
        return {"memory": memory, "generators": EnvGenerators(base).get_states()}
    try:
        return {"pickle": dump_stored(env)}
    except Exception:
        return None  # it holds a simulator's handle, or processes


def load_state(env: Any, state: dict[str, Any]) -> None:
    """It changes `env` in place, since the user may hold that object."""
    if "pickle" not in state:
        for layer, memory in zip(_remembering(env), state["memory"], strict=True):
            layer.load_state_dict(copy.deepcopy(memory))
        EnvGenerators(vector_layers(env)[-1]).set_states(state["generators"])
        return
    layers, loaded = vector_layers(env), vector_layers(load_stored(state["pickle"]))
    for layer, its_copy in zip(layers, loaded, strict=True):
        vars(layer).update(vars(its_copy) | ({} if layer is layers[-1] else {"env": layer.env}))
    loaded[-1].closed = True  # or its finalizer would close what it has just handed over
