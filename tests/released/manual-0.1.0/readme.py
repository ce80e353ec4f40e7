import torch
from rlkit import BatchPolopt, CategoricalMLPPolicy, LinearFeatureBaseline
from rlkit import load_progress, logger, make_env, run_experiment

class Reinforce(BatchPolopt):
    def init_opt(self):
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=1e-2)

    def optimize_policy(self, itr, samples_data):
        log_prob = self.policy.distribution(samples_data).log_prob(samples_data["actions"])
        loss = -(log_prob * samples_data["advantages"]).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        logger.record_tabular("Loss", loss)

def experiment(variant):
    env = make_env("CartPole-v1")
    policy, baseline = CategoricalMLPPolicy(env.spec), LinearFeatureBaseline(env.spec)
    Reinforce(env, policy, baseline, n_itr=20, batch_size=2000).train()

run_dir = run_experiment(experiment, exp_prefix="reinforce", seed=1, n_parallel=2)
print(load_progress(run_dir)["AverageReturn"])
