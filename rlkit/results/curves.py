"""What a plot shows, whichever library draws it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlkit.checks import InputError, check_int, printable
from rlkit.results.alignment import Aligned, align
from rlkit.results.columns import AXIS_LABELS, selector
from rlkit.results.groups import Group, Grouping, Keys, warn_of_pooled_envs
from rlkit.results.intervals import check_estimate, estimate, stratified_iqm
from rlkit.results.labels import counted, natural_order
from rlkit.results.renaming import Renaming
from rlkit.results.runs import Run, Sources, Where, is_unfinished, read_runs
from rlkit.results.scores import (
    References,
    by_env,
    check_references,
    lacking_envs,
    normalised,
    score_ranges,
    with_envs,
    within,
)
from rlkit.results.series import (
    Series,
    all_series,
    breaks_off,
    choose_x,
    choose_y,
    in_order,
    moving_mean,
)

MAX_POINTS, MAX_PANELS = 1000, 60
MAX_AGGREGATE_POINTS = 100  # each of these sorts every resample


@dataclass
class Curve:
    group: Group
    label: str
    noun: str
    n_lost: int  # the runs that have no value, have diverged, or are unfinished and lag behind
    x: np.ndarray
    center: np.ndarray
    low: np.ndarray
    high: np.ndarray
    complete: np.ndarray  # where every run has a value of its own
    final: np.ndarray  # the center and the bounds of the runs' last values, as in the table
    lacking_envs: list[str] = field(default_factory=list)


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
    aggregate: bool,
    references: References,
) -> list[list[Panel]]:
    """Read the runs, and compute a row of panels for each column in `y`."""
    check_estimate(statistic, confidence)
    smooth, renaming = check_int("smooth", smooth), Renaming(rename)
    given_ranges = check_references(aggregate, references)
    ys: list[Any] = list(y) if isinstance(y, list | tuple) and y else [y or None]
    if not all(isinstance(name, str | None) for name in (x, *ys)):
        raise InputError(f"x and y must be names of columns, not {x!r} and {y!r}")
    if given_ranges and len(ys) > 1:
        raise InputError(f"references are the scale of one column, but y names {len(ys)}")
    read = read_runs(runs, where, selector([x, *ys]))
    read = with_envs(read) if aggregate else read
    columns = [choose_y(read, name) for name in ys]
    x = choose_x(read, x, columns)
    groups = Grouping(read, group_by, split_by, across_envs=aggregate).groups()
    if not aggregate:
        warn_of_pooled_envs(groups)
    titles = list(dict.fromkeys(group.panel for group in groups))
    if len(titles) * len(columns) > MAX_PANELS:
        raise InputError(
            f"that makes {len(titles) * len(columns)} panels, and the limit is {MAX_PANELS}; "
            "choose fewer runs or columns"
        )

    def shown(text: str, default: str | None = None) -> str:
        return printable(renaming(text, default))

    rows = []
    for column in columns:
        series = all_series(read, x, column)
        if aggregate:
            ranges = score_ranges(series, given_ranges)
            series = normalised(series, ranges)
        series = {run: Series(s.x, moving_mean(s.y, smooth)) for run, s in series.items()}
        y_label = shown(column, f"Normalised {column} (IQM)" if aggregate else None)
        panels = {
            title: Panel(shown(title), shown(x, AXIS_LABELS.get(x)), y_label, [])
            for title in titles
        }
        for group in within(groups, ranges) if aggregate else groups:
            label = shown(group.label)
            lacking = lacking_envs(group, series, ranges) if aggregate else []
            if not any(run in series for run in group.runs):
                continue
            if aggregate:
                curve = _across_envs(group, label, series, column, confidence)
                curve.lacking_envs = lacking
            else:
                curve = _over_seeds(group, label, series, column, statistic, confidence)
            panels[group.panel].curves.append(curve)
        rows.append(list(panels.values()))
    renaming.warn_of_unmatched()
    return rows


def _over_seeds(
    group: Group, label: str, series: dict[Run, Series], y: str, statistic: str, confidence: float
) -> Curve:
    """Compute a group's curve over its seeds.

    A run that stops short keeps its last value, or one lucky seed would stand for them all.
    """
    runs = [run for run in group.runs if run in series]
    diverged = [_has_diverged(run, y) for run in runs]
    held = [lost or is_unfinished(run) for run, lost in zip(runs, diverged, strict=True)]
    aligned = align([series[run] for run in runs], held, MAX_POINTS)
    center, low, high = estimate(aligned.values, statistic, confidence)
    final = estimate(np.array([[series[run].final() for run in runs]]), statistic, confidence)[:, 0]
    n_lost = _n_lost(group, runs, diverged, aligned)
    complete = np.all(aligned.measured, axis=1)
    return Curve(group, label, group.noun, n_lost, aligned.x, center, low, high, complete, final)


def _across_envs(
    group: Group, label: str, scores: dict[Run, Series], y: str, confidence: float
) -> Curve:
    """Compute a group's curve over all envs, from where all of its runs have a value."""
    envs = by_env([run for run in group.runs if run in scores])
    runs = [run for env_runs in envs.values() for run in env_runs]
    aligned = align([scores[run] for run in runs], [True] * len(runs), MAX_AGGREGATE_POINTS)
    points = np.isfinite(aligned.values).all(1)
    env_ends = np.cumsum([len(env_runs) for env_runs in envs.values()])
    estimates = stratified_iqm(np.split(aligned.values[points], env_ends[:-1], axis=1), confidence)
    center, low, high = estimates
    n_lost = _n_lost(group, runs, [_has_diverged(run, y) for run in runs], aligned)
    x, complete = aligned.x[points], aligned.measured[points].all(1)
    return Curve(group, label, "run", n_lost, x, center, low, high, complete, estimates[:, -1])


def _has_diverged(run: Run, y: str) -> bool:
    """Whether the column breaks off, or the run failed, as it does at a nan in the weights."""
    return run.status == "failed" or breaks_off(run, y, in_order(run))


def _n_lost(group: Group, runs: list[Run], diverged: list[bool], aligned: Aligned) -> int:
    lagging = ~aligned.measured[-1] & [is_unfinished(run) for run in runs]
    return len(group.runs) - len(runs) + int((lagging | diverged).sum())


def legend_entries(panels: Sequence[Panel]) -> dict[str, str]:
    """For each label, its text with the number of seeds, in the order of the table's rows."""
    curves = [curve for panel in panels for curve in panel.curves]
    curves.sort(key=lambda curve: natural_order(curve.group.label))
    entries = {}
    for label in dict.fromkeys(curve.label for curve in curves):
        labelled = [curve for curve in curves if curve.label == label]
        sizes = [len(curve.group.runs) for curve in labelled]
        count = _span(sizes, min(curve.noun for curve in labelled))
        if any(curve.n_lost for curve in labelled):
            count = f"{_span([len(c.group.runs) - c.n_lost for c in labelled])} of {count}"
        if lacking := dict.fromkeys(env for curve in labelled for env in curve.lacking_envs):
            names = ", ".join(lacking) if len(lacking) < 3 else f"{len(lacking)} envs"
            count += f", lacks {printable(names)}"
        entries[label] = f"{label} ({count})"
    return entries


def _span(counts: list[int], noun: str | None = None) -> str:
    """Write counts as "3 seeds", or as "2-3 seeds" where the panels differ."""
    most = counted(max(counts), noun) if noun else str(max(counts))
    return most if min(counts) == max(counts) else f"{min(counts)}-{most}"


def y_limits(panel: Panel) -> tuple[float, float] | None:
    """A range that keeps sound curves readable beside one that explodes; None if all fit.

    A curve with lost runs is cut off if it leaves the others' range by over twice its height.
    """
    sound = [curve for curve in panel.curves if not curve.n_lost]
    if not sound:
        return None
    (low, high), (lowest, highest) = _extent(sound), _extent(panel.curves)
    room, margin = 2 * (high - low), 0.1 * (high - low)
    bottom = lowest if lowest >= low - room else low
    top = highest if highest <= high + room else high
    return (
        None if not room or (bottom, top) == (lowest, highest) else (bottom - margin, top + margin)
    )


def _extent(curves: list[Curve]) -> tuple[float, float]:
    values = np.concatenate([part for c in curves for part in (c.center, c.low, c.high)])
    return float(np.nanmin(values)), float(np.nanmax(values))
