"""Games with turns: the result of a move is known only when its agent's turn comes again.

So a batch that cuts a game holds back its last moves, from the first whose result is still open.
The next batch begins with them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlkit.checks import InputError
from rlkit.data.paths import PathBatch
from rlkit.data.teams import following_rows, own_infos, split_by_agent
from rlkit.envs.adapters.infos import concatenate_columns, take_rows
from rlkit.envs.adapters.team import AGE, LEFT
from rlkit.types import Columns

_MAX_HELD = 10_000  # moves of one game
# Gives the log-probabilities (n,) of n moves of the agent with this index, or None.
Score = Callable[[int, Columns], np.ndarray | None]


def split_by_turns(
    paths: PathBatch,
    held: Columns,
    agents: Sequence[Any],
    joins_observations: bool = False,
    score: Score | None = None,
) -> tuple[PathBatch, Columns]:
    """Each agent's paths, from the moves that were `held` and the games' new `paths`.

    Also returns the moves to hold now. Those are the games' `steps`, each with its `env_index` and
    the time step at which its game `goes_on`; or an empty dict. As the policy may change before
    they are learned from, `score` gives them an `old_log_prob`.
    """
    if not paths:
        return paths, held
    paths, elsewhere = _after(held, paths) if held else (paths, {})
    steps, game, n = dict(paths.steps), paths.path_index, paths.n_steps
    rows = np.arange(n)
    movers = steps["observations"].reshape(n, len(agents), -1)[:, :, -1].argmax(1)

    # A move closes with the first step after which its agent is to move or gone, or the game over.
    is_next = following_rows(paths, "observations", rows).reshape(n, len(agents), -1)[:, :, -1] > 0
    is_closing = is_next | (steps["env_infos"]["outcomes"][:, :, LEFT] > 0)
    is_closing[(paths.stops - 1)[paths.terminated | paths.truncated]] = True
    closes = np.minimum.accumulate(np.where(is_closing, rows[:, None], n)[::-1])[::-1][rows, movers]
    is_open = closes >= paths.stops[game]
    first_open = np.minimum.reduceat(np.where(is_open, rows, n), np.append(0, paths.stops[:-1]))
    if (paths.stops - first_open).max() > _MAX_HELD:
        agent = agents[movers[first_open[(paths.stops - first_open).argmax()]]]
        raise InputError(f"{agent} has had no turn for {_MAX_HELD:,} steps; set max_path_length")
    closes[is_held := rows >= first_open[game]] = -1

    if is_held.any():
        held = {
            "steps": take_rows(steps, is_held),
            "env_index": paths.env_indices[game[is_held]],
            "goes_on": steps["timesteps"][paths.stops[game[is_held]] - 1] + 1,
        }
        if score is not None:
            _add_old_log_prob(held["steps"], movers[is_held], len(agents), score)
        elsewhere = _joined([elsewhere, held]) if elsewhere else held
    return split_by_agent(paths, agents, joins_observations, closes), elsewhere


def _after(held: Columns, paths: PathBatch) -> tuple[PathBatch, Columns]:
    """Put the held moves before the paths that go on from them. Those of a game that was given up
    are dropped, and those of the envs that have no path here are returned."""
    assert paths.held_arrays is not None
    steps, stops, endings = paths.held_arrays
    first = endings["env_index"].searchsorted(held["env_index"]).clip(max=len(stops) - 1)
    is_here = endings["env_index"][first] == held["env_index"]
    goes_on = is_here & (steps["timesteps"][np.append(0, stops)[first]] == held["goes_on"])
    if goes_on.any():
        owners = np.append(first[goes_on], paths.path_index)
        parts = take_rows(held["steps"], goes_on), steps
        steps = concatenate_columns(parts, (int(goes_on.sum()), paths.n_steps))
        steps = take_rows(steps, owners.argsort(kind="stable"))
        paths = PathBatch.from_arrays(steps, np.bincount(owners), endings)
    return paths, {} if is_here.all() else take_rows(held, ~is_here)


def _joined(tables: Sequence[Columns]) -> Columns:
    return concatenate_columns(tables, [len(table["env_index"]) for table in tables])


def _add_old_log_prob(steps: Columns, movers: np.ndarray, n_agents: int, score: Score) -> None:
    """Score those of a game's steps that have no `old_log_prob` yet."""
    n = len(movers)
    log_prob = steps.setdefault("old_log_prob", np.full(n, np.nan, np.float32))
    for agent in np.unique(movers[is_new := np.isnan(log_prob)]).tolist():
        (rows,) = (is_new & (movers == agent)).nonzero()
        moves = {
            "observations": steps["observations"].reshape(n, n_agents, -1)[rows, agent, :-1],
            "actions": steps["actions"].reshape(n, n_agents, -1)[rows, agent],
            "timesteps": steps["env_infos"]["outcomes"][rows, agent, AGE].astype(int),
            "agent_infos": own_infos(steps["agent_infos"], rows, movers[rows]),
        }
        if (scores := score(agent, moves)) is not None:
            log_prob[rows] = scores
