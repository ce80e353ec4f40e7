"""The resume command."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rlkit
from rlkit import logger
from rlkit.checks import printable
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
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: as before)")
    add_tensorboard_flag(parser)
    arguments = vars(parser.parse_args(argv))
    with tensorboard_if_asked(arguments):
        print(f"Done: {printable(str(rlkit.resume_experiment(**arguments)))}")


def add_tensorboard_flag(parser: Parser) -> None:
    parser.add_argument("--tensorboard", action="store_true", help="write DIR/tensorboard too")


@contextmanager
def tensorboard_if_asked(arguments: dict[str, Any]) -> Iterator[None]:
    """Takes the flag out of `arguments`."""
    if not arguments.pop("tensorboard", False):
        yield
        return
    logger.add_tensorboard_output()
    try:
        yield
    finally:
        logger.remove_tensorboard_output()
