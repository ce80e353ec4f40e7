"""Proximal policy optimisation with the clipped objective (Schulman et al., 2017)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit import logger
from rlkit.algos.first_order import ActorCritic
from rlkit.baselines.advantages import compute_advantages
from rlkit.baselines.neural import learns_with_policy
from rlkit.checks import check_bool, check_int, check_optional_positive, check_positive
from rlkit.logger.table import record_mean
from rlkit.policies.divergence import kl_from_now
from rlkit.policies.networks import evaluation_mode
from rlkit.training.samples_data import standardized
from rlkit.types import SamplesData, Schedule


def clipped_gain(ratio: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    return torch.minimum(
        ratio * advantages, ratio.clamp(1 - clip_range, 1 + clip_range) * advantages
    )


class PPO(ActorCritic):
    """Passes of Adam over minibatches, on an objective that stops paying for large changes.

    n_epochs: passes over each batch.
    minibatch_size: steps in a minibatch.
    clip_range: how far from 1 the probability ratio is rewarded for moving.
    target_kl: make no further pass once the mean KL divergence exceeds this.
    recompute_advantages: estimate advantages anew, with the current baseline, for each pass.
    """

    def __init__(
        self,
        env: Any,
        policy: Any,
        baseline: Any,
        *,
        n_epochs: int = 10,
        minibatch_size: int = 64,
        clip_range: float = 0.2,
        target_kl: float | None = None,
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
        self.recompute_advantages = check_bool("recompute_advantages", recompute_advantages)
        kwargs.update(
            learning_rate=learning_rate, max_grad_norm=max_grad_norm, gae_lambda=gae_lambda
        )
        super().__init__(env, policy, baseline, **kwargs)

    def _policy_loss(self, log_prob: Tensor, batch: SamplesData) -> Tensor:
        ratio = (log_prob - batch["old_log_prob"]).exp()
        record_mean("ClipFraction", ((ratio.detach() - 1).abs() > self.clip_range).float().mean())
        return -clipped_gain(ratio, batch["advantages"], self.clip_range).mean()

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        kl = torch.no_grad()(kl_from_now(self.policy, samples_data))
        for epoch in range(self.n_epochs):
            # Any other baseline has been fitted to this very batch, and would explain it away.
            if epoch and self.recompute_advantages and learns_with_policy(self.baseline):
                samples_data = self._with_new_advantages(samples_data)
            with evaluation_mode(self.policy):  # dropout would pass for a change of the policy
                self._descend(samples_data, self.minibatch_size)
            if self.target_kl is not None and kl().mean() > self.target_kl:
                break
        logger.record_tabular("MeanKL", kl().mean())
        logger.record_tabular("Epochs", epoch + 1)

    def _with_new_advantages(self, samples_data: SamplesData) -> SamplesData:
        paths = samples_data.get("paths", ())
        lengths = [len(path["rewards"]) for path in paths]
        if sum(lengths) != len(samples_data["rewards"]):
            return samples_data  # a subclass has picked steps out of the paths
        rewards = np.split(samples_data["rewards"].cpu().numpy(), np.cumsum(lengths)[:-1])
        estimates = compute_advantages(
            paths, self.baseline, self.discount, self.gae_lambda, rewards, self.bootstrap_truncated
        )
        advantages, returns = map(np.concatenate, estimates)
        new = {
            "advantages": standardized(advantages, self.center_adv, self.positive_adv),
            "returns": returns,
        }
        return samples_data | {
            key: torch.as_tensor(v).to(samples_data[key]) for key, v in new.items()
        }
