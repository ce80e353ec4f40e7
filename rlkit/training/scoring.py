"""Scoring a run of a search at each eighth of its length, and pruning it if it falls behind."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlkit.checks import InputError, import_extra, suggestion
from rlkit.logger.csv_output import Row
from rlkit.run.context import current

N_CHECKS = 8
SCORES = "scores"  # in a run's metadata, the iteration and the score of each check so far


class MetricError(InputError):
    """The run does not log the column that is to score it."""


def score_in(row: Mapping[str, Any], metric: str) -> float | None:
    """Read the metric from a row, if it is there. Of several named envs, the first gives it."""
    for name in metric, *(name for name in row if name.endswith(f"/{metric}")):
        if isinstance(row.get(name), int | float):
            return float(row[name])
    return None


def missing_metric(metric: str, row: Mapping[str, Any]) -> MetricError:
    hint = suggestion(metric, row.keys() - {metric})
    return MetricError(f"the run logs no number in a column {metric!r} to be scored by{hint}")


@dataclass
class Scorer:
    """Takes a run's scores, and keeps them in its metadata, where the search and a resume look.

    bars: for each check, what the run's best score so far must reach, if anything.
    """

    metric: str
    bars: Sequence[float | None] = ()

    @property
    def evaluates(self) -> bool:
        """Whether the run must evaluate at each check, whatever its `eval_interval`."""
        return self.metric.rpartition("/")[2].startswith("Eval")

    def count_due(self, itr: int, share: float) -> int:
        """Count the checks that fall to this iteration, after which `share` of the run is done."""
        return math.floor(min(share, 1) * N_CHECKS) - len(self._checks_before(itr))

    def check(self, itr: int, share: float, row: Row) -> None:
        """Take the scores that are due, and raise Optuna's `TrialPruned` if they are too low."""
        checks, n_due = self._checks_before(itr), self.count_due(itr, share)
        if n_due and (score := score_in(row, self.metric)) is not None:
            checks += [[itr, score]] * n_due
            if run := current().directory:
                run.update(**{SCORES: checks})
        elif n_due and self.evaluates:
            raise missing_metric(self.metric, row)
        if share >= 1 or current().learners.rank:
            return
        best = -math.inf
        for (_, score), bar in zip(checks, self.bars, strict=False):
            best = max(best, score)  # a nan leaves it as it is
            if bar is not None and best < bar:
                message = f"its {self.metric} has reached {best:.5g}, and the bar is {bar:.5g}"
                raise import_extra("optuna").TrialPruned(message)

    def _checks_before(self, itr: int) -> list[list[Any]]:
        """An attempt that was killed may have taken later ones, which are taken again."""
        run = current().directory
        return [check for check in run.metadata.get(SCORES, []) if check[0] < itr] if run else []
