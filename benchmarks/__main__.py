"""Measure what the manual shows. A part prints its table, and --write puts that in the manual.

Speeds need Linux and an idle machine. Runs for returns are kept under --out, and resumed.
"""

import argparse
import inspect
import os
import shlex
import sys
import time
from pathlib import Path

from benchmarks import costs, returns, speeds, tables
from rlkit.checks import InputError

# A function that gives the rows of a table, and roughly how long it takes on two cores.
PARTS = {
    "core": (speeds.core, "5 min"),
    "own": (speeds.own, "1 min"),
    "others": (speeds.others, "12 min"),
    "race": (speeds.race, "15 min"),
    "simulator": (speeds.simulator, "1 min"),
    "mjlab": (speeds.mjlab, "6 min"),
    "gpu": (speeds.gpu, "5 min"),
    "sampler": (speeds.sampler, "1 min"),
    "vector": (speeds.vector, "11 min"),
    "learners": (costs.learners, "3 min"),
    "pong": (costs.pong, "6 min"),
    "files": (costs.files, "2 min"),
    "search": (returns.search, "7 min"),
}
NOT_IN_MANUAL = {
    "sac": (speeds.sac, "5 min"),
    "all-cores": (speeds.all_cores, "15 min"),
    "scaling": (costs.scaling, "1 min"),
    "workers": (costs.workers, "1 min"),
    "maml": (costs.maml, "2 min"),
    "maml-batching": (costs.maml_batching, "1 min"),
}
FUNCTIONS = PARTS | NOT_IN_MANUAL
OPTIONS = {
    "seeds": {"type": int, "nargs": "+", "help": "for returns, by default those in the manual"},
    "device": {"help": "for returns, and for the part gpu"},
    "out": {"type": Path, "help": "where runs are kept, as CASE-seedN (data/returns)"},
    "kept": {"type": Path, "help": "for MuJoCo's thinned curves and scores (benchmarks)"},
    "n_parallel": {"type": int, "help": "workers of each run, for returns"},
    "rounds": {"type": int, "help": "how many turns each process gets"},
    "seconds": {"type": float, "help": "the least length of a turn, or the limit of a race"},
    "only": {"nargs": "+", "metavar": "WORKLOAD", "help": "the workloads to time"},
    "compiler": {"choices": ["auto", "numba", "numpy", "none"], "help": "rlkit's"},
    "peers": {"type": Path, "help": "where the peers are installed (data/peers)"},
    "checkout": {"type": Path, "help": "another rlkit, to take turns like a peer"},
}


def listing():
    lines = ["Parts, and roughly how long they take on two cores:"]
    for name, (function, takes) in FUNCTIONS.items():
        note = " Not in the manual." if name in NOT_IN_MANUAL else ""
        lines.append(f"  {name:15}{takes:>7}  {function.__doc__.splitlines()[0]}{note}")
    lines.append("\nTables of returns, and their cases. Each is a part:")
    for name, table in returns.TABLES.items():
        lines.append(f"  {name:15}{table.takes:>7}  {' '.join(table.cases)}")
    return "\n".join(lines)


def options_of(part):
    function = FUNCTIONS[part][0] if part in FUNCTIONS else returns.measure
    return inspect.signature(function).parameters


def caption(part, options):
    words = ["python", "-m", "benchmarks", part]
    for name, value in options.items():
        if name != "peers":
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    machine = f"{os.cpu_count()} {tables.hardware()} cores"
    if part == "gpu":
        machine = f"{tables.hardware(options.get('device', 'cuda'))} and {machine}"
    return f"`{shlex.join(words)}`, on {machine}."


def run_function(part, options, docs, writes):
    rows = []
    for row in FUNCTIONS[part][0](**options):
        rows.append(row)
        print(*tables.markdown(rows).splitlines()[0 if len(rows) == 1 else -1 :], sep="\n")
    if not rows:
        raise SystemExit(f"{part} has nothing to measure with these options")
    print(f"\n{caption(part, options)}")
    if writes:
        tables.write(docs, part, f"{tables.markdown(rows)}\n\n{caption(part, options)}")


def run_returns(part, options, docs, writes):
    """A case replaces its own row. A table runs the cases that it shows, or all if it is empty."""
    name = returns.TABLE_OF.get(part, part)

    def rows():
        return {row["case"]: row for row in tables.read(docs, name)}

    shown = rows()
    for number, case in enumerate([part] if part != name else shown or returns.TABLES[name].cases):
        seeds = {"seeds": returns.read_seeds(shown[case]["seeds"])} if case in shown else {}
        row = returns.measure(case, **seeds | options)
        print(*tables.markdown([row]).splitlines()[2 if number else 0 :], sep="\n")
        if writes:
            updated = [{x: its.get(x, "") for x in row} for its in (rows() | {case: row}).values()]
            tables.write(docs, name, tables.condensed(updated))


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="without one, they are listed")
    parser.add_argument("--write", action="store_true", help="put the results in the manual")
    parser.add_argument("--docs", type=Path, default=tables.ROOT / "docs", help="the manual")
    for name, settings in OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", **settings)
    args = parser.parse_args(arguments)
    if not args.parts:
        return print(listing())
    given = {name: value for name in OPTIONS if (value := getattr(args, name)) is not None}
    for part in args.parts:
        if part not in FUNCTIONS | returns.TABLES | returns.TABLE_OF:
            parser.error(f"there is no part {part!r}: `python -m benchmarks` lists them")
        if args.write and (part in NOT_IN_MANUAL or args.only or args.checkout):
            parser.error(f"--write takes whole tables of the manual, and this {part} is not one")
        if args.write:  # fail now if the markers are missing
            tables.read(args.docs, returns.TABLE_OF.get(part, part))
    for name in given.keys() - {name for part in args.parts for name in options_of(part)}:
        parser.error(f"--{name.replace('_', '-')} is no option of {', '.join(args.parts)}")
    if given.get("rounds", 1) < 1:
        parser.error("--rounds must be at least 1")
    for part in args.parts:
        start = time.perf_counter()
        options = {name: value for name, value in given.items() if name in options_of(part)}
        run = run_function if part in FUNCTIONS else run_returns
        try:
            run(part, options, args.docs, args.write)
        except InputError as error:
            parser.error(str(error))
        print(f"{part} took {time.perf_counter() - start:.0f} s.\n")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
