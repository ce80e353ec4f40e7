"""MAML with the vanilla policy gradient as its outer step. With pi' the policy adapted to a task:

maximise  the mean over tasks of E[ log pi'(a | s) * A(s, a) ]
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlkit import logger
from rlkit.algos.gradient_descent import GradientDescent, check_descent_settings
from rlkit.algos.losses.term import LossTerm
from rlkit.algos.maml.base import BatchMAMLPolopt
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.optimizers.adam import Adam
from rlkit.training.samples_data import concatenate_paths
from rlkit.types import Baseline, SamplesData, Schedule


class MAMLVPG(BatchMAMLPolopt):
    """One Adam step on the meta-loss in each iteration.

    Extra losses apply to the policy before it adapts, on the steps that it drew for all tasks.

    learning_rate: the optimizer's step size, or a schedule: its start and its end.
    max_grad_norm: scale a longer gradient down to this norm.
    action_std: set the fixed standard deviation of Gaussian actions to this, or by a schedule.
    extra_losses: LossTerm objects, added to every step's loss.
    """

    n_epochs = 1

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
        self.optimizer = Adam(self.policy.parameters(), fused=True)
        self.learning_rate, self.max_grad_norm, self.action_std, self.extra_losses = (
            check_descent_settings(policy, learning_rate, max_grad_norm, action_std, extra_losses)
        )
        self._descent = GradientDescent(self.optimizer, self.learning_rate)

    def loss(self, samples_data: SamplesData) -> Tensor:
        """The mean over tasks of -mean(log probability * advantage), under the adapted weights."""
        return self.meta_mean(
            samples_data, lambda dist, batch: -dist.log_prob(batch["actions"]) * batch["advantages"]
        )

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        paths = [path for batch in samples_data["steps"][0] for path in batch["paths"]]
        unadapted = concatenate_paths(paths, self.device) if self.extra_losses else {}
        for epoch in range(self.n_epochs):
            loss = self._descent.take_untraced(self, samples_data, for_terms=unadapted)
            if epoch == 0:
                logger.record_tabular("LossBefore", loss)
        with torch.no_grad():
            logger.record_tabular("LossAfter", self.loss(samples_data))
            logger.record_tabular("MeanKL", self._adapted_kl(samples_data))
