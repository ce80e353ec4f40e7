"""A table of results for each group of seeds."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import combinations

import numpy as np

from rlkit.checks import InputError, check_bool, check_int
from rlkit.results.columns import AXES, is_same_name, listing, selector
from rlkit.results.comparison_table import Comparison, TableLine
from rlkit.results.groups import Group, Grouping, Keys, seeds_repeat, warn_of_pooled_envs
from rlkit.results.intervals import (
    STATISTICS,
    check_estimate,
    estimate,
    probability_of_improvement,
    stratified_iqm,
)
from rlkit.results.renaming import Renaming
from rlkit.results.runs import Run, Sources, Where, is_unfinished, read_runs
from rlkit.results.scores import (
    Ranges,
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
    all_series,
    breaks_off,
    choose_x,
    choose_y,
    in_order,
    name_in,
    total,
)

# For each env, the final and the best value of each of a group's runs, (2, runs).
Scores = dict[str, np.ndarray]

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
    such mean anywhere in the run, or with `minimize` the lowest. The rest is as for `plot`. With
    `aggregate` there is one row for each group over all envs, and the result's `probabilities`
    say how likely each group is to beat each other one.
    """
    check_estimate(statistic, confidence)
    last, minimize = check_int("last", last), check_bool("minimize", minimize)
    given_ranges, renaming = check_references(aggregate, references), Renaming(rename)
    if not isinstance(y, str | None):
        raise InputError(f"y must be the name of one column, not {y!r}")
    read = read_runs(runs, where, selector([y]))
    read = with_envs(read) if aggregate else read
    y = choose_y(read, y)
    groups = Grouping(read, group_by, split_by, across_envs=aggregate).groups()
    series = all_series(read, choose_x(read, None, [y]), y)
    if aggregate:
        ranges = score_ranges(series, given_ranges, last)
        series, groups = normalised(series, ranges), within(groups, ranges)
    else:
        warn_of_pooled_envs(groups)

    def final_and_best(runs: list[Run]) -> np.ndarray:
        finals = [series[run].final(last) for run in runs]
        return np.array([finals, [series[run].best(last, minimize) for run in runs]])

    rows, all_scores = [], []
    for group in groups:
        usable = [run for run in group.runs if run in series]
        row: TableLine = {"panel": renaming(group.panel), "group": renaming(group.label)}
        row["seeds"], notes = len(usable), _run_notes(group, usable, y)
        if aggregate:
            scores = {env: final_and_best(env_runs) for env, env_runs in by_env(usable).items()}
            all_scores.append(scores)
            row["envs"] = len(scores)
            estimates = (
                stratified_iqm(list(scores.values()), confidence)
                if scores
                else np.full((3, 2), np.nan)
            )
            notes += _aggregate_notes(group, scores, lacking_envs(group, series, ranges))
        else:
            estimates = estimate(final_and_best(usable), statistic, confidence)
            notes += _pooling_notes(group)
        for name, interval in zip(("final", "best"), estimates.T.tolist(), strict=True):
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))
        row["steps"], row["seconds"] = (_mean_total(usable, AXES[key]) for key in ("steps", "time"))
        row["unfinished"] = sum(is_unfinished(run) for run in group.runs)
        rows.append(row | {"notes": ", ".join(notes)})

    estimator = (
        "interquartile mean of normalised scores over runs"
        if aggregate
        else f"{STATISTICS[statistic]} over seeds"
    )
    caption = f"{renaming(y)}: {estimator}"
    if confidence:
        caption += (
            f" [{100 * confidence:g}% {'stratified ' if aggregate else ''}bootstrap interval]"
        )
    caption += f", of the mean of {last} rows." if last > 1 else "."
    if aggregate:
        caption += _describe_ranges(ranges, renaming)
    renaming.warn_of_unmatched()
    probabilities = _probabilities(rows, all_scores, minimize, confidence) if aggregate else []
    return Comparison(rows, caption, probabilities)


def _run_notes(group: Group, usable: list[Run], y: str) -> list[str]:
    unfinished = Counter(run.status for run in group.runs if is_unfinished(run))
    notes = [f"{n} unfinished ({status})" for status, n in unfinished.items()]
    if len(usable) < len(group.runs):
        notes.append(f"{len(group.runs) - len(usable)} without a value")
    if broken := sum(breaks_off(run, y, in_order(run)) for run in usable):
        notes.append(f"{broken} ending in nan or inf")
    for env_runs in by_env([run for run in usable if not is_unfinished(run)]).values():
        steps = [n for run in env_runs if math.isfinite(n := total(run, AXES["steps"]))]
        if steps and min(steps) < _EQUAL_SHARE * max(steps):
            notes.append(f"lengths of {min(steps):,.0f} to {max(steps):,.0f} steps pooled")
    names = dict.fromkeys(name_in(run, y) or y for run in usable)
    return notes + [f"read from {name}" for name in names if not is_same_name(name, y)]


def _pooling_notes(group: Group) -> list[str]:
    notes = [] if group.noun == "seed" else ["seeds repeat"]
    if len(group.envs) > 1:
        notes.append(f"raw values of {len(group.envs)} envs pooled")
    return notes


def _aggregate_notes(group: Group, scores: Scores, lacking: list[str]) -> list[str]:
    notes = [f"lacks {listing(lacking)}"] if lacking else []
    sizes = {env_scores.shape[1] for env_scores in scores.values()}
    if len(sizes) > 1:  # an env with more runs has more weight
        notes.append(f"{min(sizes)} to {max(sizes)} runs per env")
    if any(map(seeds_repeat, by_env(group.runs).values())):
        notes.append("seeds repeat")
    return notes


def _mean_total(runs: list[Run], name: str) -> float:
    return sum(total(run, name) for run in runs) / len(runs) if runs else math.nan


def _describe_ranges(ranges: Ranges, renaming: Renaming) -> str:
    parts = [f"{low:.5g} and {high:.5g} in {renaming(env)}" for env, (low, high) in ranges.items()]
    return f" The scores 0 and 1 are {'; '.join(parts)}."


def _probabilities(
    rows: list[TableLine], scores: list[Scores], minimize: bool, confidence: float
) -> list[TableLine]:
    """How likely each group of a panel is to beat each other one, in the envs they share."""
    found, sign = {}, -1 if minimize else 1
    for i, j in combinations(range(len(rows)), 2):
        shared = [env for env in scores[i] if env in scores[j]]
        if not shared or rows[i]["panel"] != rows[j]["panel"]:
            continue
        finals = [(sign * scores[i][env][0], sign * scores[j][env][0]) for env in shared]
        p, low, high = probability_of_improvement(finals, confidence)
        found[i, j] = {"envs": len(shared), "probability": p, "low": low, "high": high}
        found[j, i] = {"envs": len(shared), "probability": 1 - p, "low": 1 - high, "high": 1 - low}
    return [
        {"panel": rows[i]["panel"], "group": rows[i]["group"], "other": rows[j]["group"]}
        | found[i, j]
        for i, j in sorted(found)
    ]
