"""Deep deterministic policy gradient (Lillicrap et al., 2016).

    y = r + discount * Q'(s', mu'(s'))
    critic:  minimise  E[ (Q(s, a) - y)^2 ]
    policy:  maximise  E[ Q(s, mu(s)) ]

The target networks Q' and mu' are moving averages of Q and mu.
"""

from typing import Any

from torch import Tensor

from rlkit.algos.q_actor_critic import QActorCritic
from rlkit.networks.distributions import central_action
from rlkit.networks.modules import soft_update, target_copy
from rlkit.networks.policies.noisy import NoisyPolicy
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.networks.q_functions import lowest_value
from rlkit.tracing.units import traceable
from rlkit.training.schedules import check_schedule, value_at
from rlkit.types import Path, SamplesData, Schedule


class DDPG(QActorCritic):
    """Moves a deterministic policy's actions up the gradient of a learned Q function.

    exploration_noise: its standard deviation, for actions scaled to [-1, 1]; or a schedule.
    """

    n_critics = 1

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        qf: Any,
        *,
        exploration_noise: Schedule = 0.1,
        **kwargs: Any,
    ) -> None:
        self.exploration_noise = check_schedule("exploration_noise", exploration_noise)
        super().__init__(env, policy, qf, **kwargs)
        self.target_policy = target_copy(self.policy)

    def obtain_samples(self, itr: int) -> list[Path]:
        if self.total_env_steps < self.warmup_steps:
            return super().obtain_samples(itr)
        noisy = NoisyPolicy(self.policy, value_at(self.exploration_noise, self.progress))
        return self.sampler.obtain_samples(itr, policy=noisy, batch_size=self.batch_size)

    @traceable
    def target_actions(self, next_obs: Tensor) -> Tensor:
        """The actions (N, action_dim) that the target critics value."""
        return central_action(self.target_policy.distribution({"observations": next_obs}))

    @traceable
    def targets(self, samples_data: SamplesData) -> Tensor:
        next_obs = samples_data["next_observations"]
        next_q = lowest_value(self.target_critics(next_obs, self.target_actions(next_obs)))
        return samples_data["rewards"] + samples_data["discounts"] * next_q

    @traceable
    def policy_loss(self, samples_data: SamplesData) -> Tensor:
        actions = self.bounds.clip(central_action(self.policy.distribution(samples_data)))
        return -self.qf(samples_data["observations"], actions).mean()

    def get_itr_snapshot(self, itr: int, samples_data: SamplesData) -> dict[str, Any]:
        return super().get_itr_snapshot(itr, samples_data) | {"target_policy": self.target_policy}

    @traceable
    def update_policy_and_targets(self, samples_data: SamplesData) -> None:
        self.policy_step(samples_data)
        soft_update(self.target_policy, self.policy, self.tau)
        soft_update(self.target_critics, self.critics, self.tau)

    @traceable
    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        self.update_critics(samples_data)
        self.update_policy_and_targets(samples_data)
