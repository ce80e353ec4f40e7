"""Search poor ranges of PPO's settings on Pendulum-v1, and count the steps that pruning saves.

The first trials are drawn at random. Afterwards they are trained to their ends, to show how poor
the ranges are.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import rlkit

SPACE = {
    "learning_rate": {"low": 1e-5, "high": 0.01, "log": True},
    "discount": {"low": 0.6, "high": 1.0},
    "gae_lambda": {"low": 0.0, "high": 1.0},
    "clip_range": {"low": 0.02, "high": 1.0, "log": True},
    "n_epochs": {"low": 1, "high": 10},
}
VARIANT = {"algo": "ppo", "env": "Pendulum-v1", "n_timesteps": 200_000, "eval_episodes": 20}
N_RANDOM = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--n-trials", type=int, default=40)
parser.add_argument("--prune-after", type=float, default=0.125)
options = vars(parser.parse_args())


def steps_of(runs):
    return np.array([run.progress["TotalEnvSteps"][-1] for run in runs])


with tempfile.TemporaryDirectory() as root:
    best = rlkit.tune(rlkit.train, SPACE, VARIANT, log_dir=root, **options)
    runs = sorted(rlkit.load_runs(Path(root, "trials")), key=lambda run: run.variant["seed"])
    steps, final = steps_of(runs), steps_of(rlkit.load_runs(Path(root, "final"))).sum()
    # All trials have the same batches, so each would end where the finished ones do.
    is_pruned = np.array([run.status == "pruned" for run in runs])
    taken, unpruned = steps.sum(), np.where(is_pruned, steps.max(), steps).sum()
    print(f"The winner on fresh seeds: {best.score:.0f}, from {np.round(best.scores)}")
    print(f"Pruned: {is_pruned.sum()} of {len(runs)} trials")
    print(f"Steps: {taken:,.0f} of {unpruned:,.0f}, or {taken / unpruned:.0%}")
    print(f"With the fresh seeds' {final:,.0f}: {(taken + final) / (unpruned + final):.0%}")
    returns = []
    for run in runs[:N_RANDOM]:
        policy = rlkit.load_policy(rlkit.resume_experiment(run.path, console="none"))
        returns.append(rlkit.evaluate(policy, VARIANT["env"], 20, seed=0)["returns"].mean())
    print(f"The random trials, trained to their ends: {np.sort(returns).round()}")
