"""What a baseline sees of a step: entries of the observation, the env's state, or both."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rlkit.checks import InputError
from rlkit.envs.spec import EnvSpec, have_same_layout
from rlkit.networks.selection import Selection, select, with_observations
from rlkit.types import Unchanging

# The keys of a path that a baseline can read, in the order in which it gets their columns. Beside
# each is the key of the row that follows the last step.
LAST_ROWS = {"states": "last_state", "observations": "last_observation"}


@dataclass(frozen=True)
class Inputs(Unchanging):
    """`keys` are those of a path, and `selection` picks entries of its observations."""

    keys: tuple[str, ...] = ("observations",)
    selection: Selection | None = None
    state_space: Any = None

    def of(self, steps: Mapping[str, Any]) -> Any:
        """The inputs (N, input_dim) at the steps of a path, or of `samples_data`."""
        parts: list[Any] = []
        for key in self.keys:
            require_key(steps, key)
            rows = steps[key] if torch.is_tensor(steps[key]) else np.asarray(steps[key])
            parts.append(self.selection(rows) if self.selection and key != "states" else rows)
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts, 1) if torch.is_tensor(parts[0]) else np.concatenate(parts, 1)

    def of_paths(self, paths: list[dict[str, Any]]) -> np.ndarray:
        return np.concatenate([self.of(path) for path in paths])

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
        """Those that differ from their defaults."""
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


def check_inputs(spec: EnvSpec, inputs: Any, observation_keys: Any) -> Inputs:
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
    return Inputs(keys, select(spec, observation_keys), state_space)


def reads_states(baseline: Any) -> bool:
    """A baseline of a user's own class says so in its attribute `inputs`."""
    ours = getattr(baseline, "value_inputs", None)
    names = (*(ours.keys if ours else ()), *_names_in(getattr(baseline, "inputs", ())))
    return any(isinstance(name, str) and name == "states" for name in names)


def check_states_fit(baseline: Any, given: Any) -> None:
    """`given` is the space of the env's states."""
    expected = getattr(baseline, "value_inputs", Inputs()).state_space
    if expected is not None and not have_same_layout(expected, given):
        raise InputError(f"the baseline was built for states of {expected}, not of {given}")


def _names_in(inputs: Any) -> tuple[Any, ...]:
    return tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
