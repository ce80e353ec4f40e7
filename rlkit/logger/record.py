"""Rows as lines of JSON, which keep each cell's type and every digit, and are only appended to."""

import json
from collections.abc import Iterable
from pathlib import Path

from rlkit.checks import InputError
from rlkit.logger.csv_output import Row


def json_lines(rows: Iterable[Row]) -> bytes:
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows).encode()


def read_record(path: Path) -> list[Row]:
    """Read the rows. A last line that a kill has cut short is not one."""
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        try:
            rows.append(dict(json.loads(line)))
        except (ValueError, TypeError):
            raise InputError(
                f"line {number} of {path} is damaged; delete that file, and a resume takes the "
                "rows from progress.csv"
            ) from None
    return rows
