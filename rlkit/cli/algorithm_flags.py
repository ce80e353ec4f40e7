"""The flags that depend on the algorithm."""

import argparse

from rlkit.cli.parser import Parser, add_flags, json_object
from rlkit.experiment.presets.algorithms import ALGORITHMS, FIXED_NETWORKS, POLICY_SWITCHES
from rlkit.training.signature import parameters_of

_WITHOUT_FLAGS = {"env", "policy", "baseline", *FIXED_NETWORKS, "reward_fn", "done_fn", "seed"}


def add_algorithm_flags(parser: Parser, names: list[str]) -> None:
    """Add a flag for each argument that all of these algorithms take."""
    algorithms = [ALGORITHMS[name] for name in names]
    first, *others = (parameters_of(algorithm.cls) for algorithm in algorithms)
    shared = set(first).intersection(*others) - _WITHOUT_FLAGS
    classes = dict.fromkeys(algorithm.class_name for algorithm in algorithms)
    group = parser.add_argument_group(f"arguments of {', '.join(classes)}")
    add_flags(group, algorithms[0].cls, {name: first[name] for name in first if name in shared})
    for part in FIXED_NETWORKS:
        if all(part in algorithm.networks for algorithm in algorithms):
            text = f"arguments of the {algorithms[0].class_of(part)}"
            group.add_argument(f"--{part}-args", type=json_object, metavar="JSON", help=text)
    for name, text in POLICY_SWITCHES.items():
        if all(name in algorithm.switches for algorithm in algorithms):
            flag = "--" + name.replace("_", "-")
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
