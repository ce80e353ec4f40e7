"""What policies and baselines need to know of an env."""

import copy
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from rlkit.checks import InputError, check_optional_int
from rlkit.envs.observation_layout import (
    Entry,
    Layout,
    ReadAs,
    check_read_as,
    decide_entries,
    entries_from_layout,
    layout_of,
)
from rlkit.envs.spaces import (
    FlatSpace,
    Space,
    flat_space,
    from_plain_space,
    has_text,
    to_plain_space,
)
from rlkit.run.context import current
from rlkit.run.migrations.envs import unrecorded_layout
from rlkit.types import PlainData, Summarized, Unchanging

Groups = Mapping[str, Sequence[str]]


class StateFinder(partial[FlatSpace]):
    """A function that finds the space of an env's states. A pickle has None in its place, since a
    policy holds its spec and must not take the env's code along."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return type(None), ()


@dataclass(frozen=True)
class EnvSpec(Unchanging, Summarized, PlainData):
    """The env's spaces and its time limit, if it has one.

    The spaces are gymnasium's, with `flat_dim`, `flatten`, `flatten_n`, `unflatten` and
    `unflatten_n` added. `read_as` overrules how policies and baselines read the observation: see
    `make_env`. rlkit fills in the other fields, so that a policy that is saved without its env
    still knows them.

    raw_action_space: the space that `normalize` maps the actions to, if it changes them.
    episodes_in_trial: the number of episodes that `RL2Env` joins, or 0 for any other env.
    default_keys: under "policy" and "critic", the `observation_keys` that such a network has by
        default. Only a simulator's observation has such groups.
    stored_layout: how a stored network reads the observation. None leaves that to today's rules.
    state_space: the space of the env's states, once `find_state_space` has called `state_finder`.
    """

    observation_space: Space
    action_space: Space
    max_path_length: int | None = None
    _: KW_ONLY
    read_as: ReadAs = None
    raw_action_space: Space = field(default=None, compare=False, repr=False)
    episodes_in_trial: int = field(default=0, compare=False, repr=False)
    default_keys: Groups | None = field(default=None, compare=False, repr=False)
    stored_layout: Layout | None = field(default=None, compare=False, repr=False)
    state_space: Space = field(default=None, compare=False, repr=False)
    state_finder: StateFinder | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        observations, actions = flat_space(self.observation_space), flat_space(self.action_space)
        if has_text(actions):
            raise InputError(f"a policy cannot choose text, which {actions} holds")
        if has_text(observations) and not observations.flat_dim:
            raise InputError("the observations hold nothing but text; encode it in a wrapper")
        raw = self.raw_action_space
        vars(self).update(
            observation_space=observations,
            action_space=actions,
            max_path_length=check_optional_int("max_path_length", self.max_path_length),
            read_as=check_read_as(self.read_as, observations),
            raw_action_space=None if raw is None or raw == actions else flat_space(raw),
        )

    def observation_entries(self) -> list[Entry]:
        """Say what each entry of the observation is: an image, a vector, a mask and so on."""
        if self.stored_layout is not None:
            return entries_from_layout(self.observation_space, self.stored_layout)
        return decide_entries(self.observation_space, self.action_space, self.read_as)

    def mask_entry(self) -> Entry | None:
        """The entry of the observation that masks the actions, if there is one."""
        return next((entry for entry in self.observation_entries() if entry.kind == "mask"), None)

    def find_state_space(self) -> Space:
        """The space of the env's `state()`, or for a team without one, of all its observations.

        The first call resets a copy of the env.
        """
        if self.state_space is None:
            if self.state_finder is None:
                raise InputError(
                    "this EnvSpec has come without its env, so it knows nothing of a state(); "
                    "build the baseline from the env itself, or from make_env(env).spec"
                )
            object.__setattr__(self, "state_space", self.state_finder())
        return self.state_space

    def summarize_settings(self) -> str:
        return "EnvSpec"

    def to_plain_data(self) -> dict[str, Any]:
        raw, states = self.raw_action_space, self.state_space
        return {
            "observation_space": to_plain_space(self.observation_space),
            "action_space": to_plain_space(self.action_space),
            "max_path_length": self.max_path_length,
            "raw_actions": None if raw is None else to_plain_space(raw),
            "read_as": self.read_as,
            **({"default_keys": self.default_keys} if self.default_keys else {}),
            "layout": layout_of(self.observation_entries()),
            "episodes_per_trial": self.episodes_in_trial,
            "state_space": None if states is None else to_plain_space(states),
        }

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        return cls(
            from_plain_space(plain["observation_space"]),
            from_plain_space(plain["action_space"]),
            plain["max_path_length"],
            read_as=plain["read_as"],
            raw_action_space=plain["raw_actions"] and from_plain_space(plain["raw_actions"]),
            episodes_in_trial=plain["episodes_per_trial"],
            default_keys=plain.get("default_keys"),
            stored_layout=plain["layout"],
            state_space=plain["state_space"] and from_plain_space(plain["state_space"]),
        )


def padded_spec(specs: Sequence[EnvSpec]) -> EnvSpec:
    """A spec of vectors that are long enough for the flat values of any of these."""
    seen = max(spec.observation_space.flat_dim for spec in specs)
    chosen = max(spec.action_space.flat_dim for spec in specs)
    boxes = [spaces.Box(-np.inf, np.inf, (size,)) for size in (seen, chosen)]
    return EnvSpec(boxes[0], boxes[1], specs[0].max_path_length)


def with_layout_of_run(spec: EnvSpec) -> EnvSpec:
    """The spec with the layout that the current run first gave to these spaces.

    A resume builds its networks again, and they must read observations as they did before.
    """
    run = current().directory
    if run is None or spec.stored_layout is not None:
        return spec
    decided = layout_of(spec.observation_entries())
    layout = run.metadata.setdefault("observation_layouts", {}).setdefault(
        _digest(spec), unrecorded_layout(run.metadata, spec.observation_space) or decided
    )
    if layout != decided:
        spec = copy.copy(spec)  # `replace` would refuse a `read_as` for entries that are not seen
        object.__setattr__(spec, "stored_layout", layout)
    return spec


def _digest(spec: EnvSpec) -> str:
    """A short name for all that a layout is decided from."""
    inputs = [*map(to_plain_space, (spec.observation_space, spec.action_space)), spec.read_as]
    text = json.dumps(inputs, default=_as_text)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _as_text(value: Any) -> str:
    """Write out a space's bounds, sizes or keys. The `repr` of an array leaves out its middle."""
    return f"{value.shape} {value.tobytes().hex()}" if hasattr(value, "tobytes") else str(value)


def with_read_as(spec: EnvSpec, read_as: ReadAs) -> EnvSpec:
    if (read_as := check_read_as(read_as, spec.observation_space)) == spec.read_as:
        return spec
    return replace(spec, read_as=read_as, stored_layout=None)


def have_same_layout(space: FlatSpace, other: FlatSpace) -> bool:
    """Whether each flat column means the same in both spaces. Their bounds may differ."""

    def layout(whole: FlatSpace) -> list[object]:
        return [(name, each.shape, each.kind_and_sizes()) for name, each, _ in whole.walk()]

    return space is other or layout(space) == layout(other)


def check_fit(what: str, made_for: EnvSpec, env: EnvSpec, actions: bool = True) -> None:
    """Refuse a policy or a baseline that was built for another env."""
    for name in ("observation_space", "action_space")[: 1 + actions]:
        expected, given = getattr(made_for, name), getattr(env, name)
        if not have_same_layout(expected, given):
            message = f"the {what} was built for the {name} {expected}, but the env's is {given}"
            raise InputError(" ".join(message.split()))
