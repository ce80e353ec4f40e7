"""A run's rows, in which each stands once, however often the run was resumed."""

import math
from contextlib import suppress
from pathlib import Path

from rlkit.checks import InputError
from rlkit.logger.csv_output import Row
from rlkit.logger.csv_view import CsvView
from rlkit.logger.record import json_lines, read_record
from rlkit.logger.rollback import roll_back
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


def refresh_progress(directory: Path) -> None:
    """Write a finished run's progress.csv again, if it differs from the run's record."""
    if (directory / ROWS).exists():
        CsvView(directory / PROGRESS, lambda: read_record(directory / ROWS)).refresh()


def _without_times(row: Row) -> dict[str, str]:
    return {name: repr(cell) for name, cell in row.items() if "Time" not in name}


def _agree(cell: float, written: str) -> bool:
    """Rows that were taken from progress.csv may have been rounded by a spreadsheet."""
    with suppress(ValueError):
        number = float(written)
        tolerance = 0 if number.is_integer() else 1e-3
        both_nan = math.isnan(cell) and math.isnan(number)
        return both_nan or math.isclose(cell, number, rel_tol=tolerance, abs_tol=1e-9)
    return True
