"""Model-ensemble trust-region policy optimisation (Kurutach et al., 2018).

TRPO runs on imagined paths, in which each step goes through a random member of the ensemble, so
that the policy cannot lean on the faults of one model. Now and then every member scores the policy
by itself, and the steps stop once too few of them agree that it is still getting better.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from rlkit import logger
from rlkit.algos.model_based.base import ModelBasedPolopt
from rlkit.algos.model_based.dynamics import DynamicsEnsemble
from rlkit.checks import check_float, check_int
from rlkit.optimizers.fisher import MeanKL, fisher_product
from rlkit.optimizers.trust_region import trust_region_step
from rlkit.policies.divergence import probability_ratio
from rlkit.policies.layers import second_derivatives
from rlkit.policies.modules import evaluation_mode
from rlkit.policies.stochastic import StochasticPolicy
from rlkit.training.schedules import value_at
from rlkit.types import Baseline, SamplesData


class METRPO(ModelBasedPolopt):
    """TRPO in an ensemble of learned models. An iteration keeps the last policy that they approved.

    validation_interval: policy steps between two scorings by the members.
    agreement: the share of the members that must score a policy above the last approved one.
    patience: stop after this many policy steps without an approval.
    """

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        baseline: Baseline,
        dynamics: DynamicsEnsemble,
        *,
        validation_interval: int = 5,
        agreement: float = 0.7,
        patience: int = 25,
        **kwargs: Any,
    ) -> None:
        self.validation_interval = check_int("validation_interval", validation_interval)
        self.agreement = check_float("agreement", agreement, 0, 1)
        self.patience = check_int("patience", patience)
        super().__init__(env, policy, baseline, dynamics, **kwargs)

    def improve_policy(self, itr: int, steps: Iterator[int]) -> None:
        approved, scores, approved_at = copy.deepcopy(self.policy.state_dict()), self.scores(itr), 0
        with self.model_sampler(itr) as sampler:
            for n_steps, _ in enumerate(steps, 1):
                paths = sampler.obtain_samples(itr, log_prefix="Imagined")
                self.optimize_policy(itr, *self.process_imagined(itr, [paths]))
                if n_steps % self.validation_interval and n_steps < self.policy_steps:
                    continue
                new_scores = self.scores(itr)
                logger.record_tabular("ModelAgreement", share := np.mean(new_scores > scores))
                if share >= self.agreement:
                    approved = copy.deepcopy(self.policy.state_dict())
                    scores, approved_at = new_scores, n_steps
                elif n_steps - approved_at >= self.patience:
                    break
        self.policy.load_state_dict(approved)

    def scores(self, itr: int) -> np.ndarray:
        """The policy's mean return in each member, (n_models,). All scorings of an iteration have
        the same starts and the same noise, so they differ only through the policy."""
        with self.model_sampler(itr, "validation") as sampler:
            members = sampler.sample_tasks(self.dynamics.n_models)
            by_member = sampler.obtain_samples(
                itr, n_paths=sampler.n_envs, reset_args=members, return_dict=True, log=False
            )
        return np.array([np.mean([p["rewards"].sum() for p in its]) for its in by_member.values()])

    def loss(self, samples_data: SamplesData) -> Tensor:
        """-mean(new probability / old probability * advantage)"""
        ratio = probability_ratio(self.policy.distribution(samples_data), samples_data)
        return -(ratio * samples_data["advantages"]).mean()

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        """One trust-region step on a batch of imagined paths."""
        kl_on, share = partial(MeanKL, self.policy), self.optimizer.subsample_factor
        with evaluation_mode(self.policy), second_derivatives():
            trust_region_step(
                self.optimizer,
                self.policy,
                loss=partial(self.loss, samples_data),
                kl=kl_on(samples_data),
                fisher=partial(fisher_product, self.policy, samples_data, kl_on, share),
                max_kl=value_at(self.step_size, self.progress),
            )
