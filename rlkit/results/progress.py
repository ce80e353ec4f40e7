"""Reading progress.csv."""

import codecs
import csv
import io
import math
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from rlkit._checks import InputError
from rlkit.logger._csv import unguard
from rlkit.run.files import StrPath, read_json

_WRITTEN_WITH_MARKS = re.compile(r"[-+]?\d[\d.,' \u00a0\u202f]*([eE][-+]?\d+)?")


def load_progress(path: StrPath) -> dict[str, np.ndarray]:
    """The columns of a CSV file, or of a run directory's progress.csv, in the file's order.

    A column of numbers is a float array, with nan for empty cells; any other holds strings. A
    last row that a live or killed run has only half written is left out.
    """
    file = Path(path).expanduser()
    file = file / "progress.csv" if file.is_dir() else file
    if not file.is_file():
        raise FileNotFoundError(f"there is no {file}")
    text = _read_text(file)
    first_line = text.lstrip().partition("\n")[0]
    delimiter = max(",;\t", key=re.sub('"[^"]*"', "", first_line).count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    try:
        rows = [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}") from None
    if not rows:
        return {}
    header = [unguard(name.strip()) for name in rows.pop(0)[1]]
    unended = rows and not text.endswith(("\n", "\r"))
    if unended and (len(rows[-1][1]) < len(header) or _is_unfinished(file.parent)):
        rows.pop()
    for line, row in rows:
        if len(row) != len(header):
            raise InputError(
                f"{file}, line {line}: {len(row)} cells, but the header has {len(header)}"
            )
    columns = {}
    for index, name in enumerate(header):
        cells = [row[index] for _, row in rows]
        if name in columns or (not name and any(cells)):
            raise InputError(
                f"{file}: column {index + 1} needs a name of its own in the first line"
            )
        if name:
            columns[name] = _column(cells, f"{file}, column {name}")
    return columns


def _read_text(file: Path) -> str:
    data = file.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{file} is not UTF-8 or UTF-16 text: {error}") from None


def _is_unfinished(directory: Path) -> bool:
    with suppress(OSError, InputError):
        return read_json(directory / "metadata.json").get("status") != "finished"
    return False


def _column(cells: list[str], where: str) -> np.ndarray:
    numbers = []
    for cell in cells:
        try:
            numbers.append(float(cell) if cell.strip() else math.nan)
        except ValueError:
            if _WRITTEN_WITH_MARKS.fullmatch(cell.strip()) and "," in cell:
                raise InputError(
                    f"{where}: {cell!r} has a decimal comma or a thousands mark; save the file "
                    "with plain numbers such as 1234.5"
                ) from None
            return np.array([unguard(cell) for cell in cells])
    return np.array(numbers)
