"""Train as `rlkit train` does, with no tuning, and evaluate each final deterministic policy."""

import argparse
import contextlib
import io
import tempfile

from rlkit import evaluate, load_policy, load_progress, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="+", metavar="ALGO,ENV,STEPS")
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
parser.add_argument("--n-parallel", type=int, default=1)
args = parser.parse_args()

print("| algorithm | env | steps | mean return of 20 episodes, for each seed |\n|---|---|---|---|")
for case in args.cases:
    algo, env, steps = case.split(",")
    scores = []
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as run_dir, contextlib.redirect_stdout(io.StringIO()):
            settings = {"seed": seed, "n_parallel": args.n_parallel, "n_timesteps": float(steps)}
            train(algo, env, log_dir=run_dir, **settings)
            scores.append(evaluate(load_policy(run_dir), env, 20, seed=0)["returns"].mean())
            taken = load_progress(run_dir)["TotalEnvSteps"][-1]
    print(
        f"| {algo} | {env} | {taken:,.0f} | {', '.join(f'{s:.0f}' for s in scores)} |", flush=True
    )
