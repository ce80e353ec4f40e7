"""What the algorithms that follow a plain gradient share."""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from rlkit import logger
from rlkit.algos.batch_polopt import BatchPolopt
from rlkit.algos.losses.term import LossTerm, add_terms, check_terms
from rlkit.algos.own_step import OwnStep
from rlkit.baselines.neural import learns_with_policy, observations_and_returns
from rlkit.checks import InputError, check_float, check_optional_positive
from rlkit.logger.table import record_mean
from rlkit.optimizers.adam import Adam
from rlkit.policies.distributions import entropy
from rlkit.policies.divergence import require_stochastic
from rlkit.run.keys import Keys
from rlkit.tracing.marks import traceable
from rlkit.training.schedules import check_schedule, is_constant, scale_learning_rates, value_at
from rlkit.types import Path, SamplesData, Schedule

# The step's scheduled numbers reach `loss` this way, because its overrides take only the batch.
_numbers: ContextVar[Mapping[str, Tensor]] = ContextVar("numbers", default=MappingProxyType({}))


class FirstOrder(BatchPolopt):
    """Takes gradient steps on `loss` and the extra losses.

    learning_rate: the optimizer's step size, or a schedule: its start and its end.
    max_grad_norm: scale a longer gradient down to this length.
    action_std: set the fixed deviation of Gaussian actions to this, or by a schedule.
    extra_losses: LossTerm objects, added to every step's loss.
    """

    _keys = Keys(saved={"rate": "_rate"}, transient=("_gradient_step",))
    _gradient_step: OwnStep | None = None
    optimizer: Any

    def __init__(
        self,
        env: Any,
        policy: Any,
        baseline: Any,
        *,
        learning_rate: Schedule = 1e-3,
        max_grad_norm: float | None = None,
        action_std: Schedule | None = None,
        extra_losses: Sequence[LossTerm] = (),
        **kwargs: Any,
    ) -> None:
        self.learning_rate = check_schedule("learning_rate", learning_rate)
        self.max_grad_norm = check_optional_positive("max_grad_norm", max_grad_norm)
        self.action_std = (
            None if action_std is None else check_schedule("action_std", action_std, 1e-6)
        )
        super().__init__(env, policy, baseline, **kwargs)
        require_stochastic(self)
        self.extra_losses = check_terms(extra_losses, self.policy)
        if action_std is not None and not _has_fixed_std(self.policy):
            raise InputError(
                "action_std needs a Gaussian policy that was made with learn_std=False"
            )
        self.optimizer = self._make_optimizer()
        self._rate = value_at(self.learning_rate, 0)
        for group in self.optimizer.param_groups:
            group["lr"] = self._rate

    def _trained(self) -> list[Tensor]:
        return list(self.policy.parameters())

    def _make_optimizer(self) -> Any:
        return Adam(self._trained(), fused=True)

    def loss(self, samples_data: SamplesData) -> Tensor:
        """The algorithm's own loss on a batch or a minibatch."""
        raise NotImplementedError

    def _iterate(self, itr: int) -> SamplesData:
        self._follow_schedules()
        samples_data = super()._iterate(itr)
        self._record_terms()
        return samples_data

    def _follow_schedules(self) -> None:
        if self.action_std is not None:
            self.policy.log_std.fill_(math.log(value_at(self.action_std, self.progress)))

    def _follow_learning_rate(self) -> None:
        """While it stands still, a subclass's own optimizer or scheduler is left alone."""
        rate = value_at(self.learning_rate, self.progress)
        if rate == 0 and self.progress == 1:
            warnings.warn(
                "the learning rate's schedule has ended at 0, so nothing is learnt", stacklevel=1
            )
        if rate != self._rate:
            scale_learning_rates(self.optimizer, self._rate, rate)
            self._rate = rate

    def _record_terms(self) -> None:
        for term in self.extra_losses:
            for column, value in term._columns(self.policy).items():
                logger.record_tabular(column, value)

    def _scheduled_numbers(self) -> dict[str, float]:
        """What schedules give now. As inputs of the step, they can move without a new recording."""
        numbers = {}
        for term in self.extra_losses:
            record_mean(
                column := f"{term.name}Weight", weight := value_at(term.weight, self.progress)
            )
            if weight:
                numbers[column] = weight
        return numbers

    @traceable
    def _objective(self, batch: Any, **numbers: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        token, learning_rate = _numbers.set(numbers), self.learning_rate
        try:
            loss = self.loss(batch)
        finally:
            _numbers.reset(token)
        if self.learning_rate is not learning_rate:  # a subclass's loss may adapt it
            self._follow_learning_rate()
        return add_terms(self, loss, batch, numbers), {"loss": loss}

    def _descend(self, batch: Any, minibatch_size: int | None = None) -> Tensor:
        """A step on `loss` and the extra losses, or an epoch of them. Returns what `loss` gave."""
        step = self._gradient_step = self._gradient_step or OwnStep(self, self._objective, None)
        self._follow_learning_rate()
        if minibatch_size is None:
            step(batch, **self._scheduled_numbers())
        else:
            step.epoch(batch, minibatch_size, **self._scheduled_numbers())
        record_mean("GradNorm", step.grad_norm)
        record_mean("LearningRate", float(self.optimizer.param_groups[0]["lr"]))
        return step.outputs["loss"]


def _has_fixed_std(policy: Any) -> bool:
    log_std = dict(policy.named_buffers()).get("log_std")
    return (
        log_std is not None and log_std.numel() > 0 and getattr(policy, "std_network", None) is None
    )


class ActorCritic(FirstOrder):
    """Trains a neural baseline in the policy's steps. Any other baseline is fitted as usual.

    entropy_coeff: the weight of the entropy bonus, or a schedule.
    value_coeff: the weight of the value loss.
    """

    _trains_baseline = True

    def __init__(
        self,
        env: Any,
        policy: Any,
        baseline: Any,
        *,
        entropy_coeff: Schedule = 0.0,
        value_coeff: float = 0.5,
        **kwargs: Any,
    ) -> None:
        self.entropy_coeff = check_schedule("entropy_coeff", entropy_coeff)
        self.value_coeff = check_float("value_coeff", value_coeff, least=0)
        super().__init__(env, policy, baseline, **kwargs)

    def _trained(self) -> list[Tensor]:
        critic = self.baseline.parameters() if learns_with_policy(self.baseline) else ()
        return [*self.policy.parameters(), *critic]

    def _fit_baseline(self, paths: list[Path]) -> None:
        if learns_with_policy(self.baseline):
            self.baseline._update_stats(*observations_and_returns(paths))
        else:
            self.baseline.fit(paths)

    def _outputs(self, batch: SamplesData) -> tuple[Any, Tensor | None]:
        """The policy's distribution, and the scaled values if the baseline learns here."""
        if learns_with_policy(self.baseline):
            return self.baseline._with_policy(self.policy, batch)
        return self.policy.distribution(batch), None

    def _policy_loss(self, log_prob: Tensor, batch: SamplesData) -> Tensor:
        return -(log_prob * batch["advantages"]).mean()

    def _scheduled_numbers(self) -> dict[str, float]:
        numbers = super()._scheduled_numbers()
        if not is_constant(self.entropy_coeff):
            numbers["entropy_coeff"] = value_at(self.entropy_coeff, self.progress)
        return numbers

    def _entropy_weight(self) -> Any:
        if is_constant(self.entropy_coeff):
            return self.entropy_coeff
        given = _numbers.get().get("entropy_coeff")
        return value_at(self.entropy_coeff, self.progress) if given is None else given

    @traceable
    def loss(self, samples_data: SamplesData) -> Tensor:
        """policy loss + value_coeff * value loss - entropy_coeff * entropy"""
        dist, values = self._outputs(samples_data)
        loss = self._policy_loss(dist.log_prob(samples_data["actions"]), samples_data)
        record_mean("PolicyLoss", loss)
        if values is not None:
            value_loss = torch.nn.functional.mse_loss(
                values, self.baseline._scaled(samples_data["returns"])
            )
            record_mean("ValueLoss", value_loss)
            loss = loss + self.value_coeff * value_loss
        if torch.is_tensor(coeff := self._entropy_weight()) or coeff:
            loss = loss - coeff * entropy(dist, samples_data["actions"]).mean()
        return loss
