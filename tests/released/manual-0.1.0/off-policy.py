from rlkit import DQN, MLPQPolicy, make_env

env = make_env("CartPole-v1")
policy = MLPQPolicy(env.spec, dueling=True)
DQN(env, policy, n_timesteps=1000, batches_per_itr=16, double=True, n_step=3, prioritized=True).train()

import torch
from rlkit import OffPolicyPolopt, logger

class QLearning(OffPolicyPolopt):
    def init_opt(self):
        self.optimizer = torch.optim.SGD(self.policy.parameters(), lr=1e-2)

    def process_paths(self, itr, paths):
        return [path | {"rewards": path["rewards"] / 10} for path in paths]

    def optimize_policy(self, itr, samples_data):
        best = self.policy.q_values(samples_data["next_observations"]).detach().max(1).values
        targets = samples_data["rewards"] + samples_data["discounts"] * best
        values = self.policy.q_values(samples_data["observations"]) * samples_data["actions"]
        loss = (values.sum(1) - targets).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        logger.record_tabular("Loss", loss)

QLearning(env, MLPQPolicy(env.spec), n_itr=2, batches_per_itr=4, warmup_steps=256).train()

from rlkit import RandomPolicy, ReplayBuffer, VectorizedSampler

buffer = ReplayBuffer(env.spec, capacity=10_000, n_step=3, discount=0.99, frame_stack=2)
with VectorizedSampler(env, RandomPolicy(env.spec), 100, n_envs=4, whole_paths=False) as sampler:
    buffer.add_paths(sampler.obtain_samples())
assert len(buffer) == 100 and buffer.sample(32)["observations"].shape == (32, 8)
buffer.save("random.npz")
buffer.merge(ReplayBuffer.load("random.npz"))
