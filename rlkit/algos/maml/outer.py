"""The outer steps: TRPO as in the MAML paper, a plain gradient, and ProMP's PPO."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from rlkit import logger
from rlkit.algos.first_order import FirstOrder
from rlkit.algos.losses.term import add_terms
from rlkit.algos.maml.base import BatchMAMLPolopt
from rlkit.algos.maml.groups import TaskGroup, Weights, task_mean
from rlkit.algos.ppo import clipped_gain
from rlkit.algos.trust_region import TrustRegion
from rlkit.checks import check_float, check_int, check_positive
from rlkit.optimizers.conjugate_gradient import (
    Product,
    flat_gradient,
    hessian_product,
)
from rlkit.optimizers.minibatches import minibatches
from rlkit.policies.divergence import kl_between
from rlkit.policies.networks import evaluation_mode
from rlkit.training.samples_data import concatenate_paths
from rlkit.types import SamplesData


def _ratio(dist: Distribution, batch: SamplesData) -> Tensor:
    return (dist.log_prob(batch["actions"]) - batch["old_log_prob"]).exp()


def _task_kl(policy: Any, weights: Weights, batch: SamplesData, old_weights: Weights) -> Tensor:
    old, new = policy.distribution(batch, old_weights), policy.distribution(batch, weights)
    return task_mean(kl_between(old, new, batch["actions"]), batch)


def _adapted_kl(algo: BatchMAMLPolopt, samples_data: SamplesData) -> Tensor:
    return algo._over_tasks(
        samples_data, lambda w, b, old: _task_kl(algo.policy, w[-1], b[-1], old[-1])
    )


class MAMLTRPO(TrustRegion, BatchMAMLPolopt):
    """Minimises `loss` subject to a bound on the mean KL divergence of the adapted policies."""

    def loss(self, samples_data: SamplesData) -> Tensor:
        """The mean over tasks of -mean(ratio * advantage), under the adapted weights."""
        return self.meta_mean(samples_data, lambda dist, b: -_ratio(dist, b) * b["advantages"])

    def fisher_product(self, samples_data: SamplesData) -> Product:
        """v -> F v, for the Hessian F of the adapted policies' mean KL divergence."""
        groups = self._groups(samples_data)
        if (factor := self.optimizer.subsample_factor) < 1:
            steps = [
                [next(minibatches(b, math.ceil(factor * len(b["actions"])))) for b in step]
                for step in samples_data["steps"]
            ]
            groups = self._inner.groups(steps, samples_data["params"])
        with evaluation_mode(self.policy):
            products = [self._group_product(group) for group in groups]
        return lambda v: torch.stack([p(v) for p in products]).sum(0) / len(samples_data["tasks"])

    def _group_product(self, group: TaskGroup) -> Product:
        # The KL has no gradient where it is 0, so its Hessian is J' F J: J is the Jacobian of the
        # inner steps, and F the adapted policy's Fisher matrix. That spares third derivatives.
        params = list(self.policy._trainable().values())
        adapted = group.map(
            lambda b: self._inner.trajectory(b[:-1], self.inner_lr)[-1], group.batches
        )
        flat = torch.cat([weight.ravel() for weight in adapted.values()])
        u = torch.zeros_like(flat, requires_grad=True)
        transposed = flat_gradient(flat @ u, params, create_graph=True)  # J' u

        old = group.weights[-1]
        free = {name: weight.clone().requires_grad_() for name, weight in old.items()}
        kls = group.map(lambda *a: _task_kl(self.policy, *a), free, group.batches[-1], old)
        fisher = hessian_product([kls.sum], list(free.values()))

        def product(vector: Tensor) -> Tensor:
            moved = flat_gradient(transposed @ vector, [u], retain_graph=True)  # J v
            return flat_gradient(flat @ fisher(moved), params, retain_graph=True)

        return product

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        self._take_step(
            lambda: self.loss(samples_data),
            lambda: _adapted_kl(self, samples_data),
            lambda: self.fisher_product(samples_data),
        )


class MAMLVPG(FirstOrder, BatchMAMLPolopt):
    """One Adam step on the meta-loss in each iteration.

    Extra losses apply to the policy before it adapts, on the steps that it drew for all tasks.
    """

    n_epochs = 1

    def loss(self, samples_data: SamplesData) -> Tensor:
        """The mean over tasks of -mean(log probability * advantage), under the adapted weights."""
        return self.meta_mean(
            samples_data, lambda d, b: -d.log_prob(b["actions"]) * b["advantages"]
        )

    def _objective(self, batch: Any, **numbers: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """It is not traceable: the tasks' batches have other shapes in every iteration."""
        samples_data, unadapted = batch
        loss = self.loss(samples_data)
        return add_terms(self, loss, unadapted, numbers), {"loss": loss}

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        paths = [path for batch in samples_data["steps"][0] for path in batch["paths"]]
        unadapted = concatenate_paths(paths, self.device) if self.extra_losses else {}
        for epoch in range(self.n_epochs):
            loss = self._descend((samples_data, unadapted))
            if epoch == 0:
                logger.record_tabular("LossBefore", loss)
        with torch.no_grad():
            logger.record_tabular("LossAfter", self.loss(samples_data))
            logger.record_tabular("MeanKL", _adapted_kl(self, samples_data))


class MAMLPPO(MAMLVPG):
    """ProMP's outer step (Rothfuss et al., 2019): Adam on the clipped objective, with a penalty.

    n_epochs: Adam steps on the whole batch in an iteration.
    clip_range: how far from 1 the probability ratio is rewarded for moving.
    kl_coeff: the weight of the KL divergence of the policies before each inner step.
    """

    def __init__(
        self,
        env: Any,
        policy: Any,
        baseline: Any,
        *,
        n_epochs: int = 5,
        clip_range: float = 0.3,
        kl_coeff: float = 5e-4,
        **kwargs: Any,
    ) -> None:
        self.n_epochs = check_int("n_epochs", n_epochs)
        self.clip_range = check_positive("clip_range", clip_range)
        self.kl_coeff = check_float("kl_coeff", kl_coeff, least=0)
        super().__init__(env, policy, baseline, **kwargs)

    def loss(self, samples_data: SamplesData) -> Tensor:
        def of_task(
            weights: list[Weights], batches: list[SamplesData], old: list[Weights]
        ) -> Tensor:
            last = batches[-1]
            ratio = _ratio(self.policy.distribution(last, weights[-1]), last)
            gain = clipped_gain(ratio, last["advantages"], self.clip_range)
            kls = [
                _task_kl(self.policy, *step)
                for step in zip(weights[:-1], batches, old, strict=False)
            ]
            return -task_mean(gain, last) + self.kl_coeff * sum(kls) / max(len(kls), 1)

        return self._over_tasks(samples_data, of_task)
