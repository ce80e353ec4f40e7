"""How rows are written as CSV or JSON, and the output that appends them to a user's CSV file."""

import codecs
import csv
import io
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path

from rlkit.checks import InputError
from rlkit.logger.state import Cell, Row
from rlkit.run.files import append_whole, replace_file

# A spreadsheet would run text that starts with one of these as a formula. An apostrophe before it
# prevents that; text that starts with an apostrophe gets one too, so that it can be taken off.
_GUARDED = ("=", "+", "-", "@", "\t", "\r", "'")
# The letters of text that could be read as a number or a missing one, such as 007, 1e3 or n/a.
_LETTERS_OF_NUMBERS = {"", "e", "inf", "infinity", "nan", "na", "none", "null", "err"}
_NEEDS_QUOTES = re.compile('[,;\t"\r\n]')  # some spreadsheets split cells at semicolons or tabs


def guard(text: str) -> str:
    return "'" + text if text.startswith(_GUARDED) else text


def unguard(text: str) -> str:
    return text[1:] if text.startswith("'") and _may_be_misread(text[1:]) else text


def _may_be_misread(text: str) -> bool:
    """Whether a spreadsheet or `load_progress` could take the text for anything but text."""
    if text.startswith(_GUARDED) or text.lstrip().startswith((*_GUARDED, "#")):
        return True
    return "".join(filter(str.isalpha, text)).lower() in _LETTERS_OF_NUMBERS


def _as_text(cell: Cell) -> str:
    if isinstance(cell, str):
        return "'" + cell if _may_be_misread(cell) else cell
    return repr(cell)


def _line(cells: Iterable[str]) -> bytes:
    quoted = ('"' + c.replace('"', '""') + '"' if _NEEDS_QUOTES.search(c) else c for c in cells)
    return (",".join(quoted) or '""').encode(errors="backslashreplace") + b"\n"


def column_names(rows: Iterable[Row]) -> list[str]:
    """List the columns in the order in which they first appear."""
    return list(dict.fromkeys(name for row in rows for name in row))


def csv_row(row: Row, names: list[str]) -> bytes:
    return _line(_as_text(row.get(name, math.nan)) for name in names)


def csv_table(rows: list[Row], names: list[str]) -> bytes:
    """Write out the rows below a header. Without rows there is no header either."""
    lines = [csv_row(row, names) for row in rows]
    return b"".join([_line(map(guard, names)), *lines]) if rows else b""


def json_lines(rows: Iterable[Row]) -> bytes:
    """Write out the rows as lines of JSON, which keep each cell's type and every digit."""
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows).encode()


class CsvOutput:
    """Appends rows to a CSV file. Only a new column makes it write the file again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._header: list[str] = []

    def write(self, row: Row) -> None:
        cells = {guard(name): _as_text(cell) for name, cell in row.items()}
        if cells.keys() - self._header or not self.path.exists():
            header, rows = self._read()
            header = list(dict.fromkeys([*header, *self._header, *cells]))
            padded = (old + ["nan"] * (len(header) - len(old)) for old in rows)
            replace_file(self.path, b"".join(map(_line, [header, *padded])))
            self._header = header
        append_whole(self.path, _line(cells.get(name, "nan") for name in self._header))

    def _read(self) -> tuple[list[str], list[list[str]]]:
        """Read the header and the rows, without a last row that may have been cut short."""
        data = self.path.read_bytes() if self.path.exists() else b""
        try:
            text = codecs.getincrementaldecoder("utf-8-sig")().decode(data)
            lines = csv.reader(io.StringIO(text, newline=""))
            header, *rows = [row for row in lines if row == [""] or "".join(row).strip()] or [[]]
        except (UnicodeError, csv.Error) as error:
            raise InputError(f"cannot add rows to {self.path}: {error}") from None
        while header[-1:] == [""] and not any(any(row[len(header) - 1 :]) for row in rows):
            header.pop()  # a spreadsheet may end every line with empty cells
            rows = [row[: len(header)] for row in rows]
        if text.endswith(("\n", "\r")) and not (rows and len(rows[-1]) < len(header)):
            return header, rows
        return header if rows else [], rows[:-1]
