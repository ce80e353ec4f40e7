"""MAML with the vanilla policy gradient as its outer step. With pi' the policy adapted to a task:

maximise  the mean over tasks of E[ log pi'(a | s) * A(s, a) ]
"""

import torch
from torch import Tensor

from rlkit import logger
from rlkit.algos.first_order import FirstOrderPolopt
from rlkit.algos.maml.base import BatchMAMLPolopt, paths_of
from rlkit.data.samples_data import make_samples_data
from rlkit.types import SamplesData


class MAMLVPG(FirstOrderPolopt, BatchMAMLPolopt):
    """One Adam step on the meta-loss in each iteration.

    Extra losses apply to the policy before it adapts, on the steps that it drew for all tasks.
    """

    n_epochs = 1

    def loss(self, samples_data: SamplesData) -> Tensor:
        """The mean over tasks of -mean(log probability * advantage), under the adapted weights."""
        return self.meta_mean(
            samples_data, lambda dist, batch: -dist.log_prob(batch["actions"]) * batch["advantages"]
        )

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        unadapted: SamplesData = {}
        scale, of_all_tasks = 1.0, self.learners.batch_mean
        if self.extra_losses:
            unadapted = make_samples_data(paths_of(samples_data["steps"][0]), self.device)
            # A term is a mean over steps, whereas learners are weighted by their tasks.
            steps_per_task = len(unadapted["observations"]) / len(samples_data["steps"][0])
            scale = steps_per_task / of_all_tasks(steps_per_task)
        for epoch in range(self.n_epochs):
            loss = self._take_untraced_step(samples_data, unadapted, scale)
            if epoch == 0:
                logger.record_tabular("LossBefore", of_all_tasks(loss))
        with torch.no_grad():
            logger.record_tabular("LossAfter", of_all_tasks(self.loss(samples_data)))
            logger.record_tabular("MeanKL", of_all_tasks(self._adapted_kl(samples_data)))
