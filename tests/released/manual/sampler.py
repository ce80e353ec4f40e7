from rlkit import RandomPolicy, VectorizedSampler, make_env

env = make_env("Pendulum-v1")
policy = RandomPolicy(env.spec)
with VectorizedSampler(env, policy, batch_size=1000, n_parallel=2, seed=1) as sampler:
    paths = sampler.obtain_samples(0)
assert len(paths) == 5 and paths[0]["observations"].shape == (200, 3)

with VectorizedSampler(env, policy, batch_size=200) as sampler:
    sampler.set("g", 5.0)
    paths = sampler.obtain_samples(0)
