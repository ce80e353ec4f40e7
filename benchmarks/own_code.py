"""Three things that a researcher would write, for `python -m benchmarks own`."""

import torch
from torch import nn
from torch.distributions import Normal

from rlkit import PPO, BatchPolopt, GradientStep, StochasticPolicy, logger, minibatches, traceable


class PenalizedPPO(PPO):
    """PPO with a penalty on large mean actions, which takes a forward pass of its own."""

    @traceable
    def loss(self, samples_data):
        penalty = self.policy.distribution(samples_data).mean.square().mean()
        logger.record_tabular("Penalty", penalty)
        return super().loss(samples_data) + 1e-3 * penalty


class NormalizedPolicy(StochasticPolicy):
    """A 64-64 Gaussian policy with layer normalisation and ELU."""

    def __init__(self, env):
        super().__init__(env, normalize_obs=True)
        n_inputs, n_actions = self.observation_space.flat_dim, self.action_space.flat_dim
        self.net = nn.Sequential(
            *(nn.Linear(n_inputs, 64), nn.LayerNorm(64), nn.ELU()),
            *(nn.Linear(64, 64), nn.LayerNorm(64), nn.ELU()),
            nn.Linear(64, n_actions),
        )
        self.log_std = nn.Parameter(torch.zeros(n_actions))

    @traceable
    def forward(self, obs):
        return Normal(self.net(obs), self.log_std.exp())


class OwnPPO(BatchPolopt):
    """PPO's whole update: ten epochs in minibatches of 64, for the policy and the critic."""

    def __init__(self, env, policy, baseline, **kwargs):
        super().__init__(env, policy, Critic(baseline), **kwargs)

    def init_opt(self):
        weights = [*self.policy.parameters(), *self.baseline.parameters()]
        self.optimizer = torch.optim.Adam(weights, 3e-4)
        self.gradient_step = GradientStep(self.loss, self.optimizer, max_grad_norm=0.5)

    @traceable
    def loss(self, batch):
        log_prob = self.policy.distribution(batch).log_prob(batch["actions"])
        ratio, advantages = (log_prob - batch["old_log_prob"]).exp(), batch["advantages"]
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        value_loss = (self.baseline(batch["observations"]) - batch["returns"]).square().mean()
        logger.record_tabular("ValueLoss", value_loss)
        return 0.5 * value_loss - gain

    def optimize_policy(self, itr, samples_data):
        for _ in range(10):
            for batch in minibatches(samples_data, 64):
                self.gradient_step(batch)


class Critic(nn.Module):
    """A baseline that learns in the algorithm's steps, and so has nothing to fit."""

    def __init__(self, baseline):
        super().__init__()
        self.network = baseline.network

    @traceable
    def forward(self, observations):
        return self.network(observations)[:, 0]

    @torch.no_grad()
    def predict(self, path):
        return self(torch.as_tensor(path["observations"], dtype=torch.float32)).numpy()

    def fit(self, paths):
        pass
