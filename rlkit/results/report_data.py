"""What the report page is told about the runs."""

import base64
import math
from typing import Any

import numpy as np

from rlkit.checks import InputError
from rlkit.results.alignment import SLACK
from rlkit.results.columns import AXES, AXIS_LABELS, find_column, listing, return_column
from rlkit.results.curves import MAX_PANELS
from rlkit.results.groups import SELF_EVIDENT, Grouping, env_of
from rlkit.results.intervals import MAX_EXHAUSTIVE, N_RESAMPLES, bootstrap_draws
from rlkit.results.labels import natural_order
from rlkit.results.runs import Run, is_unfinished, with_problems
from rlkit.results.series import (
    HUGE,
    breaks_off,
    choose_x,
    column_names,
    in_order,
    numbers_or_none,
    series_of,
    total,
)
from rlkit.results.styles import COLORS, DASHES, MARKERS

# Beyond so many numbers in all, long runs are shortened, but not below MIN_ROWS.
MAX_NUMBERS, MIN_ROWS = 3_000_000, 500
# The page holds the bootstrap's draws for so many runs, at 21 kB each. A larger group reuses them.
_MAX_RESAMPLED_RUNS = 100
PHASES = {
    "policy": "PolicyExecTime",
    "env": "EnvExecTime",
    "process": "ProcessExecTime",
    "optimise": "OptimizeTime",
    "evaluate": "EvalTime",
}


def page_data(runs: list[Run], problems: list[str]) -> dict[str, Any]:
    rows, refused = {}, []
    for run in runs:
        try:
            rows[run] = in_order(run)
        except InputError as error:  # a row such as a spreadsheet's "Total"
            refused.append(f"{run.path}: {error}")
    runs = with_problems(list(rows), refused)
    # Names that mean one column, such as rllab's and garage's, are offered once.
    names = list(AXES.values())
    for name in filter(None, [return_column(column_names(runs)), *column_names(runs)]):
        names += [] if find_column(name, names) else [name]
    y = return_column(names)
    x = choose_x(runs, None, [y] if y else [])
    max_rows = _max_rows(runs, rows)
    columns = [_columns(run, names, x, rows[run], max_rows) for run in runs]
    names = [name for name in names if any(name in run_columns for run_columns in columns)]
    grouping = Grouping(runs)
    keys = _varied_keys(grouping)
    splits = [[], grouping.split_by, *([key] for key in keys if len(keys[key]) <= MAX_PANELS)]
    return {
        "columns": names,
        "axes": [(name, AXIS_LABELS.get(name, name)) for name in AXES.values() if name in names],
        "x": x,
        "y": y if y in names else next((n for n in names if n not in AXES.values()), "Iteration"),
        "keys": [{"name": k, "prefix": grouping.prefix(k), "values": keys[k]} for k in keys],
        "split": ",".join(grouping.split_by),
        "layouts": [_layout(runs, split) for split in dict.fromkeys(map(tuple, splits))],
        "styles": {"colors": COLORS, "dashes": DASHES, "markers": MARKERS},
        "slack": SLACK,
        "bootstrap": _bootstrap(len(runs)),
        "problems": problems + refused,
        "runs": [
            {
                "name": grouping.settings[run]["run"],
                "env": env_of(run),
                "status": run.status,
                "isUnfinished": is_unfinished(run),
                "settings": list(grouping.settings[run].items()),
                "columnNames": listing(run.column_names()),
                "hasRows": any(map(len, run.progress.values())),
                "isShortened": len(rows[run]) > max_rows,
                "columns": list(run_columns.items()),
                "seconds": _seconds(run, rows[run]),
            }
            for run, run_columns in zip(runs, columns, strict=True)
        ],
    }


def _bootstrap(n_runs: int) -> dict[str, int | str]:
    n = 0 if n_runs <= MAX_EXHAUSTIVE else min(n_runs, _MAX_RESAMPLED_RUNS)
    # With one draw more, a second pass through them gives other resamples than the first.
    draws = _base64(bootstrap_draws(N_RESAMPLES * n + 1).astype("<u4"))
    return {"resamples": N_RESAMPLES, "maxExhaustive": MAX_EXHAUSTIVE, "draws": draws}


def _base64(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _varied_keys(grouping: Grouping) -> dict[str, list[str | None]]:
    """Each key that differs between the runs, with its values; None stands for not set."""
    keys = {}
    for key in sorted(
        grouping.keys, key=lambda key: key not in SELF_EVIDENT or key in ("folder", "run")
    ):
        values = {settings.get(key) for settings in grouping.settings.values()}
        if len(values) > 1 and key != "exp_name":
            keys[key] = sorted(values, key=lambda v: (v is None, natural_order(v or "")))
    return keys


def _layout(runs: list[Run], split_by: tuple[str, ...]) -> dict[str, Any]:
    """The groups that `plot` and `compare` make with these panels, in their order."""
    grouping, places = Grouping(runs, split_by=split_by), {run: i for i, run in enumerate(runs)}
    return {
        "splitBy": split_by,
        "groupBy": [key for _, family_keys in grouping.families() for key in family_keys],
        "groups": [(g.panel, g.label, [places[run] for run in g.runs]) for g in grouping.groups()],
    }


def _max_rows(runs: list[Run], rows: dict[Run, np.ndarray]) -> int:
    """The length up to which runs are stored whole."""
    lengths = np.array([len(rows[run]) for run in runs])
    widths = np.array([len(run.progress) for run in runs])
    limit = int(lengths.max())
    while limit > MIN_ROWS and np.minimum(lengths, limit) @ widths > MAX_NUMBERS:
        limit //= 2
    return max(limit, MIN_ROWS)


def _columns(
    run: Run, names: list[str], x: str, rows: np.ndarray, max_rows: int
) -> dict[str, dict[str, Any]]:
    """Pack a run's columns: `values` in base64, floats of `size` bytes, and the `last` value."""
    columns = {}
    for name in names:
        values = numbers_or_none(run, name)
        if values is None or not (known := abs(values) < HUGE).any():
            continue
        try:
            last = series_of(run, x, name).final()
        except InputError:  # the column has no row in common with the usual axis
            last = float(values[known][-1])
        is_large = abs(values[known]).max() > np.finfo(np.float32).max
        size = 8 if is_large or name in AXES.values() else 4
        values = np.where(known, values, np.nan)
        if len(rows) > max_rows:
            values = _shortened(values[rows], max_rows)
        columns[name] = {
            "values": _base64(values.astype(f"<f{size}")),
            "size": size,
            "last": last,
            "breaksOff": breaks_off(run, name, rows),
        }
    return columns


def _shortened(values: np.ndarray, max_rows: int) -> np.ndarray:
    """The means of stretches of rows. The last row stays by itself, as the run's true end."""
    end = len(values) - 1
    starts = np.append(np.arange(0, end, math.ceil(len(values) / max_rows)), end)
    known = np.isfinite(values)
    sums = np.add.reduceat(np.where(known, values, 0), starts)
    with np.errstate(invalid="ignore"):
        return sums / np.add.reduceat(known.astype(int), starts)


def _seconds(run: Run, rows: np.ndarray) -> dict[str, float]:
    seconds = {}
    for phase, ending in PHASES.items():
        # MAML has these columns once for each adaptation step, with its number before them.
        names = [name for name in run.progress if find_column(ending, [name.lstrip("0123456789")])]
        if columns := [c[rows] for name in names if (c := numbers_or_none(run, name)) is not None]:
            seconds[phase] = sum(float(c[np.isfinite(c)].sum()) for c in columns)
    if (rest := total(run, AXES["time"]) - sum(seconds.values())) > 0:
        seconds["other"] = rest
    return seconds
