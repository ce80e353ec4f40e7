"""The flags that choose and group runs, which plot, compare and report share."""

import argparse
from contextlib import suppress
from typing import Any

from rlkit.cli.parser import Parser
from rlkit.results.intervals import STATISTICS


def _pair(text: str) -> tuple[str, str]:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} has no =")
    key, _, value = text.partition("=")
    return key, value


def _reference(text: str) -> tuple[str, tuple[float, float]]:
    env, _, numbers = text.rpartition("=")
    with suppress(ValueError):
        low, high = map(float, numbers.split(","))
        if env:
            return env, (low, high)
    raise argparse.ArgumentTypeError(f"{text!r} is not of the form CartPole-v1=0,500")


def add_run_arguments(parser: Parser) -> None:
    parser.usage = f"{parser.prog} DIR... [options]"  # a flag with several values would take DIR
    add = parser.add_argument
    add("runs", nargs="+", metavar="DIR", help="a folder with runs at any depth, or a CSV file")
    text = "only runs with this value; repeat a key to allow several"
    add("--where", type=_pair, nargs="+", action="extend", metavar="KEY=VALUE", help=text)
    text = "the variant keys that make a group (default: all that differ, but the seed)"
    add("--group-by", nargs="*", metavar="KEY", help=text)
    add("--split-by", nargs="*", metavar="KEY", help="those that make a panel (default: the env)")
    text = "an aggregate's 0 and 1 (default: an env's lowest and highest sound final value)"
    add(
        "--references",
        type=_reference,
        nargs="+",
        action="extend",
        metavar="ENV=LOW,HIGH",
        help=text,
    )


def add_group_arguments(parser: Parser) -> None:
    add = parser.add_argument
    text = "over the seeds; iqm is the interquartile mean (default: mean)"
    add("--statistic", choices=STATISTICS, help=text)
    text = "the level of the intervals, or 0 for none (default: 0.95)"
    add("--confidence", type=float, default=0.95, metavar="X", help=text)
    text = "another text for a label, a title or a column"
    add("--rename", type=_pair, nargs="+", action="extend", metavar="OLD=NEW", help=text)
    text = "pool the envs, as the interquartile mean of each env's normalised scores"
    add("--aggregate", action="store_true", help=text)


def parse(parser: Parser, argv: list[str]) -> dict[str, Any]:
    arguments = vars(parser.parse_args(argv))
    pairs = arguments["where"] or []
    arguments["where"] = {key: [v for k, v in pairs if k == key] for key, _ in pairs}
    arguments["references"] = dict(arguments["references"] or [])
    if "rename" in arguments:
        # A label such as step_size=0.01 contains an =, so split at the last one.
        texts = ("=".join(pair) for pair in arguments["rename"] or [])
        arguments["rename"] = dict(text.rsplit("=", 1) for text in texts)
        if arguments["aggregate"] and arguments["statistic"] == "mean":
            parser.error("--aggregate takes the interquartile mean, so leave out --statistic mean")
        arguments["statistic"] = arguments["statistic"] or "mean"
    return arguments
