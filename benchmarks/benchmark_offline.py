"""IQL and TD3+BC against cloning, on the replay of a SAC run that stopped at a middling return.

The dataset and the runs are kept under --out, and what has finished is not done again.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np

import rlkit

METHODS = {"cloning": ("td3-bc", {"alpha": 0}), "iql": ("iql", {}), "td3-bc": ("td3-bc", {})}


def record_replay(variant):
    env = rlkit.make_env(variant["env"])
    policy = rlkit.TanhGaussianMLPPolicy(env, (128, 128), normalize_obs=True)
    qf = rlkit.ContinuousMLPQFunction(env, (128, 128), normalize_obs=True)
    steps = variant["steps"]
    length = {"n_timesteps": steps, "target_return": variant["target"], "eval_interval": 5}
    settings = {"learning_rate": 1e-3, "temperature": 0.2, "warmup_steps": min(5000, steps // 2)}
    algo = rlkit.SAC(env, policy, qf, **length, **settings)
    algo.train()
    rlkit.save_paths(algo.replay.to_paths(), env, variant["dataset"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Hopper-v5")
    parser.add_argument("--target", type=float, default=1500, help="the return at which SAC stops")
    parser.add_argument("--steps", type=int, default=300_000, help="SAC's steps, at most")
    parser.add_argument("--updates", type=int, default=100_000)
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    parser.add_argument("--out", type=Path, default=Path("data/benchmark_offline"))
    args = parser.parse_args()
    os.environ["MINARI_DATASETS_PATH"] = str(args.out / "datasets")
    dataset, options = "medium-replay-v0", {"resume": True, "console": "none", "n_parallel": 1}
    if not (args.out / "datasets" / dataset).exists():
        variant = {"env": args.env, "steps": args.steps, "target": args.target, "dataset": dataset}
        rlkit.run_experiment(record_replay, variant, log_dir=args.out / "sac", seed=1, **options)
    paths = rlkit.load_paths(dataset)
    average = paths.steps["rewards"].sum() / len(paths)
    print(f"{paths.n_steps:,} steps in {len(paths):,} episodes, of mean return {average:.0f}")

    means = {}
    for name, (algo, settings) in METHODS.items():
        returns, start = [], time.process_time()
        settings = settings | options | {"dataset": dataset, "offline_updates": args.updates}
        for seed in args.seeds:
            folder = args.out / f"{name}_{seed}"
            policy = rlkit.load_policy(
                rlkit.train(algo, args.env, seed=seed, log_dir=folder, **settings)
            )
            returns.append(
                rlkit.evaluate(policy, args.env, args.episodes, seed=0)["returns"].mean()
            )
        means[name], seconds = np.mean(returns), (time.process_time() - start) / len(returns)
        print(
            f"{name}: {means[name]:.0f} {np.round(returns)}, "
            f"{means[name] / means['cloning']:.2f} times cloning, {seconds:.0f} s a run"
        )


if __name__ == "__main__":
    main()
