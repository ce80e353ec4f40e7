"""TD3 with behaviour cloning (Fujimoto and Gu, 2021), for learning from a dataset.

    policy:  minimise  E[ -lambda * Q_1(s, mu(s)) + (mu(s) - a)^2 ],  lambda = alpha / E|Q_1|

No gradient passes through lambda. The critics learn as in TD3.
"""

from typing import Any

from torch import Tensor

from rlkit import logger
from rlkit.algos.td3 import TD3
from rlkit.checks import check_float
from rlkit.networks.distributions import central_action
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.tracing.units import traceable
from rlkit.types import SamplesData


class TD3BC(TD3):
    """TD3 whose policy also stays near the replayed actions, scaled to [-1, 1].

    The paper standardises observations, so make the networks with `normalize_obs=True`.

    alpha: the weight of Q, over its mean size, beside the cloning loss. 0 only clones.
    """

    def __init__(
        self, env: Any, policy: StochasticPolicy, qf: Any, *, alpha: float = 2.5, **kwargs: Any
    ) -> None:
        self.alpha = check_float("alpha", alpha, 0)
        super().__init__(env, policy, qf, **kwargs)

    @traceable
    def policy_loss(self, samples_data: SamplesData) -> Tensor:
        actions = self.bounds.clip(central_action(self.policy.distribution(samples_data)))
        q = self.qf(samples_data["observations"], actions)
        errors = (actions - self.bounds.clip(samples_data["actions"])) / self.bounds.radius
        logger.record_tabular("CloningLoss", cloning_loss := errors.square().mean())
        return cloning_loss - self.alpha * q.mean() / q.detach().abs().mean().clamp(min=1e-8)
