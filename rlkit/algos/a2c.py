"""Synchronous advantage actor-critic (Mnih et al., 2016).

maximise  E[ log pi(a | s) A(s, a) - c_v (V(s) - R)^2 + c_e H(pi) ]
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rlkit import logger
from rlkit.algos.actor_critic import ActorCritic
from rlkit.checks import check_int
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.run.compilers import UPDATES_WORTH_COMPILING
from rlkit.tracing.units import traceable
from rlkit.types import Baseline, SamplesData, Schedule

RMSPROP = {"alpha": 0.99, "eps": 1e-5}


class A2C(ActorCritic):
    """One RMSprop step on each of many small batches.

    batch_size: env steps for one update.
    updates_per_itr: updates in an iteration, that is, for one row and one snapshot.
    """

    _has_probability_ratio = False

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        baseline: Baseline,
        *,
        updates_per_itr: int = 50,
        batch_size: int = 80,
        n_envs: int | None = 16,
        whole_paths: bool = False,
        center_adv: bool = False,
        learning_rate: Schedule = 7e-4,
        max_grad_norm: float | None = 0.5,
        **kwargs: Any,
    ) -> None:
        self.updates_per_itr = check_int("updates_per_itr", updates_per_itr)
        kwargs.update(batch_size=batch_size, n_envs=n_envs, whole_paths=whole_paths)
        kwargs.update(
            center_adv=center_adv, learning_rate=learning_rate, max_grad_norm=max_grad_norm
        )
        super().__init__(env, policy, baseline, **kwargs)

    def _is_long_run(self) -> bool:
        steps = self._planned_steps(self.batch_size * self.updates_per_itr)
        return steps / self.batch_size >= UPDATES_WORTH_COMPILING

    def _make_optimizer(self, weights: list[nn.Parameter]) -> Optimizer:
        return torch.optim.RMSprop(
            weights, alpha=RMSPROP["alpha"], eps=RMSPROP["eps"], foreach=True
        )

    @traceable
    def loss(self, samples_data: SamplesData) -> Tensor:
        """policy loss + value_coeff * value loss - entropy_coeff * entropy"""
        dist, values = self._distribution_and_values(samples_data)
        policy_loss = -(dist.log_prob(samples_data["actions"]) * samples_data["advantages"]).mean()
        logger.record_mean("PolicyLoss", policy_loss)
        return policy_loss + self._value_and_entropy_terms(dist, values, samples_data)

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        with self._stepping() as step:
            step.take(self._with_entropy_coeff(samples_data), **self._extra_loss_weights())
