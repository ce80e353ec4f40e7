"""The sweep command."""

import argparse
import json
import sys

from rlkit.checks import InputError, check_choice, suggestion
from rlkit.cli.algorithm_flags import add_algorithm_flags
from rlkit.cli.parser import Parser, find_modules_here, whole_number
from rlkit.cli.resume import add_changes_flag, add_track_flag
from rlkit.cli.train import add_algo_and_env, add_setting_flags, config_in
from rlkit.experiment.presets.algorithms import ALGORITHMS
from rlkit.experiment.sweep_grid import Axes, axis_key, grid, names_in
from rlkit.experiment.sweeps import SweepError, run_sweep
from rlkit.experiment.training import train
from rlkit.run.context import BACKENDS

_OF_THE_SWEEP = (
    *("seeds", "log_dir", "n_jobs", "n_parallel", "backend", "index", "dry_run"),
    *("snapshot_mode", "snapshot_gap", "gpus_per_run", "console", "trusted", "allow_changes"),
    *("compiler", "n_learners", "track"),
)


def run(parser: Parser, argv: list[str]) -> None:
    parser.usage = "rlkit sweep ALGO[,ALGO...] ENV[,ENV...] [--vary NAME VALUE...] [options]"
    parser.epilog = (
        "The same command skips finished runs and resumes the others. Its status is 1 if any "
        "fails.\nTry: rlkit sweep trpo CartPole-v1 --vary step-size 0.01 0.1 --seeds 1 2 --n-itr 5"
    )
    parser.argument_default = argparse.SUPPRESS
    add = parser.add_argument
    algo_help = f"one or more of {', '.join(ALGORITHMS)}"
    add_algo_and_env(parser, algo_help, "one or more gymnasium ids")
    add(
        "--vary",
        action="append",
        nargs="+",
        metavar=("NAME", "VALUE"),
        help="a setting and its values, as JSON or text; policy-args.hidden_sizes names an entry",
    )
    add("--seeds", type=whole_number, nargs="+", metavar="N", help="default: 1")
    add("--log-dir", metavar="DIR", help="where the runs go (default: data/sweep)")
    add("--n-jobs", type=whole_number, metavar="N", help="runs at once (default: fill the CPUs)")
    add("--n-parallel", type=whole_number, metavar="N", help="workers of each run (default: 1)")
    add("--backend", choices=BACKENDS, help="ray spreads the runs over a cluster")
    text = "on Ray, the share of a GPU that a run reserves (default: 1 with --device cuda)"
    add("--gpus-per-run", type=float, metavar="X", help=text)
    add("--index", type=whole_number, metavar="N", help="run only this entry, counted from 0")
    add("--dry-run", action="store_true", help="list the entries and their status")
    add_track_flag(parser)
    add_changes_flag(parser)
    add_setting_flags(parser)
    is_named = argv and not argv[0].startswith("-")
    algos = names_in(argv[0] if is_named else config_in(argv).entries.get("algo", []))
    for name in algos:
        check_choice("ALGO", name, ALGORITHMS)
    if algos:
        add_algorithm_flags(parser, algos)

    fixed = vars(parser.parse_args(argv))
    options = {name: fixed.pop(name) for name in _OF_THE_SWEEP if name in fixed}
    axes: Axes = {name: names_in(fixed.pop(name)) for name in ("algo", "env") if name in fixed}
    known = parser.destinations() - {*_OF_THE_SWEEP, "algo", "env", "vary", "help"}
    for name, *values in fixed.pop("vary", []):
        key = axis_key(name)
        head = key.partition(".")[0]
        if head not in known:
            hint = "; use --seeds" if head == "seed" else suggestion(head, known)
            raise InputError(f"--vary {name}: there is no such setting{hint}")
        if not values:
            raise InputError(f"--vary {name} needs values, as in --vary step-size 0.01 0.1")
        if key in axes or key in fixed:
            raise InputError(f"{name} is given twice")
        axes[key] = list(map(_value, values))
    find_modules_here()
    try:
        config = fixed.pop("config", None)
        run_sweep(train, grid(fixed, axes), config=config, **options)
    except SweepError as error:
        print(f"rlkit: {error}", file=sys.stderr)
        raise SystemExit(1) from None


def _value(text: str) -> object:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        try:
            return float(text)  # such as .5, which is not JSON
        except ValueError:
            return text
