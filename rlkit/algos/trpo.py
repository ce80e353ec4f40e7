"""Trust region policy optimisation (Schulman et al., 2015), and its truncated form."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from rlkit.algos.divergence import kl_from_now
from rlkit.algos.fast.fisher import closed_form_product
from rlkit.algos.fast.heads import has_closed_form, inherits
from rlkit.algos.samples import SamplesData, minibatches
from rlkit.algos.trust_region import TrustRegion
from rlkit.baselines.neural import MLPBaseline, fits_in_closed_form
from rlkit.optimizers.conjugate_gradient import (
    ConjugateGradientOptimizer,
    Product,
    Scalar,
    hessian_product,
)
from rlkit.policies.stochastic import evaluation_mode
from rlkit.run.context import one_blas_thread
from rlkit.samplers.paths import Path

# A Fisher product holds the graph of at most this many steps, and of fewer for large observations.
_CHUNK_STEPS, _CHUNK_NUMBERS = 2**15, 2**24


def _chunk_size(width: int) -> int:
    return max(1, min(_CHUNK_STEPS, _CHUNK_NUMBERS // width))


class TRPO(TrustRegion):
    """Minimises `loss` subject to mean KL(old policy, new policy) <= `step_size`."""

    def loss(self, samples_data: SamplesData) -> Tensor:
        """-mean(new probability / old probability * advantage)"""
        log_prob = self.policy.distribution(samples_data).log_prob(samples_data["actions"])
        ratio = (log_prob - samples_data["old_log_prob"]).exp()
        return -(ratio * samples_data["advantages"]).mean()

    def constraint(self, samples_data: SamplesData) -> Scalar:
        """A function that gives the mean KL divergence from the policy as it is now."""
        kl = kl_from_now(self.policy, samples_data)
        return lambda: kl().mean()

    def fisher_product(self, samples_data: SamplesData) -> Product:
        """v -> F v, where F is the constraint's Hessian at the current trainable weights."""
        if self.optimizer.subsample_factor < 1:
            size = math.ceil(self.optimizer.subsample_factor * len(samples_data["observations"]))
            samples_data = next(minibatches(samples_data, size))
        n, width = samples_data["observations"].shape
        size = _chunk_size(width)
        chunks = [samples_data] if n <= size else list(minibatches(samples_data, size))
        if inherits(self, TRPO, "constraint") and has_closed_form(self.policy):
            return closed_form_product(self.policy, chunks)

        def term(chunk: SamplesData) -> Scalar:
            kl, share = self.constraint(chunk), len(chunk["observations"]) / n
            return lambda: share * kl()

        return hessian_product(list(map(term, chunks)), list(self.policy._trainable().values()))

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        with evaluation_mode(self.policy):  # with dropout on, no step could keep to the bound
            loss, kl = partial(self.loss, samples_data), self.constraint(samples_data)
            self._take_step(loss, kl, partial(self.fisher_product, samples_data))

    def _learn_from(self, itr: int, paths: list[Path]) -> SamplesData:
        """The workers' cores are idle now, so fit the baseline on one of them."""
        if getattr(self.sampler, "n_parallel", 1) == 1 or not self._step_ignores_fit(paths):
            return super()._learn_from(itr, paths)
        samples_data = self._estimate(itr, paths)
        with one_blas_thread(), ThreadPoolExecutor(1) as pool:  # both threads set and restore it
            fitted = pool.submit(self.baseline.fit, paths)
            self.optimize_policy(itr, samples_data)
            fitted.result()
        return samples_data

    def _step_ignores_fit(self, paths: list[Path]) -> bool:
        """No code of a user's runs, no state is shared, and only the fit draws random numbers."""
        hooks = "process_samples", "log_diagnostics", "optimize_policy"
        pieces = "optimize", "natural_step", "solve", "line_search"
        n_steps = sum(len(path["observations"]) for path in paths)
        return (
            inherits(self, TRPO, *hooks, "loss", "constraint", "fisher_product")
            and not callable(self.step_size)
            and inherits(self.optimizer, ConjugateGradientOptimizer, *pieces)
            and self.optimizer.subsample_factor == 1
            and n_steps <= _chunk_size(self.env.observation_space.flat_dim)
            and has_closed_form(self.policy)
            and fits_in_closed_form(self.baseline)
            and inherits(self.baseline, MLPBaseline, "fit")
            and {*self.policy.parameters(), *self.policy.buffers()}.isdisjoint(
                [*self.baseline.parameters(), *self.baseline.buffers()]
            )
        )


class TNPG(TRPO):
    """Truncated natural policy gradient: TRPO with one trial step and no backtracking."""

    _optimizer_defaults: ClassVar[dict[str, Any]] = {"max_backtracks": 1}
