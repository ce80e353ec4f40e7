"""Exploring around a policy's deterministic action."""

from typing import Any

from rlkit.actors.base import ActsThroughActor, actor_for_policy
from rlkit.actors.exploring import NoisyActor
from rlkit.envs.bounds import require_finite_box
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.types import Actor, ActorRows


class NoisyPolicy(ActsThroughActor):
    """Adds Gaussian noise, and clips to the bounds. `std` is for actions scaled to [-1, 1]."""

    def __init__(self, policy: StochasticPolicy, std: float) -> None:
        self.policy, self.std, self.env_spec = policy, std, policy.env_spec

    def make_actor(
        self, deterministic: bool = False, params: Any = None, rows: ActorRows = "apart"
    ) -> Actor:
        actor = actor_for_policy(self.policy, self.env_spec, True, params, rows)
        low, high = require_finite_box(self.action_space, "exploration noise")
        return actor if deterministic else NoisyActor(actor, self.std * (high - low) / 2, low, high)
