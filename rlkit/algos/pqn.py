"""Parallelised Q-learning (Gallici et al., 2025): no replay and no target network.

    R[t] = r[t] + discount * (lambda * R[t + 1] + (1 - lambda) * max_a Q(s[t + 1], a))
    minimise  E[ (Q(s[t], a[t]) - R[t])^2 ]

At a path's last step R[t + 1] is max_a Q too, and after a termination both are 0. These are the
returns of generalised advantage estimation for V(s) = max_a Q(s, a), so `BatchPolopt` computes
them, with that V as its baseline. Many envs and layer normalisation keep the learning stable.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from rlkit import logger
from rlkit.algos.batch_polopt import BatchPolopt
from rlkit.baselines.greedy import GreedyValues
from rlkit.checks import InputError, check_bool, check_int, check_optional_positive
from rlkit.networks.policies.q_policy import QPolicy
from rlkit.optimizers.adam import Adam
from rlkit.optimizers.gradient_step import GradientStep
from rlkit.tracing.units import traceable
from rlkit.training.schedules import check_schedule, follow_learning_rate, value_at
from rlkit.training.signature import refuse_arguments
from rlkit.types import Array, Path, SamplesData, Schedule


class PQN(BatchPolopt):
    """Fits Q to the lambda-returns of each new batch. Make the policy with `layer_norm=True`.

    learning_rate: Adam's step size, or a schedule: its start and its end.
    epsilon: the chance of a random action, or a schedule: start, end and share of the run.
    gae_lambda: the lambda of the returns: 0 is one-step Q-learning, and 1 sums a whole path.
    n_epochs: epochs on each batch.
    minibatch_size: steps in a minibatch.
    max_grad_norm: scale a longer gradient down to this norm.
    clip_rewards: learn from the sign of each reward. Logged returns stay the env's own.
    """

    policy: QPolicy
    refused_arguments: ClassVar = dict.fromkeys(
        ("baseline", "baseline_prefits", "center_adv", "positive_adv"),
        "PQN has no advantages and no baseline",
    )

    def __init__(
        self,
        env: Any,
        policy: QPolicy,
        *,
        learning_rate: Schedule = 2.5e-4,
        epsilon: Schedule = (1.0, 0.01, 0.2),
        gae_lambda: float = 0.65,
        n_epochs: int = 4,
        minibatch_size: int = 128,
        max_grad_norm: float | None = 10.0,
        clip_rewards: bool = False,
        batch_size: int = 1024,
        whole_paths: bool = False,
        **kwargs: Any,
    ) -> None:
        refuse_arguments(self.refused_arguments, kwargs)
        self.learning_rate = check_schedule("learning_rate", learning_rate)
        self.epsilon = check_schedule("epsilon", epsilon, at_most=1)
        self.n_epochs = check_int("n_epochs", n_epochs)
        self.minibatch_size = check_int("minibatch_size", minibatch_size)
        self.max_grad_norm = check_optional_positive("max_grad_norm", max_grad_norm)
        self.clip_rewards = check_bool("clip_rewards", clip_rewards)
        if not isinstance(policy, QPolicy):
            kind = type(policy).__name__
            raise InputError(f"PQN needs a QPolicy, such as MLPQPolicy, not a {kind}")
        kwargs.update(gae_lambda=gae_lambda, batch_size=batch_size, whole_paths=whole_paths)
        super().__init__(env, policy, GreedyValues(policy), **kwargs)
        self._rate = value_at(self.learning_rate, 0)
        self.optimizer = Adam(policy.parameters(), self._rate, fused=True)
        self.gradient_step = GradientStep(self.loss, self.optimizer)

    def obtain_samples(self, itr: int) -> list[Path]:
        self.policy.epsilon = epsilon = value_at(self.epsilon, self.progress)
        logger.record_tabular("Epsilon", epsilon)
        return super().obtain_samples(itr)

    def process_samples(self, itr: int, paths: list[Path]) -> SamplesData:
        if isinstance(self.baseline, GreedyValues):
            self.baseline.policy = self.policy  # a launcher may have replaced it
        return super().process_samples(itr, paths)

    def transform_rewards(self, rewards: Array) -> Array:
        return 1.0 * (rewards > 0) - 1.0 * (rewards < 0) if self.clip_rewards else rewards

    @traceable
    def loss(self, samples_data: SamplesData) -> Tensor:
        all_q = self.policy.q_values_of_steps(samples_data)
        q = all_q.gather(1, samples_data["actions"].argmax(1, keepdim=True))[:, 0]
        logger.record_tabular("AverageQ", q.mean())
        return torch.square(q - samples_data["returns"]).mean()

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        step, rate = self.gradient_step, value_at(self.learning_rate, self.progress)
        self._rate = follow_learning_rate(self.optimizer, self._rate, rate)
        step.optimizer, step.max_grad_norm = self.optimizer, self.max_grad_norm
        for _ in range(self.n_epochs):
            step.take_epoch(samples_data, self.minibatch_size)

    def get_itr_snapshot(self, itr: int, samples_data: SamplesData) -> dict[str, Any]:
        snapshot = super().get_itr_snapshot(itr, samples_data)
        del snapshot["baseline"]  # it is only a view of the policy
        return snapshot
