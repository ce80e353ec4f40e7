"""A policy for each agent of a multi-agent env."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, kl_divergence, register_kl

from rlkit.arrays import like
from rlkit.checks import InputError
from rlkit.data.minibatches import take_steps
from rlkit.data.teams import unpadded
from rlkit.networks.distributions import differentiable_entropy
from rlkit.networks.modules import Params, flat_weights, set_weights
from rlkit.tracing.marks import refuse_tracing
from rlkit.types import Array, PlainData, Policy, PolicyForEachAgent, Summarized


class ByAgent(Distribution):
    """The distribution at N steps, of which `parts[i]` has those in `rows[i]`.

    A part reads as many columns of the padded actions as its agent has.
    """

    def __init__(self, parts: Sequence[Distribution], rows: Sequence[Tensor]) -> None:
        self.parts, self.rows, self._places = parts, rows, torch.cat(list(rows)).argsort()
        super().__init__(self._places.shape, validate_args=False)

    def joined(self, values: Iterable[Tensor]) -> Tensor:
        """Put the parts' values into the order of the steps, (N,)."""
        return torch.cat(list(values))[self._places]

    def log_prob(self, value: Tensor) -> Tensor:
        pairs = zip(self.parts, self.rows, strict=True)
        return self.joined(p.log_prob(value[rows, : p.event_shape[0]]) for p, rows in pairs)

    def entropy(self) -> Tensor:
        return self.joined(map(differentiable_entropy, self.parts))


@register_kl(ByAgent, ByAgent)
def _kl_by_agent(old: ByAgent, new: ByAgent) -> Tensor:
    return old.joined(map(kl_divergence, old.parts, new.parts))


class AgentPolicies(nn.Module, PolicyForEachAgent, Summarized, PlainData):
    """Holds a policy for each of the env's agents, given as a dict. Index it by agent."""

    _not_saved = ("env_agents",)
    env_agents: Sequence[Any] = ()  # in the order of `agent_index`; an on-policy algorithm sets it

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

    def distribution(
        self, samples_data: Mapping[str, Any], params: Mapping[str, Tensor] | None = None
    ) -> Distribution:
        """The distribution at each step of an algorithm's `samples_data`, from the step's agent's
        policy. It has `log_prob`, `entropy` and a KL divergence. `params` are weights by name."""
        if not self.env_agents:
            raise InputError("outside of training, ask one agent's policy for its distribution")
        refuse_tracing("each agent's policy has other steps in every minibatch")
        indices, parts, rows = samples_data["agent_index"], [], []
        names = {id(weight): name for name, weight in self.named_parameters()} if params else {}
        for index in indices.unique().tolist():
            member = self[self.env_agents[index]]
            rows.append((indices == index).nonzero()[:, 0])
            steps = unpadded(take_steps(dict(samples_data), rows[-1]), member.env_spec)
            own = params and {name: params[names[id(w)]] for name, w in member.named_parameters()}
            parts.append(member.distribution(steps, own))
        return ByAgent(parts, rows)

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
    network: Any, policy: Policy, steps: Mapping[str, Any], agents: Sequence[Hashable]
) -> Array:
    """The observations among `steps` that a network learns from, (n, obs_dim).

    Those are the observations of its own agents if `policy` has one for each, and otherwise all.
    """
    observations = steps["observations"]
    if not isinstance(policy, AgentPolicies):
        return observations
    is_its_agent = np.array([policy[agent] is network for agent in agents])
    rows = like(observations, is_its_agent)[steps["agent_index"]]
    return observations[rows, : network.env_spec.observation_space.flat_dim]
