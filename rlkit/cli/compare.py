"""The compare command."""

from pathlib import Path

from rlkit.checks import InputError
from rlkit.cli.parser import Parser, whole_number
from rlkit.cli.run_flags import add_group_arguments, add_run_arguments, parse
from rlkit.results.comparison import compare
from rlkit.results.comparison_table import FORMATS
from rlkit.results.progress import PROGRESS
from rlkit.results.runs import find_runs
from rlkit.run.files import check_output, write_output


def run(parser: Parser, argv: list[str]) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("-y", metavar="COLUMN", help="default: AverageReturn")
    add("-o", "--output", metavar="FILE", help="a .txt, .md, .tex or .csv file")
    add("--format", choices=list(FORMATS.values()), help="default: that of the file, or text")
    text = "take each run's mean over N rows, for the final and the best value (default: 1)"
    add("--last", type=whole_number, default=1, metavar="N", help=text)
    add("--minimize", action="store_true", help="the lowest value is the best, as for a loss")
    add_group_arguments(parser)
    options = parse(parser, argv)
    output, style = options.pop("output"), options.pop("format")
    if output is None:
        print(compare(**options).format(style or "text"))
        return
    file = check_output(output, FORMATS)
    logs = [log.resolve() for log in find_runs(options["runs"]) if isinstance(log, Path)]
    if file.name.lower() == PROGRESS or file.resolve() in logs:
        raise InputError(f"{file} is the name of a run's log; choose another for the table")
    table = compare(**options).format(style or FORMATS[file.suffix.lower()])
    write_output(file, f"{table}\n".encode())
    print(f"Wrote {output}")
