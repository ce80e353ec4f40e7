"""What the algorithms that follow a plain gradient share."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlkit import logger
from rlkit._checks import InputError, check_float, check_optional_positive
from rlkit.algos.batch_polopt import BatchPolopt
from rlkit.algos.divergence import require_stochastic
from rlkit.algos.losses.term import LossTerm, add_terms, check_terms
from rlkit.algos.samples import SamplesData
from rlkit.algos.schedules import Schedule, check_schedule, value_at
from rlkit.baselines.neural import learns_with_policy, observations_and_returns
from rlkit.optimizers.adam import Adam
from rlkit.policies.distributions import entropy
from rlkit.run.keys import Keys
from rlkit.samplers.paths import Path


class FirstOrder(BatchPolopt):
    """Takes gradient steps on `loss` and the extra losses.

    learning_rate: the optimizer's step size, or a schedule: its start and its end.
    max_grad_norm: scale a longer gradient down to this length.
    action_std: set the fixed deviation of Gaussian actions to this, or by a schedule.
    extra_losses: LossTerm objects, added to every step's loss.
    """

    _keys = Keys(saved={"rate": "_rate"}, fixed={"notes": "_notes"})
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
        self._notes: dict[str, list[float]] = defaultdict(list)
        self.optimizer = self._make_optimizer()
        self._rate: float | None = None
        self._follow_learning_rate()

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
        self._record_notes()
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
            self._rate = rate
            for group in self.optimizer.param_groups:
                group["lr"] = rate

    def _note(self, column: str, value: Any) -> None:
        """The column will hold the mean of what is noted in this iteration."""
        self._notes[column].append(value.item() if isinstance(value, Tensor) else value)

    def _record_notes(self) -> None:
        for column, values in self._notes.items():
            logger.record_tabular(
                column, math.fsum(values) / len(values) if len(set(values)) > 1 else values[0]
            )
        self._notes.clear()
        for term in self.extra_losses:
            for column, value in term._columns(self.policy).items():
                logger.record_tabular(column, value)

    def _descend(self, loss: Tensor, batch: SamplesData) -> None:
        """One step on `loss`, and on the extra losses for `batch`."""
        loss = add_terms(self, loss, batch, self._note)
        self._follow_learning_rate()
        self.optimizer.zero_grad()
        loss.backward()
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        self._note("GradNorm", _clip_gradient(weights, self.max_grad_norm or math.inf))
        self._note("LearningRate", self.optimizer.param_groups[0]["lr"])
        self._step(batch)

    def _step(self, batch: SamplesData) -> None:
        self.optimizer.step()


def _has_fixed_std(policy: Any) -> bool:
    log_std = dict(policy.named_buffers()).get("log_std")
    return (
        log_std is not None and log_std.numel() > 0 and getattr(policy, "std_network", None) is None
    )


def _clip_gradient(weights: list[Tensor], most: float) -> float:
    """Returns the norm before clipping. torch's own takes longer than a small network's step."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    norm = check_gradient_norm(torch.cat([each.ravel() for each in gradients]).norm().item())
    if norm > most:
        torch._foreach_mul_(gradients, most / norm)
    return norm


def check_gradient_norm(norm: float) -> float:
    if not math.isfinite(norm):
        raise InputError(
            "the loss's gradient is nan or infinite; check the loss, or take smaller steps"
        )
    return norm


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

    def loss(self, samples_data: SamplesData) -> Tensor:
        """policy loss + value_coeff * value loss - entropy_coeff * entropy"""
        dist, values = self._outputs(samples_data)
        loss = self._policy_loss(dist.log_prob(samples_data["actions"]), samples_data)
        self._note("PolicyLoss", loss)
        if values is not None:
            value_loss = torch.nn.functional.mse_loss(
                values, self.baseline._scaled(samples_data["returns"])
            )
            self._note("ValueLoss", value_loss)
            loss = loss + self.value_coeff * value_loss
        if coeff := value_at(self.entropy_coeff, self.progress):
            loss = loss - coeff * entropy(dist, samples_data["actions"]).mean()
        return loss
