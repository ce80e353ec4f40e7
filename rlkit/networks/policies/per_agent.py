"""A policy for each agent of a multi-agent env."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from torch import nn

from rlkit.arrays import like
from rlkit.checks import InputError
from rlkit.networks.modules import Params, flat_weights, set_weights
from rlkit.types import Array, PlainData, Policy, PolicyForEachAgent, Summarized


class AgentPolicies(nn.Module, PolicyForEachAgent, Summarized, PlainData):
    """Holds a policy for each of the env's agents, given as a dict. Index it by agent."""

    def __init__(self, policies: Mapping[Any, Any]) -> None:
        super().__init__()
        if not isinstance(policies, Mapping) or not policies:
            raise InputError(
                f"AgentPolicies takes a dict from agents to policies, not {policies!r}"
            )
        self.by_agent = dict(policies)
        for index, (agent, policy) in enumerate(policies.items()):
            if isinstance(policy, type) or not hasattr(policy, "get_actions"):
                cause = getattr(policy, "message", f"it is {policy!r}")  # a sealed one explains
                raise InputError(f"the entry of {agent} is not a policy: {cause}")
            if isinstance(policy, nn.Module):
                self.add_module(str(index), policy)

    def __getitem__(self, agent: Any) -> Any:
        return self.by_agent[agent]

    def get_actions(
        self, observations: Mapping[Any, Any], deterministic: bool = False
    ) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Actions and agent infos by agent, for the dict that a PettingZoo env gives."""
        keywords = {"deterministic": True} if deterministic else {}
        actions, infos = {}, {}
        for agent, observation in observations.items():
            (actions[agent],), batched = self[agent].get_actions([observation], **keywords)
            infos[agent] = {key: value[0] for key, value in batched.items()}
        return actions, infos

    def get_param_values(self) -> np.ndarray:
        """A copy of the trainable weights of all the policies, as one vector."""
        return flat_weights(self)

    def set_param_values(self, values: Params) -> None:
        """Take weights from a vector like that of `get_param_values`, or from a dict by name."""
        set_weights(self, values)

    def summarize_settings(self) -> dict[Any, Any]:
        return self.by_agent

    def to_plain_data(self) -> dict[str, Any]:
        return {"policies": self.by_agent}

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        return cls(plain["policies"])


# Algorithms treat one policy and a policy for each agent alike, through these functions.


def policies_in(policy: Policy) -> list[Any]:
    """List the policy itself, or the distinct policies of a team's agents."""
    if not isinstance(policy, AgentPolicies):
        return [policy]
    return list({id(member): member for member in policy.by_agent.values()}.values())


def observations_for(
    network: object, policy: Policy, steps: Mapping[str, Any], agents: Sequence[Hashable]
) -> Array:
    """The observations among `steps` that a network learns from, (n, obs_dim).

    Those are the observations of its own agents if `policy` has one for each, and otherwise all.
    """
    observations = steps["observations"]
    if not isinstance(policy, AgentPolicies):
        return observations
    is_its_agent = np.array([policy[agent] is network for agent in agents])
    return observations[like(observations, is_its_agent)[steps["agent_index"]]]
