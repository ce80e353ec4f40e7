"""Cutting what the envs did into paths, and remembering which policy drew them."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from rlkit.envs.batch.infos import Columns, concatenate_columns, take_rows
from rlkit.samplers.trace import Trace
from rlkit.types import Path, Policy


def build_paths(traces: list[Trace]) -> list[Path]:
    """Cut the traces into paths. All paths of a batch have the same info keys."""
    sizes = [sum(trace.lengths) for trace in traces]
    agent_infos = concatenate_columns([trace.steps["agent_infos"] for trace in traces], sizes)
    by_env = [pair for t in traces for pair in zip(t.env_infos, t.lengths, strict=True) if pair[1]]
    env_infos = concatenate_columns(*zip(*by_env, strict=True)) if by_env else {}
    paths: list[Path] = []
    with _without_collections():
        for trace, (start, stop) in zip(
            traces, pairwise(accumulate(sizes, initial=0)), strict=True
        ):
            infos = {"env_infos": env_infos, "agent_infos": agent_infos}
            paths += _paths_of(trace, take_rows(infos, slice(start, stop)))
    return paths


def _paths_of(trace: Trace, infos: Columns) -> list[Path]:
    lengths, first_timesteps, terminated, truncated, last_observations = zip(
        *chain(*trace.segments), strict=True
    )
    edges = list(accumulate(lengths, initial=0))
    terminals = np.zeros(edges[-1], bool)
    terminals[np.subtract(edges[1:], 1)] = terminated
    timesteps = np.arange(edges[-1]) + np.subtract(first_timesteps, edges[:-1]).repeat(lengths)
    steps = {key: column for key, column in trace.steps.items() if key != "agent_infos"}
    columns = steps | {"terminals": terminals, "timesteps": timesteps} | infos
    paths = _cut(columns, list(map(slice, edges, edges[1:])))
    envs = chain(*map(repeat, trace.envs, map(len, trace.segments)))
    for path, *ending in zip(paths, truncated, last_observations, envs, strict=True):
        path["truncated"], path["last_observation"], path["env_index"] = ending
    for path, last_state in zip(paths, trace.last_states, strict=False):
        path["last_state"] = last_state
    return paths


@contextmanager
def _without_collections() -> Iterator[None]:
    """Thousands of new dicts would set off garbage collections, which find nothing to free."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _cut(columns: Columns, slices: list[slice]) -> list[Columns]:
    """A dict of views for each slice."""
    pieces: list[Columns] = [{} for _ in slices]
    for key, column in columns.items():
        parts = (
            _cut(column, slices) if isinstance(column, dict) else map(column.__getitem__, slices)
        )
        for piece, part in zip(pieces, parts, strict=True):
            piece[key] = part
    return pieces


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
