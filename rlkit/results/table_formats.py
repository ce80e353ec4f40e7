"""Tables as text, Markdown, LaTeX and CSV. What users wrote stays text in each."""

import csv
import io
import math
import re
from collections.abc import Sequence

from tabulate import tabulate

from rlkit.checks import printable
from rlkit.logger.csv_output import guard
from rlkit.results.latex import to_latex


def as_text(header: list[str], rows: list[list[str]], align: Sequence[str], caption: str) -> str:
    header, *rows = ([printable(cell) for cell in row] for row in (header, *rows))
    table = tabulate(rows, header, disable_numparse=True, colalign=align)
    return f"{table}\n\n{printable(caption)}"


def _markdown(text: str) -> str:
    # An underscore inside a word means nothing in Markdown.
    marks = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^#|^[-+](?= )"
    return re.sub(marks, r"\\\g<0>", printable(text))


def as_markdown(
    header: list[str], rows: list[list[str]], align: Sequence[str], caption: str
) -> str:
    rows = [
        [
            cell if side == "right" else _markdown(cell)
            for cell, side in zip(row, align, strict=True)
        ]
        for row in rows
    ]
    table = tabulate(rows, header, "pipe", disable_numparse=True, colalign=align)
    return f"{table}\n\n{_markdown(caption)}"


def as_latex(header: list[str], rows: list[list[str]], align: Sequence[str], caption: str) -> str:
    def line(row: list[str]) -> str:
        cells = [
            re.sub(r"(?<!\w)-(?=\d)", "$-$", to_latex(cell)) if side == "right" else to_latex(cell)
            for cell, side in zip(row, align, strict=True)
        ]
        return " & ".join(cells) + r" \\"

    begin = rf"\begin{{tabular}}{{{''.join(side[0] for side in align)}}}"
    body = [line(header), r"\hline", *map(line, rows)]
    return "\n".join(
        [f"% {printable(caption)}", begin, r"\hline", *body, r"\hline", r"\end{tabular}"]
    )


def as_csv(rows: list[dict[str, str | float]]) -> str:
    def cell(value: str | float) -> str | float:
        if isinstance(value, str):
            return guard(printable(value))
        return "" if math.isnan(value) else value

    text = io.StringIO()
    # Quotes keep a semicolon in a label from starting a cell where that is the list separator.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([map(cell, rows[0]), *(map(cell, row.values()) for row in rows)])
    return text.getvalue().rstrip("\n")
