"""What a sampler does for several agents: their policies, their paths, and games with opponents."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlkit.actors.base import ActsThroughActor
from rlkit.actors.team import Lineup, policies_by_agent
from rlkit.arrays import on_host
from rlkit.checks import InputError
from rlkit.data.episodes import Episodes
from rlkit.data.paths import PathBatch
from rlkit.data.teams import OUTCOMES, unpadded
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import check_fit
from rlkit.envs.values import Agent
from rlkit.networks.policies.random import RandomPolicy
from rlkit.types import Columns, Policy, PolicyForEachAgent


def for_unlike_agents(policy: Policy, env: EnvRecipe) -> Any:
    """Refuse one policy for agents whose spaces differ, unless it is a `RandomPolicy`."""
    if not env.own_specs or isinstance(policy, PolicyForEachAgent):
        return policy
    if type(policy) is not RandomPolicy:
        raise InputError(
            f"the agents of {env.origin.name} differ in their spaces, so they cannot share a "
            "policy; give each its own, as in AgentPolicies({agent: MLPPolicy(spec) for agent, "
            "spec in env.agent_specs.items()}), or with --per-agent"
        )
    return Lineup({agent: RandomPolicy(spec) for agent, spec in env.agent_specs.items()})


def score_moves(policy: Policy, env: EnvRecipe, agent: int, moves: Columns) -> np.ndarray | None:
    """The log-probabilities (n,) of n separate moves of one agent, if its policy has any."""
    members = policies_by_agent(policy, env.agents)
    if not isinstance(member := members[agent % len(members)], ActsThroughActor):
        return None
    lengths = np.ones(len(moves["actions"]), int)
    paths = PathBatch.from_arrays(unpadded(moves, member.env_spec), lengths, {})
    return None if (scores := member.log_prob_of_steps(paths)) is None else on_host(scores)


def check_opponent(opponent: Any, env: EnvRecipe) -> Policy | None:
    """The policy for the other seats of a game, or None if the evaluated one acts for all agents.

    `opponent` is a policy, "random" or "self". None is "random" in a game with turns.
    """
    if opponent is None:
        opponent = "random" if env.takes_turns and len(env.agents) > 1 else "self"
    if opponent == "self":
        return None
    if len(env.agents) < 2:
        raise InputError(f"an opponent needs an env with several agents, unlike {env.origin.name}")
    if opponent == "random":
        opponent = RandomPolicy(env.spec)
    if isinstance(opponent, type) or not hasattr(opponent, "get_actions"):
        raise InputError(f"an opponent is a policy, 'random' or 'self', not {opponent!r}")
    for agent, member in _by_agent(opponent, env).items():
        if isinstance(member, ActsThroughActor):
            check_fit("opponent", member.env_spec, env.agent_specs[agent])
    return opponent


def seated(policy: Policy, opponent: Policy, env: EnvRecipe, seat: int) -> Any:
    """The policy in one seat, and in the others the opponent, which always draws its actions."""
    agent = env.agents[seat]
    by_agent = _by_agent(opponent, env) | {agent: _by_agent(policy, env)[agent]}
    return Lineup(by_agent, frozenset(env.agents) - {agent})


def _by_agent(policy: Policy, env: EnvRecipe) -> dict[Agent, Policy]:
    members = policies_by_agent(for_unlike_agents(policy, env), env.agents)
    return {agent: members[index % len(members)] for index, agent in enumerate(env.agents)}


def seen_from(seat: int, games: Episodes) -> Episodes:
    """The games with the returns of one seat. It wins if that is above every other seat's."""
    totals = dict(games.totals)
    returns, discounted = (
        _by_seat(totals[k]) for k in ("agent_returns", "agent_discounted_returns")
    )
    lead = returns[seat] - np.delete(returns, seat, 0).max(0)
    totals |= {"return": returns[seat], "discounted_return": discounted[seat]}
    totals |= dict(zip(OUTCOMES, (lead > 0, lead == 0, lead < 0), strict=True))
    return Episodes.from_totals(totals | {"seat": np.full(len(lead), seat)})


def _by_seat(returns: Mapping[Agent, np.ndarray]) -> np.ndarray:
    """An array (agents, games), with 0 for an agent whose turn never came."""
    return np.nan_to_num(np.array(list(returns.values())))
