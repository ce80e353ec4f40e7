"""The train command."""

import argparse
from pathlib import Path

from rlkit.checks import check_choice, printable
from rlkit.cli.algorithm_flags import add_algorithm_flags
from rlkit.cli.parser import Parser, find_modules_here, json_object, whole_number, word_or_json
from rlkit.cli.resume import add_changes_flag, add_tensorboard_flag, add_track_flag, has_the_console
from rlkit.experiment.config import Config, read_config
from rlkit.experiment.presets.algorithms import ALGORITHMS, BASELINES, STOCHASTIC_POLICIES
from rlkit.experiment.training import train
from rlkit.logger.state import CONSOLES, SNAPSHOT_MODES
from rlkit.run.compilers import COMPILERS
from rlkit.run.context import BACKENDS
from rlkit.run.directory import command_on, read_metadata


def run(parser: Parser, argv: list[str]) -> None:
    parser.usage = (
        "rlkit train ALGO ENV [options]\n       rlkit train [ALGO [ENV]] --config FILE [options]"
    )
    parser.epilog = "`rlkit train ALGO --help` lists that algorithm's flags too."
    parser.argument_default = argparse.SUPPRESS
    add = parser.add_argument
    add_algo_and_env(
        parser,
        ", ".join(ALGORITHMS),
        "a gymnasium id; MODULE:ID imports the module that registers it",
    )
    add("--seed", type=whole_number, metavar="N", help="default: drawn, and recorded")
    add("--log-dir", metavar="DIR", help="default: a new directory under data/")
    add(
        "--n-parallel",
        type=whole_number,
        metavar="N",
        help="default: the cores, up to 8; 1 on Windows",
    )
    add("--backend", choices=BACKENDS, help="workers are local processes (default) or Ray actors")
    add("--resume", action="store_true", help="go on if --log-dir already holds this run")
    add_changes_flag(parser)
    add_tensorboard_flag(parser)
    add_track_flag(parser)
    add_setting_flags(parser)
    config = config_in(argv)
    if add_flags_of_named_algorithm(parser, argv, config):
        parser.epilog = "Each run's variant.json shows the presets that it used."
    arguments = vars(parser.parse_args(argv))
    find_modules_here()
    run_dir = train(**arguments)
    if (config.entries | arguments).get("console") != "none" and has_the_console():
        print(f"Done. To measure the policy: {_eval_command(run_dir)}")


def _eval_command(run_dir: Path) -> str:
    return printable(command_on("eval", run_dir, read_metadata(run_dir)))


def add_algo_and_env(parser: Parser, algo_help: str, env_help: str) -> None:
    """Add the arguments ALGO and ENV, which a config may give instead.

    With nargs="?", no flag could stand between the two.
    """
    parser.add_argument("algo", metavar="ALGO", help=algo_help).required = False
    parser.add_argument("env", metavar="ENV", help=env_help).required = False


def add_flags_of_named_algorithm(parser: Parser, argv: list[str], config: Config) -> bool:
    """Add the flags of the algorithm that the command or its config names, if there is one."""
    if argv and not argv[0].startswith("-"):
        check_choice("ALGO", argv[0], ALGORITHMS)
    candidates = [*argv[:1], str(config.entries.get("algo")), *argv]
    if name := next((word for word in candidates if word in ALGORITHMS), None):
        add_algorithm_flags(parser, [name])
    return name is not None


def config_in(argv: list[str]) -> Config:
    """Read --config before the other flags, since its algorithm decides which there are."""
    parser = Parser(prog="rlkit train", add_help=False)
    parser.add_argument("--config")
    return read_config(parser.parse_known_args(argv)[0].config)


def add_setting_flags(parser: Parser) -> None:
    add = parser.add_argument
    text = "TOML with flags as its keys, or a run's variant.json; flags win over it"
    add("--config", metavar="FILE", help=text)
    text = "import the modules that a variant.json names, or the env of --init-from"
    add("--trusted", action="store_true", help=text)
    text = """wrap the env; arguments follow as in 'MODULE:NAME={"size": 4}'; repeatable; or none"""
    add("--wrapper", action="append", metavar="MODULE:NAME", help=text)
    add("--init-from", metavar="DIR", help="start from the policy of this run or snapshot")
    add("--console", choices=CONSOLES, help="show tables (default), one progress bar, or nothing")
    add("--compiler", choices=COMPILERS, help="what runs replayed updates (default: auto)")
    text = "processes that train one policy together, each on its own GPU with --device cuda"
    add("--n-learners", type=whole_number, metavar="N", help=text)
    add("--snapshot-mode", choices=SNAPSHOT_MODES, help="which snapshots to keep (default: last)")
    add("--snapshot-gap", type=whole_number, metavar="N", help="iterations between snapshots")
    text = "step the env's native vector form; for workers, give n_shards in --env-args"
    add("--vectorized", action=argparse.BooleanOptionalAction, help=text)
    text = "vector, image, channels_first or channels_last; or JSON with those or mask by entry"
    add("--read-as", type=word_or_json, metavar="KIND", help=text)
    text = "heed a mask in the env's infos or its action_masks() (default: if it has one)"
    add("--action-mask", action=argparse.BooleanOptionalAction, help=text)
    text = "join this many episodes of one task into a trial, as rl2 does"
    add("--episodes-per-trial", type=whole_number, metavar="N", help=text)
    add("--policy", choices=STOCHASTIC_POLICIES, help="the kind of policy")
    add("--baseline", choices=BASELINES, help="the kind of baseline")
    for part in ("env", "policy", "baseline"):
        add(f"--{part}-args", type=json_object, metavar="JSON", help=f"arguments of the {part}")
