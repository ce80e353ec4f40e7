from rlkit import VPG, CategoricalMLPPolicy, ZeroBaseline, load_progress, make_env, run_sweep

def experiment(variant):
    env = make_env("CartPole-v1")
    parts = env, CategoricalMLPPolicy(env.spec), ZeroBaseline(env.spec)
    VPG(*parts, n_itr=2, batch_size=500, learning_rate=variant["rate"]).train()

for run_dir in run_sweep(experiment, {"rate": [0.001, 0.01]}, seeds=[1], exp_prefix="rates"):
    print(run_dir.name, load_progress(run_dir)["AverageReturn"][-1])
