"""One HTML page for exploring runs. It holds its data and its charts, so it works offline."""

import json
import re
from importlib.resources import files
from pathlib import Path

from rlkit.checks import import_extra
from rlkit.results.report_data import page_data
from rlkit.results.runs import Sources, Where, read_runs
from rlkit.run.files import StrPath, check_output, write_output

# Each script uses only those before it.
_SCRIPTS = (
    "report-text.js",
    "report-statistics.js",
    "report-view.js",
    "report-chart.js",
    "report-legend.js",
    "report-curves.js",
    "report.js",
)


def report(runs: Sources, output: StrPath, *, where: Where = None) -> Path:
    """Write a page on which to pick a column, filter and split the runs, and see their timing.

    `runs` and `where` are as for `load_runs`.
    """
    file = check_output(output, [".html", ".htm"])
    library = import_extra("plotly.offline").get_plotlyjs()
    problems: list[str] = []
    data = page_data(read_runs(runs, where, problems=problems), problems)
    package = files("rlkit.results")
    parts = {
        "style": (package / "report.css").read_text("utf-8"),
        "library": library,
        # With no < in it, no text of a variant can end the script element.
        "data": json.dumps(data, allow_nan=False).replace("<", "\\u003c"),
        "script": "\n".join((package / name).read_text("utf-8") for name in _SCRIPTS),
    }
    page = re.sub(r"{{(\w+)}}", lambda m: parts[m[1]], (package / "report.html").read_text("utf-8"))
    write_output(file, page.encode())
    return file
