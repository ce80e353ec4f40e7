"""Actor-critic with a Kronecker-factored trust region (Wu et al., 2017).

It is A2C with the step eta F^-1 g, where g is the loss's gradient, and F is the Fisher matrix as
K-FAC approximates it. eta = min(learning_rate, sqrt(2 delta / g'F^-1 g)) keeps KL <= delta.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rlkit import logger
from rlkit.actors.base import state_dim_of
from rlkit.algos.a2c import A2C
from rlkit.algos.networks import shares_weights
from rlkit.baselines.critic import is_critic
from rlkit.baselines.shared import SharedBaseline
from rlkit.checks import InputError, check_float, check_int, check_positive
from rlkit.networks.divergence import kl_from_now
from rlkit.networks.modules import keeping_buffers
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.optimizers.kfac import KFAC
from rlkit.types import Baseline, SamplesData, Schedule

_MAX_BACKTRACKS = 10


class ACKTR(A2C):
    """A2C with natural gradients, from a running Kronecker factorisation of the Fisher matrix.

    step_size: the bound on the mean KL divergence of an update.
    value_step_size: the same for a separate baseline, as a unit Gaussian around scaled values.
    learning_rate: the most by which the natural gradient is multiplied, or a schedule.
    damping: added to the Fisher matrix's eigenvalues.
    factor_decay: how much of the running factors each update keeps.
    momentum: how much of the last step each step keeps.
    inverse_interval: updates between two eigendecompositions of the factors.
    """

    optimizer: KFAC

    allows_several_learners = False

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        baseline: Baseline,
        *,
        step_size: float = 0.002,
        value_step_size: float = 0.1,
        damping: float = 0.01,
        factor_decay: float = 0.99,
        momentum: float = 0.9,
        inverse_interval: int = 10,
        learning_rate: Schedule = 0.25,
        max_grad_norm: float | None = None,
        batch_size: int = 640,
        updates_per_itr: int = 10,
        center_adv: bool = True,
        **kwargs: Any,
    ) -> None:
        self.step_size = check_positive("step_size", step_size)
        self.value_step_size = check_positive("value_step_size", value_step_size)
        self.damping = check_positive("damping", damping)
        self.factor_decay = check_float("factor_decay", factor_decay, 0, 1)
        self.momentum = check_float("momentum", momentum, 0, 0.999)
        self.inverse_interval = check_int("inverse_interval", inverse_interval)
        kwargs.update(
            learning_rate=learning_rate, max_grad_norm=max_grad_norm, center_adv=center_adv
        )
        super().__init__(
            env, policy, baseline, batch_size=batch_size, updates_per_itr=updates_per_itr, **kwargs
        )

    def _make_optimizer(self, weights: list[nn.Parameter]) -> KFAC:
        layers = [
            type(m).__name__ for m in self.policy.modules() if isinstance(m, torch.nn.RNNBase)
        ]
        if layers or state_dim_of(self.policy):
            raise InputError(
                f"ACKTR cannot train {type(self.policy).__name__}: K-FAC here does not factor "
                f"recurrent layers{f', such as its {layers[0]}' if layers else ''}"
            )
        models: list[list[nn.Module]] = [[self.policy]]
        if isinstance(self.baseline, SharedBaseline):
            models = [[self.policy, self.baseline]]
        elif is_critic(self.baseline):
            is_one_model = shares_weights(self.policy, self.baseline.parameters())
            models = [[self.policy, self.baseline]] if is_one_model else [*models, [self.baseline]]
        return KFAC(
            models,
            [self.step_size, self.value_step_size],
            self.damping,
            self.factor_decay,
            self.momentum,
            self.inverse_interval,
        )

    def _sampled_log_likelihoods(self, batch: SamplesData) -> Tensor:
        """The log-likelihoods (N,) of new actions, and of values drawn around the critic's."""
        dist, values = self._distribution_and_values(batch)
        scores = dist.log_prob(dist.sample())
        if values is None:
            return scores
        return scores - (values.detach() + torch.randn_like(values) - values).square() / 2

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        kl = torch.no_grad()(kl_from_now(self.policy, samples_data))
        self.optimizer.bounds = [self.step_size, self.value_step_size]
        with keeping_buffers(self.policy, self.baseline):  # only the loss moves running statistics
            self.optimizer.update_curvature(lambda: self._sampled_log_likelihoods(samples_data))
        super().optimize_policy(itr, samples_data)
        # In new states the running estimate of F lags, and predicts far too small a KL.
        for _ in range(_MAX_BACKTRACKS):
            if (mean_kl := kl().mean().item()) <= self.step_size:
                break
            self.optimizer.shorten(0.9 * math.sqrt(self.step_size / mean_kl))
        logger.record_tabular("MeanKL", mean_kl)
