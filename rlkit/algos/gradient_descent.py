"""The first-order update, which VPG, PPO, A2C and MAML's VPG and PPO hold as a part."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor

from rlkit import logger
from rlkit.algos.built_in_step import built_in_step
from rlkit.algos.losses.term import LossTerm, add_terms, check_terms
from rlkit.checks import InputError, check_optional_positive
from rlkit.logger.table import record_mean
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.optimizers.gradient_step import GradientStep
from rlkit.tracing.marks import traceable
from rlkit.training.schedules import check_schedule, follow_learning_rate, value_at
from rlkit.types import SamplesData, Schedule


class Algorithm(Protocol):
    """What the part reads of its algorithm at each step. A subclass or a callback may change it."""

    policy: StochasticPolicy
    optimizer: Any
    learning_rate: Schedule
    max_grad_norm: float | None
    action_std: Schedule | None
    extra_losses: list[LossTerm]

    @property
    def progress(self) -> float: ...

    def loss(self, samples_data: SamplesData) -> Tensor: ...


def check_descent_settings(
    policy: StochasticPolicy,
    learning_rate: Schedule,
    max_grad_norm: float | None,
    action_std: Schedule | None,
    extra_losses: Sequence[LossTerm],
) -> tuple[Schedule, float | None, Schedule | None, list[LossTerm]]:
    return (
        check_schedule("learning_rate", learning_rate),
        check_optional_positive("max_grad_norm", max_grad_norm),
        None if action_std is None else _check_action_std(policy, action_std),
        check_terms(extra_losses, policy),
    )


class GradientDescent:
    """Steps an algorithm's optimizer on its loss and extra losses, and follows its schedules."""

    _not_saved = ("step",)
    step: GradientStep | None = None

    def __init__(self, optimizer: Any, learning_rate: Schedule) -> None:
        self.rate = value_at(learning_rate, 0)  # the schedule's last value
        for group in optimizer.param_groups:
            group["lr"] = self.rate

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"step": None}

    def before_iteration(self, algo: Algorithm) -> None:
        if algo.action_std is not None:
            log_std = math.log(value_at(algo.action_std, algo.progress))
            algo.policy.get_buffer("log_std").fill_(log_std)

    def after_iteration(self, algo: Algorithm) -> None:
        for term in algo.extra_losses:
            for column, value in term.extra_columns(algo.policy).items():
                logger.record_tabular(column, value)

    def take(self, algo: Algorithm, samples_data: SamplesData, size: int | None = None) -> None:
        """One traced step, or with `size` an epoch of steps on minibatches of that size."""
        step = self.step = self.step or built_in_step(algo, _Objective(algo), None)
        numbers = self._prepare(algo)
        if size is None:
            step(samples_data, **numbers)
        else:
            step.epoch(samples_data, size, **numbers)
        _record(step)

    def take_untraced(
        self, algo: Algorithm, samples_data: SamplesData, for_terms: SamplesData
    ) -> Tensor:
        """One step through autograd, with the extra losses on `for_terms`. Returns the loss."""
        step = built_in_step(algo, _Objective(algo).of_two_batches, None)
        step((samples_data, for_terms), **self._prepare(algo))
        _record(step)
        return step.outputs["loss"]

    def follow_learning_rate(self, algo: Algorithm) -> None:
        rate = value_at(algo.learning_rate, algo.progress)
        if rate == 0 and algo.progress == 1:
            message = "the learning rate's schedule has ended at 0, so nothing is learnt"
            warnings.warn(message, stacklevel=1)
        self.rate = follow_learning_rate(algo.optimizer, self.rate, rate)

    @contextmanager
    def first_rate_scaled(self, algo: Algorithm, share: float) -> Iterator[None]:
        """In the block, the first group of weights learns at this share of its own rate."""
        self.follow_learning_rate(algo)
        group = algo.optimizer.param_groups[0]
        own = float(group["lr"])
        group["lr"] = share * own
        try:
            yield
        finally:
            group["lr"] = own

    def _prepare(self, algo: Algorithm) -> dict[str, float]:
        """The extra losses' weights now. As inputs of a step, they move without a new recording."""
        self.follow_learning_rate(algo)
        numbers = {}
        for term in algo.extra_losses:
            column, weight = f"{term.name}Weight", value_at(term.weight, algo.progress)
            record_mean(column, weight)
            if weight:
                numbers[column] = weight
        return numbers


class _Objective:
    """An algorithm's loss plus its extra losses."""

    def __init__(self, algo: Algorithm) -> None:
        self.algo = algo
        self.__qualname__ = f"{type(algo).__name__}.loss"  # its name in the log

    @traceable
    def __call__(self, batch: SamplesData, **numbers: Tensor) -> Tensor:
        return self.of_two_batches((batch, batch), **numbers)[0]

    def of_two_batches(
        self, batches: tuple[SamplesData, SamplesData], **numbers: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        loss = self.algo.loss(batches[0])
        return add_terms(self.algo, loss, batches[1], numbers), {"loss": loss}


def _record(step: GradientStep) -> None:
    for norm in step.grad_norms:
        record_mean("GradNorm", norm)
    record_mean("LearningRate", float(step.optimizer.param_groups[0]["lr"]))


def _check_action_std(policy: StochasticPolicy, action_std: Schedule) -> Schedule:
    log_std = dict(policy.named_buffers()).get("log_std")
    if log_std is None or not log_std.numel() or getattr(policy, "std_network", None):
        raise InputError("action_std needs a Gaussian policy that was made with learn_std=False")
    return check_schedule("action_std", action_std, 1e-6)
