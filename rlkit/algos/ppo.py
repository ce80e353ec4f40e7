"""Proximal policy optimisation with the clipped objective (Schulman et al., 2017).

r = pi(a | s) / pi_old(a | s)
maximise  E[ min(r A, clip(r, 1 - epsilon, 1 + epsilon) A) - c_v (V(s) - R)^2 + c_e H(pi) ]
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rlkit import logger
from rlkit.algos.actor_critic import ActorCritic
from rlkit.baselines.critic import is_critic
from rlkit.checks import (
    check_bool,
    check_float,
    check_int,
    check_optional_positive,
    check_positive,
)
from rlkit.data.paths import PathBatch
from rlkit.data.samples_data import require_old_log_prob, to_tensor
from rlkit.networks.divergence import kl_from_now, probability_ratio
from rlkit.networks.modules import evaluation_mode
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.optimizers.adam import Adam
from rlkit.tracing.units import traceable
from rlkit.training.schedules import check_schedule, value_at
from rlkit.types import Baseline, Path, SamplesData, Schedule


def clipped_objective(ratio: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """min(r A, clip(r) A) at each step, (N,)."""
    clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
    return torch.minimum(ratio * advantages, clipped * advantages)


def _rate_change(kl: float, desired_kl: float) -> float:
    """The factor for the next step size. The KL divergence grows with the square of the step."""
    return min(max(math.sqrt(desired_kl / max(kl, 1e-12)), 1 / 1.5), 1.5)


class PPO(ActorCritic):
    """Epochs of Adam over minibatches, on an objective that gains nothing from large changes.

    n_epochs: epochs on each batch.
    minibatch_size: steps in a minibatch.
    clip_range: how far from 1 the probability ratio is rewarded for moving.
    target_kl: begin no further epoch once the mean KL divergence exceeds this.
    desired_kl: lower the policy's learning rate as far as it takes for updates to have about this
        mean KL divergence, which may be a schedule. The critic's own weights keep
        `learning_rate`.
    recompute_advantages: estimate advantages anew, with the current critic, for each epoch.
    """

    trains_agent_policies = True

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        baseline: Baseline,
        *,
        n_epochs: int = 10,
        minibatch_size: int = 64,
        clip_range: float = 0.2,
        target_kl: float | None = None,
        desired_kl: Schedule | None = None,
        recompute_advantages: bool = True,
        learning_rate: Schedule = 3e-4,
        max_grad_norm: float | None = 0.5,
        gae_lambda: float = 0.95,
        **kwargs: Any,
    ) -> None:
        self.n_epochs = check_int("n_epochs", n_epochs)
        self.minibatch_size = check_int("minibatch_size", minibatch_size)
        self.clip_range = check_positive("clip_range", clip_range)
        self.target_kl = check_optional_positive("target_kl", target_kl)
        self.desired_kl = desired_kl
        if desired_kl is not None:
            self.desired_kl = check_schedule("desired_kl", desired_kl, 1e-12)
        self._rate_share = 1.0  # of its learning rate that the policy uses under `desired_kl`
        self.recompute_advantages = check_bool("recompute_advantages", recompute_advantages)
        kwargs.update(
            learning_rate=learning_rate, max_grad_norm=max_grad_norm, gae_lambda=gae_lambda
        )
        super().__init__(env, policy, baseline, **kwargs)

    @traceable
    def loss(self, samples_data: SamplesData) -> Tensor:
        """policy loss + value_coeff * value loss - entropy_coeff * entropy"""
        dist, values = self._distribution_and_values(samples_data)
        ratio = probability_ratio(dist, samples_data)
        policy_loss = -clipped_objective(ratio, samples_data["advantages"], self.clip_range).mean()
        logger.record_mean(
            "ClipFraction", ((ratio.detach() - 1).abs() > self.clip_range).float().mean()
        )
        logger.record_mean("PolicyLoss", policy_loss)
        return policy_loss + self._value_and_entropy_terms(dist, values, samples_data)

    def process_samples(self, itr: int, paths: list[Path]) -> SamplesData:
        """Also keep copies of the estimates, so that later epochs spare a subclass's edits."""
        samples_data = super().process_samples(itr, paths)
        unedited = {key: samples_data[key].clone() for key in ("advantages", "returns")}
        return samples_data | {"unedited": unedited}

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        require_old_log_prob(samples_data)
        kl = torch.no_grad()(kl_from_now(self.policy, samples_data))
        first, *others = self.learners.gather(self._keys_to_recompute(samples_data))
        keys = [key for key in first if all(key in other for other in others)]
        samples_data = self._with_entropy_coeff(samples_data)
        # Dropout would look like a change of the policy.
        with self._policy_rate_lowered(), evaluation_mode(self.policy):
            for epoch in range(self.n_epochs):
                if epoch and keys:
                    new = self._advantage_estimator().estimate_again(samples_data, self.baseline)
                    samples_data = samples_data | {key: new[key] for key in keys}
                with self._stepping() as step:
                    step.take_epoch(samples_data, self.minibatch_size, **self._extra_loss_weights())
                if (
                    self.target_kl is not None
                    and self.learners.batch_mean(kl().mean()) > self.target_kl
                ):
                    break
        logger.record_tabular("MeanKL", mean_kl := self.learners.batch_mean(kl().mean()))
        logger.record_tabular("Epochs", epoch + 1)
        if self.desired_kl is not None:
            desired_kl = check_float("desired_kl", value_at(self.desired_kl, self.progress), 0)
            change = _rate_change(mean_kl.item(), desired_kl)
            self._rate_share = min(1.0, self._rate_share * change)

    def _keys_to_recompute(self, samples_data: SamplesData) -> list[str]:
        """Name `advantages` and `returns`, except for one that a subclass has edited."""
        # A separately fitted baseline has already seen these returns, so new advantages would be
        # biased towards zero.
        if not (self.recompute_advantages and is_critic(self.baseline)):
            return []
        unedited = samples_data.get("unedited", {})
        steps = PathBatch.from_paths(samples_data.get("paths", ())).steps
        if not (
            "returns" in unedited
            and "returns" in steps
            and to_tensor(steps["returns"], self.device).equal(unedited["returns"])
            and len(samples_data.get("rewards", ())) == len(unedited["returns"])
        ):
            return []  # a subclass has picked or reordered the steps or the paths
        return [k for k in unedited if k in samples_data and unedited[k].equal(samples_data[k])]

    def _make_optimizer(self, weights: list[nn.Parameter]) -> Optimizer:
        if self.desired_kl is None:
            return super()._make_optimizer(weights)
        n_of_policy = len(list(self.policy.parameters()))
        groups = weights[:n_of_policy], weights[n_of_policy:]
        return Adam([{"params": group} for group in groups if group], fused=True)

    @contextmanager
    def _policy_rate_lowered(self) -> Iterator[None]:
        """Under `desired_kl`, the first group of weights learns at a share of its rate in here."""
        if self.desired_kl is None:
            yield
            return
        self._follow_learning_rate()
        group = self.optimizer.param_groups[0]
        own = float(group["lr"])
        group["lr"] = self._rate_share * own
        try:
            yield
        finally:
            group["lr"] = own
