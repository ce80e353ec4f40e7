"""What policies and baselines need to know of an env."""

import copy
from dataclasses import dataclass, field
from typing import Any, Self

import gymnasium
from gymnasium import spaces

from rlkit.checks import InputError, check_optional_int
from rlkit.envs.reading import RULES, Entry, ReadAs, check_read_as, find_mask, read
from rlkit.envs.spaces import Text, flat_space, has_text
from rlkit.run.context import current
from rlkit.run.keys import Keys


@dataclass(frozen=True)
class EnvSpec:
    """The env's spaces and its time limit, if it has one.

    The spaces are gymnasium's, with `flat_dim`, `flatten`, `flatten_n`, `unflatten` and
    `unflatten_n` added. `read_as` overrules how policies and baselines read the observation: see
    `make_env`.
    """

    observation_space: Any
    action_space: Any
    max_path_length: int | None = None
    read_as: str | dict[str, str] | None = field(default=None, kw_only=True)

    __rlkit_constant__ = True
    __rlkit_keys__ = Keys(fixed={"raw_actions": "_raw_actions", "reading_rules": "_reading_rules"})
    _raw_actions = None  # the env's own action space, where `normalize` has changed it
    # The rules by which a stored spec's observations are read. It is None in a new spec, and
    # missing from a pickle that is older than rules 2.
    _reading_rules = 1

    def __post_init__(self) -> None:
        vars(self).update(
            observation_space=flat_space(self.observation_space),
            action_space=flat_space(self.action_space),
            max_path_length=check_optional_int("max_path_length", self.max_path_length),
            _reading_rules=None,
        )
        if has_text(self.action_space):
            raise InputError(f"a policy cannot choose text, which {self.action_space} holds")
        if has_text(self.observation_space) and not self.observation_space.flat_dim:
            raise InputError("the observations hold nothing but text; encode it in a wrapper")
        vars(self)["read_as"] = check_read_as(self.read_as, self.observation_space)

    def __rlkit_reading__(self) -> list[Entry]:
        """What each entry of the observation is."""
        rules = self._reading_rules or RULES
        return read(self.observation_space, self.action_space, self.read_as, rules)

    def __rlkit_mask__(self) -> Entry | None:
        """The entry that masks the actions, if there is one."""
        rules = self._reading_rules or RULES
        return find_mask(self.observation_space, self.action_space, self.read_as, rules)

    def __rlkit_read_by__(self, rules: int) -> Self:
        """A copy that is read by these rules, unless it was stored with its own."""
        spec = copy.copy(self)
        vars(spec)["_reading_rules"] = self._reading_rules or rules
        return spec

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
            "read_as": self.read_as,
            "reading_rules": self._reading_rules or RULES,
        }

    @classmethod
    def __rlkit_from_plain__(cls, plain: dict[str, Any]) -> Self:
        observations, actions = _build(plain["observation_space"]), _build(plain["action_space"])
        spec = cls(observations, actions, plain["max_path_length"], read_as=plain.get("read_as"))
        if raw := plain.get("raw_actions"):
            spec.__rlkit_set_raw_actions__(_build(raw))
        return spec.__rlkit_read_by__(plain.get("reading_rules", 1))


def reading_rules_of(metadata: dict[str, Any]) -> int:
    """Those that a run began with. Its metadata names them only if they are older than today's."""
    return metadata.get("reading_rules", RULES)


def as_read_in_this_run(spec: EnvSpec) -> EnvSpec:
    """A resume builds its networks again, and they must read observations as they did before."""
    run = current().directory
    rules = reading_rules_of(run.metadata if run else {})
    return spec if rules == RULES else spec.__rlkit_read_by__(rules)


def with_read_as(spec: EnvSpec, read_as: ReadAs) -> EnvSpec:
    spec = copy.copy(spec)
    vars(spec)["read_as"] = check_read_as(read_as, spec.observation_space)
    return spec


def with_spaces(spec: EnvSpec, observation_space: Any, action_space: Any) -> EnvSpec:
    spec = copy.copy(spec)
    vars(spec).update(observation_space=observation_space, action_space=action_space)
    spec.__post_init__()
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
        is_narrow = isinstance(space, spaces.Discrete) and space.dtype != "int64"
        if is_narrow or isinstance(space, spaces.Box | spaces.MultiDiscrete):
            entries["dtype"] = str(space.dtype)
    return {"kind": type(space).__name__, **entries}


def _build(plain: dict[str, Any]) -> Any:
    entries = dict(plain)
    kind = entries.pop("kind")
    if kind == "Dict":
        return spaces.Dict([(key, _build(member)) for key, member in entries["spaces"]])
    if kind == "Tuple":
        return spaces.Tuple(map(_build, entries["spaces"]))
    leaves = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, Text)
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
