"""Finding the table in a text: its delimiter, and its header below any title."""

import csv
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from rlkit.checks import InputError
from rlkit.results.csv_numbers import is_number

_LINES_SEARCHED = 50
_USUAL_NAME = re.compile(r"(evaluation/)?(iteration|averagereturn|totalenvsteps)", re.I)


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    n_lines: int  # up to the end of the header


def find_header(lines: list[str]) -> Header:
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0])
    found = [c for mark in (declared[1] if declared else ",;\t") for c in _headers(lines, mark)]
    if not found:
        raise InputError(f"its first {_LINES_SEARCHED} lines hold no header of column names")
    return max(found, key=lambda candidate: candidate[0])[1]


def _headers(lines: list[str], delimiter: str) -> list[tuple[tuple[int, ...], Header]]:
    """The rows above the numbers, each with how much it looks like a header.

    A title has few cells, and a row of units or of group names repeats itself.
    """
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    with suppress(csv.Error):  # the reading of the rows will name the line
        for row in islice(reader, _LINES_SEARCHED):
            if any(cell.strip() for cell in row) and not row[0].startswith(("sep=", "#{")):
                rows.append((reader.line_num, row))
    widths = Counter(len(row) for _, row in rows)
    found: list[tuple[tuple[int, ...], Header]] = []
    for line, row in rows:
        fits = len(row) > 1 and widths[len(row)] == max(widths.values())
        names = [cell.strip() for cell in row if cell.strip() and not is_number(cell)]
        if not names or (fits and found and 2 * sum(map(is_number, row)) > len(row)):
            if fits or len(row) == 1:
                break
        elif len(row) > 1 or not re.search("[,;\t]", row[0]):
            usual = any(map(_USUAL_NAME.fullmatch, names))
            as_logged = line == 1 and list(widths) == [len(set(names))]
            found.append(((usual, as_logged, fits, len(set(names))), Header(delimiter, row, line)))
    return found
