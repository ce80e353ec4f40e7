"""What VPG, PPO, A2C and MAML's VPG and PPO share: gradient steps on a `loss`, and schedules."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from rlkit import logger
from rlkit.algos.batch_polopt import BatchPolopt
from rlkit.algos.losses.term import LossTerm, add_terms, check_terms
from rlkit.algos.networks import require_policy_gradient
from rlkit.checks import InputError, check_optional_positive
from rlkit.networks.policies.per_agent import policies_in
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.optimizers.adam import Adam
from rlkit.optimizers.gradient_step import GradientStep
from rlkit.tracing.units import traceable
from rlkit.training.schedules import check_schedule, follow_learning_rate, value_at
from rlkit.types import Baseline, SamplesData, Schedule


class FirstOrderPolopt(BatchPolopt):
    """Steps `self.optimizer` on `loss`, which a subclass writes, and on the extra losses.

    learning_rate: the optimizer's step size, or a schedule: its start and its end.
    max_grad_norm: scale a longer gradient down to this norm.
    action_std: set the fixed standard deviation of Gaussian actions to this, or by a schedule.
    extra_losses: LossTerm objects, added to every step's loss.
    """

    _not_saved: tuple[str, ...] = ("_gradient_step",)
    _gradient_step: GradientStep | None = None
    policy: StochasticPolicy

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        baseline: Baseline,
        *,
        learning_rate: Schedule = 1e-3,
        max_grad_norm: float | None = None,
        action_std: Schedule | None = None,
        extra_losses: Sequence[LossTerm] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(env, policy, baseline, **kwargs)
        require_policy_gradient(policy, type(self))
        self.optimizer = self._make_optimizer(self._weights_to_train())
        self.learning_rate = check_schedule("learning_rate", learning_rate)
        self.max_grad_norm = check_optional_positive("max_grad_norm", max_grad_norm)
        self.action_std = None if action_std is None else _check_action_std(policy, action_std)
        self.extra_losses = check_terms(extra_losses, policy)
        self._scheduled_rate = value_at(self.learning_rate, 0)  # the schedule's last value
        for group in self.optimizer.param_groups:
            group["lr"] = self._scheduled_rate

    def loss(self, samples_data: SamplesData) -> Tensor:
        raise NotImplementedError

    @contextmanager
    def _around_iteration(self) -> Iterator[None]:
        with super()._around_iteration():
            self._set_action_std()
            yield
            self._record_extra_columns()

    def _weights_to_train(self) -> list[nn.Parameter]:
        return list(self.policy.parameters())

    def _make_optimizer(self, weights: list[nn.Parameter]) -> Optimizer:
        return Adam(weights, fused=True)

    @contextmanager
    def _stepping(self) -> Iterator[GradientStep]:
        """Give the step on `loss`, and record the columns of the one call that the block makes.

        That call must pass `**self._extra_loss_weights()`.
        """
        loss = self._loss_with_terms if self.extra_losses else self.loss
        if (step := self._gradient_step) is None or step.loss != loss:
            step = self._gradient_step = GradientStep(
                loss, self.optimizer, name=None, all_gradients=True
            )
        step.optimizer, step.max_grad_norm = self.optimizer, self.max_grad_norm
        self._follow_learning_rate()
        yield step
        _record_step(step)

    @traceable
    def _loss_with_terms(self, batch: SamplesData, **weights: Tensor) -> Tensor:
        return add_terms(self.loss(batch), self.extra_losses, self.policy, batch, weights)

    def _take_untraced_step(
        self, samples_data: SamplesData, for_terms: SamplesData, scale: float = 1.0
    ) -> Tensor:
        """Take one step through autograd, with `scale` times the extra losses on `for_terms`.

        Returns `loss` on this learner's batch.
        """

        def total(_: None, **weights: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            own = self.loss(samples_data)
            return add_terms(own, self.extra_losses, self.policy, for_terms, weights), {"loss": own}

        self._follow_learning_rate()
        step = GradientStep(total, self.optimizer, self.max_grad_norm, None, all_gradients=True)
        step.take(None, **{k: scale * weight for k, weight in self._extra_loss_weights().items()})
        _record_step(step)
        return step.outputs["loss"]

    def _extra_loss_weights(self) -> dict[str, float]:
        """Record the terms' weights, and return those that are not 0, as keywords for a step."""
        weights = {f"{t.name}Weight": value_at(t.weight, self.progress) for t in self.extra_losses}
        for column, weight in weights.items():
            logger.record_mean(column, weight)
        return {column: weight for column, weight in weights.items() if weight}

    def _record_extra_columns(self) -> None:
        for term in self.extra_losses:
            for column, value in term.extra_columns(self.policy).items():
                logger.record_tabular(column, value)

    def _follow_learning_rate(self) -> None:
        rate = value_at(self.learning_rate, self.progress)
        if rate == 0 and self.progress == 1:
            message = "the learning rate's schedule has ended at 0, so nothing is learnt"
            warnings.warn(message, stacklevel=1)
        self._scheduled_rate = follow_learning_rate(self.optimizer, self._scheduled_rate, rate)

    def _set_action_std(self) -> None:
        if self.action_std is not None:
            log_std = math.log(value_at(self.action_std, self.progress))
            for member in policies_in(self.policy):
                member.get_buffer("log_std").fill_(log_std)


def _record_step(step: GradientStep) -> None:
    logger.record_mean("GradNorm", step._mean_grad_norm())  # noqa: SLF001
    logger.record_mean("LearningRate", float(step.optimizer.param_groups[0]["lr"]))


def _check_action_std(policy: StochasticPolicy, action_std: Schedule) -> Schedule:
    for member in policies_in(policy):
        log_std = dict(member.named_buffers()).get("log_std")
        if log_std is None or not log_std.numel() or getattr(member, "std_network", None):
            raise InputError("action_std needs a Gaussian policy made with learn_std=False")
    return check_schedule("action_std", action_std, 1e-6)
