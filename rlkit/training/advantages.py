"""From any sampler's paths to the `samples_data` that a policy gradient needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rlkit.baselines.advantages import compute_advantages, discounted_sums
from rlkit.baselines.critic import joined
from rlkit.networks.modules import copy_network
from rlkit.training.samples_data import concatenate_paths
from rlkit.types import Baseline, Path, SamplesData


@dataclass(frozen=True)
class AdvantageEstimator:
    """Generalised advantage estimation, with the settings that `BatchPolopt` describes.

    Its methods take `rewards`, an array (T,) for each path, in place of the paths' own. A loss with
    a probability ratio also needs `add_old_log_prob` on the batch.
    """

    discount: float = 0.99
    gae_lambda: float = 1.0
    bootstrap_truncated: bool = True
    center_adv: bool = True
    positive_adv: bool = False
    baseline_prefits: int = 0

    def process(
        self, paths: list[Path], rewards: Sequence[np.ndarray], baseline: Baseline, device: Any
    ) -> SamplesData:
        """Add `advantages` and `returns` to the paths, and join their steps into tensors."""
        self._add_estimates(paths, rewards, baseline)
        for _ in range(self.baseline_prefits):
            baseline.fit(paths)
            self._add_estimates(paths, rewards, baseline)
        samples_data = concatenate_paths(paths, device)
        for key, values in (
            ("advantages", self._standardized(joined(paths, "advantages"))),
            ("rewards", np.concatenate(rewards).ravel()),
        ):
            samples_data[key] = torch.as_tensor(values, dtype=torch.float32, device=device)
        return samples_data | {"paths": paths}

    def process_task(
        self, paths: list[Path], rewards: Sequence[np.ndarray], baseline: Baseline, device: Any
    ) -> SamplesData:
        """The same for a task that the baseline has never seen: a copy is fitted to it first."""
        for path, path_rewards in zip(paths, rewards, strict=True):
            path["returns"] = discounted_sums(path_rewards.ravel(), self.discount)
        baseline = copy_network(baseline)
        baseline.fit(paths)
        return self.process(paths, rewards, baseline, device)

    def estimate_again(self, samples_data: SamplesData, baseline: Baseline) -> SamplesData:
        """New `advantages` and `returns`, (N,), under the baseline as it is now."""
        paths = samples_data["paths"]
        ends = np.cumsum([len(path["rewards"]) for path in paths])
        rewards = np.split(samples_data["rewards"].cpu().numpy(), ends[:-1])
        advantages, returns = map(np.concatenate, self._estimate(paths, rewards, baseline))
        estimates = {"advantages": self._standardized(advantages), "returns": returns}
        return {key: torch.as_tensor(new).to(samples_data[key]) for key, new in estimates.items()}

    def _add_estimates(
        self, paths: list[Path], rewards: Sequence[np.ndarray], baseline: Baseline
    ) -> None:
        estimates = self._estimate(paths, rewards, baseline)
        for path, advantages, returns in zip(paths, *estimates, strict=True):
            path.update(advantages=advantages, returns=returns)

    def _estimate(
        self, paths: list[Path], rewards: Sequence[np.ndarray], baseline: Baseline
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        return compute_advantages(
            paths, baseline, self.discount, self.gae_lambda, rewards, self.bootstrap_truncated
        )

    def _standardized(self, advantages: np.ndarray) -> np.ndarray:
        if self.center_adv:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return advantages - advantages.min() + 1e-8 if self.positive_adv else advantages
