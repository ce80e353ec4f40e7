"""The rows of a run that has only progress.csv, as those of formats 1 and 2 do."""

import csv
import io
import math
import re
from pathlib import Path

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[-+][0-9]+)?|-?inf|nan", re.I)


def rows_from_csv(path: Path, n_whole: int) -> list[dict[str, int | float | str]]:
    """Read the file's rows, or none if it holds no table. A spreadsheet may have saved it.

    A last row without a line break may have been cut short, and counts only if it is among the
    first `n_whole`.
    """
    try:
        text = path.read_bytes().decode("utf-8-sig", "replace")
        delimiter = max(",;\t", key=text.partition("\n")[0].count)
        lines = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        header, *rows = (line for line in lines if line == [""] or "".join(line).strip())
    except (OSError, ValueError, csv.Error):
        return []
    names = [name.strip().removeprefix("'") for name in header]
    while names[-1:] == [""]:
        names.pop()
    is_cut = len(rows) > n_whole and not text.endswith(("\n", "\r"))
    if rows and (is_cut or len(rows[-1]) < len(names)):
        rows.pop()
    if any("".join(row[len(names) :]).strip() for row in rows):
        return []
    return [
        {name: _cell(cell, delimiter) for name, cell in zip(names, row, strict=False)}
        for row in rows
    ]


def _cell(text: str, delimiter: str) -> int | float | str:
    number = text.strip() if delimiter == "," else text.strip().replace(",", ".")
    if _NUMBER.fullmatch(number):
        return int(number) if number.removeprefix("-").isdigit() else float(number)
    return text.removeprefix("'") if text else math.nan
