"""What PPO and A2C share: a critic that learns in the policy's steps, and an entropy bonus."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import mse_loss

from rlkit.algos.batch_polopt import BatchPolopt
from rlkit.algos.gradient_descent import GradientDescent, check_descent_settings
from rlkit.algos.losses.term import LossTerm
from rlkit.algos.networks import require_policy_gradient, weights_to_train
from rlkit.baselines.critic import is_critic, value_targets
from rlkit.checks import check_float
from rlkit.logger.table import record_mean
from rlkit.networks.distributions import differentiable_entropy
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.optimizers.adam import Adam
from rlkit.training.schedules import check_schedule, is_constant, value_at
from rlkit.types import Baseline, SamplesData, Schedule


class ActorCritic(BatchPolopt):
    """Trains a neural baseline in the policy's steps. Any other baseline is fitted as usual.

    entropy_coeff: the weight of the entropy bonus, or a schedule.
    value_coeff: the weight of the value loss.
    learning_rate: the optimizer's step size, or a schedule: its start and its end.
    max_grad_norm: scale a longer gradient down to this norm.
    action_std: set the fixed standard deviation of Gaussian actions to this, or by a schedule.
    extra_losses: LossTerm objects, added to every step's loss.
    """

    _trains_critic = True
    policy: StochasticPolicy

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        baseline: Baseline,
        *,
        entropy_coeff: Schedule = 0.0,
        value_coeff: float = 0.5,
        learning_rate: Schedule = 1e-3,
        max_grad_norm: float | None = None,
        action_std: Schedule | None = None,
        extra_losses: Sequence[LossTerm] = (),
        **kwargs: Any,
    ) -> None:
        self.entropy_coeff = check_schedule("entropy_coeff", entropy_coeff)
        self.value_coeff = check_float("value_coeff", value_coeff, at_least=0)
        super().__init__(env, policy, baseline, **kwargs)
        require_policy_gradient(policy, type(self))
        self.optimizer = self._make_optimizer(weights_to_train(policy, baseline))
        self.learning_rate, self.max_grad_norm, self.action_std, self.extra_losses = (
            check_descent_settings(policy, learning_rate, max_grad_norm, action_std, extra_losses)
        )
        self._descent = GradientDescent(self.optimizer, self.learning_rate)

    def loss(self, samples_data: SamplesData) -> Tensor:
        raise NotImplementedError

    def _make_optimizer(self, weights: list[Any]) -> Any:
        return Adam(weights, fused=True)

    def _distribution_and_values(
        self, samples_data: SamplesData
    ) -> tuple[Distribution, Tensor | None]:
        """The values (N,) are in the critic's own units, and None if the baseline is no critic."""
        if is_critic(self.baseline):
            return self.baseline.distribution_and_values(self.policy, samples_data)
        return self.policy.distribution(samples_data), None

    def _value_and_entropy_terms(
        self, dist: Distribution, values: Tensor | None, samples_data: SamplesData
    ) -> Tensor | float:
        return self._value_term(values, samples_data) - self._entropy_term(dist, samples_data)

    def _value_term(self, values: Tensor | None, samples_data: SamplesData) -> Tensor | float:
        """value_coeff * mean((V(s) - return)^2)"""
        if values is None or not is_critic(self.baseline):
            return 0.0
        value_loss = mse_loss(values, value_targets(self.baseline, samples_data["returns"]))
        record_mean("ValueLoss", value_loss)
        return self.value_coeff * value_loss

    def _entropy_term(self, dist: Distribution, samples_data: SamplesData) -> Tensor | float:
        """entropy_coeff * mean(entropy)"""
        if "entropy_coeff" in samples_data:
            return (samples_data["entropy_coeff"] * differentiable_entropy(dist)).mean()
        coeff = self.entropy_coeff
        coeff = coeff if is_constant(coeff) else value_at(coeff, self.progress)
        return coeff * differentiable_entropy(dist).mean() if coeff else 0.0

    def _take_steps(self, samples_data: SamplesData, minibatch_size: int | None = None) -> None:
        """One step on the whole batch, or an epoch of steps on minibatches."""
        if not is_constant(self.entropy_coeff):  # as a column, it moves without a new recording
            coeff = value_at(self.entropy_coeff, self.progress)
            column = torch.full_like(samples_data["advantages"], coeff)
            samples_data = samples_data | {"entropy_coeff": column}
        self._descent.take(self, samples_data, minibatch_size)
