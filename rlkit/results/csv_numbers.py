"""Numbers as spreadsheets write them."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from rlkit.checks import InputError

NumberedRows = Sequence[tuple[int, list[str]]]  # each with the number of its line

_MISSING = re.compile(r"|[-\u2013\u2014]|n/?a|null|none|#n/a|#nv|#[\w/]+[!?]|err:\d+", re.I)
# With one digit before it, the mark of a number with an exponent can only be the decimal one.
_SCIENTIFIC = re.compile(r"[-+]?\d[.,]\d+[eE][-+]?\d+")
_SPACERS = " '\u2019\u00a0\u202f\u2009"


def _notation(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}{_SPACERS}]\d{{3}})+"
    digits = rf"(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"([-+]?(?:{digits})(?:[eE][-+]?\d+)?)\s?(%?)")


_NOTATIONS = {".": _notation(".", ","), ",": _notation(",", ".")}
_TO_FLOAT_SYNTAX = {
    decimal: str.maketrans(decimal, ".", thousands + _SPACERS)
    for decimal, thousands in (".,", ",.")
}


def is_missing(cell: str) -> bool:
    """Whether a cell is empty, n/a, or a spreadsheet's error such as #DIV/0!."""
    return bool(_MISSING.fullmatch(cell.strip()))


def to_number(cell: str, decimal: str) -> float | None:
    """Read a cell's number. A missing one is nan, and text gives None."""
    text = cell.strip().replace("\u2212", "-")
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    if _SCIENTIFIC.fullmatch(text):
        return float(text.replace(",", "."))
    if match := _NOTATIONS[decimal].fullmatch(text):
        return float(match[1].translate(_TO_FLOAT_SYNTAX[decimal])) / (100 if match[2] else 1)
    if text.lower().lstrip("+-") in ("nan", "inf", "infinity") and text[1:2] not in "+-":
        return float(text)
    return math.nan if is_missing(cell) else None


def is_number(cell: str) -> bool:
    return not is_missing(cell) and any(to_number(cell, mark) is not None for mark in ".,")


def _marked(rows: NumberedRows, marks: str) -> Iterator[tuple[int, str, str]]:
    """Each cell that has one of `marks`, with the decimal marks under which it is a number."""
    for line, row in rows:
        for cell in row:
            if any(map(cell.__contains__, marks)) and not _SCIENTIFIC.search(cell):
                yield line, cell, "".join(m for m in ".," if to_number(cell, m) is not None)


def decimal_mark(rows: NumberedRows, delimiter: str) -> str:
    """Find the file's decimal mark. A cell such as 0,5 settles what 1,234 means everywhere."""
    if delimiter == ",":  # points count, unless quoted decimal commas outnumber them
        commas = sum(marks == "," for _, _, marks in _marked(rows, ","))
        points = (cell for _, cell, marks in _marked(rows, ".") if "." in marks)
        if any(islice(points, max(commas - 1, 0), None)):
            return "."
    examples: dict[str, str] = {}
    counts: Counter[str] = Counter()
    grouped = False
    for line, cell, marks in _marked(rows, ".,"):
        counts[marks] += 1
        grouped |= ("." in cell and "," in marks) or ("," in cell and marks == ".")
        examples.setdefault(marks, f"{cell.strip()!r} in line {line}")
    # A point left over among decimal commas, as in -0.0, is harmless if none can mark thousands.
    leftovers = not grouped and (counts[","] > counts["."] or not counts[".,"])
    if "." in examples and "," in examples and not leftovers:
        raise InputError(
            f"{examples['.']} has a decimal point, but {examples[',']} has a decimal comma or "
            "points between thousands. A spreadsheet may have misread the numbers; import the "
            "original file again, with the point as the decimal mark"
        )
    if ".," in examples and not examples.keys() & {".", ","}:
        raise InputError(
            f"{examples['.,']} may have a decimal mark or a thousands mark, and no other cell "
            "tells which; save the file with commas between cells and numbers such as 1234.5"
        )
    return "," if "," in examples else "."
