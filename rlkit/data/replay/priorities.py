"""Drawing in proportion to weights that keep changing."""

from typing import Any

import numpy as np

from rlkit.arrays import is_tensor, library_of, on_host
from rlkit.data.replay.placement import Device, placed
from rlkit.types import Array


class SumTree:
    """Each node holds the sum of its two children, and the leaves hold the weights.

    A sum is always recomputed from the children, never adjusted by a difference. So rounding errors
    do not build up, and a tree that is rebuilt from its leaves is exactly the same.

    The methods take and give NumPy's arrays, or tensors on the device that the tree was moved to.
    """

    def __init__(self, size: int) -> None:
        self._depth = (size - 1).bit_length()
        self._nodes: Array = np.zeros(2 << self._depth)  # the root is node 1, and 0 is a spare
        self._size = size

    @property
    def weights(self) -> Array:
        return self._nodes[1 << self._depth :][: self._size]

    @property
    def total(self) -> Array:
        return self._nodes[1]

    @property
    def nbytes(self) -> int:
        return self._nodes.nbytes

    def move_to(self, device: Device) -> None:
        (self._nodes,) = placed(device, self._nodes)

    def set(self, leaves: Array, weights: Array, where: Array = True) -> None:
        """Give the leaves these weights, only `where` that is true. Of repeats, the last counts."""
        nodes = (leaves + (1 << self._depth)) * where
        if is_tensor(nodes):  # torch leaves open which of several writes to one place stays
            nodes, order = nodes.sort(stable=True)
            weights = weights[order[library_of(nodes).searchsorted(nodes, nodes, right=True) - 1]]
        self._nodes[nodes] = weights
        lefts, rights = self._nodes[::2], self._nodes[1::2]  # the children of each node
        for _ in range(self._depth):
            nodes = nodes >> 1
            self._nodes[nodes] = lefts[nodes] + rights[nodes]

    def find(self, shares: Array) -> Array:
        """The leaves at these shares, from 0 to 1, of the running total. None has weight 0."""
        xp, lefts, rights = library_of(shares), self._nodes[::2], self._nodes[1::2]
        nodes, rest = xp.ones_like(shares, dtype=xp.int64), shares * self._nodes[1]
        for _ in range(self._depth):
            left = lefts[nodes]
            goes_right = (rest >= left) & (rights[nodes] > 0)  # rounding may overshoot
            rest, nodes = rest - left * goes_right, 2 * nodes + goes_right
        return nodes - (1 << self._depth)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_nodes": on_host(self._nodes)}
