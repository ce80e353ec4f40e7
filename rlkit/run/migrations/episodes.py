"""The running episodes of formats 1 and 2, which had a dict of totals for each env."""

from typing import Any

import numpy as np

_PLACE = {"env_index": int, "start": int, "stop": int, "ends": bool, "path_id": int}


def upgrade_running_episodes(running: dict[int, dict[str, Any]]) -> dict[str, np.ndarray]:
    """The table that an `EpisodeTracker` has today."""
    rows = [_row(index, episode) for index, episode in running.items()]
    keys = dict.fromkeys([*_PLACE, *(key for row in rows for key in row)])
    return {k: np.array([row.get(k, np.nan) for row in rows], _PLACE.get(k, float)) for k in keys}


def _row(index: int, episode: dict[str, Any]) -> dict[str, float]:
    row = {"env_index": index, "start": 0, "stop": episode["length"], "ends": False, "path_id": -1}
    row |= {key: episode[key] for key in ("return", "discounted_return")}
    row |= {f"info {key}": total for key, total in episode["info_sums"].items()}
    for key in episode.keys() & {"first_episode_return", "last_episode_return"}:
        row[f"max {key}"] = episode[key]
    if "is_success" in episode["info_sums"]:
        row["max report of success"] = 2 * episode.get("success_step", 0) + (not episode["success"])
    elif "success" in episode:
        row["max success"] = episode["success"]
    for agent, (total, discounted) in enumerate(np.transpose(episode.get("agent_returns", []))):
        if not np.isnan(total):
            row[f"return {agent}"], row[f"discounted_return {agent}"] = total, discounted
            last = episode["last_discounts"][agent] if "last_discounts" in episode else 1.0
            row[f"max negated discount {agent}"] = -last
    return row
