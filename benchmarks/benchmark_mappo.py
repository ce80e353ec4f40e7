"""MAPPO on simple_spread, and the same PPO with a critic that sees one agent's observation.

A run that is in `--log-dir` already is continued, or only evaluated if it has finished.
"""

import argparse
import contextlib
import io
from pathlib import Path

import numpy as np
from tabulate import tabulate

from rlkit import evaluate, load_policy, load_progress, train

ENV, N_EPISODES = "mpe/simple_spread-v4", 200
CRITICS = {"central": {}, "local": {"baseline_args": {"inputs": "observations"}}}
HEADERS = "seed", "steps", "deterministic", "stochastic", "standard error"


def measure(critic, seed, log_dir):
    run = {"log_dir": log_dir / f"{critic}-seed{seed}", "seed": seed, "resume": True}
    with contextlib.redirect_stdout(io.StringIO()):
        run_dir = train("mappo", ENV, n_parallel=1, **run, **CRITICS[critic])
    policy, steps = load_policy(run_dir), load_progress(run_dir)["TotalEnvSteps"][-1]
    greedy, noisy = (
        evaluate(policy, ENV, N_EPISODES, deterministic=deterministic, seed=seed)["returns"]
        for deterministic in (True, False)
    )
    return steps, greedy.mean(), noisy.mean(), noisy.std(ddof=1) / N_EPISODES**0.5


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("critics", nargs="+", choices=CRITICS)
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
parser.add_argument("--log-dir", type=Path, default=Path("data/benchmark_mappo"))
args = parser.parse_args()
for critic in args.critics:
    rows = [(seed, *measure(critic, seed, args.log_dir)) for seed in args.seeds]
    _, *columns, errors = zip(*rows, strict=True)
    rows.append(("mean", *map(np.mean, columns), np.linalg.norm(errors) / len(errors)))
    formats = "", ",.0f", ".2f", ".2f", ".2f"
    print(f"{critic}\n{tabulate(rows, HEADERS, 'github', floatfmt=formats)}", flush=True)
