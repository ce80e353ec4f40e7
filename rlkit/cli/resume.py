"""The resume command."""

import rlkit
from rlkit.checks import printable
from rlkit.cli.parser import Parser, whole_number
from rlkit.experiment.tracking.trackers import TRACKERS
from rlkit.logger.state import CONSOLES
from rlkit.logger.tensorboard import writing_tensorboard
from rlkit.run.compilers import COMPILERS
from rlkit.run.context import BACKENDS
from rlkit.run.learners import torchrun_learners


def run(parser: Parser, argv: list[str]) -> None:
    parser.epilog = "A run of `rlkit train` needs --trusted only if it has code of your own."
    parser.add_argument("run_dir", metavar="DIR", help="the run directory")
    for flag, text in (
        ("--n-itr", "a new total of iterations"),
        ("--n-timesteps", "a new total of env steps"),
        ("--offline-updates", "a new total of updates on the dataset"),
        ("--n-parallel", "workers (default: as before)"),
        ("--n-learners", "learners (default: as before; with another number it is not exact)"),
    ):
        parser.add_argument(flag, type=whole_number, metavar="N", help=text)
    parser.add_argument(
        "--backend", choices=BACKENDS, help="what the workers are (default: as before)"
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: as before)")
    parser.add_argument("--console", choices=CONSOLES, help="what to show (default: as before)")
    text = "what runs replayed updates (default: as before)"
    parser.add_argument("--compiler", choices=COMPILERS, help=text)
    text = "run the code that is stored with the run, such as its launcher"
    parser.add_argument("--trusted", action="store_true", help=text)
    add_changes_flag(parser)
    add_tensorboard_flag(parser)
    add_track_flag(parser)
    arguments = vars(parser.parse_args(argv))
    with writing_tensorboard(arguments.pop("tensorboard")):
        run_dir = rlkit.resume_experiment(**arguments)
    if arguments["console"] != "none" and has_the_console():
        print(f"Done: {printable(str(run_dir))}")


def has_the_console() -> bool:
    """Under torchrun, only learner 0 speaks."""
    return not ((learners := torchrun_learners()) and learners.rank)


def add_changes_flag(parser: Parser) -> None:
    text = "resume even if the env or a setting differs, and record the change"
    parser.add_argument("--allow-changes", action="store_true", help=text)


def add_track_flag(parser: Parser) -> None:
    text = "send the run to this tracker; give it again on a resume"
    parser.add_argument("--track", choices=TRACKERS, help=text)


def add_tensorboard_flag(parser: Parser) -> None:
    parser.add_argument("--tensorboard", action="store_true", help="write DIR/tensorboard too")
