"""Mirror symmetry (Yu, Turk and Liu, 2018)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlkit.algos.losses.term import LossTerm
from rlkit.checks import InputError
from rlkit.networks.distributions import central_action
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.tracing.units import traceable
from rlkit.types import Array, SamplesData, Schedule, Unchanging


class _Mirror(Unchanging):
    """x -> signs * x[indices]"""

    def __init__(self, what: str, indices: Sequence[int], signs: Sequence[float] | None) -> None:
        self.indices, n = np.array(indices), len(indices)
        self.signs = np.ones(n) if signs is None else np.array(signs, float)
        if self.indices.dtype.kind not in "iu" or sorted(indices) != list(range(n)):
            raise InputError(f"{what}_indices must hold each of 0 to {n - 1} once")
        if self.signs.shape != (n,) or (abs(self.signs) != 1).any():
            raise InputError(f"{what}_signs must be {n} numbers, each 1 or -1")
        if (self.indices[self.indices] != np.arange(n)).any() or (
            self.signs[self.indices] != self.signs
        ).any():
            raise InputError(
                f"mirroring twice by {what}_indices and {what}_signs must change nothing"
            )

    def __call__(self, x: Array) -> Tensor:
        x = torch.as_tensor(x)
        signs = torch.tensor(self.signs.tolist(), dtype=torch.float32, device=x.device)
        return x[:, self.indices.tolist()] * signs


class MirrorLoss(LossTerm):
    """mean |action(mirrored observation) - mirrored action(observation)|^2

    The action is the policy's mean, or its probabilities in discrete columns. The mirror image of a
    flat vector x is `signs * x[indices]`. Raw observations are mirrored, before any normalisation.
    """

    def __init__(
        self,
        obs_indices: Sequence[int],
        action_indices: Sequence[int],
        obs_signs: Sequence[float] | None = None,
        action_signs: Sequence[float] | None = None,
        weight: Schedule = 1.0,
        name: str = "Mirror",
    ) -> None:
        super().__init__(name, self.asymmetry, weight)
        self._obs = _Mirror("obs", obs_indices, obs_signs)
        self._action = _Mirror("action", action_indices, action_signs)

    def check_policy(self, policy: StochasticPolicy) -> None:
        for what, mirror, space in (
            ("obs", self._obs, policy.observation_space),
            ("action", self._action, policy.action_space),
        ):
            if len(mirror.indices) != space.flat_dim:
                raise InputError(
                    f"{what}_indices has {len(mirror.indices)} entries, but needs {space.flat_dim}"
                )

    @traceable
    def asymmetry(self, policy: StochasticPolicy, batch: SamplesData) -> Tensor:
        """The loss on a batch or a path."""
        # A stored recurrent state has no mirror image, so both passes start their sequences blank.
        kept = ("observations", "actions", "timesteps", "path_index")
        original = {key: batch[key] for key in kept if key in batch}
        mirrored = original | {"observations": self._obs(batch["observations"])}
        if "actions" in batch:
            mirrored["actions"] = self._action(batch["actions"])
        action, action_when_mirrored = (
            central_action(policy.distribution(steps)) for steps in (original, mirrored)
        )
        return (action_when_mirrored - self._action(action)).square().sum(1).mean()
