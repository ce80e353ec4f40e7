"""Each env's own stream of action noise."""

from collections.abc import Sequence

import numpy as np

from rlkit.types import Actor


class Noise:
    """Noise is drawn from each env's generator a block of steps at a time, and a row takes the next
    entry for each transition that it makes. Its actions so depend on no other row."""

    def __init__(self, actor: Actor, generators: Sequence[np.random.Generator], block: int) -> None:
        self._actor, self._generators, self._block = actor, generators, block
        self._drawn = np.empty((len(generators) * block, actor.noise_dim), np.float32)
        self._ends = np.arange(1, len(generators) + 1) * block  # of each row's block in `_drawn`
        self._next = self._ends.copy()
        self._steps_left = 0  # before some row may reach the end of its block

    def take(self) -> np.ndarray:
        """(rows, noise_dim)"""
        if not self._steps_left:
            for end in self._ends[self._next == self._ends].tolist():
                generator = self._generators[end // self._block - 1]
                self._drawn[end - self._block : end] = self._actor.draw_noise(
                    generator, self._block
                )
            self._next[self._next == self._ends] -= self._block
            self._steps_left = int((self._ends - self._next).min())
        noise = self._drawn.take(self._next, 0)
        self._next += 1
        self._steps_left -= 1
        return noise

    def put_back(self, places: Sequence[int]) -> None:
        """These rows made no transition with their last noise."""
        self._next[places] -= 1

    def keep(self, places: list[int]) -> None:
        self._next, self._ends = self._next[places], self._ends[places]
