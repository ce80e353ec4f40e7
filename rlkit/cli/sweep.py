"""The sweep command."""

import argparse
import json
import sys
from itertools import product
from typing import Any

from rlkit.checks import InputError, check_choice, suggestion
from rlkit.cli.algorithm_flags import add_algorithm_flags
from rlkit.cli.parser import Parser, whole_number
from rlkit.cli.train import add_setting_flags
from rlkit.experiment.presets.parts import ALGORITHMS
from rlkit.experiment.sweeps import SweepError, run_sweep
from rlkit.experiment.training import train
from rlkit.experiment.variants import within_limit
from rlkit.run.context import BACKENDS

_OF_THE_SWEEP = (
    *("seeds", "log_dir", "n_jobs", "n_parallel", "backend", "index", "dry_run"),
    *("snapshot_mode", "snapshot_gap"),
)


def run(parser: Parser, argv: list[str]) -> None:
    parser.usage = "rlkit sweep ALGO[,ALGO...] ENV[,ENV...] [--vary NAME VALUE...] [options]"
    parser.epilog = (
        "The same command skips finished runs and resumes the others. Its status is 1 if any "
        "fails.\nTry: rlkit sweep trpo CartPole-v1 --vary step-size 0.01 0.1 --seeds 1 2 --n-itr 5"
    )
    parser.argument_default = argparse.SUPPRESS
    add = parser.add_argument
    add("algo", metavar="ALGO", help=f"one or more of {', '.join(ALGORITHMS)}")
    add("env", metavar="ENV", help="one or more gymnasium ids")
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
    add("--index", type=whole_number, metavar="N", help="run only this entry, counted from 0")
    add("--dry-run", action="store_true", help="list the entries and their status")
    add_setting_flags(parser)
    algos = [] if not argv or argv[0].startswith("-") else argv[0].split(",")
    for name in algos:
        check_choice("ALGO", name, ALGORITHMS)
    if algos:
        add_algorithm_flags(parser, algos)

    fixed = vars(parser.parse_args(argv))
    options = {name: fixed.pop(name) for name in _OF_THE_SWEEP if name in fixed}
    axes = {name: fixed.pop(name).split(",") for name in ("algo", "env")}
    known = parser.destinations() - {*_OF_THE_SWEEP, *axes, "vary", "help"}
    for name, *values in fixed.pop("vary", []):
        head, dot, entry = name.partition(".")
        head = head.replace("-", "_")
        if head not in known:
            hint = "; use --seeds" if head == "seed" else suggestion(head, known)
            raise InputError(f"--vary {name}: there is no such setting{hint}")
        if not values:
            raise InputError(f"--vary {name} needs values, as in --vary step-size 0.01 0.1")
        if (key := head + dot + entry) in axes or key in fixed:
            raise InputError(f"{name} is given twice")
        axes[key] = list(map(_value, values))
    grid = within_limit(product(*axes.values()))
    variants = [fixed.copy() for _ in grid]
    for variant, values in zip(variants, grid, strict=True):
        for key, value in zip(axes, values, strict=True):
            _put(variant, key, value)
    try:
        run_sweep(train, variants, **options)
    except SweepError as error:
        print(f"rlkit: {error}", file=sys.stderr)
        raise SystemExit(1) from None


def _value(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        try:
            return float(text)  # such as .5, which is not JSON
        except ValueError:
            return text


def _put(settings: dict[str, Any], key: str, value: Any) -> None:
    head, _, rest = key.partition(".")
    if not rest:
        settings[head] = value
    elif isinstance(inner := settings.get(head, {}), dict):
        settings[head] = dict(inner)
        _put(settings[head], rest, value)
    else:
        raise InputError(f"{head} is not a dict, so it has no entry {rest}")
