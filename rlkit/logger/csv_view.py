"""progress.csv, a view of a run's rows that is written again whenever it differs from them."""

import itertools
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rlkit.logger.csv_output import Row, column_names, csv_row, csv_table
from rlkit.logger.text import log, log_once
from rlkit.run.files import append_whole, replace_file


class CsvView:
    """Shows the rows that `read_rows` gives. Trouble with the file never stops the run."""

    def __init__(self, path: Path, read_rows: Callable[[], list[Row]]) -> None:
        self.path = path
        self._read_rows = read_rows
        self._names: list[str] = []
        self._checksum: int | None = None  # of what this object last left in the file
        self._stamp: tuple[int, ...] | None = None  # None while the file lacks rows
        self._rows_to_wait = 0

    def add(self, row: Row) -> None:
        """Show the newest row, by appending it if the file is as it was left."""
        with suppress(OSError):
            if self._stamp == self._read_stamp() and not row.keys() - self._names:
                append_whole(self.path, line := csv_row(row, self._names), sync=False)
                self._checksum = zlib.crc32(line, self._checksum or 0)
                self._stamp = self._read_stamp()
                return
        self._stamp = None
        self._rows_to_wait -= 1
        if self._rows_to_wait < 0:
            self.refresh()

    def refresh(self, n_rows: int | None = None) -> None:
        """Make the file show all the rows, or the first `n_rows`."""
        rows = self._read_rows()
        names = column_names(rows[:n_rows])
        table = csv_table(rows[:n_rows], names)
        self._stamp, self._rows_to_wait = None, 0
        try:
            found = self.path.read_bytes() if self.path.exists() else b""
            if found != table:
                if found and self._is_edited(found, rows):
                    self._set_aside()
                if table:
                    replace_file(self.path, table)
                else:
                    self.path.unlink(missing_ok=True)
            self._names, self._checksum = names, zlib.crc32(table)
            self._stamp = self._read_stamp() if table else None
        except OSError as error:
            self._rows_to_wait = len(rows) // 100  # each try costs as much as the table is long
            log_once(f"{self.path} cannot be written ({error.strerror}), and will catch up later")

    def _read_stamp(self) -> tuple[int, ...]:
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _is_edited(self, found: bytes, rows: list[Row]) -> bool:
        if self._checksum is not None:
            return zlib.crc32(found) != self._checksum
        # An attempt that was killed may have left the file short of some rows and their columns.
        width = found.partition(b"\n")[0].count(b",") + 1
        return not csv_table(rows, column_names(rows)[:width]).startswith(found)

    def _set_aside(self) -> None:
        files = (self.path.with_name(f"edited_progress_{n}.csv") for n in itertools.count(1))
        file = self.path.rename(next(file for file in files if not file.exists()))
        log(f"{self.path} was changed, and is written again; the changed version is now {file}")
