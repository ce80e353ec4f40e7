"""Vanilla policy gradient (Williams, 1992)."""

from typing import Any

import torch
from torch import Tensor

from rlkit import logger
from rlkit._checks import check_positive
from rlkit.algos.batch_polopt import BatchPolopt
from rlkit.algos.divergence import kl_from_now, require_stochastic
from rlkit.algos.samples import SamplesData


class VPG(BatchPolopt):
    """One Adam step on the whole batch in each iteration.

    learning_rate: Adam's step size.
    """

    def __init__(
        self, env: Any, policy: Any, baseline: Any, *, learning_rate: float = 1e-3, **kwargs: Any
    ) -> None:
        self.learning_rate = check_positive("learning_rate", learning_rate)
        super().__init__(env, policy, baseline, **kwargs)
        require_stochastic(self)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), self.learning_rate)

    def loss(self, samples_data: SamplesData) -> Tensor:
        """-mean(log probability * advantage)"""
        log_prob = self.policy.distribution(samples_data).log_prob(samples_data["actions"])
        return -(log_prob * samples_data["advantages"]).mean()

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        kl = kl_from_now(self.policy, samples_data)
        loss = self.loss(samples_data)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        with torch.no_grad():
            logger.record_tabular("LossBefore", loss)
            logger.record_tabular("LossAfter", self.loss(samples_data))
            logger.record_tabular("MeanKL", (moved := kl()).mean())
            logger.record_tabular("MaxKL", moved.max())
