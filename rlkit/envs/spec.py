"""What policies and baselines need to know of an env."""

import copy
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any, Self

import gymnasium
from gymnasium import spaces

from rlkit.checks import InputError, check_optional_int
from rlkit.envs.reading import Entry, Layout, ReadAs, check_read_as, layout_of, read, read_by_layout
from rlkit.envs.spaces import Text, flat_space, has_text
from rlkit.run.context import current
from rlkit.run.migrations.envs import unrecorded_layout
from rlkit.types import PlainData, Summarized, Unchanging

EPISODES_PER_TRIAL = "episodes_in_trial"  # a method of `RL2Env`


@dataclass(frozen=True)
class EnvSpec(Unchanging, Summarized, PlainData):
    """The env's spaces and its time limit, if it has one.

    The spaces are gymnasium's, with `flat_dim`, `flatten`, `flatten_n`, `unflatten` and
    `unflatten_n` added. `read_as` overrules how policies and baselines read the observation: see
    `make_env`.
    """

    observation_space: Any
    action_space: Any
    max_path_length: int | None = None
    read_as: str | dict[str, str] | None = field(default=None, kw_only=True)

    _state_space = None
    _find_state_space = None  # it resets a copy of the env, so it is called only if need be
    _episodes_per_trial = 0
    _raw_actions = None  # the env's own action space, where `normalize` has changed it
    # How the networks of a snapshot or of a run read the observations. None leaves it to the rules.
    stored_layout = None

    def __post_init__(self) -> None:
        vars(self).update(
            observation_space=flat_space(self.observation_space),
            action_space=flat_space(self.action_space),
            max_path_length=check_optional_int("max_path_length", self.max_path_length),
        )
        if has_text(self.action_space):
            raise InputError(f"a policy cannot choose text, which {self.action_space} holds")
        if has_text(self.observation_space) and not self.observation_space.flat_dim:
            raise InputError("the observations hold nothing but text; encode it in a wrapper")
        vars(self)["read_as"] = check_read_as(self.read_as, self.observation_space)

    def observation_entries(self) -> list[Entry]:
        """What each entry of the observation is."""
        if self.stored_layout is not None:
            return read_by_layout(self.observation_space, self.stored_layout)
        return read(self.observation_space, self.action_space, self.read_as)

    def mask_entry(self) -> Entry | None:
        """The entry that masks the actions, if there is one."""
        return next((entry for entry in self.observation_entries() if entry.kind == "mask"), None)

    def raw_action_space(self) -> Any:
        """The space that `normalize` maps the actions to; None if it does not change them."""
        return self._raw_actions

    def set_raw_action_space(self, raw_actions: Any) -> None:
        """The spec keeps that space so that a policy, saved without its env, still knows it."""
        if (raw_actions := flat_space(raw_actions)) != self.action_space:
            vars(self)["_raw_actions"] = raw_actions

    def episodes_in_trial(self) -> int:
        """Those of `RL2Env`, so that a saved policy still knows them; 0 for any other env."""
        return self._episodes_per_trial

    def find_state_space(self) -> Any:
        """The space of the env's `state()`, or for a team without one, of all its observations."""
        if self._state_space is None:
            if self._find_state_space is None:
                raise InputError(
                    "this EnvSpec has come without its env, so it knows nothing of a state(); "
                    "build the baseline from the env itself, or from make_env(env).spec"
                )
            vars(self)["_state_space"] = self._find_state_space()
        return self._state_space

    def summarize_settings(self) -> str:
        return "EnvSpec"

    def to_plain_data(self) -> dict[str, Any]:
        return {
            "observation_space": _describe(self.observation_space),
            "action_space": _describe(self.action_space),
            "max_path_length": self.max_path_length,
            "raw_actions": None if self._raw_actions is None else _describe(self._raw_actions),
            "read_as": self.read_as,
            "layout": layout_of(self.observation_entries()),
            "episodes_per_trial": self._episodes_per_trial,
            "state_space": None if self._state_space is None else _describe(self._state_space),
        }

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        observations, actions = _build(plain["observation_space"]), _build(plain["action_space"])
        spec = cls(observations, actions, plain["max_path_length"], read_as=plain["read_as"])
        if raw := plain["raw_actions"]:
            spec.set_raw_action_space(_build(raw))
        vars(spec)["_episodes_per_trial"] = plain["episodes_per_trial"]
        if states := plain["state_space"]:
            vars(spec)["_state_space"] = flat_space(_build(states))
        vars(spec)["stored_layout"] = plain["layout"]
        return spec


def _with_layout(spec: EnvSpec, layout: Layout | None) -> EnvSpec:
    spec = copy.copy(spec)
    vars(spec)["stored_layout"] = layout
    return spec


def with_layout_of_run(spec: EnvSpec) -> EnvSpec:
    """A resume builds its networks again, and they must read observations as they did before. So a
    run records the layout that it first gave to each space."""
    run = current().directory
    if run is None or spec.stored_layout is not None:
        return spec
    decided = layout_of(spec.observation_entries())
    layout = run.metadata.setdefault("observation_layouts", {}).setdefault(
        _digest(spec), unrecorded_layout(run.metadata, spec.observation_space) or decided
    )
    return spec if layout == decided else _with_layout(spec, layout)


def _digest(spec: EnvSpec) -> str:
    """A short name for all that a layout is decided from."""
    inputs = [_describe(spec.observation_space), _describe(spec.action_space), spec.read_as]
    text = json.dumps(inputs, default=_as_text)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _as_text(value: Any) -> str:
    """A space's bounds, sizes and keys. The `repr` of an array would leave out its middle."""
    return f"{value.shape} {value.tobytes().hex()}" if hasattr(value, "tobytes") else str(value)


class _LeftOutOfPickles(partial[Any]):
    """A policy holds its spec, and must not take the env's code along."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def with_state_finder(spec: EnvSpec, find_state_space: Callable[[], Any]) -> EnvSpec:
    spec = copy.copy(spec)
    vars(spec).update(_state_space=None, _find_state_space=_LeftOutOfPickles(find_state_space))
    return spec


def with_read_as(spec: EnvSpec, read_as: ReadAs) -> EnvSpec:
    read_as = check_read_as(read_as, spec.observation_space)
    spec = _with_layout(spec, spec.stored_layout if read_as == spec.read_as else None)
    vars(spec)["read_as"] = read_as
    return spec


def with_spaces(spec: EnvSpec, observation_space: Any, action_space: Any) -> EnvSpec:
    spec = _with_layout(spec, None)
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
    # A limit within `RL2Env` ends only one episode of a trial.
    outer = takewhile(lambda layer: not hasattr(type(layer), EPISODES_PER_TRIAL), layers(env))
    limits = [
        layer._max_episode_steps  # noqa: SLF001
        for layer in outer
        if isinstance(layer, gymnasium.wrappers.TimeLimit)
    ]
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise InputError(f"the env {type(env).__name__} has no {name}")
    limit = min(limits, default=env_method(env, "max_path_length"))
    spec = EnvSpec(env.observation_space, env.action_space, limit)
    if episodes_per_trial := env_method(env, EPISODES_PER_TRIAL):
        vars(spec)["_episodes_per_trial"] = episodes_per_trial()
    return spec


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


def have_same_layout(space: Any, other: Any) -> bool:
    return _layout(space) == _layout(other)


def check_fit(what: str, made_for: EnvSpec, env: EnvSpec, actions: bool = True) -> None:
    """Refuse a policy or a baseline that was built for another env."""
    for name in ("observation_space", "action_space")[: 1 + actions]:
        expected, given = getattr(made_for, name), getattr(env, name)
        if not have_same_layout(expected, given):
            message = f"the {what} was built for the {name} {expected}, but the env's is {given}"
            raise InputError(" ".join(message.split()))
