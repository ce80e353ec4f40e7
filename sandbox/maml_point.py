"""MAML on 2D navigation with the paper's settings, and then the paper's test."""

from rlkit import (
    MAMLTRPO,
    GaussianMLPPolicy,
    LinearFeatureBaseline,
    adapt,
    logger,
    make_vec_env,
    run_experiment,
)


def experiment(variant):
    env = make_vec_env("rlkit/PointEnvRandGoal-v0", n_shards=2)  # a shard for each worker
    policy = GaussianMLPPolicy(env.spec, hidden_sizes=(100, 100), hidden_nonlinearity="relu")
    MAMLTRPO(env, policy, LinearFeatureBaseline(env.spec), inner_lr=0.5, **variant).train()
    returns = adapt(policy, env, n_tasks=variant["meta_batch_size"])
    logger.log(f"Returns after 0 to 3 steps: {returns.mean(0).round(2)}")


variant = {"n_itr": 100, "meta_batch_size": 40, "inner_loss": "log_likelihood"}
run_experiment(experiment, variant, "maml_point", "paper", seed=1, n_parallel=2, resume=True)
