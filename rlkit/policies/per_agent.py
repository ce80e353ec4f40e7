"""A policy for each agent of a multi-agent env."""

from collections.abc import Mapping
from typing import Any, Self

from torch import nn

from rlkit.checks import InputError
from rlkit.run.keys import Keys


class AgentPolicies(nn.Module):
    """From a dict that maps each of the env's agents to its policy. Index it by agent."""

    _keys = Keys(saved={"by_agent": "_by_agent"})

    def __init__(self, policies: Mapping[Any, Any]) -> None:
        super().__init__()
        if not isinstance(policies, Mapping) or not policies:
            raise InputError(
                f"AgentPolicies takes a dict from agents to policies, not {policies!r}"
            )
        self._by_agent = dict(policies)
        for index, (agent, policy) in enumerate(policies.items()):
            if isinstance(policy, type) or not hasattr(policy, "get_actions"):
                cause = getattr(policy, "message", f"it is {policy!r}")  # a sealed one explains
                raise InputError(f"the entry of {agent} is not a policy: {cause}")
            if isinstance(policy, nn.Module):
                self.add_module(str(index), policy)

    def __getitem__(self, agent: Any) -> Any:
        return self._by_agent[agent]

    def get_actions(
        self, observations: Mapping[Any, Any], deterministic: bool = False
    ) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Actions and agent infos by agent, for the dict that a PettingZoo env gives."""
        keywords = {"deterministic": True} if deterministic else {}
        actions, infos = {}, {}
        for agent, observation in observations.items():
            (actions[agent],), own = self[agent].get_actions([observation], **keywords)
            infos[agent] = {key: value[0] for key, value in own.items()}
        return actions, infos

    def __rlkit_summary__(self) -> dict[Any, Any]:
        return self._by_agent

    def __rlkit_to_plain__(self) -> dict[str, Any]:
        return {"policies": self._by_agent}

    @classmethod
    def __rlkit_from_plain__(cls, plain: dict[str, Any]) -> Self:
        return cls(plain["policies"])


def policies_in(policy: Any) -> list[Any]:
    """Each once, even if some agents share it."""
    return list(policy.children()) if isinstance(policy, AgentPolicies) else [policy]
