"""The policy that knows nothing."""

from typing import Any, Self

import numpy as np
from gymnasium import spaces

from rlkit.actors.base import ActsThroughActor
from rlkit.checks import InputError
from rlkit.envs.masks import mask_columns, masked
from rlkit.envs.recipe import as_spec
from rlkit.types import Actor, Infos


class RandomPolicy(ActsThroughActor):
    """Draws allowed actions uniformly, or from a standard normal where a bound is missing."""

    def __init__(self, env_spec: Any) -> None:
        self.env_spec = as_spec(env_spec)

    def __rlkit_actor__(self, deterministic: bool, params: Any = None) -> Actor:
        if params is not None:
            raise InputError("a RandomPolicy has no params")
        return RandomActor(self.action_space, mask_columns(self.env_spec))

    def __rlkit_to_plain__(self) -> dict[str, Any]:
        return {"env_spec": self.env_spec}

    @classmethod
    def __rlkit_from_plain__(cls, plain: dict[str, Any]) -> Self:
        return cls(plain["env_spec"])


class RandomActor(Actor):
    """Its noise is the action in the real columns, and a random score in the others."""

    def __init__(self, space: Any, mask: slice | None) -> None:
        self.space, self.noise_dim = space, space.flat_dim
        self.parts, self.mask = space.parts(), mask

    def draw_noise(self, rng: Any, n: int) -> np.ndarray:
        actions = np.zeros((n, self.noise_dim), np.float32)
        for leaf, columns in self.space.leaves():
            if isinstance(leaf, spaces.Box):
                actions[:, columns] = _draw_in_box(leaf, rng, n)
        for kind, columns in self.parts:
            if kind != "real":
                actions[:, columns] = rng.random((n, columns.stop - columns.start))
        return actions

    def act(self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, Infos]:
        actions = (
            noise.copy() if self.mask is None else masked(noise, obs[:, self.mask], self.parts)
        )
        for kind, columns in self.parts:
            scores = actions[:, columns]
            if kind == "categorical":
                scores[:] = scores.argmax(1, keepdims=True) == np.arange(scores.shape[1])
            elif kind == "bernoulli":
                scores[:] = scores >= 0.5
        return actions, {}


def _draw_in_box(box: spaces.Box, rng: Any, n: int) -> np.ndarray:
    low, high = box.low.ravel().astype(float), box.high.ravel().astype(float)
    uniform, normal = rng.random((n, low.size)), rng.standard_normal((n, low.size))
    if box.low.dtype.kind != "f":
        return np.floor(low + uniform * (high - low + 1))
    below, above = np.isfinite(low), np.isfinite(high)
    low, high = np.where(below, low, 0), np.where(above, high, 0)
    return np.select(
        [below & above, below, above],
        [low + uniform * (high - low), low + abs(normal), high - abs(normal)],
        normal,
    )
