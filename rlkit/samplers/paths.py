"""Cutting what the envs did into paths, and remembering which policy drew them."""

import weakref
from typing import Any, NamedTuple

import numpy as np

from rlkit.samplers.infos import concatenate_columns, take_rows
from rlkit.samplers.loop import Trace
from rlkit.types import Path, Policy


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


class Source(NamedTuple):
    """What drew a path: a policy, with `params` as its weights unless that is None."""

    policy: Policy
    params: Any = None


# By the id of a path's actions, or of the array that they are a view of, for as long as that lives.
# Paths thus stay dicts of arrays, which users may copy, mix and store.
_sources: dict[int, Source] = {}


def note_source(paths: list[Path], source: Source) -> None:
    for path in paths:
        actions = path["actions"]
        array = actions.base if source.params is None and actions.base is not None else actions
        if id(array) not in _sources:
            _sources[id(array)] = source
            weakref.finalize(array, _sources.pop, id(array))


def source_of(path: Path) -> Source | None:
    """None if the path's actions are not a sampler's own, as when they were loaded or replaced."""
    actions = path["actions"]
    return _sources.get(id(actions)) or _sources.get(id(getattr(actions, "base", None)))
