"""A launcher that is run as a script, so that its classes and objects are stored as pickles."""

import gymnasium
import numpy as np
import torch

import rlkit
from rlkit import logger
from tests.released.launchers import CUT_EPISODES, N_ITR, Drift, extra_losses


class Gusty(rlkit.PointEnvRandGoal):
    max_path_length = 9

    def blow_like(self, policy):
        self.goal = self.goal[0] + 0.1 * policy.action_space.flat_dim, self.goal[1]


class OwnPolicy(rlkit.StochasticPolicy):
    def __init__(self, env_spec):
        super().__init__(env_spec, normalize_obs=True)
        self.mean = torch.nn.Linear(self.observation_space.flat_dim, self.action_space.flat_dim)
        self.temperature = 1.0

    def forward(self, obs):
        return torch.distributions.Normal(self.mean(obs), self.temperature)


class Doubled(rlkit.GaussianMLPPolicy):
    def forward(self, obs):
        return super().forward(2 * obs)


class OwnPPO(rlkit.PPO):
    def log_diagnostics(self, paths):
        if not hasattr(self, "late"):  # what is made during training is stored by value
            self.late = {
                "policy": Doubled(self.env, (3,), normalize_obs=True),
                "recurrent": rlkit.GaussianGRUPolicy(self.env, 2),
                "baseline": rlkit.MLPBaseline(self.env, (3,), n_epochs=1),
                "linear": rlkit.LinearFeatureBaseline(self.env, 0.1),
                "replay": rlkit.ReplayBuffer(self.env, 30, n_step=2, priority_exponent=0.5),
                "learner": self.policy,
            }
        assert self.late["learner"] is self.policy
        self.late["replay"].add_paths(paths)
        logger.record_tabular("Replayed", self.late["replay"].sample(4)["rewards"].mean())
        for name in ("baseline", "linear"):
            self.late[name].fit(paths)
            logger.record_tabular(name, self.late[name].predict(paths[0]).mean())
        for name in ("policy", "recurrent"):
            action, _ = self.late[name].get_action(paths[0]["last_observation"], deterministic=True)
            logger.record_tabular(name, 100 * action[0])

    def get_itr_snapshot(self, itr, samples_data):
        return super().get_itr_snapshot(itr, samples_data) | {"doubled": self.late["policy"]}


class Cooling:
    def __init__(self):
        self._episodes, self.returns = 0, []

    def __call__(self, algo, itr, row):
        self._episodes += row["NumTrajs"]
        self.returns.append(np.nan_to_num(row["AverageReturn"]))
        algo.policy.temperature *= 0.9
        algo.sampler.call("blow_like", algo.late["policy"])
        logger.record_tabular("Episodes", self._episodes)
        logger.record_tabular("MeanOfReturns", np.mean(self.returns))


def experiment(variant):
    env = rlkit.make_env("Gusty-v0")
    parts = env, OwnPolicy(env), rlkit.MLPBaseline(env, (4,))
    logger.log([repr(term.function(EXPERT, BATCH).shape) for term in TERMS])
    logger.log(RECIPE.build().reset(seed=1))
    sizes = {"n_itr": N_ITR, "n_epochs": 2, "minibatch_size": 8, **CUT_EPISODES}
    OwnPPO(*parts, **sizes).train([Cooling()])


gymnasium.register("Gusty-v0", Gusty)
rlkit.set_seed(0)
TERMS, EXPERT = extra_losses(), rlkit.GaussianMLPPolicy(Drift, (2,))
BATCH = {"observations": torch.ones(3, 2)}
RECIPE = rlkit.normalize(rlkit.AppendTaskContext(rlkit.PointEnvRandGoal()))
