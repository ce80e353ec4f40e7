"""Turning new paths into a ring's rows, and joining each path to the one that it continues.

A stream is the paths of one agent in one env. A path continues the previous one of its stream if
that was cut, at the time step and with the observation at which this one begins, and the ring
still holds that observation. Otherwise the path gets a row of its own for its first observation.

Where the paths of a stream overlap within one call of `add_paths`, as a path and its relabelled
copy do, nobody can tell which is continued. So those are joined to no path of another call.
"""

from collections.abc import Sequence
from itertools import compress, repeat
from typing import NamedTuple

import numpy as np

from rlkit.data.replay.frames import Member, split_frames
from rlkit.data.replay.new_paths import NewPaths
from rlkit.data.replay.ring import START, UNKNOWN, Ring
from rlkit.types import Columns

# For each stream whose episode was cut: the serial number of its last row, and its next time step.
OpenEpisodes = dict[str, list[int]]


class LinkedRows(NamedTuple):
    rows: Columns  # to append to the ring
    open_episodes: OpenEpisodes  # after those rows


def link_paths(
    calls: Sequence[NewPaths], ring: Ring, open_episodes: OpenEpisodes, members: list[Member]
) -> LinkedRows:
    """The rows for several calls of `add_paths`: the same as each call would add in its turn."""
    new = NewPaths.join(calls)
    streams, lengths, n_paths = new.streams, new.lengths, len(new.streams)
    first_frames = new.observations[lengths.cumsum() - lengths]
    next_timesteps, has_ended = new.first_timesteps + lengths, new.has_ended
    newest = dict(zip(streams, range(n_paths), strict=True))  # the last path of each stream

    # `links` is the serial number of the row that each path may continue.
    links, timesteps = np.array(list(map(open_episodes.get, streams, repeat([UNKNOWN, 0])))).T
    continues = (links >= ring.first) & (timesteps == new.first_timesteps)
    if ring.columns:
        for name, frames in split_frames(first_frames, members).items():
            continues &= (ring[name, links] == frames).all(1)

    later = earlier = np.zeros(0, int)
    sizes = np.array([len(call.streams) for call in calls])
    call_starts = (sizes.cumsum() - sizes).repeat(sizes)  # the first path of each path's call
    if len(newest) < n_paths:  # some paths follow others among the new ones
        stream = np.fromiter(map(newest.get, streams), int, n_paths)
        order = stream.argsort(kind="stable")
        is_pair = stream[order[1:]] == stream[order[:-1]]
        later, earlier = order[1:][is_pair], order[:-1][is_pair]
        continues[later] = (
            ~has_ended[earlier]
            & (next_timesteps[earlier] == new.first_timesteps[later])
            & (new.last_observations[earlier] == first_frames[later]).all(1)
        )
        group = call_starts * n_paths + stream  # one stream in one call
        continues &= ~_is_repeated(group, new.first_timesteps)
        in_one_call = group[later] == group[earlier]
        if (overlaps := in_one_call & ~has_ended[earlier] & ~continues[later]).any():
            is_ambiguous = np.isin(group, group[later[overlaps]])
            continues[later] &= in_one_call | ~is_ambiguous[earlier]
            has_ended = has_ended | is_ambiguous

    while True:  # more than once only if the earlier calls push a continued row out of the ring
        n_rows = lengths + ~continues
        stops = n_rows.cumsum()
        starts, last_serials = stops - n_rows, stops + (ring.stop - 1)
        links[later] = last_serials[earlier]
        is_lost = continues & (links < starts[call_starts] + (ring.stop - ring.capacity))
        if not np.count_nonzero(is_lost):
            break
        continues &= ~is_lost

    # The step that leads to each row. A first observation has none, and gets zeros.
    serials = np.arange(ring.stop, ring.stop + stops[-1])
    steps = serials - (last_serials + 1 - lengths.cumsum()).repeat(n_rows)
    rows = {name: column.take(steps, 0) for name, column in new.columns.items()}
    if len(steps) > len(new.observations):
        first_rows = starts[~continues]
        for column in rows.values():
            column[first_rows] = 0
        links = np.where(continues, links, np.where(new.first_timesteps, UNKNOWN, START))
    rows["before"] = serials - 1
    rows["before"][starts] = links
    frames = new.observations.take(steps + 1, 0, mode="clip")
    frames[stops - 1] = new.last_observations

    ends = np.array([last_serials, next_timesteps]).T.tolist()
    still_open = open_episodes | dict(zip(streams, ends, strict=True))
    if np.count_nonzero(has_ended):
        list(map(still_open.pop, compress(newest, has_ended[list(newest.values())].tolist())))
    return LinkedRows(rows | split_frames(frames, members), still_open)


def _is_repeated(groups: np.ndarray, timesteps: np.ndarray) -> np.ndarray:
    """Whether another path of the same group begins at the same time step, (P,)."""
    order = np.lexsort((timesteps, groups))
    this, other = order[1:], order[:-1]
    is_same = (groups[this] == groups[other]) & (timesteps[this] == timesteps[other])
    is_repeated = np.zeros(len(order), bool)
    is_repeated[this[is_same]] = is_repeated[other[is_same]] = True
    return is_repeated
