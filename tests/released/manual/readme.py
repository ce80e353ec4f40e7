import torch
from rlkit import BatchPolopt, CategoricalMLPPolicy, GradientStep, LinearFeatureBaseline
from rlkit import load_progress, make_env, run_experiment, traceable

class Clipped(BatchPolopt):
    def init_opt(self):
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=1e-3)
        self.gradient_step = GradientStep(self.loss, self.optimizer)

    @traceable
    def loss(self, batch):
        log_prob = self.policy.distribution(batch).log_prob(batch["actions"])
        ratio, advantages = (log_prob - batch["old_log_prob"]).exp(), batch["advantages"]
        return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()

    def optimize_policy(self, itr, samples_data):
        self.gradient_step.epoch(samples_data, 64)  # one step on each minibatch of 64

def experiment(variant):
    env = make_env("CartPole-v1")
    policy, baseline = CategoricalMLPPolicy(env.spec), LinearFeatureBaseline(env.spec)
    Clipped(env, policy, baseline, n_itr=20, batch_size=2000).train()

run_dir = run_experiment(experiment, exp_prefix="clipped", seed=1, n_parallel=2)
print(load_progress(run_dir)["AverageReturn"])
