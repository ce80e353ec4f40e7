"""Runs as groups of judged seeds, from which tables, plots and the report page are all made."""

from collections import Counter
from dataclasses import dataclass

from rlkit.results.groups import Group, Grouping, Keys, warn_of_pooled_envs
from rlkit.results.runs import Run
from rlkit.results.scores import Ranges, lacking_envs, normalised, score_ranges, with_envs, within
from rlkit.results.series import Series, all_series
from rlkit.results.soundness import Judge, Standing, Verdict


@dataclass
class Seeds(Group):
    """A group with what its runs have in one column."""

    series: dict[Run, Series]  # of the runs that have a value
    verdicts: dict[Run, Verdict]
    lacking_envs: list[str]  # in an aggregate

    @property
    def standing(self) -> Standing:
        least = Standing.INCOMPLETE if self.lacking_envs else Standing.SOUND
        return max([least, *(verdict.standing for verdict in self.verdicts.values())])

    @property
    def sound(self) -> list[Run]:
        """The runs with which nothing is wrong, although they may be incomplete."""
        return [run for run in self.runs if self.verdicts[run].standing < Standing.UNSOUND]

    @property
    def notes(self) -> Counter[str]:
        return Counter(verdict.note for verdict in self.verdicts.values() if verdict.note)


@dataclass
class Results:
    """One column of a study against another."""

    x: str
    y: str
    groups: list[Seeds]
    ranges: Ranges  # the scale of an aggregate, and else empty


class Study:
    """With `references`, even empty ones, each group has normalised scores from all envs."""

    def __init__(
        self, runs: list[Run], group_by: Keys, split_by: Keys, references: Ranges | None
    ) -> None:
        self._references = references
        self.runs = runs if references is None else with_envs(runs)
        self.grouping = Grouping(self.runs, group_by, split_by, references is not None)
        self.groups = self.grouping.groups()
        self._judge = Judge(self.runs)
        if references is None:
            warn_of_pooled_envs(self.groups)

    def results(self, x: str, y: str, last: int = 1) -> Results:
        series, groups, ranges = all_series(self.runs, x, y), self.groups, {}
        verdicts = self._judge.verdicts(y, series)
        if self._references is not None:
            sound = {run for run in series if verdicts[run].standing < Standing.UNSOUND}
            ranges = score_ranges(series, sound, self._references, last)
            series, groups = normalised(series, ranges), within(groups, ranges)
        judged = [
            Seeds(
                group.panel,
                group.label,
                group.runs,
                {run: series[run] for run in group.runs if run in series},
                {run: verdicts[run] for run in group.runs},
                lacking_envs(group, series, ranges),
            )
            for group in groups
        ]
        return Results(x, y, judged, ranges)
