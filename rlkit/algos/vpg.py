"""Vanilla policy gradient, or REINFORCE with a baseline (Williams, 1992).

maximise  E[ log pi(a | s) * A(s, a) ]
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlkit import logger
from rlkit.algos.batch_polopt import BatchPolopt
from rlkit.algos.gradient_descent import GradientDescent, check_descent_settings
from rlkit.algos.losses.term import LossTerm
from rlkit.algos.networks import require_policy_gradient
from rlkit.networks.divergence import kl_from_now
from rlkit.networks.modules import evaluation_mode, networks_of
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.optimizers.adam import Adam
from rlkit.tracing.marks import traceable
from rlkit.types import Baseline, Policy, SamplesData, Schedule


class VPG(BatchPolopt):
    """One Adam step on the whole batch in each iteration.

    learning_rate: the optimizer's step size, or a schedule: its start and its end.
    max_grad_norm: scale a longer gradient down to this norm.
    action_std: set the fixed standard deviation of Gaussian actions to this, or by a schedule.
    extra_losses: LossTerm objects, added to every step's loss.
    """

    policy: StochasticPolicy

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        baseline: Baseline,
        *,
        learning_rate: Schedule = 1e-3,
        max_grad_norm: float | None = None,
        action_std: Schedule | None = None,
        extra_losses: Sequence[LossTerm] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(env, policy, baseline, **kwargs)
        require_policy_gradient(policy, type(self))
        self.optimizer = Adam(self.policy.parameters(), fused=True)
        self.learning_rate, self.max_grad_norm, self.action_std, self.extra_losses = (
            check_descent_settings(policy, learning_rate, max_grad_norm, action_std, extra_losses)
        )
        self._descent = GradientDescent(self.optimizer, self.learning_rate)

    @traceable
    def loss(self, samples_data: SamplesData) -> Tensor:
        """-mean(log probability * advantage)"""
        log_prob = self.policy.distribution(samples_data).log_prob(samples_data["actions"])
        return -(log_prob * samples_data["advantages"]).mean()

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        kl = kl_from_now(self.policy, samples_data)
        # Tracing pays only from an iteration's second step on, and there is just this one.
        loss_before = self._descent.take_untraced(self, samples_data, for_terms=samples_data)
        with torch.no_grad(), evaluation_mode(*networks_of(self)):
            logger.record_tabular("LossBefore", loss_before)
            logger.record_tabular("LossAfter", self.loss(samples_data))
            logger.record_tabular("MeanKL", (divergences := kl()).mean())
            logger.record_tabular("MaxKL", divergences.max())

    def _policies_that_learn_as_they_act(self) -> list[Policy]:
        return []  # the loss has no probability ratio
