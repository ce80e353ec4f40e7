"""`observation_keys`: the entries of a Dict observation that a network sees."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.arrays import concatenate
from rlkit.checks import InputError
from rlkit.envs.spaces import entries_of, flat_space
from rlkit.envs.spec import EnvSpec
from rlkit.types import Array, Unchanging


@dataclass(frozen=True)
class Selection(Unchanging):
    """Called on flat observations (N, obs_dim), it gives the chosen columns, (N, n).

    spec: the env's spec, as if the observation had only the chosen entries.
    columns: where they lie in the whole observation, in the space's order.
    """

    keys: tuple[str, ...]
    spec: EnvSpec
    columns: tuple[slice, ...]

    def __call__(self, observations: Array) -> Array:
        parts = [observations[:, columns] for columns in self.columns]
        return parts[0] if len(parts) == 1 else concatenate(parts, 1)

    @property
    def indices(self) -> np.ndarray:
        """The place of each chosen column in the whole observation, (n,)."""
        return np.concatenate([np.arange(part.start, part.stop) for part in self.columns])


def keys_for(
    role: str, spec: EnvSpec, observation_keys: Sequence[str] | None
) -> Sequence[str] | None:
    """The keys that were given; else a simulator's groups for a "policy" or a "critic"."""
    if observation_keys is None and spec.default_keys:
        return spec.default_keys[role]
    return observation_keys


def select(spec: EnvSpec, observation_keys: Sequence[str] | None) -> Selection | None:
    """The selection of these entries, or None for the whole observation.

    An entry of a nested Dict is named like "arm.camera".
    """
    if observation_keys is None:
        return None
    space = spec.observation_space
    if not isinstance(space, spaces.Dict):
        raise InputError(
            f"observation_keys={observation_keys!r} needs a Dict observation, not {space}"
        )
    given = [observation_keys] if isinstance(observation_keys, str) else observation_keys
    if not isinstance(given, Collection):
        raise InputError(f"observation_keys must be a list of keys, not {observation_keys!r}")
    known, asked = dict(entries_of(space)), set(map(str, given))
    if unknown := sorted(asked - known.keys()):
        raise InputError(
            f"observation_keys has {', '.join(map(repr, unknown))}, but the observation's keys are "
            f"{', '.join(map(repr, known))}"
        )
    keys = tuple(key for key in known if key in asked and not _is_within(key, asked))
    columns: list[slice] = []
    for key in keys:
        start = columns.pop().start if columns and columns[-1].stop == known[key].start else None
        columns.append(slice(known[key].start if start is None else start, known[key].stop))
    if not any(part.stop > part.start for part in columns):
        raise InputError(f"observation_keys={observation_keys!r} leaves a network nothing to see")
    seen = with_observations(spec, _pruned(space, keys), stored_layout=spec.stored_layout)
    return Selection(keys, seen, tuple(columns))


def needed_to_act(spec: EnvSpec, selection: Selection | None) -> Selection | None:
    """The entries that a policy sees, with the action mask, which applies even if unseen."""
    if selection is None or (mask := spec.mask_entry()) is None:
        return selection
    names = (name for name, _ in entries_of(spec.observation_space))
    holders = [name for name in names if name == mask.name or _is_within(mask.name, [name])]
    return select(spec, [*selection.keys, holders[-1]])


def entries_within(space: Any, value: Any) -> Any:
    """An observation without the entries that a selection's space leaves out."""
    members = getattr(space, "spaces", None)
    if not (isinstance(members, dict) and isinstance(value, dict)):
        return value
    return {key: entries_within(members[key], value[key]) for key in members if key in value}


def with_observations(spec: EnvSpec, space: spaces.Space, **changes: Any) -> EnvSpec:
    """A copy of the spec with another observation space, whose entries are read alike."""
    spec = copy.copy(spec)
    changes = {"stored_layout": None, "default_keys": None} | changes
    vars(spec).update(changes, observation_space=flat_space(space))
    return spec


def _is_within(name: str, keys: Collection[str]) -> bool:
    return any(name.startswith(f"{key}.") for key in keys)


def _pruned(space: spaces.Dict, keys: Collection[str], prefix: str = "") -> spaces.Dict:
    kept = []
    for key, member in space.items():
        name = f"{prefix}{key}"
        if name in keys:
            kept.append((key, member))
        elif isinstance(member, spaces.Dict) and any(_is_within(k, [name]) for k in keys):
            kept.append((key, _pruned(member, keys, f"{name}.")))
    return spaces.Dict(kept)
