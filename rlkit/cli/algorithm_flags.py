"""The flags that depend on the algorithm."""

import argparse
from typing import Any

import rlkit
from rlkit.cli.parser import Parser, add_flags, json_object
from rlkit.experiment.presets.parts import ALGORITHMS
from rlkit.training.signature import parameters_of


def add_algorithm_flags(parser: Parser, names: list[str]) -> None:
    """A flag for each argument that all of these algorithms take."""
    first, *others = (getattr(rlkit, ALGORITHMS[name]) for name in names)
    shared = set(parameters_of(first)).intersection(*map(parameters_of, others))
    shared -= {"env", "policy", "baseline", "qf", "dynamics", "reward_fn", "done_fn", "seed"}
    classes = dict.fromkeys(ALGORITHMS[name] for name in names)
    group = parser.add_argument_group(f"arguments of {', '.join(classes)}")
    add_flags(group, first, {name: p for name, p in parameters_of(first).items() if name in shared})
    for part, text in ("qf", "the Q function"), ("dynamics", "the DynamicsEnsemble"):
        if all(part in parameters_of(each) for each in (first, *others)):
            options: dict[str, Any] = {"type": json_object, "metavar": "JSON"}
            group.add_argument(f"--{part}-args", help=f"arguments of {text}", **options)
    if names == ["dqn"]:
        for flag, text in (
            ("--dueling", "value the state and each action's advantage apart."),
            ("--per-agent", "give each agent of a multi-agent env a network of its own."),
        ):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
