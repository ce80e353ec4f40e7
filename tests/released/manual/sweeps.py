from rlkit import VPG, CategoricalMLPPolicy, ZeroBaseline, load_progress, make_env, run_sweep

def experiment(variant):
    env = make_env("CartPole-v1")
    parts = env, CategoricalMLPPolicy(env.spec), ZeroBaseline(env.spec)
    VPG(*parts, n_itr=2, batch_size=500, learning_rate=variant["rate"]).train()

for run_dir in run_sweep(experiment, {"rate": [0.001, 0.01]}, seeds=[1], exp_prefix="rates"):
    print(run_dir.name, load_progress(run_dir)["AverageReturn"][-1])

from rlkit import VariantGenerator

grid = VariantGenerator()
grid.add("step_size", [0.01, 0.1])
grid.add("seed", lambda step_size: [1, 2] if step_size < 0.1 else [1])
assert len(grid.variants()) == 3

from rlkit import TRPO, CategoricalMLPPolicy, ZeroBaseline, make_env

env = make_env("CartPole-v1")
parts = env, CategoricalMLPPolicy(env.spec), ZeroBaseline(env.spec)
TRPO(*parts, n_itr=1, batch_size=500, sampler_args={"max_restarts": 3, "timeout": 60}).train()
