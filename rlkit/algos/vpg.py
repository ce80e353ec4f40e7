"""Vanilla policy gradient, or REINFORCE with a baseline (Williams, 1992).

maximise  E[ log pi(a | s) * A(s, a) ]
"""

import torch
from torch import Tensor

from rlkit import logger
from rlkit.algos.first_order import FirstOrderPolopt
from rlkit.networks.divergence import kl_from_now
from rlkit.networks.modules import evaluation_mode, networks_of
from rlkit.tracing.units import traceable
from rlkit.types import SamplesData


class VPG(FirstOrderPolopt):
    """One Adam step on the whole batch in each iteration."""

    _has_probability_ratio = False

    @traceable
    def loss(self, samples_data: SamplesData) -> Tensor:
        """-mean(log probability * advantage)"""
        log_prob = self.policy.distribution(samples_data).log_prob(samples_data["actions"])
        return -(log_prob * samples_data["advantages"]).mean()

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        kl = kl_from_now(self.policy, samples_data)
        # Tracing pays only from an iteration's second step on, and there is just this one.
        loss_before = self._take_untraced_step(samples_data, for_terms=samples_data)
        with torch.no_grad(), evaluation_mode(*networks_of(self)):
            logger.record_tabular("LossBefore", loss_before)
            logger.record_tabular("LossAfter", self.loss(samples_data))
            logger.record_tabular("MeanKL", (divergences := kl()).mean())
            logger.record_tabular("MaxKL", self.learners.max(divergences.max()))
