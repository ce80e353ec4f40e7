"""CrossQ (Bhatt et al., 2024): SAC without target networks.

    Q_i(s, a) and Q_i(s', a') come from one batch,  a' ~ pi(. | s')
    y = r + discount * (min_i Q_i(s', a') - alpha * log pi(a' | s')),  with no gradient
    critics:  minimise  E[ (Q_i(s, a) - y)^2 ]

The critics normalise their batches, and so both halves are scaled by the statistics of their
mixture. The policy and the temperature learn as in SAC, in every `policy_delay`-th update.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from rlkit.algos.sac import SAC
from rlkit.checks import InputError, check_int
from rlkit.networks.encoders.batch_renorm import BatchRenormMLP
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.networks.q_functions import ContinuousMLPQFunction, one_value_each, trial_values
from rlkit.tracing.units import traceable
from rlkit.training.signature import refuse_arguments
from rlkit.types import SamplesData, Schedule


class CrossQ(SAC):
    """SAC whose critics are kept stable by batch renormalisation, in place of target networks.

    Make `qf` and the policy with `batch_renorm=True`. The critics should be the wider.

    policy_delay: updates of the critics for each update of the policy and the temperature.
    """

    has_target_critics = False
    refused_arguments: ClassVar = SAC.refused_arguments | {"tau": "CrossQ has no target networks"}

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        qf: Any,
        *,
        policy_delay: int = 3,
        learning_rate: Schedule = 1e-3,
        **kwargs: Any,
    ) -> None:
        refuse_arguments(self.refused_arguments, kwargs)
        self.policy_delay = check_int("policy_delay", policy_delay)
        super().__init__(env, policy, qf, learning_rate=learning_rate, **kwargs)
        check_int("minibatch_size", self.minibatch_size, at_least=2)
        if type(self).critic_loss is CrossQ.critic_loss:
            one_value_each(trial_values(self.critics, self.env.spec, [0, 1, 2]))
            if type(self).targets is not SAC.targets:
                raise InputError("CrossQ never calls targets; override critic_loss instead")
        for critic in self.critics:
            if (
                type(critic) is ContinuousMLPQFunction
                and type(critic.network) is not BatchRenormMLP
            ):
                raise InputError("CrossQ needs a Q function that is made with batch_renorm=True")
        for group in *self.policy_optimizer.param_groups, *self.qf_optimizer.param_groups:
            group["betas"] = 0.5, 0.999

    @traceable
    def critic_loss(self, samples_data: SamplesData) -> tuple[Tensor, dict[str, Tensor]]:
        """SAC's loss, with the targets from the same call of the critics as the values."""
        next_obs = samples_data["next_observations"]
        with torch.no_grad():
            next_actions, log_prob = self.draw_actions(next_obs)
        obs = torch.cat([samples_data["observations"], next_obs])
        actions = torch.cat([samples_data["actions"], next_actions])
        q, next_q = self.critics(obs, actions).chunk(2, 1)
        soft_value = next_q.detach().amin(0) - self.temperature_at(next_obs) * log_prob
        targets = samples_data["rewards"] + samples_data["discounts"] * soft_value
        return self.squared_errors(q, targets, samples_data["weights"])

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        self.update_critics(samples_data)
        if (self.total_updates + 1) % self.policy_delay == 0:
            self.update_policy(samples_data)
