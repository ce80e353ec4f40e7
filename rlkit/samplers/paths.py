"""Cutting what the envs did into paths."""

from itertools import accumulate, chain

import numpy as np

from rlkit.data.paths import PathBatch
from rlkit.envs.adapters.infos import concatenate_columns
from rlkit.samplers.trace import Trace


def build_paths(traces: list[Trace]) -> PathBatch:
    return PathBatch.join([_paths_of(trace) for trace in traces if sum(trace.lengths)])


def _paths_of(trace: Trace) -> PathBatch:
    lengths, first_timesteps, terminated, truncated, last_observations = zip(
        *chain(*trace.segments), strict=True
    )
    edges = list(accumulate(lengths, initial=0))
    terminals = np.zeros(edges[-1], bool)
    terminals[np.subtract(edges[1:], 1)] = terminated
    timesteps = np.arange(edges[-1]) + np.subtract(first_timesteps, edges[:-1]).repeat(lengths)
    by_env = [pair for pair in zip(trace.env_infos, trace.lengths, strict=True) if pair[1]]
    infos = concatenate_columns(*zip(*by_env, strict=True))
    steps = trace.steps | {"terminals": terminals, "timesteps": timesteps, "env_infos": infos}
    endings = {
        "truncated": np.array(truncated),
        "last_observation": np.array(last_observations),
        "env_index": np.repeat(trace.envs, list(map(len, trace.segments))),
    }
    if trace.last_states:
        endings["last_state"] = np.array(trace.last_states)
    return PathBatch.from_arrays(steps, np.array(lengths), endings)
