from rlkit import TRPO, GaussianMLPPolicy, LinearFeatureBaseline, make_env, normalize, run_experiment

def experiment(variant):
    env = normalize(make_env("Pendulum-v1"))
    policy = GaussianMLPPolicy(env_spec=env.spec, hidden_sizes=(32, 32))
    baseline = LinearFeatureBaseline(env_spec=env.spec)
    algo = TRPO(env=env, policy=policy, baseline=baseline, batch_size=1000, n_itr=2, step_size=0.01)
    algo.train()

run_experiment(experiment, exp_prefix="trpo_pendulum", seed=1)
