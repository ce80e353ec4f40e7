"""What SAC, TD3 and their kin share: critics that learn Q from replayed steps, and targets."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rlkit import logger
from rlkit.actors.base import state_dim_of
from rlkit.algos.networks import shares_weights
from rlkit.algos.off_policy import OffPolicyPolopt
from rlkit.checks import InputError, check_optional_positive, check_positive
from rlkit.envs.recipe import make_env
from rlkit.networks.modules import target_copy
from rlkit.networks.policies.bounded import ActionBounds
from rlkit.networks.policies.stochastic import StochasticPolicy, require_stochastic
from rlkit.networks.q_functions import make_critics, one_value_each, trial_values
from rlkit.optimizers.adam import Adam
from rlkit.optimizers.gradient_step import GradientStep
from rlkit.tracing.units import traceable
from rlkit.training.devices import on_device
from rlkit.training.schedules import check_schedule, follow_learning_rate, value_at
from rlkit.types import SamplesData, Schedule


class QActorCritic(OffPolicyPolopt):
    """A subclass writes `targets`, `policy_loss` and `optimize_policy`.

    learning_rate: Adam's step size, or a schedule: its start and its end.
    qf_learning_rate: another step size or schedule for the critics.
    tau: the share of the way that a target network moves in one update.
    max_grad_norm: scale a longer gradient down to this norm.
    """

    n_critics: ClassVar[int] = 2
    has_target_critics: ClassVar[bool] = True
    policy: StochasticPolicy

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        qf: Any,
        *,
        learning_rate: Schedule = 3e-4,
        qf_learning_rate: Schedule | None = None,
        tau: float = 0.005,
        max_grad_norm: float | None = None,
        batch_size: int = 20,
        batches_per_itr: int = 50,
        updates_per_step: float = 1.0,
        minibatch_size: int = 256,
        replay_capacity: int = 1_000_000,
        **kwargs: Any,
    ) -> None:
        self.learning_rate = check_schedule("learning_rate", learning_rate)
        self.qf_learning_rate = qf_learning_rate
        if qf_learning_rate is not None:
            self.qf_learning_rate = check_schedule("qf_learning_rate", qf_learning_rate)
        self.tau = check_positive("tau", tau, at_most=1)
        self.max_grad_norm = check_optional_positive("max_grad_norm", max_grad_norm)
        env, name = make_env(env), type(self).__name__
        bounds = ActionBounds(env.action_space, name)
        require_stochastic(policy, type(self))
        if state_dim_of(policy):
            raise InputError(f"{name} replays single steps, so it cannot train a recurrent policy")
        super().__init__(
            env,
            policy,
            batch_size=batch_size,
            batches_per_itr=batches_per_itr,
            updates_per_step=updates_per_step,
            minibatch_size=minibatch_size,
            replay_capacity=replay_capacity,
            **kwargs,
        )
        self.bounds = on_device(bounds, self.device)
        self.critics = on_device(make_critics(qf, self.n_critics, env.spec, bounds), self.device)
        if type(self).critic_loss is QActorCritic.critic_loss:
            one_value_each(trial_values(self.critics, env.spec, [0, 1, 2]))
        if shares_weights(policy, self.critics.parameters()):
            raise InputError(
                "the policy and the Q function share weights, which the policy's loss would move "
                "to raise Q; give each its own copy (copy.deepcopy), or freeze them"
            )
        if self.has_target_critics:
            self.target_critics = target_copy(self.critics)

        self._rates = self._scheduled_rates()
        self.policy_optimizer = Adam(policy.parameters(), self._rates[0], fused=True)
        self.qf_optimizer = Adam(self.critics.parameters(), self._rates[1], fused=True)
        self.policy_step = GradientStep(self.policy_loss, self.policy_optimizer, name="PolicyLoss")
        self.critic_step = GradientStep(self.critic_loss, self.qf_optimizer, name="QLoss")

    @property
    def qf(self) -> nn.Module:
        """The first of `critics`."""
        return self.critics[0]

    def targets(self, samples_data: SamplesData) -> Tensor:
        """What the values of the minibatch's actions should be, (N,)."""
        raise NotImplementedError

    def policy_loss(self, samples_data: SamplesData) -> Any:
        raise NotImplementedError

    @traceable
    def critic_loss(self, samples_data: SamplesData) -> tuple[Tensor, dict[str, Tensor]]:
        """The sum of the critics' mean squared errors. Their mean absolute error on each step,
        `td_errors` (N,), becomes its priority."""
        with torch.no_grad():
            targets = self.targets(samples_data)
        q = one_value_each(self.critics(samples_data["observations"], samples_data["actions"]))
        return self.squared_errors(q, targets, samples_data["weights"])

    @traceable
    def squared_errors(
        self, q: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """What `critic_loss` returns for values (n_critics, N), and targets and weights (N,)."""
        if targets.shape != q.shape[1:]:
            raise InputError(f"targets must have the shape (N,), not {tuple(targets.shape)}")
        logger.record_tabular("AverageQ", q.mean())
        errors = q - targets
        loss = (weights * errors.square().sum(0)).mean()
        return loss, {"td_errors": errors.abs().mean(0)}

    @traceable
    def update_critics(self, samples_data: SamplesData) -> None:
        """One step on `critic_loss`, and new priorities if that gives `td_errors`."""
        self.critic_step(samples_data)
        if (errors := self.critic_step.outputs.get("td_errors")) is not None:
            self.replay.update_priorities(samples_data["indices"], errors)

    def get_itr_snapshot(self, itr: int, samples_data: SamplesData) -> dict[str, Any]:
        critics = {"qf": self.qf, "critics": list(self.critics)}
        if self.has_target_critics:
            critics["target_critics"] = list(self.target_critics)
        return super().get_itr_snapshot(itr, samples_data) | critics

    def _scheduled_rates(self) -> list[float]:
        """The learning rates of the policy and of the critics, at this point of the run."""
        of_critics = self.learning_rate if self.qf_learning_rate is None else self.qf_learning_rate
        return [value_at(schedule, self.progress) for schedule in (self.learning_rate, of_critics)]

    def _trained_networks(self) -> list[Any]:
        return [*super()._trained_networks(), *self.critics]

    def _before_updates(self) -> None:
        """Update the statistics, and give the steps their optimizers, rates and clipping."""
        super()._before_updates()
        steps = (self.policy_step, self.policy_optimizer), (self.critic_step, self.qf_optimizer)
        rates = self._scheduled_rates()
        for (step, optimizer), before, now in zip(steps, self._rates, rates, strict=True):
            follow_learning_rate(optimizer, before, now)
            step.optimizer, step.max_grad_norm = optimizer, self.max_grad_norm
        self._rates = rates
