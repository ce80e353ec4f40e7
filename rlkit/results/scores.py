"""Scores on one scale for all envs, so that a group's runs in several envs can be pooled."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rlkit.checks import InputError, check_bool, check_float, printable, suggestion
from rlkit.results.columns import NothingYet, listing
from rlkit.results.groups import Group, env_of, partition
from rlkit.results.labels import natural_order
from rlkit.results.runs import Run, with_problems
from rlkit.results.series import Series

References = Mapping[str, Sequence[float]] | None
Ranges = dict[str, tuple[float, float]]  # for each env, the values that become 0 and 1


def check_references(aggregate: bool, references: References) -> Ranges | None:
    """Give the ranges of an aggregate, or None if there is to be no aggregate."""
    if not check_bool("aggregate", aggregate) and references:
        raise InputError(
            "references are the scale of an aggregate; add --aggregate (aggregate=True)"
        )
    if not isinstance(references, Mapping | None):
        raise InputError(
            f"references must be a dict such as {{'CartPole-v1': (0, 500)}}, not {references!r}"
        )
    ranges = {}
    for env, pair in (references or {}).items():
        try:
            low, high = pair
        except (TypeError, ValueError):
            raise InputError(f"the references of {env} must be (low, high), not {pair!r}") from None
        low, high = (check_float(f"a reference of {env}", value) for value in (low, high))
        if low >= high:
            raise InputError(
                f"the low reference of {env}, {low:g}, must be below the high, {high:g}"
            )
        ranges[str(env)] = low, high
    return ranges if aggregate else None


def with_envs(runs: list[Run]) -> list[Run]:
    """The runs that name their env. The scale of any other is unknown."""
    reason = 'an aggregate needs its env, so give it a variant.json such as {"env": "CartPole-v1"}'
    problems = [f"{run.path}: {reason}" for run in runs if not env_of(run)]
    return with_problems([run for run in runs if env_of(run)], problems)


def by_env(runs: list[Run]) -> dict[str, list[Run]]:
    parts = {str(env_of(part[0])): part for part in partition(runs, env_of)}
    return {env: parts[env] for env in sorted(parts, key=natural_order)}


def score_ranges(
    series: dict[Run, Series], sound: set[Run], references: Ranges, last: int
) -> Ranges:
    """Each env's references, or else the lowest and the highest final value of its sound runs.

    If those give no scale, all its runs count.
    """
    envs = by_env(list(series))
    # A table of references may list more envs than were run, but then none should be missing.
    if unreferenced := [env for env in envs if env not in references]:
        for name in (name for name in references if name not in envs):
            hint = suggestion(name, unreferenced) or f"; the envs are {listing(list(envs))}"
            warnings.warn(printable(f"references: no run has the env {name!r}{hint}"), stacklevel=4)
    ranges, problems = {}, []
    for env, runs in envs.items():
        finals = {series[run].final(last) for run in runs if run in sound}
        if len(finals) < 2:
            finals = {series[run].final(last) for run in runs}
        low, high = references.get(env, (min(finals), max(finals)))
        if low < high:
            ranges[env] = low, high
        else:
            problems.append(
                f"{env}: every run in it ends at {low:g}, which gives no scale; "
                f"give one with --references {env}=LOW,HIGH"
            )
    if not ranges:
        raise NothingYet(problems[0])
    with_problems(list(ranges), problems)
    return ranges


def normalised(series: dict[Run, Series], ranges: Ranges) -> dict[Run, Series]:
    scores = {}
    for run, (x, y) in series.items():
        if (env := env_of(run)) in ranges:
            low, high = ranges[env]
            scores[run] = Series(x, (y - low) / (high - low))
    return scores


def within(groups: list[Group], ranges: Ranges) -> list[Group]:
    """The groups without their runs in envs that have no scale."""
    return [replace(g, runs=[run for run in g.runs if env_of(run) in ranges]) for g in groups]


def lacking_envs(group: Group, scores: dict[Run, Series], ranges: Ranges) -> list[str]:
    """The envs in which the group has no score. They are named in a warning too."""
    present = {env_of(run) for run in group.runs if run in scores}
    if lacking := [env for env in ranges if env not in present]:
        message = (
            f"the group {group.label!r} lacks {listing(lacking)}, so its score cannot be compared "
            "with those of groups that have every env"
        )
        warnings.warn(printable(message), stacklevel=4)
    return lacking
