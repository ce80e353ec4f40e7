import torch
from rlkit import BatchPolopt, GaussianMLPPolicy, GradientStep, LinearFeatureBaseline
from rlkit import logger, make_env, minibatches, traceable

class RatioAscent(BatchPolopt):
    def __init__(self, *args, learning_rate=1e-3, **kwargs):
        super().__init__(*args, **kwargs)
        self.learning_rate = learning_rate

    def init_opt(self):
        self.optimizer = torch.optim.Adam(self.policy.parameters(), self.learning_rate)
        self.gradient_step = GradientStep(self.loss, self.optimizer, max_grad_norm=1.0)

    @traceable
    def loss(self, batch):
        log_prob = self.policy.distribution(batch).log_prob(batch["actions"])
        ratio = (log_prob - batch["old_log_prob"]).exp()
        logger.record_tabular("AverageRatio", ratio.mean())
        return -(ratio * batch["advantages"]).mean()

    def optimize_policy(self, itr, samples_data):
        for batch in minibatches(samples_data, 64):
            self.gradient_step(batch)

env = make_env("Pendulum-v1")
parts = env, GaussianMLPPolicy(env.spec), LinearFeatureBaseline(env.spec)
RatioAscent(*parts, n_itr=2, batch_size=1000).train()

from rlkit import PPO

class SmallActions(PPO):
    @traceable
    def loss(self, batch):
        effort = self.policy.distribution(batch).mean.square().mean()
        logger.record_tabular("Effort", effort)
        return super().loss(batch) + 0.01 * effort

SmallActions(*parts, n_itr=2, batch_size=1000).train()

from rlkit import TRPO, compute_advantages

class Thrifty(TRPO):
    def init_opt(self):
        self.cost_baseline = LinearFeatureBaseline(self.env.spec)

    def process_samples(self, itr, paths):
        costs = [(path["actions"] ** 2).sum(1) for path in paths]
        advantages, returns = compute_advantages(
            paths, self.cost_baseline, self.discount, self.gae_lambda, rewards=costs
        )
        self.cost_baseline.fit([path | {"returns": target} for path, target in zip(paths, returns)])
        for path, cost_advantages in zip(paths, advantages):
            path["cost_advantages"] = cost_advantages
        return super().process_samples(itr, paths)

    def loss(self, samples_data):
        penalized = samples_data["advantages"] - 0.01 * samples_data["cost_advantages"]
        return super().loss(samples_data | {"advantages": penalized})

Thrifty(*parts, n_itr=2, batch_size=1000).train()

from rlkit import PPO, GaussianMLPPolicy, LossTerm, MLPBaseline, make_env, traceable

@traceable
def effort(policy, batch):
    return policy.distribution(batch).mean.square().mean()

env = make_env("Pendulum-v1")
policy, baseline = GaussianMLPPolicy(env.spec, normalize_obs=True), MLPBaseline(env.spec)
short = {"n_itr": 2, "batch_size": 400, "n_epochs": 2}
PPO(env, policy, baseline, extra_losses=[LossTerm("Effort", effort, (0.1, 0))], **short).train()

from rlkit import ImitationLoss, collect_demonstrations

class Damper:
    def get_actions(self, observations):
        return -observations[:, 2:], {}

paths = collect_demonstrations(env, Damper(), n_episodes=10, noise=0.3)
imitation = ImitationLoss(paths, weight=(1, 0, 0.5))
imitation.pretrain(policy, n_epochs=3)
PPO(env, policy, baseline, extra_losses=[imitation], **short).train()

from rlkit import MirrorLoss

# Pendulum observes (cos, sin, velocity). In a mirror the last two and the torque change sign.
mirror = MirrorLoss([0, 1, 2], [0], obs_signs=[1, -1, -1], action_signs=[-1], weight=4)
PPO(env, policy, baseline, extra_losses=[mirror], **short).train()

import torch
from rlkit import GradientStep, traceable

model = torch.nn.Linear(3, 1)

@traceable
def loss(batch, penalty):
    error = (model(batch["x"]) - batch["y"]).square().mean()
    return error + penalty * model.weight.abs().sum()

step = GradientStep(loss, torch.optim.Adam(model.parameters()), name=None)
for i in range(100):
    step({"x": torch.randn(32, 3), "y": torch.randn(32, 1)}, penalty=1 / (i + 1))
assert step.traced
