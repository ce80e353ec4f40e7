"""A buffer's rows in a run directory, each written once, beside the snapshots that name them."""

import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlkit.checks import InputError
from rlkit.replay.archive import read_archive, write_archive
from rlkit.replay.buffer import ReplayBuffer
from rlkit.replay.ring import Ring, Rows
from rlkit.run.migrations.replay import upgrade_replay_files

_MAX_BYTES = 2**26  # of one file, because each is held in memory while it is written or read


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: list[tuple[Any, ...]] = []  # name, first serial number, stop, checksum
        self._ring: Ring | None = None

    def save(self, buffer: ReplayBuffer) -> dict[str, Any]:
        """Write the rows that are new. Returns the rest of the state, for the snapshot."""
        _, ring, weights, header = buffer.__rlkit_contents__()
        if ring is not self._ring:  # the buffer was cleared or replaced
            self._files, self._ring = [], ring
        self._files = [file for file in self._files if file[2] > ring.first]
        self.folder.mkdir(parents=True, exist_ok=True)
        per_file = max(1, _MAX_BYTES * buffer.capacity // buffer.nbytes)
        for start in range(self._files[-1][2] if self._files else ring.first, ring.stop, per_file):
            # A new name each time, so that no file of an earlier snapshot is written over.
            name, stop = f"{start}_{secrets.token_hex(4)}.npz", min(start + per_file, ring.stop)
            checksum = write_archive(self.folder / name, {}, ring.rows(start, stop))
            self._files.append((name, start, stop, checksum))
        return {"header": header, "files": self._files, "weights": weights}

    def tidy(self) -> None:
        """Delete what the last `save` does not need. Call it once that snapshot is on disk."""
        needed = {name for name, *_ in self._files}
        for file in self.folder.glob("[0-9]*_????????.npz"):
            if file.name not in needed:
                file.unlink()

    def load(self, buffer: ReplayBuffer, state: dict[str, Any]) -> None:
        self._files = upgrade_replay_files(state["files"])
        for name, *_ in self._files:
            if not (self.folder / name).is_file():
                raise InputError(
                    f"the snapshot needs {self.folder / name}, which is gone; to go on with an "
                    f"empty replay buffer, delete {self.folder}"
                )
        header = state["header"]
        buffer.__rlkit_restore__(header, self._read(header["first"]), state["weights"])
        self._ring = buffer.__rlkit_contents__().ring

    def _read(self, first: int) -> Iterator[Rows]:
        for name, start, stop, checksum in self._files:
            _, rows = read_archive(file := self.folder / name)
            fits = len(rows.get("before", ())) == stop - start
            if not fits or checksum not in (None, zlib.crc32(file.read_bytes())):
                raise InputError(
                    f"cannot resume: {file} is not the file that this run wrote. Put that back; "
                    f"or, to go on with an empty replay buffer, delete {self.folder}"
                )
            yield {key: column[max(0, first - start) :] for key, column in rows.items()}
