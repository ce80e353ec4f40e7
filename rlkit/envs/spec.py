"""What policies and baselines need to know of an env."""

from dataclasses import dataclass
from typing import Any, Self

import gymnasium
from gymnasium import spaces

from rlkit.checks import InputError, check_optional_int
from rlkit.envs.spaces import flat_space
from rlkit.run.keys import Keys


@dataclass(frozen=True)
class EnvSpec:
    """The env's spaces and its time limit, if it has one.

    The spaces are gymnasium's, with `flat_dim`, `flatten`, `flatten_n`, `unflatten` and
    `unflatten_n` added.
    """

    observation_space: Any
    action_space: Any
    max_path_length: int | None = None

    __rlkit_constant__ = True
    __rlkit_keys__ = Keys(fixed={"raw_actions": "_raw_actions"})
    _raw_actions = None  # the env's own action space, where `normalize` has changed it

    def __post_init__(self) -> None:
        vars(self).update(
            observation_space=flat_space(self.observation_space),
            action_space=flat_space(self.action_space),
            max_path_length=check_optional_int("max_path_length", self.max_path_length),
        )

    def __rlkit_raw_actions__(self) -> Any:
        """The space that `normalize` maps the actions to; None if it does not change them."""
        return self._raw_actions

    def __rlkit_set_raw_actions__(self, raw_actions: Any) -> None:
        """The spec keeps that space so that a policy, saved without its env, still knows it."""
        if (raw_actions := flat_space(raw_actions)) != self.action_space:
            vars(self)["_raw_actions"] = raw_actions

    def __rlkit_summary__(self) -> str:
        return "EnvSpec"

    def __rlkit_to_plain__(self) -> dict[str, Any]:
        return {
            "observation_space": _describe(self.observation_space),
            "action_space": _describe(self.action_space),
            "max_path_length": self.max_path_length,
            "raw_actions": None if self._raw_actions is None else _describe(self._raw_actions),
        }

    @classmethod
    def __rlkit_from_plain__(cls, plain: dict[str, Any]) -> Self:
        observations, actions = _build(plain["observation_space"]), _build(plain["action_space"])
        spec, raw = cls(observations, actions, plain["max_path_length"]), plain.get("raw_actions")
        if raw:
            spec.__rlkit_set_raw_actions__(_build(raw))
        return spec


def layers(env: Any) -> list[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def unwrapped(env: Any) -> Any:
    """The env within gymnasium's wrappers. It need not be a `gymnasium.Env`."""
    return env.unwrapped if isinstance(env, gymnasium.Wrapper) else env


def env_method(env: Any, name: str) -> Any:
    """The attribute of the outermost wrapper that has it, or of the env; None if there is none."""
    if isinstance(env, gymnasium.Wrapper):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return getattr(env, name, None)


def spec_of(env: Any) -> EnvSpec:
    # `env.spec.max_episode_steps` is the only public form of a TimeLimit's limit. An unregistered
    # env has no spec, and with nested limits it gives the outermost, not the shortest.
    limits = [
        layer._max_episode_steps  # noqa: SLF001
        for layer in layers(env)
        if isinstance(layer, gymnasium.wrappers.TimeLimit)
    ]
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise InputError(f"the env {type(env).__name__} has no {name}")
    limit = min(limits, default=env_method(env, "max_path_length"))
    return EnvSpec(env.observation_space, env.action_space, limit)


def _describe(space: Any) -> dict[str, Any]:
    entries: dict[str, Any]
    if isinstance(space, spaces.Dict):
        entries = {"spaces": [(key, _describe(member)) for key, member in space.items()]}
    elif isinstance(space, spaces.Tuple):
        entries = {"spaces": [_describe(member) for member in space]}
    else:
        names = ("low", "high", "n", "nvec", "start")
        entries = {name: getattr(space, name) for name in names if hasattr(space, name)}
        if isinstance(space, spaces.Box | spaces.MultiDiscrete):
            entries["dtype"] = str(space.dtype)
    return {"kind": type(space).__name__, **entries}


def _build(plain: dict[str, Any]) -> Any:
    entries = dict(plain)
    kind = entries.pop("kind")
    if kind == "Dict":
        return spaces.Dict([(key, _build(member)) for key, member in entries["spaces"]])
    if kind == "Tuple":
        return spaces.Tuple(map(_build, entries["spaces"]))
    leaves = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    return {leaf.__name__: leaf for leaf in leaves}[kind](**entries)


def _layout(space: Any) -> Any:
    """All that decides what a column of the flat vector means. Bounds do not."""
    if isinstance(space, spaces.Dict):
        return [(key, _layout(member)) for key, member in space.items()]
    if isinstance(space, spaces.Tuple):
        return [_layout(member) for member in space]
    return space.shape, space.kind_and_sizes()


def check_fit(what: str, made_for: EnvSpec, env: EnvSpec, actions: bool = True) -> None:
    """Refuse a policy or a baseline that was built for another env."""
    for name in ("observation_space", "action_space")[: 1 + actions]:
        expected, given = getattr(made_for, name), getattr(env, name)
        if _layout(expected) != _layout(given):
            message = f"the {what} was built for the {name} {expected}, but the env's is {given}"
            raise InputError(" ".join(message.split()))
