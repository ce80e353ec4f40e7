"""A learner that hands the steps it should not be trusted with to an oracle.

The oracle's steps shape the states that the learner meets and the returns that it sees, but only
the learner's own steps enter its gradient: the others were not drawn from its distribution.
"""

import numpy as np
import torch

from rlkit import (
    TRPO,
    CategoricalMLPPolicy,
    LinearFeatureBaseline,
    logger,
    make_env,
    run_experiment,
)


class GatedPolicy:
    """`gate(observations)` is true where the oracle acts."""

    def __init__(self, learner, oracle, gate):
        self.learner, self.oracle, self.gate = learner, oracle, gate

    def get_actions(self, observations):
        own = ~self.gate(observations)
        actions = np.array(self.oracle.get_actions(observations)[0])
        actions[own] = self.learner.get_actions(observations)[0][own]
        return actions, {"own": own}


class GatedTRPO(TRPO):
    """`oracle_cost` is charged for each step of the oracle's. Free help is never given up."""

    def __init__(self, *args, oracle, gate, oracle_cost=1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.gated, self.oracle_cost = GatedPolicy(self.policy, oracle, gate), oracle_cost

    def shape_rewards(self, itr, path):
        return path["rewards"] - self.oracle_cost * ~path["agent_infos"]["own"]

    def obtain_samples(self, itr):
        return self.sampler.obtain_samples(itr, policy=self.gated)

    def optimize_policy(self, itr, samples_data):
        own = samples_data["agent_infos"]["own"]
        logger.record_tabular("OracleShare", 1 - own.float().mean())
        if own.any():
            steps = {
                key: value[own] for key, value in samples_data.items() if torch.is_tensor(value)
            }
            super().optimize_policy(itr, steps)


class Catcher:
    """Pushes the cart under the pole."""

    def get_actions(self, observations):
        return (observations[:, 2] + observations[:, 3] > 0).astype(int), {}


def pole_is_falling(observations):
    return abs(observations[:, 2]) > 0.12


def build(n_itr=30):
    env = make_env("CartPole-v1")
    parts = env, CategoricalMLPPolicy(env.spec), LinearFeatureBaseline(env.spec)
    return GatedTRPO(*parts, oracle=Catcher(), gate=pole_is_falling, n_itr=n_itr, batch_size=2000)


if __name__ == "__main__":
    run_experiment(lambda variant: build().train(), exp_prefix="gated", seed=1)
