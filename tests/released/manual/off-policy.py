from rlkit import DQN, MLPQPolicy, make_env

env = make_env("CartPole-v1")
policy = MLPQPolicy(env.spec, dueling=True)
DQN(env, policy, n_timesteps=1000, batches_per_itr=16, double=True, n_step=3, prioritized=True).train()

from rlkit import SAC, TD3, ContinuousMLPQFunction, DeterministicMLPPolicy, TanhGaussianMLPPolicy
from rlkit import make_env

env = make_env("Pendulum-v1")
short = {"n_itr": 2, "batches_per_itr": 3, "warmup_steps": 80}
SAC(env, TanhGaussianMLPPolicy(env.spec, (64, 64)), ContinuousMLPQFunction(env.spec, (64, 64)), **short).train()
TD3(env, DeterministicMLPPolicy(env.spec, (64, 64)), ContinuousMLPQFunction(env.spec, (64, 64)), **short).train()

from rlkit import RandomPolicy, collect_demonstrations, traceable

class TD3BC(TD3):
    @traceable
    def policy_loss(self, batch):
        actions = self.policy.distribution(batch).mean
        q = self.qf(batch["observations"], actions)
        cloning = (actions - batch["actions"]).square().mean()
        return -2.5 * q.mean() / q.abs().mean().detach() + cloning

algo = TD3BC(env, DeterministicMLPPolicy(env.spec, (64,)), ContinuousMLPQFunction(env.spec, (64,)), **short)
algo.replay.add_paths(collect_demonstrations(env, RandomPolicy(env.spec), n_episodes=2))
algo.train()
assert algo.policy_step.traced

import gymnasium
import numpy as np
from rlkit import DQN, MLPQPolicy

class Bits(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(4)
    observation_space = gymnasium.spaces.Dict(
        achieved_goal=gymnasium.spaces.MultiBinary(4), desired_goal=gymnasium.spaces.MultiBinary(4)
    )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, 4))
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits = self.bits ^ (np.arange(4) == action)
        reward = self.compute_reward(self.bits, self.goal, {})
        obs = {"achieved_goal": self.bits, "desired_goal": self.goal}
        return obs, reward, reward == 0, False, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (achieved_goal != desired_goal).any(-1)

DQN(Bits, MLPQPolicy(Bits), her=True, max_path_length=4, **short).train()

import torch
from rlkit import GradientStep, OffPolicyPolopt, traceable

class QLearning(OffPolicyPolopt):
    def init_opt(self):
        self.optimizer = torch.optim.SGD(self.policy.parameters(), lr=1e-2)
        self.gradient_step = GradientStep(self.loss, self.optimizer)

    def process_paths(self, itr, paths):
        return [path | {"rewards": path["rewards"] / 10} for path in paths]

    @traceable
    def loss(self, batch):
        best = self.policy.q_values(batch["next_observations"]).detach().max(1).values
        targets = batch["rewards"] + batch["discounts"] * best
        values = self.policy.q_values(batch["observations"]) * batch["actions"]
        return (values.sum(1) - targets).square().mean()

    def optimize_policy(self, itr, samples_data):
        self.gradient_step(samples_data)

env = make_env("CartPole-v1")
QLearning(env, MLPQPolicy(env.spec), n_itr=2, batches_per_itr=4, warmup_steps=256).train()

from rlkit import RandomPolicy, ReplayBuffer, VectorizedSampler

buffer = ReplayBuffer(env.spec, capacity=10_000, n_step=3, discount=0.99, frame_stack=2)
with VectorizedSampler(env, RandomPolicy(env.spec), 100, n_envs=4, whole_paths=False) as sampler:
    buffer.add_paths(sampler.obtain_samples())
assert len(buffer) == 100 and buffer.sample(32)["observations"].shape == (32, 8)
buffer.save("random.npz")
buffer.merge(ReplayBuffer.load("random.npz"))
