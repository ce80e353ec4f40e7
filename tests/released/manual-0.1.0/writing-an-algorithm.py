import torch
from rlkit import BatchPolopt, GaussianMLPPolicy, LinearFeatureBaseline
from rlkit import logger, make_env, minibatches

class RatioAscent(BatchPolopt):
    def __init__(self, *args, learning_rate=1e-3, **kwargs):
        super().__init__(*args, **kwargs)
        self.learning_rate = learning_rate

    def init_opt(self):
        self.optimizer = torch.optim.Adam(self.policy.parameters(), self.learning_rate)

    def optimize_policy(self, itr, samples_data):
        for batch in minibatches(samples_data, 256):
            log_prob = self.policy.distribution(batch).log_prob(batch["actions"])
            loss = -((log_prob - batch["old_log_prob"]).exp() * batch["advantages"]).mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        logger.record_tabular("Loss", loss)

env = make_env("Pendulum-v1")
parts = env, GaussianMLPPolicy(env.spec), LinearFeatureBaseline(env.spec)
RatioAscent(*parts, n_itr=2, batch_size=1000).train()

from rlkit import TRPO, compute_advantages

class Thrifty(TRPO):
    def init_opt(self):
        self.cost_baseline = LinearFeatureBaseline(self.env.spec)

    def process_samples(self, itr, paths):
        costs = [(path["actions"] ** 2).sum(1) for path in paths]
        advantages, returns = compute_advantages(
            paths, self.cost_baseline, self.discount, self.gae_lambda, rewards=costs
        )
        self.cost_baseline.fit([path | {"returns": own} for path, own in zip(paths, returns)])
        for path, own in zip(paths, advantages):
            path["cost_advantages"] = own
        return super().process_samples(itr, paths)

    def loss(self, samples_data):
        penalized = samples_data["advantages"] - 0.01 * samples_data["cost_advantages"]
        return super().loss(samples_data | {"advantages": penalized})

Thrifty(*parts, n_itr=2, batch_size=1000).train()
