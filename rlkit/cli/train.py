"""The train command."""

import argparse
import shlex
from typing import Any

from rlkit.checks import check_choice
from rlkit.cli.algorithm_flags import add_algorithm_flags
from rlkit.cli.parser import Parser, json_object, whole_number
from rlkit.cli.resume import add_tensorboard_flag, tensorboard_if_asked
from rlkit.experiment.presets.parts import ALGORITHMS, BASELINES, POLICIES
from rlkit.experiment.training import train
from rlkit.logger.state import SNAPSHOT_MODES
from rlkit.run.context import BACKENDS


def run(parser: Parser, argv: list[str]) -> None:
    parser.usage = "rlkit train ALGO ENV [options]"
    parser.epilog = "`rlkit train ALGO --help` lists that algorithm's flags too."
    parser.argument_default = argparse.SUPPRESS
    add = parser.add_argument
    add("algo", metavar="ALGO", choices=ALGORITHMS, help=", ".join(ALGORITHMS))
    add("env", metavar="ENV", help="a gymnasium id; MODULE:ID imports the module that registers it")
    add("--seed", type=whole_number, metavar="N", help="default: drawn, and recorded")
    add("--log-dir", metavar="DIR", help="default: a new directory under data/")
    add("--n-parallel", type=whole_number, metavar="N", help="default: the cores, up to 8")
    add("--backend", choices=BACKENDS, help="workers are local processes (default) or Ray actors")
    add("--resume", action="store_true", help="go on if --log-dir already holds this run")
    add_tensorboard_flag(parser)
    add_setting_flags(parser)
    if argv and not argv[0].startswith("-"):
        check_choice("ALGO", argv[0], ALGORITHMS)
    if name := next((word for word in argv if word in ALGORITHMS), None):
        add_algorithm_flags(parser, [name])
        parser.epilog = "Each run's variant.json shows the presets that it used."
    arguments = vars(parser.parse_args(argv))
    with tensorboard_if_asked(arguments):
        run_dir = train(**arguments)
    print(f"Done. To measure the policy: rlkit eval {shlex.quote(str(run_dir))}")


def _word_or_json(text: str) -> Any:
    return json_object(text) if text.lstrip().startswith("{") else text


def add_setting_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--snapshot-mode", choices=SNAPSHOT_MODES, help="which snapshots to keep (default: last)")
    add("--snapshot-gap", type=whole_number, metavar="N", help="iterations between snapshots")
    text = "step the env's native vector form; for workers, give n_shards in --env-args"
    add("--vectorized", action=argparse.BooleanOptionalAction, help=text)
    text = "vector, image, channels_first or channels_last; or JSON with those or mask by entry"
    add("--read-as", type=_word_or_json, metavar="KIND", help=text)
    text = "heed a mask in the env's infos or its action_masks() (default: if it has one)"
    add("--action-mask", action=argparse.BooleanOptionalAction, help=text)
    text = "join this many episodes of one task into a trial, as rl2 does"
    add("--episodes-per-trial", type=whole_number, metavar="N", help=text)
    add("--policy", choices=POLICIES, help="the kind of policy")
    add("--baseline", choices=BASELINES, help="the kind of baseline")
    for part in ("env", "policy", "baseline"):
        add(f"--{part}-args", type=json_object, metavar="JSON", help=f"arguments of the {part}")
