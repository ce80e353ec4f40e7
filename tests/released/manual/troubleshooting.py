from rlkit import RandomPolicy, evaluate, make_env, rollout

env = make_env("Pendulum-v1")
policy = RandomPolicy(env.spec)
print("random return:", evaluate(policy, env, n_episodes=5, deterministic=False)["returns"].mean())

path = rollout(env, policy)
print("observations:", path["observations"].min(0), path["observations"].max(0))
print("rewards:", path["rewards"].min(), path["rewards"].max())
print("terminated:", path["terminals"][-1], "truncated:", path["truncated"])
