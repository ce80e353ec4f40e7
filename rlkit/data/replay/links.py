"""Turning new paths into a ring's rows, and joining each path to the one that it continues.

A stream is the paths of one agent in one env. A path continues the previous one of its stream if
that was cut, at the time step and with the observation at which this one begins, and the ring
still holds that observation. Otherwise the path gets a row of its own for its first observation.

Where the paths of a stream overlap within one call of `add_paths`, as a path and its relabelled
copy do, nobody can tell which is continued. So those are joined to no path of another call.
"""

from collections.abc import Sequence
from itertools import compress, repeat

import numpy as np

from rlkit.data.replay.frames import Member, split_frames
from rlkit.data.replay.new_paths import NewPaths
from rlkit.data.replay.ring import START, UNKNOWN, Ring
from rlkit.types import Columns

# For each stream whose episode was cut: the serial number of its last row, and its next time step.
OpenEpisodes = dict[str, list[int]]
_NO_PATHS = np.zeros(0, int)


def link_paths(
    calls: Sequence[NewPaths], ring: Ring, open_episodes: OpenEpisodes, members: list[Member]
) -> tuple[Columns, OpenEpisodes]:
    """The rows to append for several calls of `add_paths`, and the episodes that then are open.

    They are the same as if each call had been stored in its turn.
    """
    new = NewPaths.join(calls)
    streams, lengths, has_ended = new.streams, new.lengths, new.has_ended
    first_frames = new.observations.take(lengths.cumsum() - lengths, 0)
    newest = dict(zip(streams, range(len(streams)), strict=True))  # each stream's last path
    sizes = np.array([len(call.streams) for call in calls])
    call_starts = (sizes.cumsum() - sizes).repeat(sizes)  # the first path of each path's call

    # `links` has the serial number of the row that each path may continue.
    links, timesteps = np.array(list(map(open_episodes.get, streams, repeat([UNKNOWN, 0])))).T
    continues = (links >= ring.first) & (timesteps == new.first_timesteps)
    for name, frames in split_frames(first_frames, members).items() if ring.columns else ():
        continues &= (ring[name, links] == frames).all(1)

    later = earlier = _NO_PATHS
    if len(newest) < len(streams):  # some paths follow others among the new ones
        stream = np.fromiter(map(newest.get, streams), int)
        later, earlier = _neighbours(stream.argsort(kind="stable"), stream)
        continues[later] = (
            ~has_ended[earlier]
            & ((new.first_timesteps + lengths)[earlier] == new.first_timesteps[later])
            & (new.last_observations[earlier] == first_frames[later]).all(1)
        )
        group = call_starts * len(streams) + stream  # one stream in one call
        order = np.lexsort((new.first_timesteps, group))
        for copies in _neighbours(order, group, new.first_timesteps):
            continues[copies] = False
        in_one_call = group[later] == group[earlier]
        if (overlaps := in_one_call & ~has_ended[earlier] & ~continues[later]).any():
            is_ambiguous = np.isin(group, group[later[overlaps]])
            continues[later] &= in_one_call | ~is_ambiguous[earlier]
            has_ended = has_ended | is_ambiguous

    while True:  # more than once only if earlier calls push a continued row out of the ring
        n_rows = lengths + ~continues
        stops = n_rows.cumsum()
        last_serials = stops + (ring.stop - 1)
        links[later] = last_serials[earlier]
        if len(calls) == 1:
            break
        oldest_held = (stops - n_rows)[call_starts] + (ring.stop - ring.capacity)
        if not (is_lost := continues & (links < oldest_held)).any():
            break
        continues &= ~is_lost

    ends = np.array([last_serials, new.first_timesteps + lengths]).T.tolist()
    still_open = open_episodes | dict(zip(streams, ends, strict=True))
    if np.count_nonzero(has_ended):
        list(map(still_open.pop, compress(newest, has_ended[list(newest.values())].tolist())))
    return _rows(new, n_rows, links, ring.stop, members), still_open


def _neighbours(order: np.ndarray, *keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The paths that have the same keys as the one before them in `order`, and those before."""
    later, earlier = order[1:], order[:-1]
    for key in keys:
        is_same = key[later] == key[earlier]
        later, earlier = later[is_same], earlier[is_same]
    return later, earlier


def _rows(
    new: NewPaths, n_rows: np.ndarray, links: np.ndarray, serial: int, members: list[Member]
) -> Columns:
    """The paths' rows, numbered from `serial`. A path has one for each step, and continues the
    row in `links`; or it has one more in front, for its first observation."""
    stops = n_rows.cumsum()
    starts, places = stops - n_rows, np.arange(stops[-1])
    steps = places - (stops - new.lengths.cumsum()).repeat(n_rows)  # the one that led to each row
    rows = {name: column.take(steps, 0) for name, column in new.columns.items()}
    if len(places) > len(new.observations):
        begins = n_rows > new.lengths
        for column in rows.values():
            column[starts[begins]] = 0  # no step led to a first observation
        links = np.where(begins, np.where(new.first_timesteps, UNKNOWN, START), links)
    rows["before"] = places + (serial - 1)
    rows["before"][starts] = links
    frames = new.observations.take(steps + 1, 0, mode="clip")
    frames[stops - 1] = new.last_observations
    return rows | split_frames(frames, members)
