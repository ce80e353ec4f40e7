"""Train with the MuJoCo presets, keep each run's thinned curve and scores, and print the table.

A run whose scores are already kept is not made again, and one that was interrupted is resumed.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np

from rlkit import evaluate, load_policy, load_progress, train

ROOT = Path(__file__).resolve().parent.parent
WINDOW = 20_000  # env steps for each point of a thinned curve
SEEDS = {"trpo": range(11, 16), "ppo": range(21, 26)}  # no choice of a setting rests on these
MAIN_TASKS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
OTHER_TASKS = (
    *("Ant-v5", "Humanoid-v5", "HumanoidStandup-v5", "InvertedDoublePendulum-v5"),
    *("InvertedPendulum-v5", "Pusher-v5", "Reacher-v5", "Swimmer-v5"),
)


def thinned(progress):
    """Rows of: the steps so far, the mean return of the episodes that ended, and their number."""
    steps, counts = progress["TotalEnvSteps"], progress["NumTrajs"]
    sums = np.nan_to_num(progress["AverageReturn"]) * counts
    windows = np.minimum((steps - 1) // WINDOW, steps[-1] // WINDOW - 1)
    for window in np.unique(windows[counts > 0]):
        rows = windows == window
        yield steps[rows][-1], sums[rows].sum() / counts[rows].sum(), counts[rows].sum()


def scores_of(algo, env, seed):
    name = Path(env, f"{algo}-seed{seed}")
    run_dir, kept = args.runs / name, args.out / name
    if not (kept / "scores.json").exists():
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            settings = {"n_parallel": args.n_parallel, "snapshot_gap": 20, "resume": True}
            train(algo, env, seed=seed, log_dir=run_dir, **settings)
        curve, policy = list(thinned(load_progress(run_dir))), load_policy(run_dir)
        scores = {
            column: evaluate(policy, env, 20, deterministic, seed=0)["returns"].mean()
            for column, deterministic in (("deterministic", True), ("stochastic", False))
        }
        scores["peak"] = max(row[1] for row in curve)
        kept.mkdir(parents=True, exist_ok=True)
        header = "TotalEnvSteps,AverageReturn,NumTrajs"
        np.savetxt(kept / "progress.csv", curve, "%d,%.1f,%d", header=header, comments="")
        shutil.copyfile(run_dir / "variant.json", kept / "variant.json")
        rounded = {column: round(float(score), 1) for column, score in scores.items()}
        (kept / "scores.json").write_text(json.dumps(rounded) + "\n")
    return json.loads((kept / "scores.json").read_text())


def shown(score):
    return f"{score:.1f}" if abs(score) < 60 else f"{score:.0f}"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--algos", nargs="+", default=["trpo", "ppo"])
parser.add_argument("--envs", nargs="+", default=MAIN_TASKS + OTHER_TASKS)
parser.add_argument("--seeds", type=int, nargs="+", help="by default 5 for a main task, else 2")
parser.add_argument("--n-parallel", type=int)
parser.add_argument("--runs", type=Path, default=ROOT / "data/mujoco", help="for the whole runs")
parser.add_argument("--out", type=Path, default=ROOT / "benchmarks", help="for what is kept")
args = parser.parse_args()

print("| algorithm | env | deterministic | for each seed | stochastic | peak |")
print("| --- " * 6 + "|")
for algo, env in itertools.product(args.algos, args.envs):
    seeds = args.seeds or SEEDS.get(algo, range(1, 6))[: 5 if env in MAIN_TASKS else 2]
    runs = [scores_of(algo, env, seed) for seed in seeds]
    deterministic, stochastic, peak = (
        shown(np.mean([run[column] for run in runs])) for column in runs[0]
    )
    each = ", ".join(shown(run["deterministic"]) for run in runs)
    print(
        "|", " | ".join([algo.upper(), env, deterministic, each, stochastic, peak]), "|", flush=True
    )
