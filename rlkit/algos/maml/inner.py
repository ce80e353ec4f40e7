"""The inner loop: adapting a policy to each of several tasks."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.algos.maml.groups import TaskGroup, Weights, gradient_step, make_groups, task_mean
from rlkit.baselines.advantages import compute_advantages, discounted_sums
from rlkit.policies.divergence import kl_between
from rlkit.policies.networks import evaluation_mode
from rlkit.policies.stochastic import StochasticPolicy
from rlkit.run.keys import Keys
from rlkit.training.samples_data import build_samples_data
from rlkit.types import Path, SamplesData

INNER_LOSSES = ("ratio", "log_likelihood")
PAPER_ESTIMATES = {
    "discount": 0.99,
    "gae_lambda": 1.0,
    "center_adv": True,
    "bootstrap_truncated": False,
}


def default_n_envs(n_tasks: int, paths_per_task: int) -> int:
    """The most envs, up to 10 for each task, that all get the same number of episodes."""
    return n_tasks * max(n for n in range(1, 11) if paths_per_task % n == 0)


def task_samples(
    paths: list[Path],
    rewards: list[np.ndarray],
    baseline: Any,
    *,
    discount: float,
    gae_lambda: float = 1.0,
    bootstrap_truncated: bool = False,
    **joining: Any,
) -> SamplesData:
    """One task's samples_data. A fresh copy of the baseline is fitted first, on discounted sums."""
    for path, own in zip(paths, rewards, strict=True):
        path["returns"] = discounted_sums(own.ravel(), discount)
    baseline = copy.deepcopy(baseline)
    baseline.fit(paths)
    estimates = compute_advantages(
        paths, baseline, discount, gae_lambda, rewards, bootstrap_truncated
    )
    for path, advantages, returns in zip(paths, *estimates, strict=True):
        path.update(advantages=advantages, returns=returns)
    return build_samples_data(paths, rewards, **joining)


@dataclass
class InnerLoop:
    _keys = Keys(
        saved={"policy": "policy", "loss_kind": "loss_kind", "first_order": "first_order"},
        transient=("_can_batch",),
    )
    policy: StochasticPolicy
    loss_kind: str = "ratio"
    first_order: bool = False

    def start(self, n_tasks: int) -> list[Weights]:
        return [
            {name: w.detach().clone() for name, w in self.policy._trainable().items()}
        ] * n_tasks

    def loss(self, weights: Weights, batch: SamplesData) -> Tensor:
        """Both kinds have one gradient at the weights that drew the batch, but not one Hessian."""
        log_prob = self.policy.distribution(batch, weights).log_prob(batch["actions"])
        score = (log_prob - batch["old_log_prob"]).exp() if self.loss_kind == "ratio" else log_prob
        return -task_mean(score * batch["advantages"], batch)

    def step(self, weights: Weights, batch: SamplesData, rate: float) -> Weights:
        return gradient_step(lambda w: self.loss(w, batch), weights, rate, self.first_order)

    def trajectory(self, batches: Sequence[SamplesData], rate: float) -> list[Weights]:
        """One task's weights before each step and after all, as functions of the policy's own."""
        weights: list[Weights] = [dict(self.policy._trainable())]
        for batch in batches:
            weights.append(self.step(weights[-1], batch, rate))
        return weights

    @torch.no_grad()
    def advance(
        self, weights: list[Weights], batches: list[SamplesData], rate: float
    ) -> list[Weights]:
        """Each task's weights after one step on its own batch."""
        with evaluation_mode(self.policy):
            return [
                adapted
                for group in self.groups([batches], [weights])
                for adapted in group.split(
                    group.map(lambda w, b: self.step(w, b, rate), *group.weights, *group.batches)
                )
            ]

    def groups(
        self, batches: Sequence[Sequence[SamplesData]], weights: Sequence[Sequence[Weights]]
    ) -> list[TaskGroup]:
        if self._can_batch is None:
            self._can_batch = _runs_under_vmap(self._probe, batches[0][0], weights[0][0])
        return make_groups(batches, weights, self._can_batch)

    def _probe(self, weights: Weights, batch: SamplesData) -> Tensor:
        dist = self.policy.distribution(batch, weights)
        return self.loss(weights, batch) + kl_between(dist, dist, batch["actions"]).sum()

    _can_batch: bool | None = None


def _runs_under_vmap(loss: Callable[..., Tensor], batch: SamplesData, weights: Weights) -> bool:
    """A policy may branch on values, as parts of torch do. It then goes task by task."""
    group = TaskGroup([[batch] * 2], [[weights] * 2])
    try:
        group.map(torch.func.grad(loss), *group.weights, *group.batches)
    except RuntimeError:
        return False
    return True
