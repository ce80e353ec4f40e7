"""Reading progress.csv, also after a spreadsheet has saved it."""

import csv
import io
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from rlkit.checks import InputError
from rlkit.logger.csv_output import unguard
from rlkit.results.csv_header import Header, find_header
from rlkit.results.csv_numbers import NumberedRows, decimal_mark, is_number, to_number
from rlkit.results.labels import counted
from rlkit.run.decoding import decode_text
from rlkit.run.files import StrPath, read_json

PROGRESS = "progress.csv"
MAX_BYTES, MAX_LINES, MAX_CELLS, MAX_COLUMNS = 250_000_000, 2_000_000, 20_000_000, 10_000
_NON_ASCII = bytes(range(128, 256))

ProgressTable = dict[str, np.ndarray]


def load_progress(path: StrPath) -> ProgressTable:
    """The columns of a CSV file, or of a run directory's progress.csv, in the file's order.

    A column of numbers is a float array, with nan for empty cells; any other holds strings. A
    last row that a live or killed run has only half written is left out.
    """
    file = Path(path).expanduser()
    return read_columns(progress_file(file) if file.is_dir() else file)[1]


def progress_file(directory: Path) -> Path:
    others = (file for file in directory.iterdir() if file.name.lower() == PROGRESS)
    usual = directory / PROGRESS
    return usual if usual.exists() else next(others, usual)


def read_columns(
    file: Path, wanted: Callable[[str], bool] = lambda name: True
) -> tuple[list[str], ProgressTable]:
    """Read all the names, but only the wanted columns, as converting numbers is slow."""
    if not file.is_file():
        raise FileNotFoundError(f"there is no {file}")
    try:
        lines = _read_lines(file)
        if not any(line.strip() for line in lines):
            return [], {}
        header = find_header(lines)
        names = _names(header)
        body = lines[header.n_lines :]
        if body and not body[-1].endswith(("\n", "\r")):
            short = body[-1].count(header.delimiter) + 1 < len(names)
            if short or _is_unfinished(file.parent):
                body.pop()
        places = {name: index for index, name in enumerate(names) if name and wanted(name)}
        columns = _read_logged_numbers(body, header, places) or _read_any(
            body, header, places, file
        )
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    return list(filter(None, names)), columns


def _check_size(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise InputError(f"it has {size:,} {unit}, and the limit for a log is {limit:,}")


def _read_lines(file: Path) -> list[str]:
    _check_size(file.stat().st_size, MAX_BYTES, "bytes")
    data = file.read_bytes()
    if not data[-1:].isascii() and _is_unfinished(file.parent):
        data = data.rstrip(_NON_ASCII)  # a half-written last row may end within a character
    if (text := decode_text(data)) is None:
        raise InputError("it is not a text file; save it as CSV in UTF-8")
    if len(text) > MAX_LINES:
        _check_size(max(map(text.count, "\n\r")), MAX_LINES, "lines")
    if len(text) > MAX_CELLS:
        _check_size(max(map(text.count, ",;\t")), MAX_CELLS, "cells")
    lines = io.StringIO(text, newline="").readlines()
    widths = (line.count(mark) + 1 for line in lines[:50] for mark in ",;\t")
    _check_size(max(widths, default=0), MAX_COLUMNS, "columns")
    return lines


def _is_unfinished(directory: Path) -> bool:
    with suppress(OSError, InputError):
        return read_json(directory / "metadata.json").get("status", "finished") != "finished"
    return False


def _names(header: Header) -> list[str]:
    names = [unguard(name.strip()) for name in header.names]
    seen = set()
    for index, name in enumerate(names):
        if name and name in seen:
            raise InputError(f"column {index + 1} has the name {name!r}, as an earlier one has")
        seen.add(name)
    return names


def _read_logged_numbers(
    body: list[str], header: Header, places: dict[str, int]
) -> ProgressTable | None:
    """Read numbers quickly if they are as a logger writes them, and else give None."""
    n_commas = len(header.names) - 1
    if header.delimiter != "," or not all(header.names) or not (places and body and n_commas):
        return None
    if any(line.count(",") != n_commas or '"' in line for line in body):
        return None
    try:
        table = np.loadtxt(
            body, delimiter=",", comments=None, usecols=list(places.values()), ndmin=2
        )
    except ValueError:
        return None
    return dict(zip(places, table.T.copy(), strict=True))


def _read_any(body: list[str], header: Header, places: dict[str, int], file: Path) -> ProgressTable:
    rows = _read_rows(body, header)
    if len(rows) > 1 and _holds_units(rows[0][1], rows[1][1]):
        rows = rows[1:]
    decimal = decimal_mark(rows, header.delimiter)
    return {
        name: _column(rows, index, decimal, f"{file}: the column {name!r}")
        for name, index in places.items()
    }


def _read_rows(body: list[str], header: Header) -> NumberedRows:
    names, width = header.names, len(header.names)
    # A first column without a name is the row number that pandas and R add.
    nameless = [index for index, name in enumerate(names) if index and not name.strip()]
    reader = csv.reader(body, delimiter=header.delimiter)
    rows = []
    try:
        for row in reader:
            line = header.n_lines + reader.line_num
            if not any(map(str.strip, row)):
                continue
            if len(row) < width or any(map(str.strip, row[width:])):
                raise InputError(
                    f"line {line} has {counted(len(row), 'cell')}, but the header has {width}"
                )
            if row == names:
                raise InputError(f"line {line} repeats the header; keep each run in its own file")
            for index in nameless:
                if row[index].strip():
                    raise InputError(f"column {index + 1} has a value in line {line}, but no name")
            rows.append((line, row))
    except csv.Error as error:
        raise InputError(f"line {header.n_lines + reader.line_num}: {error}") from None
    return rows


def _holds_units(row: list[str], below: list[str]) -> bool:
    pairs = zip(row, below, strict=False)
    words_above_numbers = any(
        cell.strip() and is_number(under) and under != "nan" for cell, under in pairs
    )
    return len(row) > 1 and words_above_numbers and not any(map(is_number, row))


def _column(rows: NumberedRows, index: int, decimal: str, where: str) -> np.ndarray:
    cells = [row[index] for _, row in rows]
    if decimal == ".":
        with suppress(ValueError):
            return np.array([float(cell or "nan") for cell in cells])
    numbers = [to_number(cell, decimal) for cell in cells]
    if decimal == ",":  # `decimal_mark` has made sure that any leftover point is a decimal one
        numbers = [to_number(cells[i], ".") if n is None else n for i, n in enumerate(numbers)]
    if None not in numbers:
        return np.array(numbers)
    if sum(number is not None and number == number for number in numbers) >= numbers.count(None):
        first = numbers.index(None)
        warnings.warn(
            f"{where} is read as text, because of {cells[first][:40]!r} in line {rows[first][0]}",
            stacklevel=2,
        )
    # An array of fixed width would give every cell the room of the longest.
    kind = str if max(map(len, cells)) < 200 else object
    return np.array([unguard(cell) for cell in cells], kind)
