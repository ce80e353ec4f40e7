"""A value function on the policy's own features."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rlkit.actors.random import trial_observations
from rlkit.baselines.base import Steps
from rlkit.baselines.critic import Critic
from rlkit.checks import InputError
from rlkit.networks.encoders.mlp import initialized
from rlkit.networks.modules import evaluation_mode
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.types import HasDistribution, PlainData


class SharedBaseline(Critic, PlainData):
    """A linear value head beside the policy's last linear layer: all before that is shared.

    A2C, A3C, PPO and ACKTR train it, and the trunk, in their own steps.
    """

    policy: StochasticPolicy

    def __init__(self, policy: StochasticPolicy) -> None:
        super().__init__()
        if not isinstance(policy, StochasticPolicy):
            raise InputError(f"SharedBaseline takes the policy, not a {type(policy).__name__}")
        policy.prepare_layers()
        vars(self)["policy"] = policy  # not as a submodule: its weights are not this one's
        self.env_spec = policy.env_spec
        self._layer_name = _last_linear(policy)
        self.head = initialized(nn.Linear(self._last_layer().in_features, 1), 0.01)

    def _last_layer(self) -> nn.Linear:
        layer = self.policy.get_submodule(self._layer_name)
        assert isinstance(layer, nn.Linear)
        return layer

    def distribution_and_values(
        self, policy: HasDistribution, samples_data: Mapping[str, Any]
    ) -> tuple[Distribution, Tensor]:
        features: list[Tensor] = []
        with self._last_layer().register_forward_pre_hook(
            lambda _, inputs: features.extend(inputs)
        ):
            dist = self.policy.distribution(samples_data)
        return dist, self.head(features[-1])[:, 0]

    @torch.no_grad()
    def predict_steps(self, steps: Steps) -> Tensor:
        with evaluation_mode(self.policy):
            return self._in_reward_units(self.distribution_and_values(self.policy, steps)[1])

    def trial_outputs(self, rows: list[int]) -> Tensor:
        steps = {"observations": trial_observations(self.policy.observation_space, rows)}
        with evaluation_mode(self.policy):
            return self.distribution_and_values(self.policy, steps)[1]

    def to_plain_data(self) -> dict[str, Any]:
        return {"policy": self.policy, "state": self.state_dict()}

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        if not isinstance(plain["policy"], StochasticPolicy):
            return plain["policy"]  # a placeholder for a pickle that was not trusted
        baseline = cls(plain["policy"])
        baseline.load_state_dict(plain["state"])
        return baseline


@torch.no_grad()
def _last_linear(policy: StochasticPolicy) -> str:
    """The name of the last linear layer that a forward pass runs."""
    ran: list[str] = []
    with ExitStack() as hooks, evaluation_mode(policy):
        for name, module in policy.named_modules():
            if isinstance(module, nn.Linear):
                hook = module.register_forward_pre_hook(lambda *_, name=name: ran.append(name))
                hooks.enter_context(hook)
        policy.distribution({"observations": torch.ones(1, policy.observation_space.flat_dim)})
    if not ran:
        raise InputError(f"SharedBaseline finds no nn.Linear in {type(policy).__name__}")
    return ran[-1]
