"""The episodes that paths add up to."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlkit.envs.batch.infos import Columns
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.tasks.rl2 import TRIAL_RETURNS
from rlkit.run.keys import Keys
from rlkit.samplers.teams import agents_of
from rlkit.types import Episode, Path


class EpisodeTracker:
    """Sums each episode over the paths that it was cut into, whichever batches they are in."""

    __rlkit_keys__ = Keys(saved={"running": "running"})

    def __init__(self) -> None:
        self.running: dict[int, Episode] = {}

    def add(self, paths: list[Path], discount: float, env: EnvRecipe) -> list[Episode]:
        """The episodes that end in these paths of the env."""
        agents, ended = agents_of(env), []
        for group, timesteps, ends_episode in agents.stretches(paths):
            index = group[0]["env_index"]
            if not (episode := self._extend(index, timesteps.start, len(timesteps))):
                continue
            for path in group:
                agents.add_rewards(episode, path, discount)
                _add_infos(episode, path["env_infos"])
            if ends_episode:
                agents.finish(episode)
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
        elif column.ndim == 1 and column.dtype.kind in "biuf":
            yield f"{prefix}{key}", column


def _add_infos(episode: dict[str, Any], infos: Columns) -> None:
    sums = episode["info_sums"]
    for key, column in _scalar_columns(infos):
        reported = column[column == column]  # nan marks the steps that lacked the key
        sums[key] = sums.get(key, 0.0) + float(reported.sum(dtype=float))
        # The two names come with two conventions: reached at any step, and held at the last.
        if key == "success":
            episode["success"] = episode.get("success", False) or bool(reported.any())
        elif key == "is_success":
            episode["success"] = (
                bool(reported[-1]) if len(reported) else episode.get("success", False)
            )
        elif key in TRIAL_RETURNS and len(reported):
            episode[key] = float(reported[-1])
