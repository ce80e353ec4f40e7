from rlkit import PPO, MLPBaseline, MLPPolicy, evaluate, make_env

env = make_env("mpe/simple_spread-v4", max_cycles=10)
shared = MLPPolicy(env.spec)
PPO(env, shared, MLPBaseline(env.spec), n_itr=1, batch_size=40, reward_metric="sum").train()
assert evaluate(shared, env, n_episodes=2)["agent_returns"].shape == (2, len(env.agents))

from rlkit import DQN, AgentPolicies, MLPQPolicy

policies = AgentPolicies({agent: MLPQPolicy(env.spec) for agent in env.agents})
DQN(env, policies, n_itr=1, batches_per_itr=2, warmup_steps=64).train()
action, _ = policies["agent_0"].get_action(env.observation_space.sample())

critic = MLPBaseline(env.spec, inputs="states")
PPO(env, MLPPolicy(env.spec), critic, n_itr=1, batch_size=40).train()
