"""One HTML page for exploring runs. It holds its data and its charts, so it works offline."""

import base64
import json
import math
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from rlkit.checks import InputError, import_extra
from rlkit.results.columns import AXES, AXIS_LABELS, find_column, return_column
from rlkit.results.comparison import total
from rlkit.results.curves import COLORS
from rlkit.results.groups import SELF_EVIDENT, Grouping
from rlkit.results.runs import Run, Sources, Where, read_runs, with_problems
from rlkit.results.series import breaks_off, choose_x, column_names, in_order, numbers_or_none
from rlkit.results.text import natural_order
from rlkit.run.files import StrPath
from rlkit.run.outputs import check_output, write_output

MAX_ROWS = 500
PHASES = {
    "policy": "PolicyExecTime",
    "env": "EnvExecTime",
    "process": "ProcessExecTime",
    "optimise": "OptimizeTime",
    "evaluate": "EvalTime",
}


def report(runs: Sources, output: StrPath, *, where: Where = None) -> Path:
    """Write a page on which to pick a column, filter and split the runs, and see their timing.

    `runs` and `where` are as for `load_runs`.
    """
    file = check_output(output, [".html", ".htm"])
    library = import_extra("plotly.offline").get_plotlyjs()
    problems: list[str] = []
    data = _data(read_runs(runs, where, problems=problems), problems)
    package = files("rlkit.results")
    parts = {
        "style": (package / "report.css").read_text("utf-8"),
        "library": library,
        # With no < in it, no text of a variant can end the script element.
        "data": json.dumps(data, allow_nan=False).replace("<", "\\u003c"),
        "statistics": (package / "report-statistics.js").read_text("utf-8"),
        "script": (package / "report.js").read_text("utf-8"),
    }
    page = re.sub(r"{{(\w+)}}", lambda m: parts[m[1]], (package / "report.html").read_text("utf-8"))
    write_output(file, page.encode())
    return file


def _data(runs: list[Run], problems: list[str]) -> dict[str, Any]:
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
    columns = [_columns(run, names, rows[run]) for run in runs]
    names = [name for name in names if any(name in run_columns for run_columns in columns)]
    grouping = Grouping(runs)
    keys = {}
    for key in grouping.keys:
        values = {grouping.settings[run].get(key) for run in runs}
        if len(values) > 1 and key != "exp_name":
            keys[key] = sorted(values, key=lambda v: (v is None, natural_order(v or "")))
    grouped = dict.fromkeys(key for _, family_keys in grouping.families() for key in family_keys)
    return {
        "columns": names,
        "axes": {name: AXIS_LABELS.get(name, name) for name in AXES.values() if name in names},
        "x": choose_x(runs, None),
        "y": return_column(names)
        or next((n for n in names if n not in AXES.values()), "Iteration"),
        "keys": list(keys.items()),
        # With the envs, so that another choice of panels does not average over them.
        "groupBy": [key for key in [*grouping.split_by, *grouped] if key in keys],
        "splitBy": next(iter(grouping.split_by), None),
        "selfEvident": SELF_EVIDENT,
        "colors": COLORS,
        "problems": problems + refused,
        "runs": [
            {
                "name": grouping.settings[run]["run"],
                "status": run.status,
                "settings": list(grouping.settings[run].items()),
                "columns": list(run_columns.items()),
                "seconds": _seconds(run, rows[run]),
            }
            for run, run_columns in zip(runs, columns, strict=True)
        ],
    }


def _columns(run: Run, names: list[str], rows: np.ndarray) -> dict[str, dict[str, Any]]:
    """`values` is base64 of float32. A long run has the means of MAX_ROWS stretches."""
    columns = {}
    for name in names:
        values = numbers_or_none(run, name)
        if values is not None and (finite := np.isfinite(values := values[rows])).any():
            starts = np.arange(0, len(values), math.ceil(len(values) / MAX_ROWS))
            with np.errstate(invalid="ignore", over="ignore"):
                sums = np.add.reduceat(np.where(finite, values, 0), starts)
                means = (sums / np.add.reduceat(finite.astype(int), starts)).astype("<f4")
            columns[name] = {
                "values": base64.b64encode(means.tobytes()).decode(),
                "last": float(values[finite][-1]),
                "breaksOff": breaks_off(run, name, rows),
            }
    return columns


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
