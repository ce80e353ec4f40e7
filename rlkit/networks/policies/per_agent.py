"""A policy for each agent of a multi-agent env."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.checks import InputError
from rlkit.networks.modules import evaluation_mode
from rlkit.types import Path, PlainData, Policy, PolicyForEachAgent, SamplesData, Summarized

if TYPE_CHECKING:
    from rlkit.networks.policies.q_policy import QPolicy


class AgentPolicies(nn.Module, PolicyForEachAgent, Summarized, PlainData):
    """From a dict that maps each of the env's agents to its policy. Index it by agent."""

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

    def summarize_settings(self) -> dict[Any, Any]:
        return self.by_agent

    def to_plain_data(self) -> dict[str, Any]:
        return {"policies": self.by_agent}

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        return cls(plain["policies"])


# Algorithms treat one policy and a policy for each agent alike, through these functions.


def policies_in(policy: Policy) -> list[Any]:
    """Each once, even if some agents share it."""
    if not isinstance(policy, AgentPolicies):
        return [policy]
    return list({id(member): member for member in policy.by_agent.values()}.values())


def paths_by_policy(policy: Policy, paths: list[Path]) -> list[tuple[Policy, list[Path]]]:
    """Each of `policies_in(policy)`, with the paths of its agents."""
    if not isinstance(policy, AgentPolicies):
        return [(policy, paths)]
    return [
        (member, [path for path in paths if policy[path["agent_id"]] is member])
        for member in policies_in(policy)
    ]


def observations_for(network: Any, policy: Policy, steps: Path, agents: Sequence[Any]) -> Any:
    """The observations among replayed steps that a network learns from: those of its agents if
    `policy` has one for each, and otherwise all."""
    if not isinstance(policy, AgentPolicies):
        return steps["observations"]
    is_its_agent = np.array([policy[agent] is network for agent in agents])
    return steps["observations"][is_its_agent[steps["agent_index"]]]


def q_values_of(
    policy: "QPolicy | AgentPolicies", samples_data: SamplesData, key: str, agents: Sequence[Any]
) -> Tensor:
    """(N, n_actions) at the observations under `key`, each row from its own agent's network."""
    if not isinstance(policy, AgentPolicies):
        return policy.q_values(samples_data[key])
    indices = samples_data["agent_index"]
    by_agent = []
    for index in indices.unique().tolist():
        member, rows = policy[agents[index]], samples_data[key][indices == index]
        with evaluation_mode(member) if len(rows) == 1 else nullcontext():  # no batch statistics
            by_agent.append(member.q_values(rows))
    return torch.cat(by_agent)[indices.argsort(stable=True).argsort()]
