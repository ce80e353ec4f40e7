"""What PPO and A2C share: a critic that learns in the policy's steps, and an entropy bonus."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.functional import mse_loss

from rlkit import logger
from rlkit.algos.first_order import FirstOrderPolopt
from rlkit.baselines.critic import is_critic, value_targets
from rlkit.checks import check_float
from rlkit.networks.distributions import differentiable_entropy
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.training.schedules import check_schedule, is_constant, value_at
from rlkit.types import Baseline, SamplesData, Schedule


class ActorCritic(FirstOrderPolopt):
    """Trains a `Critic` in the policy's steps. Any other baseline is fitted as usual.

    entropy_coeff: the weight of the entropy bonus, or a schedule.
    value_coeff: the weight of the value loss.
    """

    _trains_critic = True

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        baseline: Baseline,
        *,
        entropy_coeff: Schedule = 0.0,
        value_coeff: float = 0.5,
        **kwargs: Any,
    ) -> None:
        self.entropy_coeff = check_schedule("entropy_coeff", entropy_coeff)
        self.value_coeff = check_float("value_coeff", value_coeff, at_least=0)
        super().__init__(env, policy, baseline, **kwargs)

    def _weights_to_train(self) -> list[nn.Parameter]:
        """The policy's weights and then the critic's. One that they share is listed once."""
        of_critic = self.baseline.parameters() if is_critic(self.baseline) else ()
        return list(dict.fromkeys([*self.policy.parameters(), *of_critic]))

    def _distribution_and_values(
        self, samples_data: SamplesData
    ) -> tuple[Distribution, Tensor | None]:
        """The policy's distribution, and the standardised values (N,) if there is a critic."""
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
        logger.record_mean("ValueLoss", value_loss)
        return self.value_coeff * value_loss

    def _entropy_term(self, dist: Distribution, samples_data: SamplesData) -> Tensor | float:
        """entropy_coeff * mean(entropy)"""
        if "entropy_coeff" in samples_data:
            return (samples_data["entropy_coeff"] * differentiable_entropy(dist)).mean()
        coeff = value_at(
            self.entropy_coeff, 0 if is_constant(self.entropy_coeff) else self.progress
        )
        return coeff * differentiable_entropy(dist).mean() if coeff else 0.0

    def _with_entropy_coeff(self, samples_data: SamplesData) -> SamplesData:
        """Add a scheduled coefficient as a column, so that it moves without a new recording."""
        if is_constant(self.entropy_coeff):
            return samples_data
        coeff = value_at(self.entropy_coeff, self.progress)
        return samples_data | {"entropy_coeff": torch.full_like(samples_data["advantages"], coeff)}
