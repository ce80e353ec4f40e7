"""The report command."""

from rlkit.cli.parser import Parser, whole_number
from rlkit.cli.run_flags import add_run_arguments, parse
from rlkit.results.report import report


def run(parser: Parser, argv: list[str]) -> None:
    add_run_arguments(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="an .html file")
    text = "take each run's mean over its last N rows as its final value (default: 1)"
    parser.add_argument("--last", type=whole_number, default=1, metavar="N", help=text)
    print(f"Wrote {report(**parse(parser, argv))}")
