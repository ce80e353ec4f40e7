"""The result of `compare`, and how it is written out."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlkit.checks import check_choice
from rlkit.results import table_formats
from rlkit.results.groups import partition

TableLine = dict[str, Any]  # the numbers and texts of a group, or of a pair of groups

FORMATS = {".txt": "text", ".md": "markdown", ".tex": "latex", ".csv": "csv"}
_WRITERS = {
    "text": table_formats.as_text,
    "markdown": table_formats.as_markdown,
    "latex": table_formats.as_latex,
}
_TEXT_COLUMNS = ("panel", "group", "beats", "notes")
# With more groups in a panel, a printed table has only the pairs of the one that ranks first.
_MAX_PAIRED_GROUPS = 6
PAIRS_CAPTION = (
    "The probability that a run of the group ends better than a run of the other in the same env, "
    "averaged over envs. An unsound or pruned run loses to any other."
)


@dataclass(repr=False)
class Comparison:
    """What `compare` returns. `rows` has a dict for each group; printing it gives a table.

    In an aggregate, `probabilities` has a dict for each ordered pair of groups.
    """

    rows: list[TableLine]
    caption: str
    probabilities: list[TableLine] = field(default_factory=list)

    def format(self, style: str = "text") -> str:
        """Write the table as text, markdown, latex or csv."""
        if check_choice("style", style, list(FORMATS.values())) == "csv":
            return table_formats.as_csv(self._rows_with_probabilities())
        cells = list(map(group_cells, self.rows))
        if len({row["panel"] for row in self.rows}) < len(self.rows):
            cells = [
                own | {"rank": str(row["rank"])} for own, row in zip(cells, self.rows, strict=True)
            ]
        text = _table(style, cells, self.caption)
        if pairs := self.printed_pairs():
            text += "\n\n" + _table(style, pairs, PAIRS_CAPTION)
        return text

    def _rows_with_probabilities(self) -> list[TableLine]:
        """A CSV file holds one table, so it has three more columns for each opponent."""
        pairs = {(pair["panel"], pair["group"], pair["other"]): pair for pair in self.probabilities}
        opponents = {pair["other"] for pair in self.probabilities}
        rows = [dict(row) for row in self.rows]
        for other in (row["group"] for row in self.rows if row["group"] in opponents):
            for row in rows:
                pair = pairs.get((row["panel"], row["group"], other), {})
                for key, name in (
                    ("probability", "beats"),
                    ("low", "beats_low"),
                    ("high", "beats_high"),
                ):
                    row[f"{name} {other}"] = pair.get(key, math.nan)
        return rows

    def printed_pairs(self) -> list[dict[str, str]]:
        """Give the cells for each pair of groups once, with the one that ranks higher first."""
        printed = []
        for rows in partition(self.rows, lambda row: row["panel"]):
            ranked = sorted(rows, key=lambda row: row["rank"])
            place = {row["group"]: index for index, row in enumerate(ranked)}
            n_first = 1 if len(rows) > _MAX_PAIRED_GROUPS else len(rows)
            pairs = [
                pair
                for pair in self.probabilities
                if pair["panel"] == rows[0]["panel"]
                and place[pair["group"]] < min(place[pair["other"]], n_first)
            ]
            printed += sorted(pairs, key=lambda pair: place[pair["group"]])
        return list(map(_pair_cells, printed))

    def __repr__(self) -> str:
        return self.format()

    def _repr_markdown_(self) -> str:
        return self.format("markdown")


def _table(style: str, cells: list[dict[str, str]], caption: str) -> str:
    """Write a table in this style, without the columns that are empty in every row."""
    keys = [key for key in cells[0] if any(row[key] for row in cells)]
    align = ["left" if key in _TEXT_COLUMNS else "right" for key in keys]
    header = ["" if key == "panel" else key for key in keys]
    return _WRITERS[style](header, [[row[key] for key in keys] for row in cells], align, caption)


def group_cells(row: TableLine) -> dict[str, str]:
    count = f"{row['sound']} of " * bool(row["unsound"]) + str(row["sound"] + row["unsound"])
    return {
        "panel": row["panel"],
        "group": row["group"],
        "rank": "",  # which only a panel of several groups needs
        **({"envs": str(row["envs"]), "runs": count} if "envs" in row else {"seeds": count}),
        "final": format_interval(row["final"], row["final_low"], row["final_high"]),
        "best": format_interval(row["best"], row["best_low"], row["best_high"]),
        "steps": "" if math.isnan(row["steps"]) else f"{row['steps']:,.0f}",
        "wall time": duration(row["seconds"]),
        "notes": row["notes"],
    }


def _pair_cells(pair: TableLine) -> dict[str, str]:
    bounds = "" if math.isnan(pair["low"]) else f" [{pair['low']:.2f}, {pair['high']:.2f}]"
    return {
        "panel": pair["panel"],
        "group": pair["group"],
        "beats": pair["other"],
        "envs": str(pair["envs"]),
        "probability": f"{pair['probability']:.2f}{bounds}",
    }


def format_interval(center: float, low: float, high: float) -> str:
    """Write a value and its bounds, with four significant digits in the largest of them."""
    if math.isnan(center):
        return ""
    size = np.nanmax(np.abs([center, low, high])) or 1
    style = f".{max(0, 3 - math.floor(math.log10(size)))}f" if 1e-3 <= size < 1e9 else ".3e"
    return f"{center:{style}}" + ("" if math.isnan(low) else f" [{low:{style}}, {high:{style}}]")


def duration(seconds: float) -> str:
    if math.isnan(seconds):
        return ""
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:.1f} {unit}"
