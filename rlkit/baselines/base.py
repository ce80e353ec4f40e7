"""What the built-in baselines share."""

from typing import Any, Self

import numpy as np

from rlkit.baselines.inputs import Inputs
from rlkit.envs.recipe import as_spec
from rlkit.envs.spec import EnvSpec
from rlkit.types import Path, PlainData


class StateBaseline:
    """A baseline that looks at the inputs and the timestep of each step alone.

    It can therefore value the steps of many paths in one call.
    """

    env_spec: EnvSpec
    value_inputs = Inputs()

    def predict(self, path: Path) -> np.ndarray:
        """A value for each step of the path."""
        return self._values(self.value_inputs.of(path), timesteps_of(path))

    def _values(self, observations: np.ndarray, timesteps: np.ndarray) -> np.ndarray:
        raise NotImplementedError


def timesteps_of(path: Path) -> np.ndarray:
    if "timesteps" in path:
        return np.asarray(path["timesteps"])
    return np.arange(len(path["observations" if "observations" in path else "states"]))


class ZeroBaseline(StateBaseline, PlainData):
    """Values every state at 0."""

    def __init__(self, env_spec: Any) -> None:
        self.env_spec = as_spec(env_spec)

    def fit(self, paths: list[Path]) -> None:
        pass

    def _values(self, observations: np.ndarray, timesteps: np.ndarray) -> np.ndarray:
        return np.zeros(len(observations))

    def to_plain_data(self) -> dict[str, Any]:
        return {"env_spec": self.env_spec}

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        return cls(plain["env_spec"])
