import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from rlkit import make_env

class Windy(gymnasium.Env):
    observation_space = spaces.Dict(
        position=spaces.Box(-np.inf, np.inf, (2,)), wind=spaces.Box(-0.2, 0.2, (2,))
    )
    action_space = spaces.Box(-1, 1, (2,))
    max_path_length = 20

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal(size=2)
        self.wind = self.np_random.uniform(-0.2, 0.2, 2)
        return {"position": self.position, "wind": self.wind}, {}

    def step(self, action):
        self.position = self.position + 0.3 * action + self.wind
        reward = -np.square(self.position).sum()
        return {"position": self.position, "wind": self.wind}, reward, False, False, {}

    def state(self):
        return np.concatenate([self.position, self.wind])

env = make_env(Windy)
short = {"n_itr": 2, "batch_size": 200}

from rlkit import TRPO, GaussianMLPPolicy, LinearFeatureBaseline, load_policy, save_policy, traceable

class FourierFeatures(nn.Module):
    def __init__(self, n_inputs, n_frequencies):
        super().__init__()
        self.frequencies = nn.Linear(n_inputs, n_frequencies, bias=False)

    @traceable
    def forward(self, obs):
        angles = self.frequencies(obs)
        return torch.cat([angles.sin(), angles.cos()], 1)

policy = GaussianMLPPolicy(env.spec, hidden_sizes=(32,), encoder=FourierFeatures(4, 8))
TRPO(env, policy, LinearFeatureBaseline(env.spec), **short).train()

save_policy(policy, "policy.pt")
policy = load_policy("policy.pt", trusted=True)

from rlkit import PPO, MLPBaseline

encoder = nn.Sequential(nn.Linear(4, 32), nn.Tanh())
policy = GaussianMLPPolicy(env.spec, (32,), encoder=encoder, normalize_obs=True)
baseline = MLPBaseline(env.spec, (32,), encoder=encoder, normalize_obs=True)
PPO(env, policy, baseline, **short).train()

policy = GaussianMLPPolicy(env.spec, observation_keys=["position"])
PPO(env, policy, MLPBaseline(env.spec), **short).train()
action, _ = policy.get_action({"position": np.zeros(2)})

PPO(env, policy, MLPBaseline(env.spec, inputs="states"), **short).train()

from rlkit import NeuralBaseline

class ResidualCritic(NeuralBaseline):
    def __init__(self, env_spec):
        super().__init__(env_spec, inputs="states")
        self.first, self.last = nn.LazyLinear(32), nn.Linear(32, 1)
        self.block = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.ReLU())

    @traceable
    def forward(self, obs):
        x = self.first(obs)
        return self.last(x + self.block(x))

PPO(env, policy, ResidualCritic(env.spec), **short).train()

from rlkit import RecurrentPolicy

class LeakyPolicy(RecurrentPolicy):
    def __init__(self, env_spec):
        super().__init__(env_spec, 16, state_include_action=True, observation_keys=["position"])
        self.cell, self.mean = nn.Linear(2 + 2 + 16, 16), nn.Linear(16, 2)
        self.log_std = nn.Parameter(torch.zeros(2))

    @traceable
    def forward(self, obs, state):
        state = 0.8 * state + 0.2 * torch.tanh(self.cell(torch.cat([obs, state], 1)))
        return torch.distributions.Normal(self.mean(state), self.log_std.exp()), state

policy = LeakyPolicy(env.spec)
PPO(env, policy, MLPBaseline(env.spec), n_epochs=2, **short).train()

import torch
from rlkit import TRPO, StochasticPolicy, ZeroBaseline, make_env, traceable

class BlackjackPolicy(StochasticPolicy):
    def __init__(self, env_spec):
        super().__init__(env_spec)
        self.table = torch.nn.Linear(32 * 11, self.action_space.flat_dim)

    @traceable
    def forward(self, obs):
        hand, dealer, ace = self.observation_space.unflatten(obs)
        pairs = (hand[:, :, None] * dealer[:, None, :]).flatten(1)
        return torch.distributions.Categorical(logits=self.table(pairs))

env = make_env("Blackjack-v1")
policy = BlackjackPolicy(env.spec)
TRPO(env, policy, ZeroBaseline(env.spec), n_itr=2, batch_size=500, max_path_length=20).train()
action, agent_info = policy.get_action((14, 10, 0), deterministic=True)

from rlkit import evaluate

class Lean:
    def get_actions(self, observations):
        return (observations[:, 2] + observations[:, 3] > 0).astype(int), {}

print(evaluate(Lean(), "CartPole-v1", n_episodes=3)["returns"])
