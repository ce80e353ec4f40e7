"""MAML with TRPO as its outer step, as in the paper. With pi' the policy adapted to a task:

maximise    the mean over tasks of E[ pi'(a | s) / pi'_old(a | s) * A(s, a) ]
subject to  the mean over tasks of E[ KL(pi'_old, pi') ] <= delta
"""

import math
from functools import partial
from typing import Any

from torch import Tensor

from rlkit.algos.maml.base import BatchMAMLPolopt
from rlkit.data.minibatches import minibatches
from rlkit.networks.divergence import probability_ratio
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.optimizers.conjugate_gradient import (
    ConjugateGradientOptimizer,
    Product,
)
from rlkit.optimizers.trust_region import check_optimizer, trust_region_step
from rlkit.training.schedules import check_schedule, value_at
from rlkit.types import Baseline, SamplesData, Schedule


class MAMLTRPO(BatchMAMLPolopt):
    """Minimises `loss` subject to a bound on the mean KL divergence of the adapted policies.

    step_size: the bound on the mean KL divergence of an update, or a schedule.
    optimizer: a ConjugateGradientOptimizer to use.
    optimizer_args: or else the arguments of one.
    """

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        baseline: Baseline,
        *,
        step_size: Schedule = 0.01,
        optimizer: ConjugateGradientOptimizer | None = None,
        optimizer_args: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.step_size = check_schedule("step_size", step_size, 1e-12)
        self.optimizer = check_optimizer(optimizer, optimizer_args)
        super().__init__(env, policy, baseline, **kwargs)

    def loss(self, samples_data: SamplesData) -> Tensor:
        """The mean over tasks of -mean(ratio * advantage), under the adapted weights."""
        return self.meta_mean(
            samples_data, lambda dist, batch: -probability_ratio(dist, batch) * batch["advantages"]
        )

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        trust_region_step(
            self.optimizer,
            self.policy,
            loss=partial(self.loss, samples_data),
            kl=partial(self._adapted_kl, samples_data),
            fisher=partial(self.fisher_product, samples_data),
            max_kl=value_at(self.step_size, self.progress),
        )

    def fisher_product(self, samples_data: SamplesData) -> Product:
        """v -> F v, for the Hessian F of the adapted policies' mean KL divergence."""
        groups = self._task_groups(samples_data)
        if (factor := self.optimizer.subsample_factor) < 1:
            with self.learners.alone():
                steps = [
                    [next(minibatches(b, math.ceil(factor * len(b["actions"])))) for b in step]
                    for step in samples_data["steps"]
                ]
            groups = self._inner_loop().groups(steps, samples_data["params"])
        return self._inner_loop().fisher_product(groups, self.inner_lr)
