"""Model-based meta-policy optimisation (Clavera et al., 2018).

Each member of the ensemble is a task for MAML. With pi_k the policy after one policy-gradient step
on paths that member k imagined:

    maximise    the mean over k of E[ pi_k(a | s) / pi_k,old(a | s) * A(s, a) ]
    subject to  the mean over k of E[ KL(pi_k,old, pi_k) ] <= delta

The policy so learns what the models share, and leaves what they differ on to that one step. The
adapted policies collect the real data, which makes it more varied.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from rlkit import logger
from rlkit.actors.base import state_dim_of
from rlkit.algos.maml.inner import InnerLoop
from rlkit.algos.model_based.base import ModelBasedPolopt
from rlkit.algos.model_based.dynamics import DynamicsEnsemble
from rlkit.algos.networks import require_second_derivative
from rlkit.checks import InputError, check_float
from rlkit.envs.copies.env_set import rows_of_instance
from rlkit.envs.recipe import make_env
from rlkit.networks.modules import Weights
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.optimizers.conjugate_gradient import Product, Scalar
from rlkit.samplers.vectorized import VectorizedSampler
from rlkit.types import Baseline, Path, SamplesData


class MBMPO(ModelBasedPolopt):
    """MAML with TRPO's outer step, over an ensemble of learned models.

    inner_lr: the size of the step that adapts the policy to a member.
    n_envs: real envs, a multiple of the number of members, which is the default.
    """

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        baseline: Baseline,
        dynamics: DynamicsEnsemble,
        *,
        inner_lr: float = 0.001,
        n_envs: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.inner_lr = check_float("inner_lr", inner_lr, at_least=0)
        if n_envs is None and isinstance(dynamics, DynamicsEnsemble):
            n_envs = rows_of_instance(env := make_env(env)) or dynamics.n_models
        super().__init__(env, policy, baseline, dynamics, n_envs=n_envs, **kwargs)
        if self.n_envs % dynamics.n_models:
            raise InputError(f"n_envs must be a multiple of n_models, {dynamics.n_models}")
        if state_dim_of(policy):
            raise InputError(f"MBMPO cannot adapt {type(policy).__name__}, which is recurrent")
        if self.optimizer.subsample_factor < 1:
            raise InputError("MBMPO takes no subsample_factor; lower imagined_batch_size instead")
        require_second_derivative(policy, type(self))
        self.inner_loop = InnerLoop(policy)
        self.adapted_weights: list[Weights] = []  # for each member

    def obtain_samples(self, itr: int) -> list[Path]:
        if not self.adapted_weights:
            return super().obtain_samples(itr)
        weights = self.adapted_weights
        return self.sampler.obtain_samples(itr, params=weights, batch_size=self.batch_size)

    def improve_policy(self, itr: int, steps: Iterator[int]) -> None:
        self.inner_loop.policy = self.policy
        with self.model_sampler(itr) as sampler:
            start, before, adapted = self._adapt(itr, sampler)
            for _ in steps:
                after = self._imagine(itr, sampler, adapted, "Adapted")
                groups = self.inner_loop.groups([before, after], [start, adapted])
                self.optimize_policy(itr, {"steps": [before, after], "groups": groups})
                start, before, adapted = self._adapt(itr, sampler)
        self.adapted_weights = adapted

    def _adapt(
        self, itr: int, sampler: VectorizedSampler
    ) -> tuple[list[Weights], list[SamplesData], list[Weights]]:
        """Adapt to each member. Returns the first weights, the batches, and the adapted weights."""
        start = self.inner_loop.start(self.dynamics.n_models)
        batches = self._imagine(itr, sampler, None)
        return start, batches, self.inner_loop.advance(start, batches, self.inner_lr)

    def _imagine(
        self, itr: int, sampler: VectorizedSampler, weights: list[Weights] | None, prefix: str = ""
    ) -> list[SamplesData]:
        """A batch from each member, under that member's weights or else the policy's."""
        members = sampler.sample_tasks(self.dynamics.n_models)
        with logger.tabular_prefix(prefix):
            by_member = sampler.obtain_samples(
                itr, reset_args=members, params=weights, return_dict=True, log_prefix="Imagined"
            )
            return self.process_imagined(itr, list(by_member.values()), weights)

    def loss(self, samples_data: SamplesData) -> Tensor:
        """The mean over the members of -mean(ratio * advantage), under the adapted weights."""
        inner = self.inner_loop
        return inner.mean_over_tasks(
            samples_data["groups"], self.inner_lr, lambda w, b, _: inner.loss(w[-1], b[-1])
        )

    def constraint(self, samples_data: SamplesData) -> Scalar:
        """A function that gives the adapted policies' mean KL divergence from what they are now."""
        return partial(self.inner_loop.mean_kl, samples_data["groups"], self.inner_lr)

    def fisher_product(self, samples_data: SamplesData) -> Product:
        return self.inner_loop.fisher_product(samples_data["groups"], self.inner_lr)
