"""What the report page draws: the tables of `compare` and the curves of `plot`, for each column."""

import base64
import json
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rlkit.checks import InputError
from rlkit.results.columns import AXES, AXIS_LABELS, find_column, return_column
from rlkit.results.comparison import make_table, ranks
from rlkit.results.comparison_table import PAIRS_CAPTION, duration, format_interval, group_cells
from rlkit.results.curves import MAX_POINTS, Curve, count_seeds, panels_of, y_limits
from rlkit.results.groups import SELF_EVIDENT, Keys, env_of
from rlkit.results.intervals import STATISTICS
from rlkit.results.labels import natural_order
from rlkit.results.renaming import Renaming
from rlkit.results.runs import Run, with_problems
from rlkit.results.scores import Ranges
from rlkit.results.series import (
    Series,
    choose_x,
    column_names,
    in_order,
    numbers_or_none,
    total,
)
from rlkit.results.study import Results, Study
from rlkit.results.styles import style_of

# The lines of all runs and columns share so many points, but each has at least MIN_POINTS.
POINTS_IN_ALL, MIN_POINTS = 500_000, 50
_CONFIDENCE = 0.95
_PHASES = {
    "policy": "PolicyExecTime",
    "env": "EnvExecTime",
    "process": "ProcessExecTime",
    "optimise": "OptimizeTime",
    "evaluate": "EvalTime",
}


def page_data(
    runs: list[Run],
    problems: list[str],
    group_by: Keys,
    split_by: Keys,
    last: int,
    references: Ranges,
) -> dict[str, Any]:
    rows, refused = {}, []
    for run in runs:
        try:
            rows[run] = in_order(run)
        except InputError as error:  # a row such as a spreadsheet's "Total"
            refused.append(f"{run.path}: {error}")
    runs = with_problems(list(rows), refused)
    names = _offered_columns(runs)
    axes = [name for name in AXES.values() if name in names]
    columns = [name for name in names if name not in axes] or axes
    with _collecting(notices := [f"left out {text}" for text in problems + refused]):
        study = Study(runs, group_by, split_by, None)
        envs = {env_of(run) for run in runs} - {None}
        overall = Study(runs, group_by, (), references) if len(envs) > 1 or references else None
    packer = _Packer(study, axes, last, POINTS_IN_ALL // (len(runs) * len(columns)))
    return {
        "columns": [packer.column(name, overall) for name in columns],
        "parts": list(map(json.loads, packer.parts)),
        "axes": [(name, AXIS_LABELS.get(name, name)) for name in axes],
        "x": choose_x(runs, None, columns[:1]),
        "statistics": [(name, STATISTICS[name]) for name in packer.statistics],
        "keys": _varied_keys(study),
        "notices": notices,
        "pairsCaption": PAIRS_CAPTION,
        "runs": [
            {
                "name": study.grouping.settings[run]["run"],
                "status": run.status,
                "settings": list(study.grouping.settings[run].items()),
                "seconds": (seconds := _seconds(run, rows[run])),
                "duration": duration(sum(seconds.values()) or math.nan),
            }
            for run in runs
        ],
    }


@contextmanager
def _collecting(notices: list[str]) -> Iterator[None]:
    """Keep for the page what the commands would warn of."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    notices += [str(warning.message) for warning in caught]


def _offered_columns(runs: list[Run]) -> list[str]:
    """List the columns of numbers, returns first. Names that mean one column are offered once."""
    found = column_names(runs)
    returns = [return_column(found), *(name for name in found if name.endswith("AverageReturn"))]
    names: list[str] = []
    for name in filter(None, [*AXES.values(), *returns, *found]):
        columns = (numbers_or_none(run, name) for run in runs)
        has_numbers = any(c is not None and np.isfinite(c).any() for c in columns)
        names += [name] if has_numbers and not find_column(name, names) else []
    return names or ["Iteration"]


class _Packer:
    """Computes each view of a column. What views have in common is stored once, among `parts`."""

    def __init__(self, study: Study, axes: list[str], last: int, n_points: int) -> None:
        self._study, self._axes, self._last = study, axes, last
        self._n_points = min(max(n_points, MIN_POINTS), MAX_POINTS // 2)
        self._places = {run: index for index, run in enumerate(study.runs)}
        # Of up to three seeds, the interquartile mean is the mean.
        self.statistics = list(STATISTICS)[: 1 + any(len(g.runs) > 3 for g in study.groups)]
        self.parts: dict[str, int] = {}

    def _part(self, value: object) -> int:
        return self.parts.setdefault(json.dumps(value, allow_nan=False), len(self.parts))

    def _numbers(self, values: np.ndarray, size: int = 4) -> int:
        limit = np.finfo(f"f{size}").max
        packed = values.clip(-limit, limit).astype(f"<f{size}").tobytes()
        return self._part([size, base64.b64encode(packed).decode()])

    def column(self, y: str, overall: Study | None) -> dict[str, Any]:
        column: dict[str, Any] = {"name": y, "notices": [], "tables": {}, "charts": {}, "runs": []}
        usual = choose_x(self._study.runs, None, [y])
        views = [(self._study, x) for x in self._axes]
        views += [(overall, usual)] if overall and y.endswith("AverageReturn") else []
        for study, x in views:
            notices: list[str] = []
            with _collecting(notices):
                try:
                    self._add(column, study.results(x, y, self._last), x == usual)
                except InputError as error:
                    notices.append(f"left out {error}")
            column["notices"] += [(None if study is overall else x, self._part(notices))]
        return column

    def _add(self, column: dict[str, Any], results: Results, has_table: bool) -> None:
        """Add views, each under its statistic. An aggregate has one, whatever the axis."""
        statistics = ["aggregate"] if results.ranges else self.statistics
        if has_table:
            column["tables"] |= {name: self._table(results, name) for name in statistics}
            column["runs"] = column["runs"] if results.ranges else self._verdicts(results)
        for group in results.groups:
            group.series = {r: _shortened(s, self._n_points) for r, s in group.series.items()}
        for name in statistics:
            column["charts"][name if results.ranges else name + results.x] = self._charts(
                results, name
            )

    def _verdicts(self, results: Results) -> list[int]:
        runs = {}
        for group in results.groups:
            for run, verdict in group.verdicts.items():
                final = group.series[run].final(self._last) if run in group.series else math.nan
                runs[run] = verdict._asdict() | {
                    "final": format_interval(final, math.nan, math.nan)
                }
        return [self._part(runs[run]) for run in self._study.runs]

    def _table(self, results: Results, statistic: str) -> dict[str, Any]:
        table = make_table(results, statistic, _CONFIDENCE, self._last, False, Renaming(None))
        labels = sorted({group.label for group in results.groups}, key=natural_order)
        lowest, rows = ranks(results, table.rows, True), []
        for group, row, rank in zip(results.groups, table.rows, lowest, strict=True):
            index = labels.index(group.label)
            about = {
                "panel": group.panel,
                "label": group.label,
                "runs": [self._places[run] for run in group.runs],
                "style": style_of(index, len(labels))._asdict() | {"index": index},
                "count": count_seeds([group]),
                "standing": group.standing,
                "notes": row["notes"],
                "steps": group_cells(row)["steps"],
            }
            rows.append([self._part(about), group_cells(row)["final"], row["rank"], rank])
        return {
            "caption": table.caption,
            "rows": rows,
            "pairs": table.printed_pairs(),
        }

    def _charts(self, results: Results, statistic: str) -> dict[str, Any]:
        panels = panels_of(results, statistic, _CONFIDENCE, Renaming(None), self._n_points)
        curves = {id(curve.group): self._curve(curve) for panel in panels for curve in panel.curves}
        return {
            "labels": [panels[0].x_label, panels[0].y_label],
            "limits": [(p.curves[0].group.panel, y_limits(p)) for p in panels if p.curves],
            "curves": [curves.get(id(group)) for group in results.groups],
        }

    def _curve(self, curve: Curve) -> list[Any]:
        """List x, the center, the band, the solid stretch of x, and each run's place, x and y."""
        lines = [
            [self._places[run], self._numbers(x, 8), self._numbers(y)]
            for run, (x, y) in curve.group.series.items()
        ]
        solid = curve.x[curve.complete].tolist()
        estimates = map(self._numbers, (curve.center, curve.low, curve.high))
        return [self._numbers(curve.x, 8), *estimates, solid[:1] + solid[-1:], self._part(lines)]


def _shortened(series: Series, n_points: int) -> Series:
    """Take the means of stretches of rows. The last row stays by itself, as the run's true end."""
    if (n_rows := len(series.x)) <= n_points:
        return series
    starts = np.append(np.arange(0, n_rows - 1, math.ceil(n_rows / n_points)), n_rows - 1)
    lengths = np.diff(starts, append=n_rows)
    return Series(*(np.add.reduceat(values, starts) / lengths for values in series))


def _varied_keys(study: Study) -> list[dict[str, Any]]:
    """List each key that differs between the runs, with its values. None stands for not set."""
    keys, settings = [], study.grouping.settings
    for key in sorted(study.grouping.keys, key=lambda k: k not in SELF_EVIDENT or k == "folder"):
        values = {of_run.get(key) for of_run in settings.values()}
        if len(values) > 1 and key not in ("exp_name", "run"):
            ordered = sorted(values, key=lambda v: (v is None, natural_order(v or "")))
            # A filter takes whole groups away, as the page computes no statistics.
            filters = all(
                len({settings[run].get(key) for run in g.runs}) == 1 for g in study.groups
            )
            keys.append({"name": key, "values": ordered, "isFilter": filters})
    return keys


def _seconds(run: Run, rows: np.ndarray) -> dict[str, float]:
    seconds = {}
    for phase, ending in _PHASES.items():
        # MAML has these columns once for each adaptation step, with its number before them.
        names = [name for name in run.progress if find_column(ending, [name.lstrip("0123456789")])]
        if columns := [c[rows] for name in names if (c := numbers_or_none(run, name)) is not None]:
            seconds[phase] = sum(float(c[np.isfinite(c)].sum()) for c in columns)
    if (rest := total(run, AXES["time"]) - sum(seconds.values())) > 0:
        seconds["other"] = rest
    return seconds
