"""Acting at random."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.actors.mask_checks import MaskedActor
from rlkit.actors.tensors import noise_on_device
from rlkit.arrays import astype, concatenate, constant_like, copied, library_of, like
from rlkit.envs.bounds import finite_bounds
from rlkit.types import Array, Infos, RandomSource


class RandomActor(MaskedActor):
    """Its noise is the action in the real columns, and a random score in the others."""

    takes_tensors = True

    def __init__(self, space: Any, mask: slice | None) -> None:
        super().__init__(space.parts(), mask)
        self.space, self._discrete = space, [part for part in self.parts if part.kind != "real"]

    def _boxes(self) -> list[tuple[spaces.Box, slice]]:
        return [pair for pair in self.space.leaves() if isinstance(pair[0], spaces.Box)]

    def draw_noise(self, rng: RandomSource, n: int) -> Array:
        draws = {columns.start: _draw_in_box(box, rng, n) for box, columns in self._boxes()}
        for _, columns in self._discrete:
            draws[columns.start] = rng.random((n, columns.stop - columns.start))
        return astype(concatenate([draws[start] for start in sorted(draws)], 1), np.float32)

    def draw_noise_like(self, obs: Array, rng: RandomSource, n: int) -> Array:
        return noise_on_device(self, obs, rng, n)

    def act(self, obs: Array, noise: Array, envs: np.ndarray) -> tuple[Array, Infos]:
        actions, infos = copied(like(obs, noise)), self.check_mask(obs)
        for kind, columns in self._discrete:
            scores = actions[:, columns]
            if self.mask is not None:
                scores[obs[:, self.mask][:, columns] == 0] = -1
            if kind == "categorical":
                choices = constant_like(obs, np.arange(scores.shape[1]))
                scores[:] = scores.argmax(1)[:, None] == choices
            else:
                scores[:] = scores >= 0.5
        return actions, infos

    def log_prob(self, obs: Array, actions: Array) -> Array:
        """(N,), for flat observations and the flat actions that it drew for them."""
        library = library_of(actions)
        allowed = library.ones_like(actions) if self.mask is None else obs[:, self.mask]
        total = astype(library.zeros_like(actions[:, 0]), float)
        for box, columns in self._boxes():
            total += _log_density_in_box(box, actions[:, columns]).sum(1)
        for kind, columns in self._discrete:
            n_allowed = astype((allowed[:, columns] != 0).sum(1), float)
            total -= library.log(n_allowed) if kind == "categorical" else n_allowed * math.log(2)
        return total


def trial_observations(space: Any, rows: list[int]) -> np.ndarray:
    """Those rows of five flat observations from within the space, which are always the same."""
    drawing, rng = RandomActor(space, None), np.random.default_rng(0)
    obs = drawing.act(np.zeros(0), drawing.draw_noise(rng, 5), np.zeros(0))[0][rows]
    return np.where(abs(obs) < 1e6, obs, np.sign(obs))  # a bound may stand for infinity


def _ranges(box: spaces.Box, model: Array) -> Array:
    """Four rows with an entry for each column: a bound, or else 0; the width, or else 0; +1 or -1
    for the side to which it is open, if it has one bound; and whether it has none."""
    low, high = map(np.ravel, finite_bounds(box))
    below, above = np.isfinite(low), np.isfinite(high)
    bound = np.where(below, low, np.where(above, high, 0))
    width = np.where(below & above, high - low + (box.low.dtype.kind != "f"), 0)
    return constant_like(model, np.array([bound, width, 1.0 * below - above, ~(below | above)]))


def _draw_in_box(box: spaces.Box, rng: RandomSource, n: int) -> Array:
    uniform, normal = rng.random((n, box.low.size)), rng.standard_normal((n, box.low.size))
    bound, width, side, is_free = _ranges(box, uniform)
    within = bound + uniform * width
    if box.low.dtype.kind != "f":
        within = library_of(within).floor(within)
    return within + side * abs(normal) + is_free * normal


def _log_density_in_box(box: spaces.Box, values: Array) -> Array:
    """Of what `_draw_in_box` gives: uniform, half-normal or normal in each column."""
    library, (bound, width, side, is_free) = library_of(values), _ranges(box, values)
    normal = -0.5 * ((values - bound) ** 2 + math.log(2 * math.pi)) + abs(side) * math.log(2)
    return library.where(abs(side) + is_free > 0, normal, -library.log(width + (width == 0)))
