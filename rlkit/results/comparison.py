"""A table of results for each group of seeds."""

import math
from collections.abc import Mapping
from itertools import combinations

import numpy as np

from rlkit.checks import InputError, check_bool, check_int
from rlkit.results.columns import AXES, is_same_name, listing, selector
from rlkit.results.comparison_table import Comparison, TableLine
from rlkit.results.groups import Keys, seeds_repeat
from rlkit.results.intervals import (
    STATISTICS,
    check_estimate,
    estimate,
    probability_of_improvement,
    stratified_iqm,
)
from rlkit.results.renaming import Renaming
from rlkit.results.runs import Run, Sources, Where, is_unfinished, read_runs
from rlkit.results.scores import References, by_env, check_references
from rlkit.results.series import choose_x, choose_y, name_in, total
from rlkit.results.study import Results, Seeds, Study

_EQUAL_SHARE = 0.9  # of the longest seed's steps. Whole episodes make lengths differ a little.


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
    aggregate: bool = False,
    references: References = None,
) -> Comparison:
    """The final and the best value of a column for each group of seeds, with intervals.

    A run's final value is the mean of its `last` rows that have a number. Its best is the highest
    such mean anywhere in the run, or with `minimize` the lowest. A group with a seed that failed,
    diverged or stopped early ranks below all sound ones. The rest is as for `plot`. With
    `aggregate` there is one row for each group over all envs, and the result's `probabilities`
    say how likely each group is to beat each other one.
    """
    check_estimate(statistic, confidence)
    last, minimize = check_int("last", last), check_bool("minimize", minimize)
    given_ranges, renaming = check_references(aggregate, references), Renaming(rename)
    if not isinstance(y, str | None):
        raise InputError(f"y must be the name of one column, not {y!r}")
    study = Study(read_runs(runs, where, selector([y])), group_by, split_by, given_ranges)
    y = choose_y(study.runs, y)
    results = study.results(choose_x(study.runs, None, [y]), y, last)
    table = make_table(results, statistic, confidence, last, minimize, renaming)
    renaming.warn_of_unmatched()
    return table


def make_table(
    results: Results,
    statistic: str,
    confidence: float,
    last: int,
    minimize: bool,
    renaming: Renaming,
) -> Comparison:
    def final_and_best(group: Seeds, runs: list[Run]) -> np.ndarray:
        series = [group.series[run] for run in runs]
        return np.array([[s.final(last) for s in series], [s.best(last, minimize) for s in series]])

    rows = []
    for group in results.groups:
        usable = list(group.series)
        row: TableLine = {"panel": renaming(group.panel), "group": renaming(group.label)}
        row["seeds"] = len(usable)
        if results.ranges:
            row["envs"] = len(by_env(usable))
        if results.ranges and usable:
            scores = [final_and_best(group, runs) for runs in by_env(usable).values()]
            estimates = stratified_iqm(scores, confidence)
        else:
            estimates = estimate(final_and_best(group, usable), statistic, confidence)
        for name, interval in zip(("final", "best"), estimates.T.tolist(), strict=True):
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))
        row["steps"], row["seconds"] = (_mean_total(usable, AXES[key]) for key in ("steps", "time"))
        row["unfinished"] = sum(is_unfinished(run) for run in group.runs)
        row["notes"] = ", ".join(_notes(group, results))
        rows.append(
            row | {"sound": len(group.sound), "unsound": len(group.runs) - len(group.sound)}
        )
    for row, rank in zip(rows, ranks(results, rows, minimize), strict=True):
        row["rank"] = rank

    caption = f"{renaming(results.y)}: " + (
        "interquartile mean of normalised scores over runs"
        if results.ranges
        else f"{STATISTICS[statistic]} over seeds"
    )
    if confidence:
        kind = "stratified bootstrap" if results.ranges else "bootstrap"
        caption += f" [{100 * confidence:g}% {kind} interval]"
    caption += f", of the mean of {last} rows." if last > 1 else "."
    if any(group.standing for group in results.groups) and len(rows) > 1:
        caption += " Groups with unsound or incomplete runs rank below the others."
    if not results.ranges:
        return Comparison(rows, caption)
    scales = (f"{a:.5g} and {b:.5g} in {renaming(env)}" for env, (a, b) in results.ranges.items())
    caption += f" The scores 0 and 1 are {'; '.join(scales)}."
    finals = [_contestants(group, last, minimize) for group in results.groups]
    return Comparison(rows, caption, _probabilities(rows, finals, confidence))


def ranks(results: Results, rows: list[TableLine], minimize: bool) -> list[int]:
    """Rank each panel's groups from 1, by standing, share of sound runs and final value."""
    keys = [
        (g.standing, -len(g.sound) / len(g.runs), row["final"] * (1 if minimize else -1))
        if g.series
        else (math.inf,)
        for g, row in zip(results.groups, rows, strict=True)
    ]
    ranked = [(g.panel, key) for g, key in zip(results.groups, keys, strict=True)]
    return [1 + sum(p == panel and k < key for p, k in ranked) for panel, key in ranked]


def _notes(group: Seeds, results: Results) -> list[str]:
    notes = [f"{n} {note}" for note, n in group.notes.items()]
    for runs in by_env([run for run in group.sound if not is_unfinished(run)]).values():
        steps = [n for run in runs if math.isfinite(n := total(run, AXES["steps"]))]
        if steps and min(steps) < _EQUAL_SHARE * max(steps):
            notes.append(f"lengths of {min(steps):,.0f} to {max(steps):,.0f} steps pooled")
    names = dict.fromkeys(name_in(run, results.y) or results.y for run in group.series)
    notes += [f"read from {name}" for name in names if not is_same_name(name, results.y)]
    if group.lacking_envs:
        notes.append(f"lacks {listing(group.lacking_envs)}")
    sizes = {len(runs) for runs in by_env(list(group.series)).values()}
    if results.ranges and len(sizes) > 1:  # an env with more runs has more weight
        notes.append(f"{min(sizes)} to {max(sizes)} runs per env")
    if any(map(seeds_repeat, by_env(group.runs).values() if results.ranges else [group.runs])):
        notes.append("seeds repeat")
    if not results.ranges and len(group.envs) > 1:
        notes.append(f"raw values of {len(group.envs)} envs pooled")
    return notes


def _mean_total(runs: list[Run], name: str) -> float:
    return sum(total(run, name) for run in runs) / len(runs) if runs else math.nan


def _contestants(group: Seeds, last: int, minimize: bool) -> dict[str, np.ndarray]:
    """Give each env's final scores, higher for better. Unsound and pruned runs get the lowest."""
    sign, sound = -1 if minimize else 1, set(group.sound)
    scores = {
        run: sign * series.final(last)
        for run, series in group.series.items()
        if run in sound and run.status != "pruned"
    }
    return {
        env: np.array([scores.get(run, -math.inf) for run in runs])
        for env, runs in by_env(group.runs).items()
        if env not in group.lacking_envs
    }


def _probabilities(
    rows: list[TableLine], finals: list[dict[str, np.ndarray]], confidence: float
) -> list[TableLine]:
    """How likely each group of a panel is to beat each other one, in the envs they share."""
    found = {}
    for i, j in combinations(range(len(rows)), 2):
        shared = [(finals[i][env], finals[j][env]) for env in finals[i] if env in finals[j]]
        if not shared or rows[i]["panel"] != rows[j]["panel"]:
            continue
        p, low, high = probability_of_improvement(shared, confidence)
        found[i, j] = {"envs": len(shared), "probability": p, "low": low, "high": high}
        found[j, i] = {"envs": len(shared), "probability": 1 - p, "low": 1 - high, "high": 1 - low}
    return [
        {"panel": rows[i]["panel"], "group": rows[i]["group"], "other": rows[j]["group"]}
        | found[i, j]
        for i, j in sorted(found)
    ]
