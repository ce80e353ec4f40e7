"""A table of results for each group of seeds."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlkit.checks import InputError, check_bool, check_choice, check_int
from rlkit.results import tables
from rlkit.results.columns import AXES, selector
from rlkit.results.curves import renamed
from rlkit.results.groups import Grouping, Keys
from rlkit.results.intervals import STATISTICS, check_estimate, estimate
from rlkit.results.runs import Run, Sources, Where, read_runs
from rlkit.results.series import all_series, breaks_off, choose_x, choose_y, in_order, numbers_of

FORMATS = {".txt": "text", ".md": "markdown", ".tex": "latex", ".csv": "csv"}


@dataclass(repr=False)
class Comparison:
    """What `compare` returns. `rows` has a dict for each group; printing it gives a table."""

    rows: list[dict[str, Any]]
    caption: str

    def format(self, style: str = "text") -> str:
        """As text, markdown, latex or csv."""
        if check_choice("style", style, list(FORMATS.values())) == "csv":
            return tables.as_csv(self.rows)
        cells = [
            {
                "panel": row["panel"],
                "group": row["group"],
                "seeds": str(row["seeds"]),
                "final": _interval(row["final"], row["final_low"], row["final_high"]),
                "best": _interval(row["best"], row["best_low"], row["best_high"]),
                "steps": "" if math.isnan(row["steps"]) else f"{row['steps']:,.0f}",
                "wall time": _duration(row["seconds"]),
                "notes": row["notes"],
            }
            for row in self.rows
        ]
        keys = [key for key in cells[0] if any(row[key] for row in cells)]
        align = ["left" if key in ("panel", "group", "notes") else "right" for key in keys]
        header = ["" if key == "panel" else key for key in keys]
        write = {"text": tables.as_text, "markdown": tables.as_markdown, "latex": tables.as_latex}
        return write[style](header, [[row[k] for k in keys] for row in cells], align, self.caption)

    def __repr__(self) -> str:
        return self.format()

    def _repr_markdown_(self) -> str:
        return self.format("markdown")


def compare(
    runs: Sources,
    y: str | None = None,
    *,
    group_by: Keys = None,
    split_by: Keys = None,
    where: Where = None,
    statistic: str = "mean",
    confidence: float = 0.95,
    last: int = 1,
    minimize: bool = False,
    rename: Mapping[str, str] | None = None,
) -> Comparison:
    """The final and the best value of a column for each group of seeds, with intervals.

    A run's final value is the mean of its `last` rows that have a number. Its best is the highest
    such mean anywhere in the run, or with `minimize` the lowest. The rest is as for `plot`.
    """
    check_estimate(statistic, confidence)
    last, pick = check_int("last", last), np.min if check_bool("minimize", minimize) else np.max
    if not isinstance(y, str | None):
        raise InputError(f"y must be the name of one column, not {y!r}")
    read = read_runs(runs, where, selector([y, "NumTrajs"]))
    y = choose_y(read, y)
    groups = Grouping(read, group_by, split_by).groups()
    series = all_series(read, choose_x(read, None), y)
    rows = []
    for group in groups:
        usable = [run for run in group.runs if run in series]
        means = [_window_means(series[run].y, last) for run in usable]
        row: dict[str, Any] = {
            "panel": renamed(group.panel, rename),
            "group": renamed(group.label, rename),
            "seeds": len(usable),
        }
        values = np.array(
            [[run_means[-1] for run_means in means], [pick(run_means) for run_means in means]]
        )
        for name, interval in zip(
            ("final", "best"), estimate(values, statistic, confidence).T.tolist(), strict=True
        ):
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))
        unfinished = Counter(r.status for r in group.runs if r.status not in (None, "finished"))
        notes = [f"{n} unfinished ({status})" for status, n in unfinished.items()]
        if len(usable) < len(group.runs):
            notes.append(f"{len(group.runs) - len(usable)} without a value")
        if broken := sum(breaks_off(run, y, in_order(run)) for run in usable):
            notes.append(f"{broken} ending in nan or inf")
        if group.noun != "seed":
            notes.append("seeds repeat")
        row["steps"], row["seconds"] = (_mean_total(usable, AXES[key]) for key in ("steps", "time"))
        rows.append(row | {"unfinished": unfinished.total(), "notes": ", ".join(notes)})
    caption = f"{renamed(y, rename)}: {STATISTICS[statistic]} over seeds"
    caption += f" [{100 * confidence:g}% bootstrap interval]" if confidence else ""
    return Comparison(rows, caption + (f", of the mean of {last} rows." if last > 1 else "."))


def _window_means(values: np.ndarray, window: int) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(values, min(window, len(values))).mean(1)


def total(run: Run, name: str) -> float:
    """How far a counting column got; nan if the run has none."""
    with suppress(InputError):
        if (column := numbers_of(run, name)) is not None and np.isfinite(column).any():
            return float(column[np.isfinite(column)].max())
    return math.nan


def _mean_total(runs: list[Run], name: str) -> float:
    return sum(total(run, name) for run in runs) / len(runs) if runs else math.nan


def _interval(center: float, low: float, high: float) -> str:
    if math.isnan(center):
        return ""
    size = np.nanmax(np.abs([center, low, high])) or 1
    style = f".{max(0, 3 - math.floor(math.log10(size)))}f" if 1e-3 <= size < 1e9 else ".3e"
    return f"{center:{style}}" + ("" if math.isnan(low) else f" [{low:{style}}, {high:{style}}]")


def _duration(seconds: float) -> str:
    if math.isnan(seconds):
        return ""
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:.1f} {unit}"
