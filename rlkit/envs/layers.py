"""Looking through an env's wrappers: for its attributes, and for its spaces and time limit."""

from itertools import takewhile
from typing import Any, TypeAlias

import gymnasium
from gymnasium.vector import VectorWrapper

from rlkit.checks import InputError
from rlkit.envs.spec import EnvSpec

# An env or a wrapper as the user wrote it. It needs gymnasium's methods, but no base class, and may
# be a vector env, an `EnvBatch` or a PettingZoo env where a function says so.
UserEnv: TypeAlias = Any


class JoinsEpisodes:
    """A wrapper whose episode consists of `episodes_in_trial` episodes of the env within."""

    @property
    def episodes_in_trial(self) -> int:
        raise NotImplementedError


class HoldsEnvs:
    """An env that is made of others, which are not its layers, as a team is of a PettingZoo env."""

    def inner_envs(self) -> list[UserEnv]:
        raise NotImplementedError


def layers(env: UserEnv) -> list[UserEnv]:
    """List the wrappers of an env or a vector env from the outside in, and then the env itself."""
    is_wrapper = isinstance(env, gymnasium.Wrapper | VectorWrapper)
    return [env, *layers(env.env)] if is_wrapper else [env]


def attribute_holders(env: UserEnv) -> list[UserEnv]:
    """The env's layers, and for a team also the envs within."""
    found = layers(env)
    return found + found[-1].inner_envs() if isinstance(found[-1], HoldsEnvs) else found


def layer_with(env: UserEnv, name: str) -> UserEnv:
    """The outermost layer that has the attribute, or None. Wrappers do not forward them."""
    return next((layer for layer in layers(env) if hasattr(layer, name)), None)


def env_method(env: UserEnv, name: str) -> Any:
    """The attribute of the outermost wrapper that has it, or of the env; None if there is none."""
    return getattr(layer_with(env, name), name, None)


def spec_of(env: UserEnv) -> EnvSpec:
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise InputError(f"the env {type(env).__name__} has no {name}")
    # `env.spec.max_episode_steps` is the only public form of a TimeLimit's limit. An unregistered
    # env has no spec, and with nested limits it gives the outermost, not the shortest.
    # A limit within `RL2Env` ends only one episode of a trial.
    limits = [
        layer._max_episode_steps  # noqa: SLF001
        for layer in takewhile(lambda layer: not isinstance(layer, JoinsEpisodes), layers(env))
        if isinstance(layer, gymnasium.wrappers.TimeLimit)
    ]
    limit = min(limits, default=env_method(env, "max_path_length"))
    n = next((x.episodes_in_trial for x in layers(env) if isinstance(x, JoinsEpisodes)), 0)
    return EnvSpec(env.observation_space, env.action_space, limit, episodes_in_trial=n)
