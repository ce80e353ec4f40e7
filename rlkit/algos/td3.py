"""Twin delayed DDPG (Fujimoto et al., 2018).

    a' = clip(mu'(s') + clip(noise, -c, c)),  noise ~ N(0, target_noise^2)
    y = r + discount * min(Q'_1(s', a'), Q'_2(s', a'))

Both critics learn y in every update. The policy follows the first of them, and it and the target
networks move only in every `policy_delay`-th update.
"""

from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.algos.ddpg import DDPG
from rlkit.algos.off_policy import replay_on_rows, rows_of
from rlkit.checks import check_float, check_int
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.tracing.units import record_for, traceable
from rlkit.training.columns import MergedRow
from rlkit.types import SamplesData


class TD3(DDPG):
    """DDPG with three guards against overestimating Q: twin critics, noise and a delay.

    `qf` is a Q function, whose twin is a copy with new weights, or a list of Q functions.

    target_noise: the standard deviation of the noise on target actions, scaled to [-1, 1].
    target_noise_clip: the largest size of that noise, c.
    policy_delay: updates of the critics for each update of the policy.
    """

    n_critics = 2

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        qf: Any,
        *,
        target_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        policy_delay: int = 2,
        **kwargs: Any,
    ) -> None:
        self.target_noise = check_float("target_noise", target_noise, 0)
        self.target_noise_clip = check_float("target_noise_clip", target_noise_clip, 0)
        self.policy_delay = check_int("policy_delay", policy_delay)
        super().__init__(env, policy, qf, **kwargs)

    @traceable
    def target_actions(self, next_obs: Tensor) -> Tensor:
        actions, limit = super().target_actions(next_obs), self.target_noise_clip
        noise = (self.target_noise * torch.randn_like(actions)).clamp(-limit, limit)
        return self.bounds.clip(actions + self.bounds.radius * noise)

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        self.update_critics(samples_data)
        if (self.total_updates + 1) % self.policy_delay == 0:
            self.update_policy_and_targets(samples_data)

    def _replay_updates(
        self, itr: int, steps: SamplesData, rows: np.ndarray, row: MergedRow
    ) -> int:
        """Once both halves of `optimize_policy` have been recorded, let their records alternate."""
        delay = self.policy_delay
        if self.optimize_policy != MethodType(TD3.optimize_policy, self):
            return super()._replay_updates(itr, steps, rows, row)
        if self.total_updates % delay or len(rows) < delay:
            return 0
        minibatch = rows_of(steps, rows[0])
        policy = record_for(self.update_policy_and_targets, minibatch)
        if not (critics := policy and record_for(self.update_critics, minibatch)):
            return 0
        for done in range(0, len(rows), delay):
            cycle = rows[done : done + delay]
            if (n := replay_on_rows(critics, steps, cycle, row)) < delay:
                return done + n
            if not replay_on_rows(policy, steps, cycle[-1:], row):
                self.update_policy_and_targets(rows_of(steps, cycle[-1]))  # raises torch's error
                return done + delay
        return len(rows)
