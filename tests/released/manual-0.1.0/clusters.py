from rlkit import TRPO, CategoricalMLPPolicy, ZeroBaseline, make_env

env = make_env("CartPole-v1")
parts = env, CategoricalMLPPolicy(env.spec), ZeroBaseline(env.spec)
TRPO(*parts, n_itr=1, batch_size=500, sampler_args={"max_restarts": 3, "timeout": 60}).train()
