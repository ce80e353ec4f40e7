from rlkit import MAMLTRPO, GaussianMLPPolicy, LinearFeatureBaseline, PointEnvRandGoal
from rlkit import adapt, make_env

env = make_env(PointEnvRandGoal)
policy, baseline = GaussianMLPPolicy(env.spec), LinearFeatureBaseline(env.spec)
MAMLTRPO(env, policy, baseline, meta_batch_size=4, paths_per_task=5, inner_lr=0.5, n_itr=2).train()
returns = adapt(policy, env, n_tasks=4, paths_per_task=5)
assert returns.shape == (4, 4)

import gymnasium
from gymnasium.envs.classic_control import PendulumEnv

class PendulumRandMass(PendulumEnv):
    max_path_length = 200

    def sample_tasks(self, n):
        return self.np_random.uniform(0.5, 1.5, n).tolist()

    def set_task(self, task):
        self.m = task

from rlkit import TRPO, AppendTaskContext

seeing = make_env(lambda: AppendTaskContext(PendulumRandMass()))
TRPO(seeing, GaussianMLPPolicy(seeing), LinearFeatureBaseline(seeing), n_itr=1).train()

import torch
from rlkit import BatchMAMLPolopt

class MetaReinforce(BatchMAMLPolopt):
    def init_opt(self):
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=1e-3)

    def optimize_policy(self, itr, samples_data):
        def loss(distribution, batch):
            return -distribution.log_prob(batch["actions"]) * batch["advantages"]

        self.optimizer.zero_grad()
        self.meta_mean(samples_data, loss).backward()
        self.optimizer.step()

env = make_env(PendulumRandMass)
parts = env, GaussianMLPPolicy(env.spec), LinearFeatureBaseline(env.spec)
MetaReinforce(*parts, meta_batch_size=3, paths_per_task=2, n_itr=2).train()

from rlkit import PPO, BernoulliBandit, CategoricalGRUPolicy, RL2Env, SharedBaseline, evaluate

env = make_env(lambda: RL2Env(BernoulliBandit(n_arms=5), n_episodes=10))
policy = CategoricalGRUPolicy(env.spec, state_include_action=False)
PPO(env, policy, SharedBaseline(policy), batch_size=200, n_epochs=2, n_itr=2).train()
result = evaluate(policy, "rlkit/BernoulliBandit-v0", n_episodes=20)
assert (result["lengths"] == 10).all() and result["last_episode_returns"].shape == (20,)
