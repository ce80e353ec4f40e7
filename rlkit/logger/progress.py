"""How a row reaches progress.csv.

`Progress` appends each row to the run's record, rows.jsonl, in which a row stands once however
often the run was resumed. `CsvView` then shows it in progress.csv, which it writes again whenever
that differs from the record.
"""

import itertools
import json
import math
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rlkit.checks import InputError
from rlkit.logger.csv_output import column_names, csv_row, csv_table, json_lines
from rlkit.logger.rollback import roll_back
from rlkit.logger.state import Row
from rlkit.logger.text import log, log_once
from rlkit.run.directory import PROGRESS, ROWS, RunDirectory
from rlkit.run.files import append_whole, replace_file
from rlkit.run.migrations.rows import rows_from_csv


class Progress:
    """Writes each row to the run's record, and shows it in progress.csv.

    Making one only reads what an earlier attempt left. Files change once the run starts.
    """

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._record = run.path / ROWS
        self.view = CsvView(run.path / PROGRESS, self._read)
        resume = run.snapshot["resume"] if run.snapshot else None
        run.kept_rows = resume["rows"] if resume else 0
        rows = self._read()
        # A user's own loop may resume from files of its own, or start again from its seed. Its
        # first row tells which.
        self._first_row = rows[0] if rows and "algorithm" not in run.metadata else None
        if resume:
            self._check_snapshot(rows, resume["rows"], resume["last_row"])
            # A user's loop may save its snapshot just before it dumps that iteration's row.
            run.kept_rows = min(len(rows), resume["rows"] + resume["row_pending"])
        elif self._first_row:
            run.kept_rows = len(rows)
        if run.kept_rows:
            run.last_row = list(_without_times(rows[run.kept_rows - 1]).items())
        self._is_started = False
        run.on_start.append(self._drop_later_rows)

    def write(self, row: Row) -> None:
        run, first, self._first_row = self._run, self._first_row, None
        cells = _without_times(row)
        if first and not cells.items() <= _without_times(first).items():
            run.skip_to_snapshot()
        if run.rows >= run.kept_rows:
            run.start()
            if run.rows:
                self._make_missing_record()
            append_whole(self._record, json_lines([row]))
            self.view.add(row)
            run.last_row = list(cells.items())
        run.rows += 1
        for action in run.on_write:
            action(False)

    def close(self) -> None:
        """Leave progress.csv with all the rows, whatever has happened to it since the last one."""
        if self._is_started:
            with suppress(OSError):  # a full disk must not hide the error that ended the run
                self.view.refresh()

    def _read(self) -> list[Row]:
        if self._record.exists():
            return read_record(self._record)
        return rows_from_csv(self.view.path, self._run.kept_rows)

    def _make_missing_record(self) -> None:
        if not self._record.exists() and (rows := self._read()):
            replace_file(self._record, json_lines(rows))

    def _check_snapshot(self, rows: list[Row], n_rows: int, last: list[tuple[str, str]]) -> None:
        """Refuse a snapshot that was not written after the first `n_rows` of these rows."""
        source = self._record if self._record.exists() else self.view.path
        advice = f"put back the {source.name} that belongs to this snapshot"
        if len(rows) < n_rows:
            raise InputError(
                f"cannot resume: {source} has {len(rows)} rows, but had {n_rows} at the snapshot; "
                f"{advice}"
            )
        for name, written in last:
            cell = rows[n_rows - 1].get(name, "") if n_rows else ""
            if not isinstance(cell, str) and not _agree(cell, written):
                raise InputError(
                    f"cannot resume: row {n_rows} of {source} has {name} {cell}, but the snapshot "
                    f"follows a row with {written}, as another run's would; {advice}"
                )

    def _drop_later_rows(self) -> None:
        self._make_missing_record()
        rows, n_kept = self._read(), self._run.kept_rows
        roll_back(self._run, rows)
        self.view.refresh(n_kept)
        if self._record.exists():  # this also takes off a line that a kill has cut short
            replace_file(self._record, json_lines(rows[:n_kept]))
        self._is_started = True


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


def read_record(path: Path) -> list[Row]:
    """Read the rows. A last line that a kill has cut short is not one."""
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        try:
            rows.append(dict(json.loads(line)))
        except (ValueError, TypeError):
            raise InputError(
                f"line {number} of {path} is damaged; delete that file, and a resume takes the "
                "rows from progress.csv"
            ) from None
    return rows


def refresh_progress(directory: Path) -> None:
    """Write a finished run's progress.csv again, if it differs from the run's record."""
    if (directory / ROWS).exists():
        CsvView(directory / PROGRESS, lambda: read_record(directory / ROWS)).refresh()


def _without_times(row: Row) -> dict[str, str]:
    return {name: repr(cell) for name, cell in row.items() if "Time" not in name}


def _agree(cell: float, written: str) -> bool:
    """Whether a cell has the written number, which a spreadsheet may have rounded."""
    with suppress(ValueError):
        number = float(written)
        tolerance = 0 if number.is_integer() else 1e-3
        both_nan = math.isnan(cell) and math.isnan(number)
        return both_nan or math.isclose(cell, number, rel_tol=tolerance, abs_tol=1e-9)
    return True
