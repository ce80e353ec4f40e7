"""The tune command."""

import argparse
import inspect

from rlkit.cli.parser import Parser, add_flags, find_modules_here
from rlkit.cli.train import (
    add_algo_and_env,
    add_flags_of_named_algorithm,
    add_setting_flags,
    config_in,
)
from rlkit.experiment.presets.algorithms import ALGORITHMS
from rlkit.experiment.training import train
from rlkit.experiment.tuning import tune

_DESCRIBED_BY_TUNE = (
    *("n_trials", "n_seeds", "n_best", "n_final_seeds", "metric", "prune_after", "seed"),
    *("n_jobs", "n_parallel"),
)


def run(parser: Parser, argv: list[str]) -> None:
    parser.usage = "rlkit tune ALGO ENV [--space FILE] [options]"
    parser.epilog = (
        "A setting that you give as a flag is not searched. The same command goes on with a search "
        "that was stopped.\nTry: rlkit tune ppo Pendulum-v1 --n-timesteps 50_000 --n-trials 20"
    )
    parser.argument_default = argparse.SUPPRESS
    add = parser.add_argument
    add_algo_and_env(parser, ", ".join(ALGORITHMS), "a gymnasium id")
    add("--space", metavar="FILE", help="TOML with the ranges (default: the algorithm's own)")
    add("--log-dir", metavar="DIR", help="where the search goes (default: data/tune/ALGO_ENV)")
    options = inspect.signature(tune).parameters
    group = parser.add_argument_group("the search")
    add_flags(group, tune, {name: options[name] for name in _DESCRIBED_BY_TUNE})
    add_setting_flags(parser)
    add_flags_of_named_algorithm(parser, argv, config_in(argv))
    variant = vars(parser.parse_args(argv))
    given = {name: variant.pop(name) for name in options if name in variant}
    find_modules_here()
    tune(train, variant=variant, **given)
