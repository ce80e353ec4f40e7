"""ProMP's outer step (Rothfuss et al., 2019). With r the adapted policy's probability ratio:

    maximise  the mean over tasks of E[ min(r A, clip(r, 1 - epsilon, 1 + epsilon) A) ] - eta KL

KL is the divergence of the policies before each inner step from those that drew their batches.
"""

from typing import Any

from torch import Tensor

from rlkit.algos.maml.groups import task_mean
from rlkit.algos.maml.vpg import MAMLVPG
from rlkit.algos.ppo import clipped_objective
from rlkit.checks import check_float, check_int, check_positive
from rlkit.networks.divergence import probability_ratio
from rlkit.networks.modules import Weights
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.types import Baseline, SamplesData


class MAMLPPO(MAMLVPG):
    """Adam on the clipped objective, with a penalty on the KL divergence before adaptation.

    n_epochs: Adam steps on the whole batch in an iteration.
    clip_range: how far from 1 the probability ratio is rewarded for moving.
    kl_coeff: the weight of the KL divergence of the policies before each inner step.
    """

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        baseline: Baseline,
        *,
        n_epochs: int = 5,
        clip_range: float = 0.3,
        kl_coeff: float = 5e-4,
        **kwargs: Any,
    ) -> None:
        self.n_epochs = check_int("n_epochs", n_epochs)
        self.clip_range = check_positive("clip_range", clip_range)
        self.kl_coeff = check_float("kl_coeff", kl_coeff, at_least=0)
        super().__init__(env, policy, baseline, **kwargs)

    def loss(self, samples_data: SamplesData) -> Tensor:
        """The mean over tasks of -mean(clipped objective) + kl_coeff * KL divergence."""

        def of_task(
            weights: list[Weights], batches: list[SamplesData], old_weights: list[Weights]
        ) -> Tensor:
            last = batches[-1]
            ratio = probability_ratio(self.policy.distribution(last, weights[-1]), last)
            objective = clipped_objective(ratio, last["advantages"], self.clip_range)
            kls = list(map(self._inner_loop().kl, weights[:-1], batches, old_weights))
            return -task_mean(objective, last) + self.kl_coeff * sum(kls) / max(len(kls), 1)

        return self._over_tasks(samples_data, of_task)
