"""Multi-agent envs: from a team's paths to its agents', and back to the team's episodes.

The step loop sees a team as one env. Users get a path for each agent.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlkit.checks import InputError
from rlkit.data.paths import PathBatch
from rlkit.envs.adapters.infos import concatenate_columns, take_rows
from rlkit.envs.adapters.team import AGE, LEFT, REWARD, TERMINATED
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import EnvSpec
from rlkit.envs.wrappers.reward_reduction import team_return
from rlkit.types import Columns

OUTCOMES = ("win", "draw", "loss")  # the keys of an episode that was played against an opponent
_LATE = "late_rewards"  # (agents,), for those whose last steps lie in an earlier path of the team


def split_by_agent(
    paths: PathBatch,
    agents: Sequence[Any],
    joins_observations: bool = False,
    closes: np.ndarray | None = None,
) -> PathBatch:
    """A path for each stay of each agent, in the order of the team's paths and then of the agents.

    With `joins_observations`, each path gets all the agents' observations as its `states`.
    In a game with turns, `closes`, (N,), has the step that tells the result of each, or -1 for a
    step to leave out.
    """
    if not paths or (closes is not None and closes.max() < 0):
        return PathBatch()
    team, team_path, n_agents = paths.steps, paths.path_index, len(agents)
    seen = team["observations"].reshape(len(team_path), n_agents, -1)
    outcomes = team["env_infos"]["outcomes"]
    is_kept = np.ones(len(seen), bool) if closes is None else closes >= 0
    # Step i of the result is that which the agent who[i] took in the team's step when[i].
    when, who = ((seen[:, :, -1] > 0) & is_kept[:, None]).nonzero()
    order = np.lexsort((who, team_path[when]))
    when, who = when[order], who[order]
    ages, has_ended = outcomes[when, who, AGE].astype(int), paths.terminated | paths.truncated
    goes_on = (np.diff(ages) == 1) & (np.diff(who) == 0) & (np.diff(team_path[when]) == 0)
    lasts = np.append(~goes_on, True).nonzero()[0]
    if closes is None:
        told = when
        rewards, late = _credit_rewards(outcomes[:, :, REWARD], team_path, when, who)
    else:  # what an agent got whose turn never came counts only for the episode's totals
        told, final = closes[when], outcomes[paths.stops - 1]
        rewards = outcomes[told, who, REWARD]
        late = final[:, :, REWARD] * (final[:, :, AGE] < 0) * has_ended[:, None]
    steps = {
        "observations": seen[when, who, :-1],
        "actions": team["actions"].reshape(len(seen), n_agents, -1)[when, who],
        "rewards": rewards,
        "terminals": outcomes[told, who, TERMINATED] > 0,
        "timesteps": ages,
        "env_infos": own_infos(team["env_infos"]["agents"], told, who),
        "agent_infos": own_infos(team["agent_infos"], when, who),
        "agent_index": who,
        "team_timesteps": team["timesteps"][when],
    }
    if "old_log_prob" in team:
        steps["old_log_prob"] = team["old_log_prob"][when]

    end, owner = told[lasts], who[lasts]
    parent, has_left = team_path[end], outcomes[end, owner, LEFT] > 0
    following = following_rows(paths, "observations", end).reshape(len(end), n_agents, -1)
    is_last_of_parent = np.append(np.diff(parent) > 0, True)
    team_ends, team_starts = has_ended[parent], team["timesteps"][np.append(0, paths.stops[:-1])]
    endings = {
        "truncated": ~steps["terminals"][lasts] & (has_left | paths.truncated[parent]),
        "last_observation": following[np.arange(len(end)), owner, :-1],
        "env_index": paths.env_indices[parent],
        "agent_id": np.fromiter(agents, object)[owner],
        "team_done": is_last_of_parent & team_ends,
        # Each path tells of the team's path, since a hook may drop those of the other agents.
        "team_path": parent,
        "team_start": team_starts[parent],
        "team_stop": (team_starts + np.bincount(team_path[is_kept], minlength=len(paths)))[parent],
        "team_ends": team_ends,
    }
    if late.any():
        endings[_LATE] = late[parent] * is_last_of_parent[:, None]
    if joins_observations and closes is not None:
        steps["states"], endings["last_state"] = _joined(seen[when]), _joined(following)
    elif joins_observations:
        # A time limit takes agents out, but the value past it is that of a state with them.
        would_stay = (seen[end, :, -1] > 0) & (outcomes[end, :, TERMINATED] == 0)
        is_shown = (following[:, :, -1] > 0) | (would_stay & has_left[:, None])
        steps["states"] = _joined(seen, seen[:, :, -1] > 0)[when]
        endings["last_state"] = _joined(following, is_shown)
    elif "states" in team:
        steps["states"] = team["states"][when]
        endings["last_state"] = following_rows(paths, "states", end)
    return PathBatch.from_arrays(steps, np.diff(lasts, prepend=-1), endings)


def _credit_rewards(
    paid: np.ndarray, team_path: np.ndarray, when: np.ndarray, who: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add what an agent is `paid`, (N, agents), to its latest step within the team's path.

    Returns the rewards of the agents' steps, and what found no such step, (P, agents).
    """
    latest = np.full(paid.shape, -1)
    latest[when, who] = np.arange(len(when))
    latest = np.maximum.accumulate(latest)
    has_step = (latest >= 0) & (team_path[when[latest]] == team_path[:, None])
    late = np.add.reduceat(paid * ~has_step, np.diff(team_path, prepend=-1).nonzero()[0])
    return np.bincount(latest[has_step], paid[has_step], len(when)), late


def own_infos(by_agent: Mapping[int, Columns], when: np.ndarray, who: np.ndarray) -> Columns:
    """The infos of the agents' steps, from each agent's columns over all the team's steps."""
    agents, counts = np.unique(who, return_counts=True)
    pieces = [take_rows(by_agent.get(agent, {}), when[who == agent]) for agent in agents.tolist()]
    places = who.argsort(kind="stable").argsort()
    return take_rows(concatenate_columns(pieces, counts.tolist()), places)


def following_rows(paths: PathBatch, key: str, steps: np.ndarray) -> np.ndarray:
    """The `observations` or the `states` that follow these steps."""
    rows, path = paths.steps[key].take(steps + 1, 0, mode="clip"), paths.path_index[steps]
    is_last = paths.stops[path] == steps + 1
    rows[is_last] = paths.last_rows(key)[path[is_last]]
    return rows


def _joined(seen: np.ndarray, is_shown: np.ndarray | None = None) -> np.ndarray:
    """States from a team's rows, (n, agents, obs_dim + 1), with zeros for an agent not shown."""
    rows = seen[:, :, :-1] if is_shown is None else seen[:, :, :-1] * is_shown[:, :, None]
    return rows.reshape(len(seen), -1)


def unpadded(steps: Mapping[str, Any], spec: EnvSpec) -> Columns:
    """The steps of one agent, without the columns that only other agents' spaces have."""
    spaces = {"observations": spec.observation_space, "actions": spec.action_space}
    return {**steps, **{k: steps[k][:, : spaces[k].flat_dim] for k in spaces if k in steps}}


def _per_path(paths: PathBatch, key: str, missing: Any) -> np.ndarray:
    """Each path's value under a key that has one for a path."""
    if (arrays := paths.held_arrays) is None:
        return np.array([path.get(key, missing) for path in paths])
    return (
        arrays.endings[key]
        if key in arrays.endings
        else np.full((len(paths), *np.shape(missing)), missing)
    )


def refuse_late_rewards(paths: PathBatch, agents: Sequence[Any]) -> None:
    """A reward for a step of an earlier batch can be counted, but no longer be learned from."""
    if (late := _per_path(paths, _LATE, np.zeros(len(agents)))).any():
        raise InputError(
            f"{agents[late.nonzero()[1][0]]} got a reward after it had left, and an "
            "earlier batch held its last step. Sample with whole_paths=True, or let the env "
            "pay an agent when it leaves, or keep it in the episode until it has been paid"
        )


def team_segments(paths: PathBatch) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Where each path's segment lies, which is all that a batch holds of one episode of a team.

    Returns the columns `start`, `stop` and `ends`, and whether each path but the first begins a
    segment. Paths that a user has made tell only of their own steps, and of `team_done`.
    """
    parents, is_done = _per_path(paths, "team_path", -1), _per_path(paths, "team_done", False)
    is_told, clock = parents >= 0, paths.steps["team_timesteps"]
    own_start, own_stop = clock[np.append(0, paths.stops[:-1])], clock[paths.stops - 1] + 1
    places = {
        "start": np.where(is_told, _per_path(paths, "team_start", 0), own_start),
        "stop": np.where(is_told, _per_path(paths, "team_stop", 0), own_stop),
        "ends": is_done | _per_path(paths, "team_ends", False),
    }
    is_numbered = is_told & (paths.path_ids >= 0)
    return places, np.diff([parents, paths.env_indices]).any(0) | (is_done & ~is_numbered)[:-1]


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
    columns = {}
    owners = paths.steps["agent_index"][paths.stops - 1]
    late = _per_path(paths, _LATE, np.zeros(n_agents))
    is_same_env = table["env_index"][:, None] == running["env_index"]
    for agent in range(n_agents):
        is_own, last = owners == agent, f"max negated discount {agent}"
        discounts = 1 - is_same_env @ np.nan_to_num(1 + running[last]) if last in running else 1.0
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

    is_absent = np.isnan(by_agent("max negated discount")) & (by_agent("return") == 0)
    sums = {k: np.where(is_absent, np.nan, by_agent(k)) for k in ("return", "discounted_return")}
    metric = env.origin.reward_metric
    totals = {key: np.array([team_return(metric, row) for row in sums[key]]) for key in sums}
    return totals | {
        f"agent_{key}s": dict(zip(env.agents, sums[key].T, strict=True)) for key in sums
    }
