"""What a plot shows, whichever library draws it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlkit.checks import InputError, check_int, printable
from rlkit.results.alignment import align
from rlkit.results.columns import AXIS_LABELS, selector
from rlkit.results.groups import Keys
from rlkit.results.intervals import check_estimate, estimate, stratified_iqm
from rlkit.results.labels import counted, natural_order
from rlkit.results.renaming import Renaming
from rlkit.results.runs import Sources, Where, read_runs
from rlkit.results.scores import References, by_env, check_references
from rlkit.results.series import Series, choose_x, choose_y, moving_mean
from rlkit.results.study import Results, Seeds, Study

MAX_POINTS, MAX_PANELS = 1000, 60
MAX_AGGREGATE_POINTS = 100  # each of these sorts every resample


@dataclass
class Curve:
    group: Seeds
    label: str
    x: np.ndarray
    center: np.ndarray
    low: np.ndarray
    high: np.ndarray
    complete: np.ndarray  # where every run has a value of its own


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
    study = Study(read_runs(runs, where, selector([x, *ys])), group_by, split_by, given_ranges)
    columns = [choose_y(study.runs, name) for name in ys]
    x = choose_x(study.runs, x, columns)
    if (n_panels := len({group.panel for group in study.groups}) * len(columns)) > MAX_PANELS:
        raise InputError(
            f"that makes {n_panels} panels, and the limit is {MAX_PANELS}; "
            "choose fewer runs or columns"
        )
    rows = []
    for column in columns:
        results = study.results(x, column)
        for group in results.groups:
            group.series = {
                r: Series(s.x, moving_mean(s.y, smooth)) for r, s in group.series.items()
            }
        rows.append(panels_of(results, statistic, confidence, renaming))
    renaming.warn_of_unmatched()
    return rows


def panels_of(
    results: Results,
    statistic: str,
    confidence: float,
    renaming: Renaming,
    max_points: int = MAX_POINTS,
) -> list[Panel]:
    """Compute a curve for each group that has a value."""

    def shown(text: str, default: str | None = None) -> str:
        return printable(renaming(text, default))

    x_label = shown(results.x, AXIS_LABELS.get(results.x))
    y_label = shown(results.y, f"Normalised {results.y} (IQM)" if results.ranges else None)
    panels = {g.panel: Panel(shown(g.panel), x_label, y_label, []) for g in results.groups}
    for group in results.groups:
        label = shown(group.label)
        if not group.series:
            continue
        if results.ranges:
            curve = _across_envs(group, label, confidence, min(max_points, MAX_AGGREGATE_POINTS))
        else:
            x, values, complete = align(list(group.series.values()), max_points)
            center, low, high = estimate(values, statistic, confidence)
            curve = Curve(group, label, x, center, low, high, complete)
        panels[group.panel].curves.append(curve)
    return list(panels.values())


def _across_envs(group: Seeds, label: str, confidence: float, max_points: int) -> Curve:
    """Compute a group's curve over all envs, from where all of its runs have a value."""
    envs = list(by_env(list(group.series)).values())
    x, values, complete = align([group.series[run] for runs in envs for run in runs], max_points)
    points = np.isfinite(values).all(1)
    scores = np.split(values[points], np.cumsum(list(map(len, envs)))[:-1], axis=1)
    center, low, high = stratified_iqm(scores, confidence)
    return Curve(group, label, x[points], center, low, high, complete[points])


def legend_entries(panels: Sequence[Panel]) -> dict[str, str]:
    """For each label, its text with the number of seeds, in the order of the table's rows."""
    curves = [curve for panel in panels for curve in panel.curves]
    curves.sort(key=lambda curve: natural_order(curve.group.label))
    entries = {}
    for label in dict.fromkeys(curve.label for curve in curves):
        groups = [curve.group for curve in curves if curve.label == label]
        entries[label] = f"{label} ({count_seeds(groups)})"
    return entries


def count_seeds(groups: list[Seeds]) -> str:
    """Write how many runs a group has in these panels, and how many are sound: "1 of 3 seeds"."""
    count = _span([len(group.runs) for group in groups], min(g.noun for g in groups))
    if any(len(group.sound) < len(group.runs) for group in groups):
        count = f"{_span([len(group.sound) for group in groups])} of {count}"
    if any(pruned := [group.notes["pruned"] for group in groups]):
        count += f", {_span(pruned)} pruned"
    if lacking := dict.fromkeys(env for group in groups for env in group.lacking_envs):
        names = ", ".join(lacking) if len(lacking) < 3 else f"{len(lacking)} envs"
        count += f", lacks {printable(names)}"
    return count


def _span(counts: list[int], noun: str | None = None) -> str:
    """Write counts as "3 seeds", or as "2-3 seeds" where the panels differ."""
    most = counted(max(counts), noun) if noun else str(max(counts))
    return most if min(counts) == max(counts) else f"{min(counts)}-{most}"


def y_limits(panel: Panel) -> tuple[float, float] | None:
    """Give a range that keeps sound groups, or else sound runs, readable. None if all fit.

    The others are cut off if they leave that range by over twice its height.
    """
    groups = [curve.group for curve in panel.curves]
    sound_groups = [g for g in groups if len(g.sound) == len(g.runs)] or groups
    sound = [g.series[run].y for g in sound_groups for run in g.sound if run in g.series]
    if not sound:
        return None
    values = np.concatenate(sound)
    # A run may also explode for a few rows and recover.
    values = values[abs(values) <= 1000 * np.quantile(abs(values), 0.9, method="lower").clip(1)]
    every = np.concatenate([series.y for group in groups for series in group.series.values()])
    low, high = float(values.min()), float(values.max())
    height = high - low or abs(high) or 1
    fits_below, fits_above = every.min() >= low - 2 * height, every.max() <= high + 2 * height
    if fits_below and fits_above:
        return None
    bottom, top = every.min() if fits_below else low, every.max() if fits_above else high
    return float(bottom - 0.1 * height), float(top + 0.1 * height)
