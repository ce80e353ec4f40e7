"""The adapt command."""

import math

from tabulate import tabulate

import rlkit
from rlkit.checks import InputError, check_int
from rlkit.cli.eval import add_snapshot_arguments, open_snapshot
from rlkit.cli.parser import Parser, whole_number
from rlkit.run.trust import Sealed


def run(parser: Parser, argv: list[str]) -> None:
    add_snapshot_arguments(parser)
    add = parser.add_argument
    add("--n-tasks", type=whole_number, metavar="N", default=40, help="default: 40")
    add("--paths-per-task", type=whole_number, metavar="N", default=40, help="default: 40")
    add("--n-parallel", type=whole_number, metavar="N", default=1, help="worker processes")
    rates = parser.add_mutually_exclusive_group()
    text = "the first at the run's inner_lr, the others at half of it (default: 3)"
    rates.add_argument("--steps", type=whole_number, metavar="N", default=3, help=text)
    rates.add_argument(
        "--inner-lrs", type=float, nargs="+", metavar="X", help="a rate for each step"
    )
    args = parser.parse_args(argv)

    policy, env, limit = open_snapshot(args)
    snapshot = rlkit.load_snapshot(args.path, args.trusted)
    rate = snapshot.get("inner_lr")
    if args.inner_lrs is None:
        if rate is None:
            raise InputError(f"{args.path} is not a MAML run, so give the rates with --inner-lrs")
        steps = range(check_int("--steps", args.steps, at_least=0, limit="num_grad_updates"))
        args.inner_lrs = [rate / 2 if step else rate for step in steps]
    baseline = None if rate is None else snapshot.get("baseline")
    if isinstance(baseline, Sealed):  # a user's own class, without --trusted
        raise InputError(baseline.message)
    if baseline is not None and not hasattr(baseline, "fit"):
        raise InputError(f"{args.path} holds no valid baseline")
    returns = rlkit.adapt(
        policy,
        env,
        args.n_tasks,
        args.inner_lrs,
        args.paths_per_task,
        args.seed,
        max_path_length=limit,
        n_parallel=args.n_parallel,
        baseline=baseline,
    )
    rows = [
        (
            step,
            by_task.mean(),
            by_task.std(ddof=1) / math.sqrt(len(by_task)) if len(by_task) > 1 else math.nan,
        )
        for step, by_task in enumerate(returns.T)
    ]
    print(tabulate(rows, ("steps", "mean return", "standard error"), floatfmt=".4g"))
