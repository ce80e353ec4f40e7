"""A stream is the paths of one agent in one env. Each has a number, so that arrays can hold it."""

import hashlib
import re
from functools import lru_cache
from itertools import repeat
from typing import NamedTuple

import numpy as np

from rlkit.arrays import as_array
from rlkit.data.replay.ring import UNKNOWN
from rlkit.types import Columns

_name = "{} {}".format  # of an env's index and an agent's id


@lru_cache(maxsize=2**12)
def _number(name: str) -> int:
    """The env's index, if that is a whole number and there is no agent. Otherwise a hash."""
    if re.fullmatch(r"-?[0-9]+ ", name) and abs(int(name)) < 2**63:
        return int(name)
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little", signed=True)


def streams_of(endings: Columns) -> np.ndarray:
    """The number of each path's stream, (P,)."""
    envs = as_array(endings["env_index"])
    if envs.dtype.kind == "i" and "agent_id" not in endings:
        return envs.astype(np.int64)
    agents = endings["agent_id"].tolist() if "agent_id" in endings else repeat("")
    return np.fromiter(map(_number, map(_name, envs.tolist(), agents)), np.int64)


class OpenEpisodes(NamedTuple):
    """Where the episodes that a batch has cut go on."""

    streams: np.ndarray  # sorted, (n,)
    ends: np.ndarray  # the last row's serial number, or UNKNOWN, and the next time step, (n, 2)

    @staticmethod
    def from_dict(ends: dict[str, list[int]]) -> "OpenEpisodes":
        streams = np.fromiter(map(_number, ends), np.int64)
        order = streams.argsort()
        return OpenEpisodes(streams[order], np.array([*ends.values()], int).reshape(-1, 2)[order])

    def to_dict(self) -> dict[str, list[int]]:
        pairs = zip(self.streams.tolist(), self.ends.tolist(), strict=True)
        return {_name(stream, ""): end for stream, end in pairs if end[0] != UNKNOWN}

    def including(self, streams: np.ndarray) -> tuple["OpenEpisodes", np.ndarray]:
        """A copy that has a row for each of these streams too, and their places in it."""
        known, places = self.streams, self.streams.searchsorted(streams)
        if len(known) and known.take(places, mode="clip").tobytes() == streams.tobytes():
            return OpenEpisodes(known, self.ends.copy()), places
        is_open = self.ends[:, 0] != UNKNOWN
        wanted = np.union1d(known[is_open], streams)
        ends = np.full((len(wanted), 2), UNKNOWN)
        ends[wanted.searchsorted(known[is_open])] = self.ends[is_open]
        return OpenEpisodes(wanted, ends), wanted.searchsorted(streams)
