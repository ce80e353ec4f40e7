"""Truncated quantile critics (Kuznetsov et al., 2020).

Each critic gives M quantiles q_i of the return, at the levels t_i = (i - 1/2) / M. The z_j are the
quantiles of all target critics at (s', a'), sorted, and without the highest few.

    y_j = r + discount * (z_j - alpha * log pi(a' | s')),  a' ~ pi(. | s')
    critics:  minimise  E[ |t_i - [u < 0]| * huber(u) ],  u = y_j - q_i(s, a)
    policy:   minimise  E[ alpha * log pi(a | s) - the mean of all q_i(s, a) ]

The temperature and the target networks are SAC's.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from rlkit import logger
from rlkit.algos.sac import SAC
from rlkit.checks import InputError, check_int
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.networks.q_functions import trial_values
from rlkit.tracing.units import traceable
from rlkit.types import SamplesData


class TQC(SAC):
    """SAC with critics of the return's distribution, whose highest quantiles are left out of the
    target. That corrects overestimation more finely than a minimum does.

    `qf` gives (N, n_quantiles), as `ContinuousMLPQFunction(env.spec, n_quantiles=25)` does.

    dropped_quantiles: how many of the highest quantiles are left out, for each critic.
    """

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        qf: Any,
        *,
        dropped_quantiles: int = 2,
        **kwargs: Any,
    ) -> None:
        self.dropped_quantiles = check_int("dropped_quantiles", dropped_quantiles, at_least=0)
        super().__init__(env, policy, qf, **kwargs)
        shape = trial_values(self.critics, self.env.spec, [0, 1, 2]).shape
        if len(shape) != 3 or shape[2] <= self.dropped_quantiles:
            raise InputError(
                f"TQC drops {self.dropped_quantiles} quantiles of each critic, so its Q function "
                "must give more for each row, as with n_quantiles=25"
            )

    @traceable
    def targets(self, samples_data: SamplesData) -> Tensor:
        """The y_j of each step, (N, n_critics * (n_quantiles - dropped_quantiles))."""
        next_obs = samples_data["next_observations"]
        next_actions, log_prob = self.draw_actions(next_obs)
        pooled = self.target_critics(next_obs, next_actions).transpose(0, 1).flatten(1)
        n_kept = pooled.shape[1] - self.dropped_quantiles * len(self.critics)
        penalty = self.temperature_at(next_obs) * log_prob
        soft_values = pooled.sort(1).values[:, :n_kept] - penalty[:, None]
        return samples_data["rewards"][:, None] + samples_data["discounts"][:, None] * soft_values

    @traceable
    def critic_loss(self, samples_data: SamplesData) -> tuple[Tensor, dict[str, Tensor]]:
        """The sum of the critics' quantile losses. The error of their means, `td_errors` (N,),
        becomes a step's priority."""
        with torch.no_grad():
            targets = self.targets(samples_data)
        q = self.critics(samples_data["observations"], samples_data["actions"])
        levels = (torch.arange(q.shape[2], device=q.device).to(q) + 0.5) / q.shape[2]
        # Each pair has the index (j, critic, step, i). With j first, the mean over it is quick.
        y_j, q_i = torch.broadcast_tensors(targets.T[:, None, :, None], q)
        shares = torch.where(y_j < q_i, 1 - levels, levels)
        losses = (shares * huber_loss(q_i, y_j, reduction="none")).mean(0)
        logger.record_tabular("AverageQ", q.mean())
        loss = (samples_data["weights"] * losses.mean(2).sum(0)).mean()
        return loss, {"td_errors": (q.mean(2) - targets.mean(1)).abs().mean(0)}

    @traceable
    def action_values(self, observations: Tensor, actions: Tensor) -> Tensor:
        return self.critics(observations, actions).mean(2).mean(0)
