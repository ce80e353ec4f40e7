"""A grid of learning rates and seeds for VPG on CartPole."""

from rlkit import (
    VPG,
    CategoricalMLPPolicy,
    LinearFeatureBaseline,
    VariantGenerator,
    load_progress,
    make_env,
    run_experiment,
)


def experiment(variant):
    env = make_env("CartPole-v1")
    parts = env, CategoricalMLPPolicy(env.spec), LinearFeatureBaseline(env.spec)
    VPG(*parts, n_itr=variant["n_itr"], batch_size=2000, learning_rate=variant["rate"]).train()


grid = VariantGenerator().add("n_itr", [40]).add("rate", [3e-3, 3e-2]).add("seed", [1, 2])
returns = {}
for variant in grid.variants():
    name = "rate{rate}_seed{seed}".format(**variant)
    run_dir = run_experiment(experiment, variant, "vpg_grid", name, resume=True)
    returns[name] = load_progress(run_dir)["AverageReturn"][-1]
for name, value in returns.items():
    print(f"{name}: {value:.0f}")
