"""rllab's linear feature baseline."""

from typing import Any, Self

import numpy as np

from rlkit.arrays import concatenate, like, on_host
from rlkit.baselines.base import BatchedBaseline, Steps, timesteps_in, timesteps_of
from rlkit.checks import InputError, check_float
from rlkit.data.advantages import as_float64
from rlkit.data.paths import PathBatch
from rlkit.envs.recipe import EnvRecipe, as_spec
from rlkit.envs.spec import EnvSpec
from rlkit.run.context import current
from rlkit.types import Array, Path, PlainData, Summarized

_CHUNK_NUMBERS = 2**19  # of observations whose features are in memory at once
_MAX_COLUMNS = 4096  # the normal equations then take half a gigabyte


class LinearFeatureBaseline(BatchedBaseline, Summarized, PlainData):
    """Ridge regression on [o, o^2, u, u^2, u^3, 1], fitted anew on each batch.

    o is the observation clipped to +-10 and u the step in the episode over 100. Before its first
    fit it predicts zeros.
    """

    def __init__(self, env_spec: EnvSpec | EnvRecipe, reg_coeff: float = 1e-5) -> None:
        self.env_spec = as_spec(env_spec)
        self.reg_coeff = check_float("reg_coeff", reg_coeff, at_least=0)
        self.coefficients: np.ndarray | None = None
        if (columns := self.env_spec.observation_space.flat_dim) > _MAX_COLUMNS:
            raise InputError(
                f"LinearFeatureBaseline takes observations of up to {_MAX_COLUMNS} numbers, and "
                f"these have {columns}; use MLPBaseline"
            )

    def _features(self, observations: Array, timesteps: Array) -> Array:
        o = as_float64(observations).clip(-10, 10)
        u = like(o, as_float64(timesteps))[:, None] / 100
        return concatenate([o, o * o, u, u * u, u * u * u, 0 * u + 1], 1)

    def fit(self, paths: list[Path]) -> None:
        batch = PathBatch.from_paths(paths)
        steps = batch.steps
        observations, returns = steps["observations"], as_float64(steps["returns"])
        timesteps, sums = timesteps_in(batch), like(returns, np.zeros(()))
        for rows in _chunks(observations):
            x = self._features(observations[rows], timesteps[rows])
            sums = sums + concatenate([x.T @ x, (x.T @ returns[rows])[:, None]], 1)
        sums = current().learners.sum(on_host(sums))
        gram, moments = sums[:, :-1] + self.reg_coeff * np.eye(len(sums)), sums[:, -1]
        # u^3 grows large in long episodes. Unless the columns are brought to one scale, lstsq
        # would then drop the others as rounding noise.
        scale = np.sqrt(gram.diagonal()).clip(min=1e-12)
        solution = np.linalg.lstsq(gram / np.outer(scale, scale), moments / scale, rcond=None)[0]
        self.coefficients = solution / scale

    def predict_steps(self, steps: Steps) -> Array:
        observations = self.value_inputs.of(steps)
        if self.coefficients is None or not len(observations):
            return np.zeros(len(observations))
        timesteps, coefficients = timesteps_of(steps), like(observations, self.coefficients)
        features = (self._features(observations[r], timesteps[r]) for r in _chunks(observations))
        return concatenate([x @ coefficients for x in features])

    def summarize_settings(self) -> dict[str, Any]:
        return {"class": type(self).__name__, "reg_coeff": self.reg_coeff}

    def to_plain_data(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("env_spec", "reg_coeff", "coefficients")}

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        baseline = cls(plain["env_spec"], plain["reg_coeff"])
        baseline.coefficients = plain["coefficients"]
        return baseline


def _chunks(observations: Array) -> list[slice]:
    """Split the rows, so that the features of a large batch are never all in memory."""
    n_rows, n_columns = observations.shape
    size = max(_CHUNK_NUMBERS // max(n_columns, 1), 2 * n_columns)
    return [slice(start, start + size) for start in range(0, n_rows, size)]
