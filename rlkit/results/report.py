"""One HTML page for exploring runs. It holds its data and its charts, so it works offline."""

import json
import re
from importlib.resources import files
from pathlib import Path

from rlkit.checks import check_int, import_extra
from rlkit.results.groups import Keys
from rlkit.results.report_data import page_data
from rlkit.results.runs import Sources, Where, read_runs
from rlkit.results.scores import References, check_references
from rlkit.run.files import StrPath, check_output, write_output

# Each script uses only those before it.
_SCRIPTS = ("report-text.js", "report-view.js", "report-chart.js", "report-legend.js", "report.js")


def report(
    runs: Sources,
    output: StrPath,
    *,
    group_by: Keys = None,
    split_by: Keys = None,
    where: Where = None,
    last: int = 1,
    references: References = None,
) -> Path:
    """Write a page with the curves and the table of each column, and each run's state and time.

    Runs of several envs also get the aggregate. The arguments are those of `compare`.
    """
    file = check_output(output, [".html", ".htm"])
    last, ranges = check_int("last", last), check_references(True, references) or {}
    library = import_extra("plotly.offline").get_plotlyjs()
    problems: list[str] = []
    read = read_runs(runs, where, problems=problems)
    data = page_data(read, problems, group_by, split_by, last, ranges)
    package = files("rlkit.results")
    parts = {
        "style": (package / "report.css").read_text("utf-8"),
        "library": library,
        # With no < in it, no text of a variant can end the script element.
        "data": json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
        "script": "\n".join((package / name).read_text("utf-8") for name in _SCRIPTS),
    }
    page = re.sub(r"{{(\w+)}}", lambda m: parts[m[1]], (package / "report.html").read_text("utf-8"))
    write_output(file, page.encode())
    return file
