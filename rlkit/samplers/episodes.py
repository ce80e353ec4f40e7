"""The episodes that paths add up to."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.rewards import reduce_rewards
from rlkit.run.keys import Keys
from rlkit.samplers.infos import Columns
from rlkit.samplers.teams import by_episode
from rlkit.types import Episode, Path


class EpisodeTracker:
    """Sums each episode over the paths that it was cut into, whichever batches they are in."""

    _keys = Keys(saved={"running": "running"})

    def __init__(self) -> None:
        self.running: dict[int, Episode] = {}

    def add(
        self, paths: list[Path], discount: float, env: EnvRecipe | None = None
    ) -> list[Episode]:
        """The episodes that end in these paths. Those of a multi-agent env need `env`."""
        if env is not None and env.agents:
            return self._add_teams(paths, discount, env)
        ended = []
        for path in paths:
            rewards, timesteps = path["rewards"], path["timesteps"]
            if episode := self._extend(path["env_index"], timesteps[0], len(rewards)):
                episode["return"] += float(rewards.sum())
                episode["discounted_return"] += float((rewards * discount**timesteps).sum())
                _add_infos(episode, path["env_infos"])
                if path["terminals"][-1] or path["truncated"]:
                    ended.append(self._end(path["env_index"]))
        return ended

    def _add_teams(self, paths: list[Path], discount: float, env: EnvRecipe) -> list[Episode]:
        ended = []
        for group, steps in by_episode(paths):
            if not (episode := self._extend(group[0]["env_index"], steps.start, len(steps))):
                continue
            sums = episode.setdefault("agent_returns", np.zeros((2, len(env.agents))))
            for path in group:
                discounted = path["rewards"] * discount ** path["team_timesteps"]
                sums[:, path["agent_index"][0]] += path["rewards"].sum(), discounted.sum()
                _add_infos(episode, path["env_infos"])
            if group[-1]["team_done"]:
                for key, vector in zip(("return", "discounted_return"), sums, strict=True):
                    episode[key] = reduce_rewards(env.origin.reward_metric, vector)
                episode["agent_returns"] = dict(zip(env.agents, sums[0].tolist(), strict=True))
                ended.append(self._end(group[0]["env_index"]))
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

    def _end(self, env: int) -> Episode:
        return self.running.pop(env) | {"env_index": env}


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
