"""The actor for an env with one agent, or for a team."""

from collections.abc import Sequence
from typing import Any

from rlkit.actors.base import actor_for_policy
from rlkit.actors.team import TeamActor
from rlkit.checks import InputError
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import EnvSpec, check_fit
from rlkit.types import Actor, Policy


def actor_for(env: EnvRecipe, policy: Policy, deterministic: bool, params: Any = None) -> Actor:
    policies = check_agents(policy, env.agents)
    if not env.agents:
        return actor_for_policy(policy, env.spec, deterministic, params)
    if params is not None:
        raise InputError("params, and so MAML, needs an env with one agent")
    for member in policies:
        if isinstance(made_for := getattr(member, "env_spec", None), EnvSpec):
            check_fit("policy", made_for, env.spec)
    actors = [actor_for_policy(member, env.spec, deterministic) for member in policies]
    return TeamActor(actors, len(env.agents))


def check_agents(policy: Policy, agents: Sequence[Any]) -> list[Policy]:
    """A policy for each of the agents, in their order, or one that all of them share."""
    by_agent = getattr(policy, "by_agent", None)
    if by_agent is None:
        return [policy]
    if set(by_agent) != set(agents):
        raise InputError(
            f"there are policies for the agents {list(by_agent)}, but the env's are {list(agents)}"
        )
    return [by_agent[agent] for agent in agents]
