"""TD7 (Fujimoto et al., 2023): TD3 with learned embeddings of states and actions.

    embedding:  minimise  E[ (zsa(s, a) - zs(s'))^2 ],  with no gradient through zs(s')
    y = r + discount * clip(min_i Q'_i(s', a'), the lowest and the highest of the earlier y)
    critics:    minimise  E[ huber(Q_i(s, a) - y) ]
    policy:     maximise  E[ the mean of Q_i(s, mu(s)) ]
    priority = max(1, max_i |Q_i(s, a) - y|)^0.4,  with no importance weights

a' is TD3's noisy target action. Every `target_interval` updates the target networks become copies
of the policy and the critics, those get a frozen copy of the embedding, and the range of y is
renewed. networks/td7.py has the networks. The paper's policy checkpoints are left out.
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import huber_loss, mse_loss

from rlkit import logger
from rlkit.algos.td3 import TD3
from rlkit.checks import InputError, check_int
from rlkit.networks.modules import copy_network, soft_update
from rlkit.networks.td7 import TD7Policy, TD7QFunction
from rlkit.optimizers.adam import Adam
from rlkit.optimizers.gradient_step import GradientStep
from rlkit.tracing.units import traceable
from rlkit.training.schedules import value_at
from rlkit.training.signature import refuse_arguments
from rlkit.types import SamplesData, Schedule

_SHARED_ARGUMENTS = "embedding_dim", "normalize_obs", "observation_keys"


class TD7(TD3):
    """TD3 whose networks also read embeddings, which learn to predict the next observation's.

    It takes a `TD7Policy` and a `TD7QFunction`. The embedding learns at the first `learning_rate`.

    target_interval: updates between two renewals of the target networks and the embeddings.
    """

    n_critics = 1  # a TD7QFunction holds both
    policy: TD7Policy
    refused_arguments: ClassVar = TD3.refused_arguments | {"tau": "TD7 has target_interval"}

    def __init__(
        self,
        env: Any,
        policy: TD7Policy,
        qf: TD7QFunction,
        *,
        target_interval: int = 250,
        prioritized: bool = True,
        priority_exponent: float = 0.4,
        importance_exponent: Schedule = 0.0,
        **kwargs: Any,
    ) -> None:
        refuse_arguments(self.refused_arguments, kwargs)
        self.target_interval = check_int("target_interval", target_interval)
        if not (isinstance(policy, TD7Policy) and isinstance(qf, TD7QFunction)):
            raise InputError("TD7 needs a TD7Policy and a TD7QFunction")
        for name in _SHARED_ARGUMENTS:
            if policy.summarize_settings().get(name) != qf.summarize_settings().get(name):
                raise InputError(f"TD7's policy and Q function need the same {name}")
        qf.embedding.load_state_dict(policy.embedding.state_dict())
        kwargs.update(priority_exponent=priority_exponent, importance_exponent=importance_exponent)
        super().__init__(env, policy, qf, prioritized=prioritized, **kwargs)
        self.embedding = copy_network(policy.embedding).requires_grad_(True)
        optimizer = Adam(self.embedding.parameters(), value_at(self.learning_rate, 0), fused=True)
        self.embedding_step = GradientStep(
            self.embedding_loss, optimizer, self.max_grad_norm, "EmbeddingLoss"
        )
        # The lowest and the highest target: until the last renewal, and until now.
        self.value_range = torch.tensor([-math.inf, math.inf], device=self.device)
        self.seen_range = -self.value_range

    @traceable
    def embedding_loss(self, samples_data: SamplesData) -> Tensor:
        with torch.no_grad():
            next_zs = self.embedding.of_state(self.policy.seen(samples_data["next_observations"]))
        zs = self.embedding.of_state(self.policy.seen(samples_data["observations"]))
        actions = self.bounds.to_unit(self.bounds.clip(samples_data["actions"]))
        return mse_loss(self.embedding.of_action(zs, actions), next_zs)

    @traceable
    def targets(self, samples_data: SamplesData) -> Tensor:
        next_obs = samples_data["next_observations"]
        next_q = self.target_critics[0](next_obs, self.target_actions(next_obs)).amin(1)
        next_q = next_q.clamp(self.value_range[0], self.value_range[1])
        return samples_data["rewards"] + samples_data["discounts"] * next_q

    @traceable
    def critic_loss(self, samples_data: SamplesData) -> tuple[Tensor, dict[str, Tensor]]:
        """The sum of the critics' Huber losses. `td_errors` (N,) is their larger error, or 1."""
        with torch.no_grad():
            targets, (low, high) = self.targets(samples_data), self.seen_range.unbind()
            self.seen_range.copy_(torch.stack([low.min(targets.min()), high.max(targets.max())]))
        q = self.critics(samples_data["observations"], samples_data["actions"])[0]
        logger.record_tabular("AverageQ", q.mean())
        targets = targets[:, None].expand_as(q)
        loss = (samples_data["weights"] * huber_loss(q, targets, reduction="none").sum(1)).mean()
        return loss, {"td_errors": (q - targets).abs().amax(1).clamp(min=1)}

    @traceable
    def update_embedding_and_critics(self, samples_data: SamplesData) -> None:
        self.embedding_step(samples_data)
        self.update_critics(samples_data)

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        self.update_embedding_and_critics(samples_data)
        if (self.total_updates + 1) % self.policy_delay == 0:
            self.policy_step.take(samples_data)  # DDPG's loss averages over both critics
        if (self.total_updates + 1) % self.target_interval == 0:
            self.renew_targets()

    def renew_targets(self) -> None:
        """Move each copy on by one, so that the targets have the embedding before the newest."""
        soft_update(self.target_policy, self.policy, 1)
        soft_update(self.target_critics, self.critics, 1)
        for network in self.policy, self.qf:
            soft_update(network.get_submodule("embedding"), self.embedding, 1)
        low, high = self.seen_range
        self.value_range.copy_(torch.stack([-self.learners.max(-low), self.learners.max(high)]))
        self.seen_range.copy_(self.value_range)
