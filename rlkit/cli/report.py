"""The report command."""

from rlkit.cli.parser import Parser
from rlkit.cli.run_flags import add_run_arguments, parse
from rlkit.results.report import report


def run(parser: Parser, argv: list[str]) -> None:
    add_run_arguments(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="an .html file")
    print(f"Wrote {report(**parse(parser, argv))}")
