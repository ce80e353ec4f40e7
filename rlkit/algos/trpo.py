"""Trust region policy optimisation (Schulman et al., 2015), and its truncated form.

    maximise    E[ pi(a | s) / pi_old(a | s) * A(s, a) ]
    subject to  E[ KL(pi_old(. | s), pi(. | s)) ] <= delta

With g the objective's gradient and F the constraint's Hessian, conjugate gradients solve F x = g.
The step sqrt(2 delta / x'Fx) x is then shrunk until the objective rises and the constraint holds.
"""

from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from rlkit.algos.batch_polopt import BatchPolopt
from rlkit.algos.networks import require_policy_gradient, require_second_derivative
from rlkit.data.samples_data import require_old_log_prob
from rlkit.networks.divergence import probability_ratio
from rlkit.networks.layers import second_derivatives
from rlkit.networks.modules import evaluation_mode, networks_of
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.optimizers.conjugate_gradient import ConjugateGradientOptimizer, Product, Scalar
from rlkit.optimizers.fisher import MeanKL, fisher_product
from rlkit.optimizers.trust_region import check_optimizer, trust_region_step
from rlkit.training.schedules import check_schedule, value_at
from rlkit.types import Baseline, SamplesData, Schedule


class TRPO(BatchPolopt):
    """Minimises `loss` subject to mean KL(old policy, new policy) <= `step_size`.

    step_size: the bound on the mean KL divergence of an update, or a schedule.
    optimizer: a ConjugateGradientOptimizer to use.
    optimizer_args: or else the arguments of one.
    """

    policy: StochasticPolicy
    trains_agent_policies = True
    _optimizer_defaults: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        baseline: Baseline,
        *,
        step_size: Schedule = 0.01,
        optimizer: ConjugateGradientOptimizer | None = None,
        optimizer_args: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.step_size = check_schedule("step_size", step_size, 1e-12)
        self.optimizer = check_optimizer(optimizer, optimizer_args, **self._optimizer_defaults)
        super().__init__(env, policy, baseline, **kwargs)
        require_policy_gradient(policy, type(self))
        if type(self).fisher_product is TRPO.fisher_product:
            require_second_derivative(policy, type(self))

    def loss(self, samples_data: SamplesData) -> Tensor:
        """-mean(new probability / old probability * advantage)"""
        ratio = probability_ratio(self.policy.distribution(samples_data), samples_data)
        return -(ratio * samples_data["advantages"]).mean()

    def constraint(self, samples_data: SamplesData) -> Scalar:
        """A function that gives the mean KL divergence from the policy as it is now."""
        return MeanKL(self.policy, samples_data)

    def fisher_product(self, samples_data: SamplesData) -> Product:
        """v -> F v, where F is the constraint's Hessian at the current trainable weights."""
        share = self.optimizer.subsample_factor
        return fisher_product(self.policy, samples_data, self.constraint, share)

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        require_old_log_prob(samples_data)
        # With dropout on, no step could keep to the bound.
        with evaluation_mode(*networks_of(self)), second_derivatives():
            trust_region_step(
                self.optimizer,
                self.policy,
                loss=partial(self.loss, samples_data),
                kl=self.constraint(samples_data),
                fisher=partial(self.fisher_product, samples_data),
                max_kl=value_at(self.step_size, self.progress),
            )


class TNPG(TRPO):
    """Truncated natural policy gradient: TRPO with one trial step and no backtracking."""

    _optimizer_defaults: ClassVar[dict[str, Any]] = {"max_backtracks": 1}
