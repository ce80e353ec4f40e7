"""The resume command."""

import rlkit
from rlkit.cli.parser import Parser, whole_number
from rlkit.run.context import BACKENDS


def run(parser: Parser, argv: list[str]) -> None:
    parser.epilog = "This runs the code in the directory's launcher.pkl."
    parser.add_argument("run_dir", metavar="DIR", help="the run directory")
    for flag, text in (
        ("--n-itr", "a new total of iterations"),
        ("--n-timesteps", "a new total of env steps"),
        ("--n-parallel", "workers (default: as before)"),
    ):
        parser.add_argument(flag, type=whole_number, metavar="N", help=text)
    parser.add_argument(
        "--backend", choices=BACKENDS, help="what the workers are (default: as before)"
    )
    arguments = vars(parser.parse_args(argv))
    print(f"Done: {rlkit.resume_experiment(**arguments)}")
