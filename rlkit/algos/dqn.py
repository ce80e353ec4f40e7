"""Deep Q-learning (Mnih et al., 2015), and double Q-learning (van Hasselt et al., 2016)."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from rlkit import logger
from rlkit.algos.off_policy import OffPolicyPolopt
from rlkit.algos.own_step import OwnStep
from rlkit.checks import InputError, check_bool, check_int, check_optional_positive, check_positive
from rlkit.envs.masks import MASKED_LOGIT
from rlkit.optimizers.adam import Adam
from rlkit.optimizers.gradient_record import Evaluation
from rlkit.optimizers.gradient_step import clip_gradient
from rlkit.policies.networks import evaluation_mode
from rlkit.policies.per_agent import AgentPolicies, policies_in
from rlkit.policies.q_policy import QPolicy
from rlkit.run.keys import Keys
from rlkit.tracing.marks import traceable
from rlkit.training.schedules import check_schedule, scale_learning_rates, value_at
from rlkit.types import Path, SamplesData, Schedule


class DQN(OffPolicyPolopt):
    """Moves Q(s, a) towards r + discount * max Q'(s', .), where Q' is a lagging copy of Q.

    learning_rate: Adam's step size, or a schedule: its start and its end.
    epsilon: the chance of a random action, or a schedule: start, end and share of the run.
    target_interval: updates between two copies of the policy into the target network.
    double: let the policy choose the next action, and the target network value it.
    huber_delta: the loss is half the squared error up to this error, and linear past it.
    max_grad_norm: scale a longer gradient down to this length.
    clip_rewards: learn from the sign of each reward. Logged returns stay the env's own.
    """

    _keys = Keys(saved={"rate": "_rate"}, transient=("_gradient_step",))
    _gradient_step: OwnStep | None = None

    def __init__(
        self,
        env: Any,
        policy: Any,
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
        self.epsilon = check_schedule("epsilon", epsilon, most=1)
        self.target_interval = check_int("target_interval", target_interval)
        self.double = check_bool("double", double)
        self.huber_delta = check_positive("huber_delta", huber_delta)
        self.max_grad_norm = check_optional_positive("max_grad_norm", max_grad_norm)
        self.clip_rewards = check_bool("clip_rewards", clip_rewards)
        for own in policy._by_agent.values() if isinstance(policy, AgentPolicies) else [policy]:
            if not isinstance(own, QPolicy):
                raise InputError(
                    f"DQN needs a QPolicy, such as MLPQPolicy, not a {type(own).__name__}; for one "
                    "network for each agent, AgentPolicies of them"
                )
        super().__init__(env, policy, **kwargs)
        self.target = copy.deepcopy(self.policy).eval().requires_grad_(False)
        self._rate = value_at(self.learning_rate, 0)
        self.optimizer = Adam(self.policy.parameters(), self._rate, fused=True)

    def obtain_samples(self, itr: int) -> list[Path]:
        epsilon = value_at(self.epsilon, self.progress)
        for policy in policies_in(self.policy):
            policy.epsilon = epsilon
        # While the rate stands still, a subclass's own optimizer or scheduler is left alone.
        if (rate := value_at(self.learning_rate, self.progress)) != self._rate:
            scale_learning_rates(self.optimizer, self._rate, rate)
            self._rate = rate
        logger.record_tabular(
            "Epsilon", 1.0 if self.total_env_steps < self.warmup_steps else epsilon
        )
        return super().obtain_samples(itr)

    def _shaped(self, itr: int, path: Path) -> np.ndarray:
        clipped = {"rewards": np.sign(path["rewards"])} if self.clip_rewards else {}
        return super()._shaped(itr, path | clipped)

    @traceable
    @torch.no_grad()
    def targets(self, samples_data: SamplesData) -> Tensor:
        """What the values of the minibatch's actions should be, (N,)."""
        values = self._q_values(self.target, samples_data, "next_observations")
        if self.double:
            with evaluation_mode(self.policy):
                choosing = self._q_values(self.policy, samples_data, "next_observations")
            best = values.gather(1, choosing.argmax(1, keepdim=True))[:, 0]
        else:
            best = values.amax(1)
        best = best.where(best != MASKED_LOGIT, 0)  # a last observation may allow no action
        return samples_data["rewards"] + samples_data["discounts"] * best

    @traceable
    def _loss(self, samples_data: SamplesData) -> tuple[Tensor, dict[str, Tensor]]:
        targets = self.targets(samples_data)
        values = self._q_values(self.policy, samples_data, "observations")
        taken = values.gather(1, samples_data["actions"].argmax(1, keepdim=True))[:, 0]
        losses = huber_loss(taken, targets.to(taken), reduction="none", delta=self.huber_delta)
        logger.record_tabular("AverageQ", taken.mean())
        return (samples_data["weights"] * losses).mean(), {"errors": (taken - targets).abs()}

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        if self.total_updates % self.target_interval == 0:
            self.target.load_state_dict(self.policy.state_dict())
        if self._gradient_step is None:
            is_team = isinstance(self.policy, AgentPolicies)
            self._gradient_step = (_TeamStep if is_team else OwnStep)(self, self._loss, "Loss")
        self._gradient_step(samples_data)
        self.replay.update_priorities(
            samples_data["indices"], self._gradient_step.outputs["errors"]
        )

    def _q_values(self, policy: Any, samples_data: SamplesData, key: str) -> Tensor:
        if not isinstance(policy, AgentPolicies):
            return policy.q_values(samples_data[key])
        agents = samples_data["agent_index"]
        parts = [
            policy[self.env.agents[index]].q_values(samples_data[key][agents == index])
            for index in agents.unique().tolist()
        ]
        return torch.cat(parts)[agents.argsort(stable=True).argsort()]


class _TeamStep(OwnStep):
    """Each agent's gradient is clipped apart from the others'."""

    max_grad_norm = None

    def _evaluate(self, batch: Any, numbers: dict[str, Any]) -> Evaluation:
        evaluation = super()._evaluate(batch, numbers)
        for policy in policies_in(self.algo.policy):
            clip_gradient(list(policy.parameters()), self.algo.max_grad_norm)
        return evaluation
