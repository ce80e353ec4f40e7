from rlkit import PPO, MLPBaseline, MLPPolicy, load_policy, make_env, run_experiment

def experiment(variant):
    env = make_env("CartPole-v1")
    policy, baseline = MLPPolicy(env.spec, (64, 64)), MLPBaseline(env.spec, (64, 64))
    algo = PPO(env, policy, baseline, n_envs=4, batch_size=4 * 256, minibatch_size=64,
               whole_paths=False, n_timesteps=2048)
    algo.train()

run_dir = run_experiment(experiment, seed=1)

policy = load_policy(run_dir)
action, _ = policy.get_action([0.0, 0.1, 0.0, -0.1], deterministic=True)
