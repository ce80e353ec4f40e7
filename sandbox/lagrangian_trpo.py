"""TRPO under a limit on an episode's mean cost, which the env reports as `info["cost"]`.

The policy follows A - multiplier * A_cost. The multiplier rises while the cost is over the limit
and falls while it is under.
"""

import gymnasium
import numpy as np

from rlkit import (
    TRPO,
    GaussianMLPPolicy,
    LinearFeatureBaseline,
    compute_advantages,
    logger,
    make_env,
    run_experiment,
)


class LagrangianTRPO(TRPO):
    def __init__(self, *args, cost_limit, multiplier_lr=0.05, **kwargs):
        super().__init__(*args, center_adv=False, log_infos=["cost"], **kwargs)
        self.cost_limit, self.multiplier_lr = cost_limit, multiplier_lr
        self.cost_baseline = LinearFeatureBaseline(self.env.spec)
        self.multiplier = 0.0

    def process_samples(self, itr, paths):
        costs = [np.nan_to_num(path["env_infos"]["cost"]) for path in paths]
        advantages, returns = compute_advantages(
            paths,
            self.cost_baseline,
            self.discount,
            self.gae_lambda,
            costs,
            self.bootstrap_truncated,
        )
        self.cost_baseline.fit(
            [p | {"returns": own} for p, own in zip(paths, returns, strict=True)]
        )
        for path, own in zip(paths, advantages, strict=True):
            path["cost_advantages"] = own
        return super().process_samples(itr, paths)

    def optimize_policy(self, itr, samples_data):
        if costs := [episode["info_sums"]["cost"] for episode in samples_data["episodes"]]:
            excess = (np.mean(costs) - self.cost_limit) / max(self.cost_limit, 1)
            self.multiplier = max(0.0, self.multiplier + self.multiplier_lr * min(excess, 1))
        logger.record_tabular("Multiplier", self.multiplier)
        mixed = samples_data["advantages"] - self.multiplier * samples_data["cost_advantages"]
        centred = mixed - self.learners.batch_mean(mixed.mean())
        centred /= self.learners.batch_mean(centred.square().mean()).sqrt() + 1e-8
        super().optimize_policy(itr, samples_data | {"advantages": centred})


class SpeedLimit(gymnasium.Wrapper):
    """Costs 1 for each step that is faster than 1.5 m/s."""

    def step(self, action):
        *result, info = self.env.step(action)
        return *result, info | {"cost": float(abs(info["x_velocity"]) > 1.5)}


def experiment(variant):
    env = make_env(lambda: SpeedLimit(gymnasium.make("HalfCheetah-v5")))
    policy = GaussianMLPPolicy(env.spec, hidden_sizes=(64, 64), normalize_obs=True)
    LagrangianTRPO(env, policy, LinearFeatureBaseline(env.spec), gae_lambda=0.95, **variant).train()


if __name__ == "__main__":
    run_experiment(experiment, {"n_itr": 200, "cost_limit": 50}, "lagrangian", seed=1, n_parallel=2)
