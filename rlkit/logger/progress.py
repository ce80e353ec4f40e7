"""A run's progress.csv, in which every row stands once, however often the run was resumed."""

import itertools
import math
from pathlib import Path
from typing import BinaryIO

from rlkit.checks import InputError
from rlkit.logger.csv_output import Cell, CsvOutput, as_text, csv_bytes
from rlkit.logger.text import log, warn
from rlkit.run.directory import PROGRESS, RunDirectory
from rlkit.run.files import replace_file


class Progress(CsvOutput):
    """Making one checks an earlier attempt's file. It is changed only when the run starts."""

    def __init__(self, run: RunDirectory) -> None:
        super().__init__(run.path / PROGRESS)
        self._run = run
        self._handle: BinaryIO | None = None
        self._size = 0  # as the run last left the file
        header, rows, unfinished = self.read()
        self._check_layout(header, rows + unfinished)
        # A user's own loop may resume from files of its own, or start again from its seed. Its
        # first row tells which.
        is_user_loop = rows and "algorithm" not in run.metadata
        self._first_row = dict(zip(header, rows[0], strict=False)) if is_user_loop else None
        if run.snapshot is None:
            run.kept_rows = len(rows) if is_user_loop else 0
        else:
            resume = run.snapshot["resume"]
            # A user's loop may save its snapshot just before it dumps that iteration's row.
            with_pending = min(len(rows), resume["rows"] + resume["row_pending"])
            run.kept_rows = max(resume["rows"], with_pending)
            # An editor may leave out the last line break.
            rows += [row for row in unfinished if len(row) == len(header)]
            self._check_rows(header, rows, resume["rows"], resume["last_row"])
        if run.kept_rows:
            self._remember(dict(zip(header, rows[run.kept_rows - 1], strict=False)))
        run.on_start.append(self._set_later_rows_aside)

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"cannot resume: {self.path} {cause}. Put back the file that the run wrote: its first "
            "line has the column names, and commas separate its cells"
        )

    def _check_layout(self, header: list[str], rows: list[list[str]]) -> None:
        if len(header) == 1 and {";", "\t"} & set(header[0]):
            raise self._refusal("has semicolons or tabs between its cells")
        if header.count("") > 1 or any(len(row) > len(header) for row in rows):
            raise self._refusal("does not begin with a name for each of its columns")

    def _check_rows(
        self, header: list[str], rows: list[list[str]], n_rows: int, last: list[tuple[str, str]]
    ) -> None:
        """The snapshot was written after `n_rows` rows, of which it remembers the last."""
        if len(rows) < n_rows:
            raise self._refusal(f"has {len(rows)} rows, but had {n_rows} at the snapshot")
        cells = dict(zip(header, rows[n_rows - 1], strict=False)) if n_rows else {}
        if last and not any(column.endswith(last[0][0]) for column in cells):
            raise self._refusal(f"has no column {last[0][0]}")
        spellings = {_letters(column): column for column in header if column not in dict(last)}
        for column, written in last:
            if column not in cells and _letters(column) in spellings:
                raise self._refusal(f"has {spellings[_letters(column)]!r} in place of {column!r}")
            if not _agree(cells.get(column, written), written):
                raise InputError(
                    f"cannot resume: row {n_rows} of {self.path} has {column} {cells[column]!r}, "
                    f"but the snapshot was written after a row with {written!r}. The file was "
                    "edited, or it or the snapshot is another run's; put back the run's own"
                )

    def _remember(self, cells: dict[str, str]) -> None:
        self._run.last_row = [(name, cell) for name, cell in cells.items() if "Time" not in name]

    def _free_name(self, stem: str) -> Path:
        files = (self.path.with_name(f"{stem}_{n}.csv") for n in itertools.count(1))
        return next(file for file in files if not file.exists())

    def _set_later_rows_aside(self) -> None:
        header, rows, unfinished = self.read()
        rows, n_kept = rows + unfinished, self._run.kept_rows
        if later := rows[n_kept:]:
            replace_file(file := self._free_name("dropped_rows"), csv_bytes([header, *later]))
            log(f"The rows after the snapshot will be computed again; the old ones are in {file}")
        self.rewrite(header if n_kept else [], rows[:n_kept])

    def rewrite(self, header: list[str], rows: list[list[str]]) -> None:
        self.close()
        super().rewrite(header, rows)
        if header:
            self._handle = self.path.open("rb")  # it can be read even after the file is deleted
            self._size = self.path.stat().st_size

    def _restore_if_changed(self) -> None:
        exists = self.path.exists()
        if self._handle is None or (exists and self.path.stat().st_size == self._size):
            return
        self._handle.seek(0)
        written = self._handle.read()
        whole = len(written) == self._size  # unless the file was written over in place
        message = f"{self.path} was {'changed' if exists else 'deleted'} during the run"
        if whole and exists:
            replace_file(file := self._free_name("edited_progress"), self.path.read_bytes())
            message += f" (that version is now in {file})"
        if whole or not exists:
            replace_file(self.path, written)
            self.rewrite(*self.read()[:2])
        if not self.path.exists() or not self.path.stat().st_size:
            self._header = []  # so that the next row brings the column names again
        warn(f"{message}, and {'has been written again' if whole else 'may now lack rows'}")

    def write(self, row: dict[str, Cell]) -> None:
        first, self._first_row, cells = self._first_row, None, as_text(row)
        if first and any(first.get(k) != v for k, v in cells.items() if "Time" not in k):
            self._run.skip_to_snapshot()
        if self._run.rows >= self._run.kept_rows:
            self._run.start()
            self._restore_if_changed()
            super().write(row)
            self._size = self.path.stat().st_size
            self._remember(cells)
        self._run.rows += 1

    def finish(self) -> None:
        self._restore_if_changed()

    def close(self) -> None:
        if self._handle is not None:
            self._handle.close()
            self._handle = None


def _letters(column: str) -> str:
    return "".join(filter(str.isalnum, column)).casefold()


def _agree(cell: str, written: str) -> bool:
    """A spreadsheet rounds numbers, and may leave a cell empty for nan."""
    try:
        found, number = float(cell or "nan"), float(written)
    except ValueError:
        return cell.strip() == written.strip()
    if math.isnan(found) or math.isnan(number):
        return math.isnan(found) and math.isnan(number)
    return math.isclose(found, number, rel_tol=0 if number.is_integer() else 1e-3, abs_tol=1e-9)
