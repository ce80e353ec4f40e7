from rlkit import TRPO, GaussianMLPPolicy, LinearFeatureBaseline, make_env, run_experiment

def experiment(variant):
    env = make_env("Pendulum-v1")
    policy = GaussianMLPPolicy(env.spec, hidden_sizes=(64, 64), normalize_obs=True)
    baseline = LinearFeatureBaseline(env.spec)
    TRPO(env, policy, baseline, n_itr=2, batch_size=1000, step_size=variant["step_size"]).train()

run_dir = run_experiment(experiment, {"step_size": 0.01}, exp_prefix="pendulum", seed=1)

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

from rlkit import TRPO, CategoricalMLPPolicy, ZeroBaseline, load_progress, make_env, run_experiment

def experiment(variant):
    env = make_env("CartPole-v1")
    parts = env, CategoricalMLPPolicy(env.spec), ZeroBaseline(env.spec)
    TRPO(*parts, n_itr=variant["n_itr"], batch_size=500).train()

for n_itr in (2, 4):
    run_experiment(experiment, {"n_itr": n_itr}, log_dir="data/resumed", seed=1, resume=True)
assert load_progress("data/resumed")["Iteration"].tolist() == [0, 1, 2, 3]

class BestReturn:
    not_saved = ("cache",)

    def __init__(self):
        self.best, self.cache = -float("inf"), {}

    def __call__(self, algo, itr, row):
        self.best = max(self.best, row["AverageReturn"])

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
