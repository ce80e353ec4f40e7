"""The flags that depend on the algorithm."""

import argparse

import rlkit
from rlkit.cli.parser import Parser, add_flags, json_object
from rlkit.experiment.presets.parts import ALGORITHMS
from rlkit.training.signature import parameters_of


def add_algorithm_flags(parser: Parser, names: list[str]) -> None:
    """A flag for each argument that all of these algorithms take."""
    first, *others = (getattr(rlkit, ALGORITHMS[name]) for name in names)
    shared = set(parameters_of(first)).intersection(*map(parameters_of, others))
    shared -= {"env", "policy", "baseline", "qf", "seed"}
    classes = dict.fromkeys(ALGORITHMS[name] for name in names)
    group = parser.add_argument_group(f"arguments of {', '.join(classes)}")
    add_flags(group, first, {name: p for name, p in parameters_of(first).items() if name in shared})
    if all("qf" in parameters_of(each) for each in (first, *others)):
        text = "arguments of the Q function"
        group.add_argument("--qf-args", type=json_object, metavar="JSON", help=text)
    if names == ["dqn"]:
        for flag, text in (
            ("--dueling", "value the state and each action's advantage apart."),
            ("--per-agent", "give each agent of a multi-agent env a network of its own."),
        ):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
