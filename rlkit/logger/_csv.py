"""The table as a CSV file."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from rlkit._checks import InputError
from rlkit.run.files import append_whole, replace_file

Cell = int | float | str

# A spreadsheet would run text that starts with one of these as a formula. An apostrophe before it
# prevents that; text that starts with an apostrophe gets one too, so that it can be taken off.
_GUARDED = ("=", "+", "-", "@", "\t", "\r", "'")


def guard(text: str) -> str:
    return "'" + text if text.startswith(_GUARDED) else text


def unguard(text: str) -> str:
    return text[1:] if text.startswith("'") and text[1:].startswith(_GUARDED) else text


def as_text(row: dict[str, Cell]) -> dict[str, str]:
    return {guard(k): guard(v) if isinstance(v, str) else repr(v) for k, v in row.items()}


def _lines(rows: Iterable[list[str]]) -> bytes:
    lines = []
    for row in rows:
        line = io.StringIO()
        csv.writer(line).writerow(row)  # its own line end makes it quote both \r and \n
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines).encode(errors="backslashreplace")


class CsvOutput:
    """Appends rows. Only a new column makes it write the file again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._header: list[str] | None = None

    def read(self) -> tuple[list[str], list[list[str]]]:
        """The header and the rows, without a last one that a kill cut short."""
        data = self.path.read_bytes() if self.path.exists() else b""
        try:
            text = data[: data.rfind(b"\n") + 1].decode("utf-8-sig")
            header, *rows = [row for row in csv.reader(io.StringIO(text, newline="")) if row] or [
                []
            ]
        except (UnicodeError, csv.Error) as error:
            raise InputError(f"cannot add rows to {self.path}: {error}") from None
        if rows and len(rows[-1]) < len(header):
            rows.pop()
        return header, rows

    def rewrite(self, n_rows: int | None = None, new_columns: Iterable[str] = ()) -> list[str]:
        header, rows = self.read()
        header = list(dict.fromkeys([*(header if n_rows != 0 else ()), *new_columns]))
        if header:
            padded = (row + ["nan"] * (len(header) - len(row)) for row in rows[:n_rows])
            replace_file(self.path, _lines([header, *padded]))
        else:
            self.path.unlink(missing_ok=True)
        self._header = header
        return header

    def write(self, row: dict[str, Cell]) -> None:
        cells = as_text(row)
        header = self._header
        if header is None or cells.keys() - header or not self.path.exists():
            header = self.rewrite(new_columns=[*(header or ()), *cells])
        append_whole(self.path, _lines([[cells.get(column, "nan") for column in header]]))
