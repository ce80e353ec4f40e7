"""Model-ensemble trust-region policy optimisation (Kurutach et al., 2018).

TRPO runs on imagined paths, in which each step goes through a random member of the ensemble, so
that the policy cannot lean on the faults of one model. Now and then every member scores the policy
by itself, and the steps stop once too few of them agree that it is still getting better.
"""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlkit import logger
from rlkit.algos.model_based.base import ModelBasedPolopt
from rlkit.algos.model_based.dynamics import DynamicsEnsemble
from rlkit.algos.model_based.rules import blown_up
from rlkit.checks import check_float, check_int
from rlkit.data.paths import PathBatch
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.types import Baseline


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
        return np.array([self._mean_return(itr, paths) for paths in by_member.values()])

    def _mean_return(self, itr: int, paths: PathBatch) -> float:
        """The mean return, in which the steps that a blow-up cut off count as the worst ones."""
        rewards = self._shaped_rewards(itr, paths, paths.steps["rewards"])
        n_cut = (self._longest_path - paths.lengths)[blown_up(paths)].sum()
        return (rewards.sum() + min(0, rewards.min()) * n_cut) / len(paths)
