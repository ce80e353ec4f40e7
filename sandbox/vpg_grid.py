"""A grid of learning rates and seeds for VPG on CartPole."""

from rlkit import (
    VPG,
    CategoricalMLPPolicy,
    LinearFeatureBaseline,
    VariantGenerator,
    compare,
    make_env,
    run_sweep,
)


def experiment(variant):
    env = make_env("CartPole-v1")
    parts = env, CategoricalMLPPolicy(env.spec), LinearFeatureBaseline(env.spec)
    VPG(*parts, n_itr=variant["n_itr"], batch_size=2000, learning_rate=variant["rate"]).train()


grid = VariantGenerator().add("n_itr", [40]).add("rate", [3e-3, 3e-2])
runs = run_sweep(experiment, grid, seeds=[1, 2], exp_prefix="vpg_grid")
print(compare(runs).format("text"))
