"""Turning new paths into a ring's rows, and joining each path to the one that it continues.

A path continues the previous one of its stream (streams.py) if that was cut, at the time step and
with the observation at which this one begins, and the ring still holds that observation. Otherwise
the path gets a row of its own for its first observation.

Where the paths of a stream overlap within one call of `add_paths`, as a path and its relabelled
copy do, nobody can tell which is continued. So those are joined to no path of another call.
"""

from collections.abc import Sequence

import numpy as np

from rlkit.arrays import all_on_host, concatenate, take
from rlkit.data.replay.frames import Member, split_frames
from rlkit.data.replay.new_paths import NewPaths
from rlkit.data.replay.placement import placed
from rlkit.data.replay.ring import START, UNKNOWN, Ring
from rlkit.data.replay.streams import OpenEpisodes
from rlkit.types import Columns

_NO_PATHS = np.zeros(0, int)


def link_paths(
    calls: Sequence[NewPaths], ring: Ring, open_episodes: OpenEpisodes, members: list[Member]
) -> tuple[Columns, OpenEpisodes]:
    """The rows to append for several calls of `add_paths`, and the episodes that then are open.

    They are the same as if each call had been stored in its turn.
    """
    new = NewPaths.join(calls)
    lengths, has_ended = new.lengths, new.has_ended
    still_open, streams = open_episodes.including(new.streams)

    # `links` has the serial number of the row that each path may continue.
    links, timesteps = still_open.ends.take(streams, 0).T
    later = earlier = _NO_PATHS  # the paths that follow others among the new ones, and those
    if len(streams) > 1:
        later, earlier = _neighbours(streams.argsort(kind="stable"), streams)
    meets_ring, meets_earlier = _compare_frames(new, ring, links, later, earlier, members)
    continues = (links >= ring.first) & (timesteps == new.first_timesteps) & meets_ring
    if len(later):
        continues[later] = (
            ~has_ended[earlier]
            & ((new.first_timesteps + lengths)[earlier] == new.first_timesteps[later])
            & meets_earlier
        )
        group = _call_starts(calls) * len(still_open.streams) + streams  # one stream in one call
        order = np.lexsort((new.first_timesteps, group))
        for copies in _neighbours(order, group, new.first_timesteps):
            continues[copies] = False
        in_one_call = group[later] == group[earlier]
        if (overlaps := in_one_call & ~has_ended[earlier] & ~continues[later]).any():
            is_ambiguous = np.isin(group, group[later[overlaps]])
            continues[later] &= in_one_call | ~is_ambiguous[earlier]
            has_ended = has_ended | is_ambiguous

    while True:  # more than once only if earlier calls push a continued row out of the ring
        n_rows = lengths + ~continues - new.drops_last_step
        stops = n_rows.cumsum()
        last_serials = stops + (ring.stop - 1)
        links[later] = last_serials[earlier]
        if len(calls) == 1:
            break
        oldest_held = (stops - n_rows)[_call_starts(calls)] + (ring.stop - ring.capacity)
        if not (is_lost := continues & (links < oldest_held)).any():
            break
        continues &= ~is_lost

    last_serials[has_ended] = UNKNOWN
    # Of a stream's paths, the last one stays.
    still_open.ends[streams] = np.array([last_serials, new.first_timesteps + lengths]).T
    return _rows(new, n_rows, continues, links, ring, members), still_open


def _call_starts(calls: Sequence[NewPaths]) -> np.ndarray:
    """The first path of each path's call."""
    sizes = np.array([len(call.streams) for call in calls])
    return (sizes.cumsum() - sizes).repeat(sizes)


def _compare_frames(
    new: NewPaths,
    ring: Ring,
    links: np.ndarray,
    later: np.ndarray,
    earlier: np.ndarray,
    members: list[Member],
) -> Sequence[np.ndarray]:
    """Whether each path begins with the frame of its row in `links`, and whether each of the
    `later` ones begins with the last frame of its `earlier` one. Tensors are read once."""
    starts = new.lengths.cumsum() - new.lengths
    starts, links, later, earlier = placed(ring.device, starts, links, later, earlier)
    first_frames, meets_ring = take(new.observations, starts), links >= 0
    for name, frames in split_frames(first_frames, members).items() if ring.columns else ():
        meets_ring &= (ring[name, links] == frames).all(1)
    meets_earlier = meets_ring[:0]
    if len(later):
        meets_earlier = (take(new.last_observations, earlier) == take(first_frames, later)).all(1)
    return all_on_host((meets_ring, meets_earlier))


def _neighbours(order: np.ndarray, *keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The paths that have the same keys as the one before them in `order`, and those before."""
    later, earlier = order[1:], order[:-1]
    for key in keys:
        is_same = key[later] == key[earlier]
        later, earlier = later[is_same], earlier[is_same]
    return later, earlier


def _rows(
    new: NewPaths,
    n_rows: np.ndarray,
    continues: np.ndarray,
    links: np.ndarray,
    ring: Ring,
    members: list[Member],
) -> Columns:
    """The paths' rows, which will be the ring's next. A path has one for each step that it keeps.
    It `continues` the row in `links`, or has one more in front, for its first observation."""
    stops, n_steps = n_rows.cumsum(), len(new.observations)
    starts, places = stops - n_rows, np.arange(stops[-1])
    # The step that led to each row, and the row's frame among the observations and the last ones.
    steps = places - (stops + new.drops_last_step - new.lengths.cumsum()).repeat(n_rows)
    frames, (complete,) = steps + 1, (~new.drops_last_step).nonzero()
    frames[stops[complete] - 1] = n_steps + complete
    if len(openings := starts[~continues]):  # no step led to these rows
        steps[openings] = 0
        links = np.where(continues, links, np.where(new.first_timesteps, UNKNOWN, START))
    before, (stored,) = places + (ring.stop - 1), n_rows.nonzero()
    before[starts[stored]] = links[stored]

    steps, frames, openings = placed(ring.device, steps, frames, openings)
    rows = {name: take(column, steps) for name, column in new.columns.items()}
    for column in rows.values() if len(openings) else ():
        column[openings] = 0
    frames = take(concatenate([new.observations, new.last_observations]), frames)
    return rows | {"before": before} | split_frames(frames, members)
