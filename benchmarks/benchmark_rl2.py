"""RL² on five-armed bandits and on 2D navigation: train with the preset, and test on new tasks."""

import argparse
import contextlib
import io
import tempfile
import time

import numpy as np
from tabulate import tabulate

from rlkit import evaluate, load_policy, load_progress, make_env, train

BANDIT, POINT = "rlkit/BernoulliBandit-v0", "rlkit/PointEnvRandGoal-v0"
# The env, the number of test tasks, and the settings that differ from the preset's.
CASES = {
    "10-pulls": (BANDIT, 10_000, {"episodes_per_trial": 10}),
    "100-pulls": (BANDIT, 4000, {"episodes_per_trial": 100}),
    "navigation": (POINT, 500, {}),
}
HEADERS = "seed", "steps", "CPU s", "trial", "standard error", "first", "last", "trial, no noise"


def measure(case, seed):
    env, n_tasks, settings = CASES[case]
    start = time.process_time()
    with tempfile.TemporaryDirectory() as run_dir, contextlib.redirect_stdout(io.StringIO()):
        train(algo="rl2", env=env, log_dir=run_dir, seed=seed, n_parallel=1, **settings)
        policy, steps = load_policy(run_dir), load_progress(run_dir)["TotalEnvSteps"][-1]
    seconds, env = time.process_time() - start, make_env(env, **settings.get("env_args", {}))
    sampled, noiseless = (evaluate(policy, env, n_tasks, flag, seed) for flag in (False, True))
    return (
        steps,
        seconds,
        sampled["returns"].mean(),
        sampled["returns"].std(ddof=1) / n_tasks**0.5,
        sampled["first_episode_returns"].mean(),
        sampled["last_episode_returns"].mean(),
        noiseless["returns"].mean(),
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="+", choices=CASES)
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
args = parser.parse_args()
for case in args.cases:
    figures = [measure(case, seed) for seed in args.seeds]
    rows = [(seed, *row) for seed, row in zip(args.seeds, figures, strict=True)]
    rows.append(("mean", *np.mean(figures, 0)))
    formats = ("", ",.0f", ".0f", *[".2f"] * 5)
    print(f"{case}\n{tabulate(rows, HEADERS, 'github', floatfmt=formats)}", flush=True)
