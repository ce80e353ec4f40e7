"""Vanilla policy gradient (Williams, 1992)."""

import torch
from torch import Tensor

from rlkit import logger
from rlkit.algos.first_order import FirstOrder
from rlkit.policies.divergence import kl_from_now
from rlkit.tracing.marks import traceable
from rlkit.types import SamplesData


class VPG(FirstOrder):
    """One Adam step on the whole batch in each iteration."""

    def _objective(self, batch: SamplesData, **numbers: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Not marked `traceable`, as an iteration's only step would never be replayed."""
        return super()._objective(batch, **numbers)

    @traceable
    def loss(self, samples_data: SamplesData) -> Tensor:
        """-mean(log probability * advantage)"""
        log_prob = self.policy.distribution(samples_data).log_prob(samples_data["actions"])
        return -(log_prob * samples_data["advantages"]).mean()

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        kl = kl_from_now(self.policy, samples_data)
        loss = self._descend(samples_data)
        with torch.no_grad():
            logger.record_tabular("LossBefore", loss)
            logger.record_tabular("LossAfter", self.loss(samples_data))
            logger.record_tabular("MeanKL", (moved := kl()).mean())
            logger.record_tabular("MaxKL", moved.max())
