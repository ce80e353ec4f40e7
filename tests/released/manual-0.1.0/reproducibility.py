from rlkit import TRPO, CategoricalMLPPolicy, ZeroBaseline, load_progress, make_env, run_experiment

def experiment(variant):
    env = make_env("CartPole-v1")
    parts = env, CategoricalMLPPolicy(env.spec), ZeroBaseline(env.spec)
    TRPO(*parts, n_itr=variant["n_itr"], batch_size=500).train()

for n_itr in (2, 4):
    run_experiment(experiment, {"n_itr": n_itr}, log_dir="data/resumed", seed=1, resume=True)
assert load_progress("data/resumed")["Iteration"].tolist() == [0, 1, 2, 3]
