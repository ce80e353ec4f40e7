"""Multi-agent envs: from a team's paths to its agents', and back."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlkit.actors.base import make_actor
from rlkit.actors.team import TeamActor
from rlkit.checks import InputError
from rlkit.envs.batch.team import AGE, LEFT, REWARD, TERMINATED
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import EnvSpec, check_fit
from rlkit.samplers.infos import take_rows
from rlkit.types import Actor, Path


def actor_for(policy: Any, env: EnvRecipe, deterministic: bool, params: Any = None) -> Actor:
    by_agent = getattr(policy, "_by_agent", None)
    if by_agent is not None and set(by_agent) != set(env.agents):
        raise InputError(
            f"there are policies for the agents {list(by_agent)}, but the env's are "
            f"{list(env.agents)}"
        )
    if not env.agents:
        return make_actor(policy, env.spec, deterministic, params)
    if params is not None:
        raise InputError("params, and so MAML, needs an env with one agent")
    policies = [policy] if by_agent is None else [by_agent[agent] for agent in env.agents]
    for own in policies if by_agent else ():
        if isinstance(made_for := getattr(own, "env_spec", None), EnvSpec):
            check_fit("policy", made_for, env.spec)
    actors = [make_actor(own, env.spec, deterministic) for own in policies]
    return TeamActor(actors, len(env.agents))


def agent_paths(path: Path, agents: Sequence[Any]) -> list[Path]:
    """A path for each stay of each agent within a team's path."""
    n, outcomes = len(path["rewards"]), path["env_infos"]["outcomes"]
    seen = np.concatenate([path["observations"], path["last_observation"][None]])
    seen, actions = (
        seen.reshape(n + 1, len(agents), -1),
        path["actions"].reshape(n, len(agents), -1),
    )
    per_actor = len(agents) // len(path["agent_infos"])
    paths = []
    for index, agent in enumerate(agents):
        own, env_infos = outcomes[:, index], path["env_infos"]["agents"].get(index, {})
        agent_infos = path["agent_infos"][str(index // per_actor)]
        edges = np.flatnonzero(np.diff(seen[:n, index, -1] > 0, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2).tolist():
            steps, (terminated, left) = slice(start, stop), own[stop - 1, [TERMINATED, LEFT]]
            paths.append(
                {
                    "observations": seen[steps, index, :-1].copy(),
                    "actions": actions[steps, index].copy(),
                    "rewards": own[steps, REWARD].copy(),
                    "terminals": own[steps, TERMINATED] > 0,
                    "timesteps": own[steps, AGE].astype(int),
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
    paths[-1]["team_done"] = bool(path["terminals"][-1] or path["truncated"])
    return paths


def by_episode(paths: Sequence[Path]) -> Iterator[tuple[list[Path], range]]:
    """The agents' paths in each episode of a batch, and the episode's steps that they cover."""
    group: list[Path] = []
    for path, following in zip(paths, [*paths[1:], None], strict=False):
        group.append(path)
        if path["team_done"] or following is None or following["env_index"] != path["env_index"]:
            steps = np.concatenate([own["team_timesteps"] for own in group])
            yield group, range(steps.min(), steps.max() + 1)
            group = []


def count_steps(paths: Sequence[Path]) -> int:
    """Env steps. One step of a multi-agent env counts once."""
    if paths and "agent_id" in paths[0]:
        return sum(len(steps) for _, steps in by_episode(paths))
    return sum(len(path["rewards"]) for path in paths)
