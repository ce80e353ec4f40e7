"""Paths, and the episodes that they add up to."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlkit.samplers.infos import Columns, concatenate_columns, take_rows
from rlkit.samplers.loop import Trace

Path = dict[str, Any]


def build_paths(traces: list[Trace]) -> list[Path]:
    """Cut the traces into paths. All paths of a batch have the same info keys."""
    lengths = [len(trace.rewards) for trace in traces]
    env_infos = concatenate_columns([trace.env_infos for trace in traces], lengths)
    agent_infos = concatenate_columns([trace.agent_infos for trace in traces], lengths)
    paths, offset = [], 0
    for trace, length in zip(traces, lengths, strict=True):
        start = 0
        for stop, first_timestep, terminated, truncated, last_observation in trace.segments:
            terminals = np.zeros(stop - start, bool)
            terminals[-1] = terminated
            rows = slice(offset + start, offset + stop)
            paths.append(
                {
                    "observations": trace.observations[start:stop],
                    "actions": trace.actions[start:stop],
                    "rewards": trace.rewards[start:stop],
                    "terminals": terminals,
                    "timesteps": np.arange(first_timestep, first_timestep + stop - start),
                    "env_infos": take_rows(env_infos, rows) if env_infos else {},
                    "agent_infos": take_rows(agent_infos, rows),
                    "truncated": truncated,
                    "last_observation": last_observation,
                    "env_index": trace.env_index,
                }
            )
            start = stop
        offset += length
    return paths


def _scalar_columns(infos: Columns, prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for key, column in infos.items():
        if isinstance(column, dict):
            yield from _scalar_columns(column, f"{prefix}{key}.")
        elif column.ndim == 1 and column.dtype.kind in "biuf":
            yield f"{prefix}{key}", column


class EpisodeTracker:
    """Sums each episode over the paths that it was cut into, whichever batches they are in."""

    def __init__(self) -> None:
        self.running: dict[int, dict[str, Any]] = {}

    def add(self, paths: list[Path], discount: float) -> list[dict[str, Any]]:
        """The episodes that end in these paths."""
        ended = []
        for path in paths:
            env, rewards, timesteps = path["env_index"], path["rewards"], path["timesteps"]
            episode = self.running.pop(env, None)
            if timesteps[0] == 0:
                episode = {"return": 0.0, "discounted_return": 0.0, "length": 0, "info_sums": {}}
            if episode is None or episode["length"] != timesteps[0]:
                continue  # a part of it went elsewhere, so its sums would be wrong
            episode["return"] += float(rewards.sum())
            episode["discounted_return"] += float((rewards * discount**timesteps).sum())
            episode["length"] += len(rewards)
            _add_infos(episode, path["env_infos"])
            if path["terminals"][-1] or path["truncated"]:
                ended.append(episode | {"env_index": env})
            else:
                self.running[env] = episode
        return ended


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
