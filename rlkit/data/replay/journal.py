"""A buffer's rows in a run directory, each written once, beside the snapshots that name them."""

import copy
import re
import secrets
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlkit.checks import InputError
from rlkit.data.replay.archive import read_archive, write_archive
from rlkit.data.replay.buffer import ReplayBuffer
from rlkit.data.replay.ring import Ring
from rlkit.run.migrations.replay import upgrade_replay_files
from rlkit.run.snapshot_files import NEWEST
from rlkit.types import Columns

_MAX_BYTES = 2**26  # of one file, because each is held in memory while it is written or read
_FILE_NAME = re.compile(rb"[0-9]{1,20}_[0-9a-f]{8}\.npz")
_File = tuple[str, int, int, int | None]  # name, first serial number, stop, checksum


class Journal:
    """The files in `folder` that hold a buffer's rows. Each snapshot adds the new rows."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: list[_File] = []
        self._ring: Ring | None = None
        self._kept_snapshots: set[tuple[Path, int]] = set()  # each with its time of change
        self._kept_files: set[str] = set()  # those that the kept snapshots name

    def save(self, buffer: ReplayBuffer) -> dict[str, Any]:
        """Write the rows that are new. Returns the rest of the state, for the snapshot."""
        _, ring, weights, header = buffer.stored_contents()
        if ring is not self._ring:  # the buffer was cleared or replaced
            self._files, self._ring = [], ring
        self._files = [file for file in self._files if file[2] > ring.first]
        self.folder.mkdir(parents=True, exist_ok=True)
        per_file = max(1, _MAX_BYTES * buffer.capacity // buffer.nbytes)
        n_saved = self._files[-1][2] if self._files else max(ring.first, ring.n_given)
        header |= {"n_given": ring.n_given} if ring.n_given > ring.first else {}
        for start in range(n_saved, ring.stop, per_file):
            # A new name each time, so that no file of an earlier snapshot is written over.
            name, stop = f"{start}_{secrets.token_hex(4)}.npz", min(start + per_file, ring.stop)
            checksum = write_archive(self.folder / name, {}, ring.rows(start, stop))
            self._files.append((name, start, stop, checksum))
        return {"header": header, "files": self._files, "weights": weights}

    def tidy(self) -> None:
        """Delete the files that no snapshot needs. Call it once the last `save`'s is on disk."""
        names = {file.name for file in self.folder.glob("[0-9]*_????????.npz")}
        if older := names - {name for name, *_ in self._files}:
            for name in older - self._needed_by_kept_snapshots():
                (self.folder / name).unlink()

    def _needed_by_kept_snapshots(self) -> set[str]:
        """The files that an itr_N.pt, a snapshot that was set aside, or a user's copy names."""
        run, snapshots = self.folder.parent, set()
        for file in (*run.glob("*.pt"), *run.glob("dropped_*/*.pt")):
            if file.name != NEWEST and not file.name.startswith("best"):
                with suppress(FileNotFoundError):
                    snapshots.add((file, file.stat().st_mtime_ns))
        if not self._kept_snapshots <= snapshots:  # one was deleted, which frees its files
            self._kept_snapshots, self._kept_files = set(), set()
        for file, _ in snapshots - self._kept_snapshots:
            self._kept_files |= _files_named_in(file)
        self._kept_snapshots = snapshots
        return self._kept_files

    def load(self, buffer: ReplayBuffer, state: dict[str, Any]) -> None:
        self._find_files(state)
        header = state["header"]
        rows = self._read(header["first"], self._files[-1][2] if self._files else 0)
        buffer.restore_contents(header, rows, state["weights"])
        self._ring = buffer.stored_contents().ring

    def add_part(
        self, buffer: ReplayBuffer, state: dict[str, Any], part_of: Callable[[int], range]
    ) -> None:
        """Add some of the saved rows to a buffer: of n rows, those numbered `part_of(n)`."""
        self._find_files(state)
        first = state["header"]["first"]
        part = part_of(self._files[-1][2] - first if self._files else 0)[-buffer.capacity :]
        start, stop = first + part.start, first + part.stop
        # The copy shares the buffer's generator, which must go on as it is.
        own = {"first": start, "rng": buffer.stored_contents().header["rng"]}
        weights = state["weights"][part.start : part.stop]
        (saved := copy.copy(buffer)).restore_contents(
            state["header"] | own, self._read(start, stop), weights
        )
        buffer.merge(saved)

    def _find_files(self, state: dict[str, Any]) -> None:
        self._files = upgrade_replay_files(state["files"])
        for name, *_ in self._files:
            if not (self.folder / name).is_file():
                raise InputError(
                    f"the snapshot needs {self.folder / name}, which is gone; to go on with an "
                    f"empty replay buffer, delete {self.folder}"
                )

    def _read(self, first: int, end: int) -> Iterator[Columns]:
        """The rows with the serial numbers from `first` up to `end`."""
        for name, start, stop, checksum in self._files:
            if max(start, first) >= min(stop, end):
                continue
            _, rows = read_archive(file := self.folder / name)
            fits = len(rows.get("before", ())) == stop - start
            if not fits or checksum not in (None, zlib.crc32(file.read_bytes())):
                raise InputError(
                    f"cannot resume: {file} is not the file that this run wrote. Put that back; "
                    f"or, to go on with an empty replay buffer, delete {self.folder}"
                )
            yield {key: column[max(0, first - start) : end - start] for key, column in rows.items()}


def _files_named_in(snapshot: Path) -> set[str]:
    """Search the snapshot's plain data for names of replay files, without loading its tensors."""
    with suppress(FileNotFoundError, zipfile.BadZipFile), zipfile.ZipFile(snapshot) as archive:
        data = b"".join(archive.read(part) for part in archive.namelist() if part.endswith(".pkl"))
        return {name.decode() for name in _FILE_NAME.findall(data)}
    return set()
