"""Acting at random."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.envs.bounds import finite_bounds
from rlkit.envs.wrappers.masks import masked
from rlkit.types import Actor, Infos, RandomSource


class RandomActor(Actor):
    """Its noise is the action in the real columns, and a random score in the others."""

    def __init__(self, space: Any, mask: slice | None) -> None:
        self.space, self.noise_dim = space, space.flat_dim
        self.parts, self.mask = space.parts(), mask

    def draw_noise(self, rng: RandomSource, n: int) -> np.ndarray:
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

    def log_prob(self, obs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """(N,), for flat observations and the flat actions that it drew for them."""
        allowed = np.ones(actions.shape, bool) if self.mask is None else obs[:, self.mask] != 0
        total = np.zeros(len(actions))
        for leaf, columns in self.space.leaves():
            if isinstance(leaf, spaces.Box):
                total += _log_density_in_box(leaf, actions[:, columns]).sum(1)
        for kind, columns in self.parts:
            if kind != "real":
                n_allowed = allowed[:, columns].sum(1)
                total -= np.log(n_allowed) if kind == "categorical" else n_allowed * math.log(2)
        return total


def trial_observations(space: Any, rows: list[int]) -> np.ndarray:
    """Those rows of five flat observations from within the space, which are always the same."""
    drawing, rng = RandomActor(space, None), np.random.default_rng(0)
    obs = drawing.act(np.zeros(0), drawing.draw_noise(rng, 5), np.zeros(0))[0][rows]
    return np.where(abs(obs) < 1e6, obs, np.sign(obs))  # a bound may stand for infinity


def _draw_in_box(box: spaces.Box, rng: RandomSource, n: int) -> np.ndarray:
    low, high = map(np.ravel, finite_bounds(box))
    uniform, normal = rng.random((n, low.size)), rng.standard_normal((n, low.size))
    below, above = np.isfinite(low), np.isfinite(high)
    low, high = np.where(below, low, 0), np.where(above, high, 0)
    within = low + uniform * (high - low)
    if box.low.dtype.kind != "f":
        within = np.floor(low + uniform * (high - low + 1))
    return np.select(
        [below & above, below, above], [within, low + abs(normal), high - abs(normal)], normal
    )


def _log_density_in_box(box: spaces.Box, values: np.ndarray) -> np.ndarray:
    """Of what `_draw_in_box` gives: uniform, half-normal or normal in each column."""
    low, high = map(np.ravel, finite_bounds(box))
    below, above = np.isfinite(low), np.isfinite(high)
    width = high - low + (box.low.dtype.kind != "f")
    centre = np.where(below, low, np.where(above, high, 0))
    normal = -0.5 * ((values - centre) ** 2 + math.log(2 * math.pi)) + (below | above) * math.log(2)
    return np.where(below & above, -np.log(np.where(width > 0, width, 1)), normal)
