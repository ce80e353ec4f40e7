"""Checking the action masks that an actor is shown."""

import numpy as np

from rlkit.arrays import on_host
from rlkit.envs.spaces import Part
from rlkit.envs.wrappers.masks import MASK, check_mask
from rlkit.types import Actor, Array, Infos


class MaskedActor(Actor):
    """An actor for actions of these `parts`. `mask` says where observations hold an action mask."""

    def __init__(self, parts: list[Part], mask: slice | None) -> None:
        self.parts, self.mask, self.noise_dim = parts, mask, parts[-1].columns.stop

    def check_mask(self, obs: Array) -> Infos:
        """Check an array's masks now. A tensor's are returned as infos, for `finish` to check."""
        if self.mask is None:
            return {}
        if not isinstance(obs, np.ndarray):
            return {MASK: obs[:, self.mask]}
        check_mask(obs[:, self.mask], self.parts)
        return {}

    def finish(self, infos: Infos) -> Infos:
        if MASK in infos:
            check_mask(on_host(infos[MASK]), self.parts)
        return {}
