"""RL² on five-armed bandits and on 2D navigation: train with the preset, and test on new tasks.

A run that is in `--log-dir` already is continued, or only evaluated if it has finished.
"""

import argparse
import contextlib
import io
from pathlib import Path

import numpy as np
from tabulate import tabulate

from rlkit import evaluate, load_policy, load_progress, make_env, train

BANDIT, POINT = "rlkit/BernoulliBandit-v0", "rlkit/PointEnvRandGoal-v0"
# The env, the number of test tasks, and the settings that differ from the preset's.
CASES = {
    "10-pulls": (BANDIT, 5000, {"episodes_per_trial": 10}),
    "100-pulls": (BANDIT, 2000, {"episodes_per_trial": 100}),
    "navigation": (POINT, 500, {}),
}
HEADERS = "seed", "steps", "trial", "standard error", "first episode", "last episode"


def measure(case, seed, log_dir):
    env, n_tasks, settings = CASES[case]
    run = {"log_dir": log_dir / f"{case}-seed{seed}", "seed": seed, "resume": True}
    with contextlib.redirect_stdout(io.StringIO()):
        run_dir = train("rl2", env, n_parallel=1, **run, **settings)
    env = make_env(env, **settings.get("env_args", {}))
    result = evaluate(load_policy(run_dir), env, n_tasks, deterministic=False, seed=seed)
    return (
        load_progress(run_dir)["TotalEnvSteps"][-1],
        result["returns"].mean(),
        result["returns"].std(ddof=1) / n_tasks**0.5,
        result["first_episode_returns"].mean(),
        result["last_episode_returns"].mean(),
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="+", choices=CASES)
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
parser.add_argument("--log-dir", type=Path, default=Path("data/benchmark_rl2"))
args = parser.parse_args()
for case in args.cases:
    figures = np.array([measure(case, seed, args.log_dir) for seed in args.seeds])
    means = figures.mean(0)
    means[2] = np.linalg.norm(figures[:, 2]) / len(figures)
    rows = [
        (seed, *row) for seed, row in zip([*args.seeds, "mean"], [*figures, means], strict=True)
    ]
    formats = ("", ",.0f", *[".2f"] * 4)
    print(f"{case}\n{tabulate(rows, HEADERS, 'github', floatfmt=formats)}", flush=True)
