"""Multi-agent envs: from a team's paths to its agents', and back to the team's episodes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlkit.actors.base import make_actor
from rlkit.actors.team import TeamActor
from rlkit.checks import InputError
from rlkit.envs.batch.infos import take_rows
from rlkit.envs.batch.team import AGE, LEFT, REWARD, TERMINATED
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.rewards import team_return
from rlkit.envs.spec import EnvSpec, check_fit
from rlkit.samplers.agents import Agents, Stretch, check_agents
from rlkit.types import Actor, Episode, Path, Policy

_LATE = "late_rewards"  # (agents,), for those whose last steps lie in an earlier path of the team


def agents_of(env: EnvRecipe) -> Agents:
    return TeamOfAgents(env) if env.agents else Agents(env)


class TeamOfAgents(Agents):
    """The step loop sees the team as one env. Users get a path for each agent."""

    def actor_for(self, policy: Policy, deterministic: bool, params: Any = None) -> Actor:
        if params is not None:
            raise InputError("params, and so MAML, needs an env with one agent")
        policies = check_agents(policy, self.env.agents)
        for member in policies:
            if isinstance(made_for := getattr(member, "env_spec", None), EnvSpec):
                check_fit("policy", made_for, self.env.spec)
        actors = [make_actor(member, self.env.spec, deterministic) for member in policies]
        return TeamActor(actors, len(self.env.agents))

    def split(self, paths: list[Path], joins_observations: bool = False) -> list[Path]:
        agents = self.env.agents
        parts = [part for path in paths for part in _agent_paths(path, agents, joins_observations)]
        for part in (part for part in parts if _LATE in part):
            raise InputError(
                f"{agents[part[_LATE].nonzero()[0][0]]} got a reward after it had left, and an "
                "earlier batch held its last step. Sample with whole_paths=True, or let the env "
                "pay an agent when it leaves, or keep it in the episode until it has been paid"
            )
        return parts

    def split_for_totals(self, paths: list[Path]) -> list[Path]:
        return [part for path in paths for part in _agent_paths(path, self.env.agents, False)]

    def count_steps(self, paths: Sequence[Path]) -> int:
        return sum(len(stretch.timesteps) for stretch in self.stretches(paths))

    def stretches(self, paths: Sequence[Path]) -> Iterator[Stretch]:
        group: list[Path] = []
        for path, following in zip(paths, [*paths[1:], None], strict=False):
            group.append(path)
            is_envs_last = following is None or following["env_index"] != path["env_index"]
            if path["team_done"] or is_envs_last:
                steps = np.concatenate([member["team_timesteps"] for member in group])
                yield Stretch(group, range(steps.min(), steps.max() + 1), path["team_done"])
                group = []

    def add_rewards(self, episode: Episode, path: Path, discount: float) -> None:
        """Until the episode ends, returns and discounted returns are kept by agent, (2, agents).
        They are nan for an agent that has not acted."""
        sums = episode.setdefault("agent_returns", np.full((2, len(self.env.agents)), np.nan))
        last_discounts = episode.setdefault("last_discounts", np.ones(len(self.env.agents)))
        if _LATE in path:
            sums += path[_LATE], path[_LATE] * last_discounts
        index, discounts = path["agent_index"][0], discount ** path["team_timesteps"]
        if np.isnan(sums[0, index]):
            sums[:, index] = 0
        sums[:, index] += path["rewards"].sum(), (path["rewards"] * discounts).sum()
        last_discounts[index] = discounts[-1]

    def finish(self, episode: Episode) -> None:
        sums, _ = episode["agent_returns"], episode.pop("last_discounts")
        for key, vector in zip(("return", "discounted_return"), sums, strict=True):
            episode[key] = team_return(self.env.origin.reward_metric, vector)
        episode["agent_returns"] = dict(zip(self.env.agents, sums[0].tolist(), strict=True))


def _agent_paths(path: Path, agents: Sequence[Any], joins_observations: bool) -> list[Path]:
    """A path for each stay of each agent within a team's path.

    What an agent gets after a stay is added to the last step of that stay.
    """
    n, outcomes = len(path["rewards"]), path["env_infos"]["outcomes"]
    seen = np.concatenate([path["observations"], path["last_observation"][None]])
    seen, actions = (
        seen.reshape(n + 1, len(agents), -1),
        path["actions"].reshape(n, len(agents), -1),
    )
    per_actor = len(agents) // len(path["agent_infos"])
    paths, late = [], np.zeros(len(agents))
    for index, agent in enumerate(agents):
        outcome, env_infos = outcomes[:, index], path["env_infos"]["agents"].get(index, {})
        agent_infos = path["agent_infos"][str(index // per_actor)]
        acted = seen[:n, index, -1] > 0
        # Each step's reward goes to the agent's latest step, counted from 1. It is 0 if none.
        latest = np.maximum.accumulate(np.arange(1, n + 1) * acted)
        credited = np.bincount(latest, outcome[:, REWARD], n + 1)
        late[index], rewards = credited[0], credited[1:]
        edges = np.flatnonzero(np.diff(acted, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2).tolist():
            steps, (terminated, left) = slice(start, stop), outcome[stop - 1, [TERMINATED, LEFT]]
            paths.append(
                {
                    "observations": seen[steps, index, :-1].copy(),
                    "actions": actions[steps, index].copy(),
                    "rewards": rewards[steps].copy(),
                    "terminals": outcome[steps, TERMINATED] > 0,
                    "timesteps": outcome[steps, AGE].astype(int),
                    "env_infos": take_rows(env_infos, steps) if isinstance(env_infos, dict) else {},
                    "agent_infos": take_rows(agent_infos, (steps, index % per_actor)),
                    "truncated": bool(not terminated and (left or path["truncated"])),
                    "last_observation": seen[stop, index, :-1].copy(),
                    "env_index": path["env_index"],
                    "agent_id": agent,
                    "agent_index": np.full(stop - start, index),
                    "team_timesteps": path["timesteps"][steps].copy(),
                    "team_done": False,
                }
            )
            if joins_observations:
                goes_on = outcomes[stop - 1, :, TERMINATED] == 0
                paths[-1] |= _joined_observations(seen[start : stop + 1], goes_on & bool(left))
            elif "states" in path:
                last_state = path["states"][stop] if stop < n else path["last_state"]
                paths[-1].update(states=path["states"][steps].copy(), last_state=last_state.copy())
    if late.any():
        paths[0][_LATE] = late
    paths[-1]["team_done"] = bool(path["terminals"][-1] or path["truncated"])
    return paths


def _joined_observations(seen: np.ndarray, would_stay: np.ndarray) -> Path:
    """An agent's `states` and `last_state`, from the team's rows (T + 1, agents, obs_dim + 1).

    An absent agent's columns are zeros. A time limit takes agents out, but the value past it is
    that of a state with them. So the last state shows those of the last step that `would_stay`.
    """
    is_shown = seen[:, :, -1:] > 0
    is_shown[-1] |= is_shown[-2] & would_stay[:, None]
    joined = (seen[:, :, :-1] * is_shown).reshape(len(seen), -1)
    return {"states": joined[:-1], "last_state": joined[-1]}
