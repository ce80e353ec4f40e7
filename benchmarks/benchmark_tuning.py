"""Search poor ranges of PPO's settings on Pendulum-v1, and count the steps that pruning saves.

Afterwards the pruned runs are trained to their ends, to see what the same trials take unpruned.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import rlkit

SPACE = {
    "learning_rate": {"low": 1e-6, "high": 0.1, "log": True},
    "discount": {"low": 0.5, "high": 1.0},
    "gae_lambda": {"low": 0.0, "high": 1.0},
    "clip_range": {"low": 0.01, "high": 1.0, "log": True},
    "n_epochs": {"low": 1, "high": 10},
}
VARIANT = {"algo": "ppo", "env": "Pendulum-v1", "n_timesteps": 100_000}
N_RANDOM = 10  # Optuna's sampler draws its first trials at random

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--n-trials", type=int, default=40)
parser.add_argument("--log-dir", help="keep the search there")
args = parser.parse_args()


def steps_in(folder):
    return sum(rlkit.load_progress(run)["TotalEnvSteps"][-1] for run in folder.iterdir())


with tempfile.TemporaryDirectory() as scratch:
    root = Path(args.log_dir or scratch)
    options = {"n_trials": args.n_trials, "seed": args.seed, "log_dir": root}
    best = rlkit.tune(rlkit.train, SPACE, VARIANT, **options)
    with_pruning, final = steps_in(root / "trials"), steps_in(root / "final")
    runs = sorted(rlkit.load_runs(root / "trials"), key=lambda run: run.variant["seed"])
    pruned = [run.path for run in runs if run.status == "pruned"]
    for run_dir in pruned:
        rlkit.resume_experiment(run_dir, console="none")
    without = steps_in(root / "trials")
    policies = (rlkit.load_policy(run.path) for run in runs[:N_RANDOM])
    at_random = [rlkit.evaluate(p, VARIANT["env"], 20, seed=0)["returns"].mean() for p in policies]

print(f"The random trials, trained to their ends: {np.sort(at_random).round()}")
print(f"The winner on fresh seeds: {best.score:.0f}, from {np.round(best.scores)}")
print(f"Pruned: {len(pruned)} of {len(runs)} trials")
print(f"Steps: {with_pruning:,.0f} of {without:,.0f}, or {with_pruning / without:.0%}")
print(f"With the fresh seeds' {final:,.0f}: {(with_pruning + final) / (without + final):.0%}")
