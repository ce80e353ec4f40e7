"""rllab's linear feature baseline."""

from typing import Any, Self

import numpy as np

from rlkit.baselines.base import StateBaseline, timesteps_of
from rlkit.checks import InputError, check_float
from rlkit.envs.recipe import as_spec
from rlkit.types import Path, PlainData, Summarized

_MAX_COLUMNS = 4096  # the normal equations then take half a gigabyte


class LinearFeatureBaseline(StateBaseline, Summarized, PlainData):
    """Ridge regression on [o, o^2, u, u^2, u^3, 1], fitted anew on each batch.

    o is the observation clipped to +-10 and u the step in the episode over 100. Before its first
    fit it predicts zeros.
    """

    def __init__(self, env_spec: Any, reg_coeff: float = 1e-5) -> None:
        self.env_spec = as_spec(env_spec)
        self.reg_coeff = check_float("reg_coeff", reg_coeff, at_least=0)
        self.coefficients: np.ndarray | None = None
        if (columns := self.env_spec.observation_space.flat_dim) > _MAX_COLUMNS:
            raise InputError(
                f"LinearFeatureBaseline takes observations of up to {_MAX_COLUMNS} numbers, and "
                f"these have {columns}; use MLPBaseline"
            )

    def _features(self, observations: np.ndarray, timesteps: np.ndarray) -> np.ndarray:
        o, u = observations.astype(float).clip(-10, 10), timesteps[:, None] / 100
        return np.concatenate([o, o * o, u, u * u, u * u * u, np.ones_like(u)], axis=1)

    def fit(self, paths: list[Path]) -> None:
        x = self._features(
            np.concatenate([path["observations"] for path in paths]),
            np.concatenate([timesteps_of(path) for path in paths]),
        )
        y = np.concatenate([path["returns"] for path in paths])
        gram = x.T @ x + self.reg_coeff * np.eye(x.shape[1])
        # u^3 grows large in long episodes. Unless the columns are brought to one scale, lstsq
        # would then drop the others as rounding noise.
        scale = np.sqrt(gram.diagonal()).clip(min=1e-12)
        solution = np.linalg.lstsq(gram / np.outer(scale, scale), x.T @ y / scale, rcond=None)[0]
        self.coefficients = solution / scale

    def _values(self, observations: np.ndarray, timesteps: np.ndarray) -> np.ndarray:
        if self.coefficients is None:
            return np.zeros(len(observations))
        return self._features(observations, timesteps) @ self.coefficients

    def summarize_settings(self) -> dict[str, Any]:
        return {"class": type(self).__name__, "reg_coeff": self.reg_coeff}

    def to_plain_data(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("env_spec", "reg_coeff", "coefficients")}

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        baseline = cls(plain["env_spec"], plain["reg_coeff"])
        baseline.coefficients = plain["coefficients"]
        return baseline
