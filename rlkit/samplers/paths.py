"""Cutting what the envs did into paths, and remembering which policy drew them."""

import weakref
from typing import Any, NamedTuple

import numpy as np

from rlkit.envs.batch.infos import concatenate_columns, take_rows
from rlkit.samplers.trace import Trace
from rlkit.types import Path, Policy


def build_paths(traces: list[Trace]) -> list[Path]:
    """Cut the traces into paths. All paths of a batch have the same info keys."""
    sizes = [sum(trace.lengths) for trace in traces]
    agent_infos = concatenate_columns([trace.steps["agent_infos"] for trace in traces], sizes)
    by_env = [pair for t in traces for pair in zip(t.env_infos, t.lengths, strict=True) if pair[1]]
    env_infos = concatenate_columns(*zip(*by_env, strict=True)) if by_env else {}
    paths, offset = [], 0
    for trace, size in zip(traces, sizes, strict=True):
        obs, actions, rewards = (trace.steps[key] for key in ("observations", "actions", "rewards"))
        terminals, start = np.zeros(size, bool), 0
        for env_index, segments in zip(trace.envs, trace.segments, strict=True):
            for length, first_timestep, terminated, truncated, last_observation in segments:
                steps, in_all = slice(start, start + length), slice(offset, offset + length)
                start, offset = start + length, offset + length
                terminals[start - 1] = terminated
                paths.append(
                    {
                        "observations": obs[steps],
                        "actions": actions[steps],
                        "rewards": rewards[steps],
                        "terminals": terminals[steps],
                        "timesteps": np.arange(first_timestep, first_timestep + length),
                        "env_infos": take_rows(env_infos, in_all) if env_infos else {},
                        "agent_infos": take_rows(agent_infos, in_all),
                        "truncated": truncated,
                        "last_observation": last_observation,
                        "env_index": env_index,
                    }
                )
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
