"""Soft actor-critic (Haarnoja et al., 2018).

    y = r + discount * (min_i Q'_i(s', a') - alpha * log pi(a' | s')),  a' ~ pi(. | s')
    critics:      minimise  E[ (Q_i(s, a) - y)^2 ]
    policy:       minimise  E[ alpha * log pi(a | s) - min_i Q_i(s, a) ],  a ~ pi(. | s)
    temperature:  minimise  E[ -log(alpha) * (log pi(a | s) + target_entropy) ]

Each target network Q'_i is a moving average of its critic. Each of several tasks has its own alpha.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rlkit import logger
from rlkit.algos.q_actor_critic import QActorCritic
from rlkit.checks import InputError, check_bool, check_float, check_positive
from rlkit.networks.distributions import rsample_with_log_prob
from rlkit.networks.modules import soft_update
from rlkit.networks.policies.stochastic import StochasticPolicy, require_reparameterized
from rlkit.networks.q_functions import lowest_value
from rlkit.optimizers.adam import Adam
from rlkit.optimizers.gradient_step import GradientStep
from rlkit.tracing.units import is_called_by_traceable, traceable
from rlkit.training.schedules import value_at
from rlkit.types import SamplesData


class SAC(QActorCritic):
    """Maximises the return plus `temperature` times the policy's entropy.

    `qf` is a Q function, whose twin is a copy with new weights, or a list of Q functions.

    temperature: the weight of the entropy, alpha; or its first value, if it is learned.
    learn_temperature: adjust it, so that the entropy stays near target_entropy.
    target_entropy: of actions scaled to [-1, 1]. The default is minus their number of columns.
    """

    _task_names: tuple[str, ...] = ()
    _task_columns: slice | None = None

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        qf: Any,
        *,
        temperature: float = 1.0,
        learn_temperature: bool = True,
        target_entropy: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.learn_temperature = check_bool("learn_temperature", learn_temperature)
        super().__init__(env, policy, qf, **kwargs)
        if type(self).policy_loss is SAC.policy_loss:
            require_reparameterized(policy, type(self))
        if target_entropy is None:
            target_entropy = -self.env.action_space.flat_dim
        self.target_entropy = check_float("target_entropy", target_entropy)
        if self.env.tasks:
            self._task_names, self._task_columns = tuple(self.env.tasks), self.env.task_columns
        shape = (len(self._task_names),) if self._task_names else ()
        self.log_temperature = nn.Parameter(torch.zeros(shape, device=self.device))
        self.temperature = temperature
        optimizer = Adam([self.log_temperature], value_at(self.learning_rate, 0))
        self.temperature_step = GradientStep(self.temperature_loss, optimizer, name=None)

    @property
    def temperature(self) -> Any:
        """The weight of the entropy, as a float, or within a traceable function a 0-d tensor.

        With several tasks it is a dict by name, or there a tensor (n_tasks,).
        """
        if is_called_by_traceable():
            return self.log_temperature.detach().exp()
        if self._task_names:
            return dict(zip(self._task_names, self.log_temperature.exp().tolist(), strict=True))
        return math.exp(self.log_temperature.item())

    @temperature.setter
    def temperature(self, temperature: float | dict[str, float]) -> None:
        values: list[Any] = [temperature]
        if isinstance(temperature, dict) and temperature.keys() == set(self._task_names):
            values = [temperature[name] for name in self._task_names]
        logs = [math.log(check_positive("temperature", value)) for value in values]
        self.log_temperature.detach().view(-1).copy_(torch.tensor(logs, dtype=torch.float64))

    @traceable
    def temperature_at(self, observations: Tensor) -> Tensor:
        """Alpha for these steps: a 0-d tensor, or with several tasks that of each step's, (N,)."""
        if not self._task_names:
            return self.temperature
        return (self._one_hots(observations) * self.temperature).sum(1)

    def _one_hots(self, observations: Tensor) -> Tensor:
        return observations[:, self._task_columns].to(self.log_temperature.dtype)

    @traceable
    def draw_actions(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Actions (N, action_dim) and their log-probabilities (N,), both with gradients.

        The density is that of actions scaled to [-1, 1], so the env's units change nothing.
        """
        dist = self.policy.distribution({"observations": observations})
        actions, log_prob = rsample_with_log_prob(dist)
        return actions, log_prob + self.bounds.radius.log().sum()

    @traceable
    def targets(self, samples_data: SamplesData) -> Tensor:
        next_obs = samples_data["next_observations"]
        next_actions, log_prob = self.draw_actions(next_obs)
        next_q = lowest_value(self.target_critics(next_obs, next_actions))
        soft_value = next_q - self.temperature_at(next_obs) * log_prob
        return samples_data["rewards"] + samples_data["discounts"] * soft_value

    @traceable
    def action_values(self, observations: Tensor, actions: Tensor) -> Tensor:
        """The values (N,) that the policy tries to raise."""
        return lowest_value(self.critics(observations, actions))

    @traceable
    def policy_loss(self, samples_data: SamplesData) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the `log_prob` (N,) of its actions, from which the temperature learns."""
        obs, temperature = samples_data["observations"], self.temperature
        actions, log_prob = self.draw_actions(obs)
        logger.record_tabular("Entropy", -log_prob.mean())
        logger.record_tabular("Temperature", temperature.mean())
        for index, name in enumerate(self._task_names):
            logger.record_tabular(f"{name}/Temperature", temperature[index])
        loss = (self.temperature_at(obs) * log_prob - self.action_values(obs, actions)).mean()
        return loss, {"log_prob": log_prob}

    @traceable
    def temperature_loss(self, outputs: dict[str, Tensor]) -> Tensor:
        if "log_prob" not in outputs:
            raise InputError(
                "policy_loss must return (loss, {'log_prob': ...}) to learn a temperature"
            )
        if self._task_names:
            logs = (self._one_hots(outputs["observations"]) * self.log_temperature).sum(1)
            return -(logs * (outputs["log_prob"] + self.target_entropy)).mean()
        return -self.log_temperature * (outputs["log_prob"].mean() + self.target_entropy)

    @traceable
    def update_policy(self, samples_data: SamplesData) -> None:
        """One step on `policy_loss`, and one on `temperature_loss` if that is learned from."""
        self.policy_step(samples_data)
        if self.learn_temperature:
            seen = {"observations": samples_data["observations"]} if self._task_names else {}
            self.temperature_step(self.policy_step.outputs | seen)

    @traceable
    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        self.update_critics(samples_data)
        self.update_policy(samples_data)
        soft_update(self.target_critics, self.critics, self.tau)

    def get_policy_snapshot(self) -> dict[str, Any]:
        return super().get_policy_snapshot() | {"temperature": self.temperature}
