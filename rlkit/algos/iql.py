"""Implicit Q-learning (Kostrikov et al., 2022), for learning from a dataset.

    u = min_i Q'_i(s, a) - V(s)
    value:    minimise  E[ |expectile - [u < 0]| * u^2 ]
    policy:   minimise  E[ -min(exp(beta * u), max_weight) * log pi(a | s) ]
    critics:  minimise  E[ (Q_i(s, a) - (r + discount * V(s')))^2 ]

Q is never asked about an action that is not in the data. Each Q'_i is a moving average of Q_i.
"""

import math
from typing import Any

import torch
from torch import Tensor

from rlkit import logger
from rlkit.algos.q_actor_critic import QActorCritic
from rlkit.checks import check_float, check_positive
from rlkit.networks.modules import copy_network, soft_update
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.networks.q_functions import lowest_value
from rlkit.optimizers.adam import Adam
from rlkit.optimizers.gradient_step import GradientStep
from rlkit.tracing.units import traceable
from rlkit.training.schedules import value_at
from rlkit.types import SamplesData


class IQL(QActorCritic):
    """Learns the value of the data's better actions, and clones those with the larger weights.

    The policy needs a density, as `GaussianMLPPolicy` has. Its learning rate falls along a cosine
    over the `offline_updates`, and is whole again online. V is `vf`, a copy of the Q function that
    always gets the same action.

    expectile: of Q over the data's actions, which V learns: 0.5 is their mean, and 1 the best.
    beta: how strongly the policy favours actions with an advantage. 0 only clones.
    max_weight: the largest weight of an action in the policy's loss.
    """

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        qf: Any,
        *,
        expectile: float = 0.7,
        beta: float = 3.0,
        max_weight: float = 100.0,
        **kwargs: Any,
    ) -> None:
        self.expectile = check_positive("expectile", expectile, at_most=1)
        self.beta = check_float("beta", beta, 0)
        self.max_weight = check_positive("max_weight", max_weight)
        super().__init__(env, policy, qf, **kwargs)
        self.vf: Any = copy_network(self.qf)
        if hasattr(self.qf, "obs_stats"):
            self.vf.obs_stats = self.qf.obs_stats
        optimizer = Adam(self.vf.parameters(), self.qf_optimizer.param_groups[0]["lr"], fused=True)
        self.value_step = GradientStep(self.value_loss, optimizer, self.max_grad_norm, "ValueLoss")

    @traceable
    def values(self, observations: Tensor) -> Tensor:
        """V(s), (N,)."""
        same_actions = self.bounds.centre.expand(observations.shape[0], -1)
        return self.vf(observations, same_actions).reshape(-1)

    @traceable
    def value_loss(self, samples_data: SamplesData) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the `q` (N,) of the target critics, which the policy's loss needs too."""
        with torch.no_grad():
            obs = samples_data["observations"]
            q = lowest_value(self.target_critics(obs, samples_data["actions"]))
        u = q - (values := self.values(obs))
        logger.record_tabular("AverageV", values.mean())
        asymmetry = (self.expectile - (u < 0).to(u)).abs()
        return (samples_data["weights"] * asymmetry * u.square()).mean(), {"q": q}

    @traceable
    def policy_loss(self, samples_data: SamplesData) -> Tensor:
        with torch.no_grad():
            u = samples_data["q"] - self.values(samples_data["observations"])
            weights = (self.beta * u).clamp(max=math.log(self.max_weight)).exp()
        actions = self.bounds.clip(samples_data["actions"])
        return -(weights * self.policy.distribution(samples_data).log_prob(actions)).mean()

    @traceable
    def targets(self, samples_data: SamplesData) -> Tensor:
        next_values = self.values(samples_data["next_observations"])
        return samples_data["rewards"] + samples_data["discounts"] * next_values

    @traceable
    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        self.value_step(samples_data)
        self.policy_step(samples_data | self.value_step.outputs)
        self.update_critics(samples_data)
        soft_update(self.target_critics, self.critics, self.tau)

    def run_iteration(self, itr: int) -> SamplesData:
        """Set the policy's learning rate, and give V that of the critics."""
        if self.offline_updates:
            share = self.total_updates / self.offline_updates
            cosine = (1 + math.cos(math.pi * share)) / 2 if share < 1 else 1
            for group in self.policy_optimizer.param_groups:
                group["lr"] = cosine * value_at(self.learning_rate, self.progress)
        self.value_step.optimizer.param_groups[0]["lr"] = self.qf_optimizer.param_groups[0]["lr"]
        return super().run_iteration(itr)

    def get_itr_snapshot(self, itr: int, samples_data: SamplesData) -> dict[str, Any]:
        return super().get_itr_snapshot(itr, samples_data) | {"vf": self.vf}
