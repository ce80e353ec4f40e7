"""The episodes that paths add up to."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlkit.envs.batch.infos import Columns
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.tasks.rl2 import TRIAL_RETURNS
from rlkit.envs.values import as_array, one_number
from rlkit.logger.text import warn
from rlkit.samplers.teams import agents_of
from rlkit.types import Episode, Path


class EpisodeTracker:
    """Sums each episode over the paths that it was cut into, whichever batches they are in."""

    def __init__(self) -> None:
        self.running: dict[int, Episode] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"running": self.running}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.running = state["running"]

    def add(self, paths: list[Path], discount: float, env: EnvRecipe) -> list[Episode]:
        """The episodes that end in these paths of the env."""
        agents, ended = agents_of(env), []
        for group, timesteps, ends_episode in agents.stretches(paths):
            index = group[0]["env_index"]
            if not (episode := self._extend(index, timesteps.start, len(timesteps))):
                continue
            for path in group:
                agents.add_rewards(episode, path, discount)
                _add_infos(
                    episode,
                    path["env_infos"],
                    path["team_timesteps" if env.agents else "timesteps"],
                )
            if ends_episode:
                agents.finish(episode)
                episode.pop("success_step", None)
                ended.append(self.running.pop(index) | {"env_index": index})
        return ended

    def _extend(self, env: int, first_step: int, n_steps: int) -> Episode | None:
        """None if a part of the episode went elsewhere, so that its sums would be wrong."""
        episode = self.running.pop(env, None)
        if first_step == 0:
            episode = {"return": 0.0, "discounted_return": 0.0, "length": 0, "info_sums": {}}
        if episode is None or episode["length"] != first_step:
            return None
        episode["length"] += n_steps
        self.running[env] = episode
        return episode


def _scalar_columns(infos: Columns, prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for key, column in infos.items():
        if isinstance(column, dict):
            yield from _scalar_columns(column, f"{prefix}{key}.")
        elif (numbers := _one_number_each(column)) is not None:
            yield f"{prefix}{key}", numbers
        elif not prefix and key in ("success", "is_success"):
            value = next((v for v in column if v is not None and one_number(v) is None), None)
            if value is not None:
                warn(
                    f"info[{key!r}] is not one true or false value, so SuccessRate leaves it out: "
                    f"it has the type {type(value).__name__} and the shape {as_array(value).shape}"
                )


def _one_number_each(column: np.ndarray) -> np.ndarray | None:
    """(T,), with nan where a step has no value. None unless each value is or holds one number."""
    if column.dtype != object:
        return column.reshape(-1) if column.size == len(column) else None
    numbers = np.full(len(column), np.nan)
    for step, value in enumerate(column):
        if value is not None:
            if isinstance(value, str) or (number := one_number(value)) is None:
                return None
            numbers[step] = number
    return None if np.isnan(numbers).all() else numbers


def _add_infos(episode: dict[str, Any], infos: Columns, timesteps: np.ndarray) -> None:
    sums = episode["info_sums"]
    for key, column in _scalar_columns(infos):
        reported = column[column == column]  # nan marks the steps that lacked the key
        sums[key] = sums.get(key, 0.0) + float(reported.sum(dtype=float))
        # The two names come with two conventions: reached at any step, and held at the last.
        if key == "success":
            episode["success"] = episode.get("success", False) or bool(reported.any())
        elif key == "is_success":
            episode.setdefault("success", False)
            step, latest = (
                timesteps[column == column].max(initial=-1),
                episode.get("success_step", -1),
            )
            if len(reported) and step >= latest:  # agents that report at one step must all succeed
                episode["success"] = bool(reported[-1]) and (step > latest or episode["success"])
                episode["success_step"] = int(step)
        elif key in TRIAL_RETURNS and len(reported):
            episode[key] = float(reported[-1])
