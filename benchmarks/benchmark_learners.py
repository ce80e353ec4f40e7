"""Two learners on two cores, against two independent runs and against one learner on one core.

It needs Linux, and two cores that are otherwise idle. It also counts what the learners pool.
With --returns: PPO's returns on three seeds, with one learner and with two (ten CPU-minutes).
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tabulate import tabulate

ENV, HIDDEN = "HalfCheetah-v5", (256, 256)
WARM_UP = 2  # iterations, which include the imports and the compilation
UPDATES_PER_ITR = {"ppo": 40, "trpo": 1, "sac": 500}


def build(name, n_itr):
    import rlkit

    env = rlkit.make_env(ENV)
    if name == "sac":
        policy = rlkit.TanhGaussianMLPPolicy(env.spec, HIDDEN)
        qf = rlkit.ContinuousMLPQFunction(env.spec, HIDDEN)
        return rlkit.SAC(env, policy, qf, n_itr=n_itr, batches_per_itr=25, warmup_steps=100)
    policy = rlkit.GaussianMLPPolicy(env.spec, HIDDEN, init_std=0.5, normalize_obs=True)
    sizes = {"n_itr": n_itr, "batch_size": 16384, "n_envs": 16, "whole_paths": False}
    if name == "trpo":
        return rlkit.TRPO(env, policy, rlkit.LinearFeatureBaseline(env.spec), **sizes)
    baseline = rlkit.MLPBaseline(env.spec, HIDDEN)
    return rlkit.PPO(env, policy, baseline, minibatch_size=4096, learning_rate=1e-3, **sizes)


def experiment(variant):
    from rlkit import logger

    def record_traffic(algo, itr, row):
        logger.record_tabular("Collectives", algo.learners.traffic[0])
        logger.record_tabular("Bytes", algo.learners.traffic[1])

    build(**variant).train([record_traffic])


def run_here(log_dir, name, n_itr, n_learners, seed, compiler):
    import rlkit

    options = {"seed": int(seed), "n_learners": int(n_learners), "compiler": compiler}
    options |= {"n_parallel": 1, "snapshot_mode": "none", "console": "none"}
    rlkit.run_experiment(
        experiment, {"name": name, "n_itr": int(n_itr)}, log_dir=log_dir, **options
    )


def run_at_once(name, n_itr, cores_of_runs, compiler, seed=0):
    """The progress of runs that begin together. Each has a learner for each of its cores."""
    import rlkit

    with tempfile.TemporaryDirectory() as folder:
        processes = {}
        for number, cores in enumerate(cores_of_runs):
            log_dir = Path(folder, str(number))
            arguments = map(str, (log_dir, name, n_itr, len(cores), seed + number, compiler))
            command = [sys.executable, __file__, "--here", *arguments]
            pinned = ["taskset", "-c", ",".join(map(str, cores)), *command]
            processes[log_dir] = subprocess.Popen(pinned, stdout=subprocess.DEVNULL)
        if any([process.wait() for process in processes.values()]):
            sys.exit(f"a run of {name} has failed")
        return list(map(rlkit.load_progress, processes))


def per_iteration(progress, column):
    return np.median(np.diff(progress[column][WARM_UP - 1 :]))


def steps_per_second(runs):
    return sum(per_iteration(run, "TotalEnvSteps") / per_iteration(run, "Time") for run in runs)


def speed_row(name, n_itr, cores, compiler):
    plans = [cores[:1]], [cores[:1], cores[1:]], [cores]
    runs = [run_at_once(name, WARM_UP + n_itr, plan, compiler) for plan in plans]
    one, independent, two = map(steps_per_second, runs)
    n_updates = UPDATES_PER_ITR[name]
    collectives, n_bytes = (per_iteration(runs[2][0], key) for key in ("Collectives", "Bytes"))
    return {
        "algorithm": name,
        "one learner, steps/s": round(one),
        "two runs": round(independent),
        "two learners": round(two),
        "of two runs": two / independent,
        "of one learner": two / one,
        "updates in an iteration": n_updates,
        "collectives of an iteration": round(collectives),
        "of an update": collectives / n_updates,
        "kB of an update, from each": round(n_bytes / n_updates / 1000),
    }


def returns_row(cores, n_itr, compiler):
    """The mean return of the episodes that ended in the last three iterations, for each seed."""
    runs = [run_at_once("ppo", n_itr, [cores], compiler, seed)[0] for seed in range(3)]
    returns = [np.nanmean(run["AverageReturn"][-3:]) for run in runs]
    by_seed = {f"seed {seed}": value for seed, value in enumerate(returns)}
    steps = int(runs[0]["TotalEnvSteps"][-1])
    return {"learners": len(cores), "env steps": steps, **by_seed, "mean": np.mean(returns)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algos", nargs="+", choices=UPDATES_PER_ITR, default=UPDATES_PER_ITR)
    parser.add_argument("--n-itr", type=int, help="5 timed iterations, or 24 for the returns")
    parser.add_argument("--compiler", default="numba")
    parser.add_argument("--returns", action="store_true")
    parser.add_argument("--here", nargs=6, help=argparse.SUPPRESS)
    args, two_cores = parser.parse_args(), sorted(os.sched_getaffinity(0))[:2]
    if args.here:
        run_here(*args.here)
        sys.exit()
    if len(two_cores) < 2:
        sys.exit("this benchmark needs two cores")
    if args.returns:
        rows = [returns_row(two_cores[:n], args.n_itr or 24, args.compiler) for n in (1, 2)]
    else:
        rows = [speed_row(name, args.n_itr or 5, two_cores, args.compiler) for name in args.algos]
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))
