"""Deep Q-learning (Mnih et al., 2015), and double Q-learning (van Hasselt et al., 2016).

    y = r + discount * Q'(s', argmax_a Q'(s', a)),  or with double Q-learning argmax_a Q(s', a)
    minimise  E[ huber(Q(s, a) - y) ]

Q' is the target network: a copy of Q that is renewed every `target_interval` updates.
"""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss, pad

from rlkit import logger
from rlkit.actors.base import state_dim_of
from rlkit.algos.off_policy import OffPolicyPolopt, replay_on_rows, rows_of
from rlkit.checks import InputError, check_bool, check_int, check_optional_positive, check_positive
from rlkit.envs.wrappers.masks import MASKED_LOGIT
from rlkit.networks.modules import evaluation_mode, target_copy
from rlkit.networks.policies.per_agent import AgentPolicies, policies_in
from rlkit.networks.policies.q_policy import QPolicy
from rlkit.optimizers.adam import Adam
from rlkit.optimizers.gradient_step import GradientStep
from rlkit.optimizers.gradients import clip_gradient
from rlkit.tracing.units import traceable
from rlkit.training.columns import MergedRow
from rlkit.training.schedules import check_schedule, follow_learning_rate, value_at
from rlkit.types import Array, Path, SamplesData, Schedule


class DQN(OffPolicyPolopt):
    """Moves Q(s, a) towards r + discount * max Q'(s', .), where Q' is a lagging copy of Q.

    learning_rate: Adam's step size, or a schedule: its start and its end.
    epsilon: the chance of a random action, or a schedule: start, end and share of the run.
    target_interval: updates between two copies of the policy into the target network.
    double: let the policy choose the next action, and the target network value it.
    huber_delta: the loss is half the squared error up to this error, and linear past it.
    max_grad_norm: scale a longer gradient down to this norm.
    clip_rewards: learn from the sign of each reward. Logged returns stay the env's own.
    """

    _not_saved = ("_gradient_step",)
    _gradient_step: GradientStep | None = None
    policy: QPolicy | AgentPolicies

    def __init__(
        self,
        env: Any,
        policy: QPolicy | AgentPolicies,
        *,
        learning_rate: Schedule = 5e-4,
        epsilon: Schedule = (1.0, 0.05, 0.1),
        target_interval: int = 250,
        double: bool = False,
        huber_delta: float = 1.0,
        max_grad_norm: float | None = 10.0,
        clip_rewards: bool = False,
        **kwargs: Any,
    ) -> None:
        self.learning_rate = check_schedule("learning_rate", learning_rate)
        self.epsilon = check_schedule("epsilon", epsilon, at_most=1)
        self.target_interval = check_int("target_interval", target_interval)
        self.double = check_bool("double", double)
        self.huber_delta = check_positive("huber_delta", huber_delta)
        self.max_grad_norm = check_optional_positive("max_grad_norm", max_grad_norm)
        self.clip_rewards = check_bool("clip_rewards", clip_rewards)
        for member in policies_in(policy):
            if not isinstance(member, QPolicy):
                raise InputError(
                    f"DQN needs a QPolicy, such as MLPQPolicy, not a {type(member).__name__}; for "
                    "one network for each agent, AgentPolicies of them"
                )
            if state_dim_of(member):
                raise InputError("DQN replays single steps, so a recurrent policy needs PQN")
        super().__init__(env, policy, **kwargs)
        self.target = target_copy(self.policy)
        self._rate = value_at(self.learning_rate, 0)
        self.optimizer = Adam(self.policy.parameters(), self._rate, fused=True)

    def obtain_samples(self, itr: int) -> list[Path]:
        epsilon = value_at(self.epsilon, self.progress)
        for policy in policies_in(self.policy):
            policy.epsilon = epsilon
        logger.record_tabular(
            "Epsilon", 1.0 if self.total_env_steps < self.warmup_steps else epsilon
        )
        return super().obtain_samples(itr)

    def _before_updates(self) -> None:
        super()._before_updates()
        rate = value_at(self.learning_rate, self.progress)
        self._rate = follow_learning_rate(self.optimizer, self._rate, rate)

    def transform_rewards(self, rewards: Array) -> Array:
        return 1.0 * (rewards > 0) - 1.0 * (rewards < 0) if self.clip_rewards else rewards

    @traceable
    @torch.no_grad()
    def targets(self, samples_data: SamplesData) -> Tensor:
        """What the values of the minibatch's actions should be, (N,)."""
        next_q = _q_values(self.target, samples_data, "next_observations", self.env.agents)
        if self.double:
            online = _q_values(self.policy, samples_data, "next_observations", self.env.agents)
            next_value = next_q.gather(1, online.argmax(1, keepdim=True))[:, 0]
        else:
            next_value = next_q.amax(1)
        next_value = next_value.where(next_value != MASKED_LOGIT, 0)  # if no action is allowed
        return samples_data["rewards"] + samples_data["discounts"] * next_value

    @traceable
    def _loss(self, samples_data: SamplesData) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted Huber loss, and the absolute TD errors (N,), which become priorities."""
        with evaluation_mode(self.policy):
            targets = self.targets(samples_data)
        all_q = _q_values(self.policy, samples_data, "observations", self.env.agents)
        q = all_q.gather(1, samples_data["actions"].argmax(1, keepdim=True))[:, 0]
        losses = huber_loss(q, targets.to(q), reduction="none", delta=self.huber_delta)
        logger.record_tabular("AverageQ", q.mean())
        return (samples_data["weights"] * losses).mean(), {"td_errors": (q - targets).abs()}

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        if self.total_updates % self.target_interval == 0:
            self.target.load_state_dict(self.policy.state_dict())
        step = self._prepared_step()
        if len(policies_in(self.policy)) == 1:
            step.take(samples_data)
        else:  # the step can clip only the whole gradient, so a hook clips each agent's
            with self.optimizer.register_step_pre_hook(self._clip_each_agent):
                step.take(samples_data)
        self.replay.update_priorities(samples_data["indices"], step.outputs["td_errors"])

    def _prepared_step(self) -> GradientStep:
        """The gradient step, with the optimizer and the clipping that are set now."""
        if (step := self._gradient_step) is None:
            step = self._gradient_step = GradientStep(
                self._loss, self.optimizer, all_gradients=True
            )
        is_team = len(policies_in(self.policy)) > 1
        step.optimizer, step.max_grad_norm = self.optimizer, None if is_team else self.max_grad_norm
        return step

    def _replay_updates(
        self, itr: int, steps: SamplesData, rows: np.ndarray, row: MergedRow
    ) -> int:
        """Until the target is next renewed, an update on uniform draws is only a gradient step."""
        if self.optimize_policy != MethodType(DQN.optimize_policy, self):
            return super()._replay_updates(itr, steps, rows, row)
        until_renewal = -self.total_updates % self.target_interval
        if not until_renewal or len(policies_in(self.policy)) > 1:
            return 0
        record = self._prepared_step()._record_for(rows_of(steps, rows[0]))  # noqa: SLF001
        return replay_on_rows(record, steps, rows[:until_renewal], row)

    def _clip_each_agent(self, *_: object) -> None:
        """Clip the gradient of each agent's policy apart from the others'."""
        for policy in policies_in(self.policy):
            clip_gradient(list(policy.parameters()), self.max_grad_norm)


def _q_values(
    policy: QPolicy | AgentPolicies, samples_data: SamplesData, key: str, agents: Sequence[Hashable]
) -> Tensor:
    """The values (N, n_actions) at the observations under `key`, each from its agent's network."""
    if not isinstance(policy, AgentPolicies):
        return policy.q_values(samples_data[key])
    indices = samples_data["agent_index"]
    by_agent, n_actions = [], samples_data["actions"].shape[1]
    for index in indices.unique().tolist():
        member, rows = policy[agents[index]], samples_data[key][indices == index]
        with evaluation_mode(member) if len(rows) == 1 else nullcontext():  # no batch statistics
            values = member.q_values(rows[:, : member.observation_space.flat_dim])
        by_agent.append(pad(values, (0, n_actions - values.shape[1]), value=MASKED_LOGIT))
    return torch.cat(by_agent)[indices.argsort(stable=True).argsort()]
