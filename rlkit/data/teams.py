"""Multi-agent envs: from a team's paths to its agents', and back to the team's episodes.

The step loop sees a team as one env. Users get a path for each agent.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlkit.checks import InputError
from rlkit.data.paths import PathBatch
from rlkit.envs.adapters.infos import take_rows
from rlkit.envs.adapters.team import AGE, LEFT, REWARD, TERMINATED
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.wrappers.reward_reduction import team_return
from rlkit.types import Columns, Path

_LATE = "late_rewards"  # (agents,), for those whose last steps lie in an earlier path of the team


def split_by_agent(
    paths: PathBatch, agents: Sequence[Any], joins_observations: bool = False
) -> PathBatch:
    """With `joins_observations`, each path gets all the agents' observations as its `states`."""
    return PathBatch(
        part for path in paths for part in _agent_paths(path, agents, joins_observations)
    )


def refuse_late_rewards(paths: PathBatch, agents: Sequence[Any]) -> None:
    """A reward for a step of an earlier batch can be counted, but no longer be learned from."""
    for path in paths:
        if _LATE in path:
            raise InputError(
                f"{agents[path[_LATE].nonzero()[0][0]]} got a reward after it had left, and an "
                "earlier batch held its last step. Sample with whole_paths=True, or let the env "
                "pay an agent when it leaves, or keep it in the episode until it has been paid"
            )


def first_paths_of_segments(paths: PathBatch) -> np.ndarray:
    """The paths that begin a segment, which is all that a batch holds of one episode of a team."""
    envs, is_done = paths.env_indices, np.array([path["team_done"] for path in paths], bool)
    return np.append(True, is_done[:-1] | (envs[1:] != envs[:-1])).nonzero()[0]


def agent_columns(
    paths: PathBatch,
    table: Mapping[str, np.ndarray],
    running: Mapping[str, np.ndarray],
    discount: float,
    n_agents: int,
) -> dict[str, np.ndarray]:
    """What a team adds to the `table` of episodes.py, which has a row for each path.

    The discount of an agent's last step is stored negated, so that the latest is the largest. It is
    nan for an agent that has not acted.
    """
    columns = {"ends": np.array([path["team_done"] for path in paths], bool)}
    owners = paths.steps["agent_index"][paths.stops - 1]
    late = np.array([path.get(_LATE, np.zeros(n_agents)) for path in paths])
    is_same_env = table["env_index"][:, None] == running["env_index"]
    for agent in range(n_agents):
        is_own, last = owners == agent, f"max negated discount {agent}"
        discounts = is_same_env @ np.nan_to_num(-running[last]) if last in running else 1.0
        columns[f"return {agent}"] = table["return"] * is_own + late[:, agent]
        columns[f"discounted_return {agent}"] = (
            table["discounted_return"] * is_own + late[:, agent] * discounts
        )
        columns[last] = np.where(is_own, -(discount ** (table["stop"] - 1.0)), np.nan)
    return columns


def team_totals(table: Mapping[str, np.ndarray], env: EnvRecipe) -> Columns:
    """The returns of whole episodes, for the team and for each agent. An absent agent has nan."""

    def by_agent(name: str) -> np.ndarray:
        return np.stack([table[f"{name} {agent}"] for agent in range(len(env.agents))], 1)

    is_absent = np.isnan(by_agent("max negated discount"))
    sums = {k: np.where(is_absent, np.nan, by_agent(k)) for k in ("return", "discounted_return")}
    metric = env.origin.reward_metric
    totals = {key: np.array([team_return(metric, row) for row in sums[key]]) for key in sums}
    return totals | {"agent_returns": dict(zip(env.agents, sums["return"].T, strict=True))}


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
