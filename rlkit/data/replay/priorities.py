"""Drawing in proportion to weights that keep changing."""

import numpy as np


class SumTree:
    """Each node holds the sum of its two children, and the leaves hold the weights.

    A sum is always recomputed from the children, never adjusted by a difference. So rounding errors
    do not build up, and a tree that is rebuilt from its leaves is exactly the same.
    """

    def __init__(self, size: int) -> None:
        self._depth = (size - 1).bit_length()
        self._nodes = np.zeros(2 << self._depth)
        self._size = size

    @property
    def weights(self) -> np.ndarray:
        return self._nodes[1 << self._depth :][: self._size]

    @property
    def nbytes(self) -> int:
        return self._nodes.nbytes

    def set(self, leaves: np.ndarray, weights: np.ndarray | float) -> None:
        nodes = leaves + (1 << self._depth)
        self._nodes[nodes] = weights
        for _ in range(self._depth):
            nodes = nodes >> 1
            self._nodes[nodes] = self._nodes[2 * nodes] + self._nodes[2 * nodes + 1]

    def find(self, shares: np.ndarray) -> np.ndarray:
        """The leaves at these shares, from 0 to 1, of the running total. None has weight 0."""
        nodes, rest = np.ones(len(shares), int), shares * self._nodes[1]
        for _ in range(self._depth):
            nodes = 2 * nodes
            left = self._nodes[nodes]
            right = (rest >= left) & (self._nodes[nodes + 1] > 0)  # rounding may overshoot
            rest, nodes = rest - left * right, nodes + right
        return nodes - (1 << self._depth)
