"""The eval command."""

import argparse
from typing import Any

import rlkit
from rlkit._checks import InputError
from rlkit.cli.parser import Parser, whole_number


def add_snapshot_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("path", metavar="DIR", help="a run directory, or a snapshot such as DIR/best.pt")
    add("--env", metavar="ID", help="another env than the one it was trained on")
    add("--max-path-length", type=whole_number, metavar="N", help="default: as in training")
    add("--seed", type=whole_number, metavar="N", default=0, help="default: 0")
    add("--trusted", action="store_true", help="open a user's own classes, which runs stored code")


def open_snapshot(args: argparse.Namespace) -> tuple[Any, Any, int | None]:
    """The policy, the env and the time limit."""
    policy = rlkit.load_policy(args.path, args.trusted)
    snapshot = rlkit.load_snapshot(args.path, args.trusted)
    stored = snapshot.get("env")
    if args.env is None and stored is None:
        raise InputError(f"{args.path} holds no env; name one with --env")
    env = rlkit.make_env(stored if args.env is None else args.env)
    if getattr(stored, "_normalized", False) and args.env is not None:
        env = rlkit.normalize(env)
    trained_limit = snapshot.get("max_path_length") if args.env is None else None
    return policy, env, trained_limit if args.max_path_length is None else args.max_path_length


def run(parser: Parser, argv: list[str]) -> None:
    add_snapshot_arguments(parser)
    add = parser.add_argument
    add("--episodes", type=whole_number, metavar="N", default=10, help="default: 10")
    add("--stochastic", action="store_true", help="draw actions with noise, as in training")
    args = parser.parse_args(argv)
    policy, env, limit = open_snapshot(args)
    result = rlkit.evaluate(
        policy, env, args.episodes, not args.stochastic, args.seed, max_path_length=limit
    )
    returns, noise = result["returns"], "with" if args.stochastic else "without"
    print(
        f"{args.episodes} episodes {noise} noise: return {returns.mean():.6g} "
        f"(std {returns.std():.6g}, min {returns.min():.6g}, max {returns.max():.6g}), "
        f"length {result['lengths'].mean():.6g}"
    )
