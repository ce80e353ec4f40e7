"""What a plot shows, whichever library draws it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlkit.checks import InputError, check_int, printable
from rlkit.results.columns import AXES, AXIS_LABELS, selector
from rlkit.results.groups import Grouping, Keys
from rlkit.results.intervals import check_estimate, estimate
from rlkit.results.runs import Sources, Where, read_runs
from rlkit.results.series import Series, all_series, choose_x, choose_y, moving_mean
from rlkit.results.text import counted, natural_order

MAX_POINTS, MAX_PANELS = 1000, 60
# Mostly Okabe and Ito's colours, which colour-blind readers can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#444444")


@dataclass
class Curve:
    label: str
    n_runs: int
    noun: str
    x: np.ndarray
    center: np.ndarray
    low: np.ndarray
    high: np.ndarray
    complete: np.ndarray  # where every run has a value


@dataclass
class Panel:
    title: str
    x_label: str
    y_label: str
    curves: list[Curve]


def make_panels(
    runs: Sources,
    y: str | Sequence[str] | None,
    x: str | None,
    *,
    group_by: Keys,
    split_by: Keys,
    where: Where,
    statistic: str,
    confidence: float,
    smooth: int,
    rename: Mapping[str, str] | None,
) -> list[list[Panel]]:
    """A row of panels for each y."""
    check_estimate(statistic, confidence)
    smooth = check_int("smooth", smooth)
    ys: list[Any] = list(y) if isinstance(y, list | tuple) and y else [y or None]
    if not all(isinstance(name, str | None) for name in (x, *ys)):
        raise InputError(f"x and y must be names of columns, not {x!r} and {y!r}")
    read = read_runs(runs, where, selector([AXES.get(x or "", x), *ys]))
    columns, x = [choose_y(read, name) for name in ys], choose_x(read, x)
    groups = Grouping(read, group_by, split_by).groups()
    titles = list(dict.fromkeys(group.panel for group in groups))
    if len(titles) * len(columns) > MAX_PANELS:
        raise InputError(
            f"that makes {len(titles) * len(columns)} panels, and the limit is {MAX_PANELS}; "
            "choose fewer runs or columns"
        )

    def shown(text: str, default: str | None = None) -> str:
        new = renamed(text, rename)
        return printable(
            renamed(default, rename) if default and text not in (rename or {}) else new
        )

    rows = []
    for column in columns:
        series = all_series(read, x, column)
        panels = {
            title: Panel(shown(title), shown(x, AXIS_LABELS.get(x)), shown(column), [])
            for title in titles
        }
        for group in groups:
            group_series = [series[run] for run in group.runs if run in series]
            if group_series:
                grid, values = _align([Series(s.x, moving_mean(s.y, smooth)) for s in group_series])
                center, low, high = estimate(values, statistic, confidence)
                complete = np.isfinite(values).all(1)
                label, n_runs = shown(group.label), len(group_series)
                curve = Curve(label, n_runs, group.noun, grid, center, low, high, complete)
                panels[group.panel].curves.append(curve)
        rows.append(list(panels.values()))
    return rows


def renamed(label: str, rename: Mapping[str, str] | None) -> str:
    """The new name of the whole label, or else of each of its parts."""
    if not isinstance(rename, Mapping | None):
        raise InputError(f"rename must be a dict such as {{'trpo': 'TRPO'}}, not {rename!r}")
    names = {str(old): str(new) for old, new in (rename or {}).items()}
    # A part may have commas of its own, as hidden_sizes=[64, 64] has.
    olds = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(rf"(?:^|(?<=, ))({olds})(?=, |\Z)", lambda m: names.get(m[1], m[1]), label)


def _align(series: list[Series]) -> tuple[np.ndarray, np.ndarray]:
    """Common x values, and each run's y there, (points, runs): nan outside the run's own range."""
    if len(series) == 1:
        return series[0].x, series[0].y[:, None]
    grid = np.unique(np.concatenate([run.x for run in series]))
    start, end = max(run.x[0] for run in series), min(run.x[-1] for run in series)
    # Seeds rarely begin and end on the very same step. That is not worth showing.
    slack = 0.02 * (grid[-1] - grid[0])
    first = max(run.x[0] for run in series if run.x[0] <= grid[0] + slack)
    last = min(run.x[-1] for run in series if run.x[-1] >= grid[-1] - slack)
    grid = grid[(first <= grid) & (grid <= last)]
    if len(grid) > MAX_POINTS:
        picks = np.linspace(0, len(grid) - 1, MAX_POINTS).round().astype(int)
        grid = np.union1d(grid[picks], [start, end])
    return grid, np.stack([np.interp(grid, *run, np.nan, np.nan) for run in series], 1)


def legend_entries(panels: Sequence[Panel]) -> dict[str, str]:
    """For each label, its text with the number of seeds. Its place here gives its colour."""
    curves = [curve for panel in panels for curve in panel.curves]
    entries = {}
    for label in sorted({curve.label for curve in curves}, key=natural_order):
        labelled = [curve for curve in curves if curve.label == label]
        min_runs, max_runs = min(c.n_runs for c in labelled), max(c.n_runs for c in labelled)
        count = counted(max_runs, min(curve.noun for curve in labelled))
        entries[label] = (
            f"{label} ({count})" if min_runs == max_runs else f"{label} ({min_runs}-{count})"
        )
    return entries
