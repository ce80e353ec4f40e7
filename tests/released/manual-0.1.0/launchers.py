from rlkit import TRPO, GaussianMLPPolicy, LinearFeatureBaseline, make_env, run_experiment

def experiment(variant):
    env = make_env("Pendulum-v1")
    policy = GaussianMLPPolicy(env.spec, hidden_sizes=(64, 64), normalize_obs=True)
    baseline = LinearFeatureBaseline(env.spec)
    TRPO(env, policy, baseline, n_itr=2, batch_size=1000, step_size=variant["step_size"]).train()

run_dir = run_experiment(experiment, {"step_size": 0.01}, exp_prefix="pendulum", seed=1)

from rlkit import VariantGenerator

grid = VariantGenerator()
grid.add("step_size", [0.01, 0.1])
grid.add("seed", lambda step_size: [1, 2] if step_size < 0.1 else [1])
assert len(grid.variants()) == 3

from rlkit import logger

def anneal(algo, itr, row):
    logger.record_tabular("StepSize", algo.step_size)
    algo.step_size *= 0.99
    return row["AverageReturn"] > -200

def evaluated(variant):
    env = make_env("Pendulum-v1")
    parts = env, GaussianMLPPolicy(env.spec), LinearFeatureBaseline(env.spec)
    TRPO(*parts, n_itr=2, batch_size=1000, eval_interval=2, eval_episodes=3).train([anneal])

assert (run_experiment(evaluated) / "best.pt").exists()

import numpy as np
from rlkit import VectorizedSampler, load_snapshot

def search(variant):
    env = make_env("Pendulum-v1")
    policy = GaussianMLPPolicy(env.spec, hidden_sizes=())
    first, best = 0, -np.inf
    with VectorizedSampler(env, policy, batch_size=400) as sampler:
        if (logger.get_snapshot_dir() / "params.pt").exists():
            snapshot = load_snapshot(logger.get_snapshot_dir())
            policy.load_state_dict(snapshot["policy"].state_dict())
            sampler.load_state_dict(snapshot["sampler"])
            first, best = snapshot["itr"] + 1, snapshot["best"]
        for itr in range(first, 5):
            weights = policy.get_param_values()
            trial = weights + np.random.default_rng(itr).normal(size=len(weights))
            paths = sampler.obtain_samples(itr, params=[trial], deterministic=True)
            score = np.mean([path["rewards"].sum() for path in paths])
            if score > best:
                best = score
                policy.set_param_values(trial)
            logger.record_tabular("BestReturn", best)
            logger.dump_tabular()
            state = {"policy": policy, "env": env, "sampler": sampler.state_dict(), "best": best}
            logger.save_itr_params(itr, state)

run_experiment(search, log_dir="data/search", seed=1, resume=True)
