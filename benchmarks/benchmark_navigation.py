"""MAML on 2D navigation: train with the preset or the paper's settings, and test as the paper does.

That is 40 new goals, 40 episodes (at most 4000 steps) for each adaptation step, at the rate 0.5 and
then 0.25. Each seed gets goals of its own.
"""

import argparse
import contextlib
import io
import tempfile

import numpy as np
from tabulate import tabulate

from rlkit import adapt, load_policy, train

ENV = "rlkit/PointEnvRandGoal-v0"
PAPER = {
    "n_itr": 100,
    "meta_batch_size": 40,
    "paths_per_task": 20,
    "inner_lr": 0.5,
    "gae_lambda": 1.0,
    "step_size": 0.01,
    "optimizer_args": {"reg_coeff": 1e-5, "subsample_factor": 1.0},
    "policy_args": {"hidden_sizes": [100, 100], "hidden_nonlinearity": "relu"},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
parser.add_argument("--n-parallel", type=int, default=1)
parser.add_argument("--paper", action="store_true", help="train with the paper's settings")
args = parser.parse_args()
settings = {"n_parallel": args.n_parallel} | (PAPER if args.paper else {})

rows = {"the run's gae_lambda": [], "gae_lambda=1": []}
for seed in args.seeds:
    with tempfile.TemporaryDirectory() as run_dir, contextlib.redirect_stdout(io.StringIO()):
        train("maml-trpo", ENV, log_dir=run_dir, seed=seed, **settings)
        policy = load_policy(run_dir)
    for (name, returns), gae_lambda in zip(rows.items(), (None, 1), strict=True):
        returns.append(adapt(policy, ENV, seed=seed, gae_lambda=gae_lambda).mean(0))
        print(f"seed {seed}, {name}: {returns[-1].round(2)}", flush=True)
means = [(name, *np.mean(returns, 0)) for name, returns in rows.items()]
print(tabulate(means, ("adapting with", "0 steps", "1", "2", "3"), "github", floatfmt=".2f"))
