"""The table as a CSV file."""

import codecs
import csv
import io
from collections.abc import Iterable
from pathlib import Path

from rlkit.checks import InputError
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


def csv_bytes(rows: Iterable[list[str]]) -> bytes:
    lines = []
    for row in rows:
        line = io.StringIO()
        csv.writer(line).writerow(row)  # with the default \r\n line end, it quotes both \r and \n
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines).encode(errors="backslashreplace")


class CsvOutput:
    """Appends rows. Only a new column makes it write the file again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._header: list[str] = []

    def read(self) -> tuple[list[str], list[list[str]], list[list[str]]]:
        """The header, the rows, and a list with the last row if that may have been cut off."""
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
            return header, rows, []
        return header if rows else [], rows[:-1], rows[-1:]

    def rewrite(self, header: list[str], rows: list[list[str]]) -> None:
        if header:
            padded = (row + ["nan"] * (len(header) - len(row)) for row in rows)
            replace_file(self.path, csv_bytes([header, *padded]))
        else:
            self.path.unlink(missing_ok=True)
        self._header = header

    def write(self, row: dict[str, Cell]) -> None:
        cells = as_text(row)
        if cells.keys() - self._header or not self.path.exists():
            header, rows, _ = self.read()
            self.rewrite(list(dict.fromkeys([*header, *self._header, *cells])), rows)
        append_whole(self.path, csv_bytes([[cells.get(name, "nan") for name in self._header]]))
