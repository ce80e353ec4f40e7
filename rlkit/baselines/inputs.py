"""What a baseline sees of a step: entries of the observation, the env's state, or both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.arrays import concatenate, is_tensor
from rlkit.checks import InputError
from rlkit.data.paths import LAST_ROWS
from rlkit.envs.spec import EnvSpec
from rlkit.networks.selection import Selection, keys_for, select, with_observations
from rlkit.types import Array, Unchanging


@dataclass(frozen=True)
class Inputs(Unchanging):
    """A baseline reads the path's `keys`, and of its observations only the `selection`."""

    keys: tuple[str, ...] = ("observations",)
    selection: Selection | None = None
    state_space: Any = None

    def of(self, steps: Mapping[str, Any]) -> Array:
        """The inputs (N, input_dim) at the steps of a path, of a batch or of `samples_data`."""
        parts = []
        for key in self.keys:
            require_key(steps, key)
            rows = rows if is_tensor(rows := steps[key]) else np.asarray(rows)
            parts.append(self.selection(rows) if self.selection and key != "states" else rows)
        return parts[0] if len(parts) == 1 else concatenate(parts, 1)

    def spec(self, env_spec: EnvSpec) -> EnvSpec:
        """The spec of an env whose observations are these inputs."""
        spec = self.selection.spec if self.selection else env_spec
        if (states := self.state_space) is None:
            return spec
        if "observations" not in self.keys:
            return with_observations(spec, states, read_as=None)
        space = spec.observation_space
        members = space.items() if isinstance(space, spaces.Dict) else [("observation", space)]
        if isinstance(space, spaces.Tuple):
            members = [(str(index), member) for index, member in enumerate(space)]
        # The observation's entries keep their names, by which `read_as` knows them.
        return with_observations(spec, spaces.Dict([("state()", states), *members]))

    def arguments(self) -> dict[str, Any]:
        """The baseline's arguments that give these inputs, without those at their defaults."""
        arguments: dict[str, Any] = {}
        if self.selection:
            arguments["observation_keys"] = self.selection.keys
        if "states" in self.keys:
            arguments["inputs"] = self.keys if len(self.keys) > 1 else self.keys[0]
        return arguments


def require_key(steps: Mapping[str, Any], key: str) -> None:
    if key not in steps:
        hint = "; sample them with VectorizedSampler(..., states=True)" * ("state" in key)
        raise InputError(f"the baseline reads {key}, which the paths lack{hint}")


def check_inputs(
    spec: EnvSpec, inputs: str | Sequence[str], observation_keys: Sequence[str] | None
) -> Inputs:
    names = _names_in(inputs)
    if not names or not all(isinstance(name, str) and name in LAST_ROWS for name in names):
        raise InputError(
            f"inputs must be 'observations', 'states' or a list of both, not {inputs!r}"
        )
    if observation_keys is not None and "observations" not in names:
        raise InputError(
            "observation_keys picks entries of the observation, which a baseline with "
            "inputs='states' does not see; for both, pass inputs=('states', 'observations')"
        )
    state_space = spec.find_state_space() if "states" in names else None
    keys = tuple(key for key in LAST_ROWS if key in names)
    return Inputs(keys, select(spec, keys_for("critic", spec, observation_keys)), state_space)


def _names_in(inputs: object) -> tuple[object, ...]:
    return tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
