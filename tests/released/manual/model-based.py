from rlkit import METRPO, DynamicsEnsemble, GaussianMLPPolicy, LinearFeatureBaseline, make_env

env = make_env("Pendulum-v1")
policy, baseline = GaussianMLPPolicy(env.spec), LinearFeatureBaseline(env.spec)
dynamics = DynamicsEnsemble(env.spec, hidden_sizes=(32,), max_epochs=5)
METRPO(env, policy, baseline, dynamics, n_itr=1, batch_size=400, policy_steps=2,
       imagined_batch_size=500, horizon=20, start_from_data=True).train()

def reward(observations, actions, next_observations):
    return next_observations[:, 0] - 0.1 * (actions**2).sum(1)

def done(next_observations):
    return abs(next_observations[:, 2]) > 7

from rlkit import RandomPolicy, VectorizedSampler

with VectorizedSampler(env, RandomPolicy(env.spec), 400) as sampler:
    paths = sampler.obtain_samples()
print(dynamics.fit(paths)["holdout_errors"])
obs, actions = paths[0]["observations"], paths[0]["actions"]
assert dynamics.predict(obs, actions).shape == (5, 200, 3)
assert dynamics.disagreement(obs, actions).shape == (200,)

starts = paths[0]["observations"], paths[0]["timesteps"]
imagined_env = dynamics.as_env(env, reward, done, starts=starts, horizon=10)
with VectorizedSampler(imagined_env, policy, batch_size=100, n_envs=10) as sampler:
    mixed = sampler.obtain_samples()
    by_member = sampler.obtain_samples(reset_args=[0, 1, 2, 3, 4], return_dict=True)
