"""A stream is the paths of one agent in one env.

An array of streams holds their names, such as "3 red" for an agent in the env 3. Without agents it
holds the envs' indices, which are quicker to look up, and which NumPy turns into names if need be.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import repeat
from typing import NamedTuple

import numpy as np

from rlkit.arrays import any_true, as_array
from rlkit.data.replay.ring import UNKNOWN
from rlkit.types import Columns


def streams_of(endings: Columns) -> np.ndarray:
    """The stream of each path, (P,)."""
    envs = as_array(endings["env_index"])
    if envs.dtype.kind == "i" and "agent_id" not in endings:
        return envs.copy()
    agents = endings["agent_id"].tolist() if "agent_id" in endings else repeat("")
    return _from_names(map("{} {}".format, envs.tolist(), agents))


def _from_names(names: Iterable[str]) -> np.ndarray:
    stripped = list(map(str.rstrip, names))
    with suppress(ValueError, OverflowError):
        if list(map(str, indices := list(map(int, stripped)))) == stripped:
            return np.array(indices, np.int64)
    return np.array(stripped)


class OpenEpisodes(NamedTuple):
    """Where the episodes that a batch has cut go on."""

    streams: np.ndarray  # sorted, (n,)
    ends: np.ndarray  # the last row's serial number, or UNKNOWN, and the next time step, (n, 2)

    @staticmethod
    def from_dict(ends: dict[str, list[int]]) -> "OpenEpisodes":
        streams = _from_names(ends)
        order = streams.argsort()
        return OpenEpisodes(streams[order], np.array([*ends.values()], int).reshape(-1, 2)[order])

    def to_dict(self) -> dict[str, list[int]]:
        names = [name if " " in name else f"{name} " for name in map(str, self.streams.tolist())]
        pairs = sorted(zip(names, self.ends.tolist(), strict=True))
        return {name: end for name, end in pairs if end[0] != UNKNOWN}

    def including(self, streams: np.ndarray) -> tuple["OpenEpisodes", np.ndarray]:
        """A copy that has a row for each of these streams too, and their places in it."""
        known = self.streams
        if len(known) and known.dtype.kind == streams.dtype.kind:
            places = known.searchsorted(streams)
            if not any_true(known.take(places, mode="clip") != streams):
                return OpenEpisodes(known, self.ends.copy()), places
        is_open = self.ends[:, 0] != UNKNOWN
        both = np.concatenate([streams, known[is_open]]) if is_open.any() else streams
        wanted, places = np.unique(both, return_inverse=True)
        ends = np.full((len(wanted), 2), UNKNOWN)
        ends[places[len(streams) :]] = self.ends[is_open]
        return OpenEpisodes(wanted, ends), places[: len(streams)]
