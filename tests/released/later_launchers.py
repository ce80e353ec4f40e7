"""Launchers of stored runs whose algorithms or arguments came after release 0.1.0. The runs in
tests/fixtures/cut-* name this module and what is in it, so add to it, but change nothing."""

import numpy as np
from gymnasium import spaces

import rlkit
from tests.released.launchers import DAMPED, EVALUATED, N_ITR, PASSES, Drift, on_policy


class DriftToGoal(Drift):
    """The reward depends on the first column of `Drift`'s observation, and on a goal for it."""

    def __init__(self):
        super().__init__()
        goal = spaces.Box(-np.inf, np.inf, (1,))
        seen = self.observation_space
        self.observation_space = spaces.Dict(
            observation=seen, achieved_goal=goal, desired_goal=goal
        )

    def with_goals(self, obs):
        return {"observation": obs, "achieved_goal": obs[:1], "desired_goal": np.float32([0.5])}

    def reset(self, **keywords):
        obs, info = super().reset(**keywords)
        return self.with_goals(obs), info

    def step(self, action):
        obs, _, *rest = super().step(action)
        return self.with_goals(obs), float(self.compute_reward(obs[:1], 0.5, {})), *rest

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.square(achieved_goal - desired_goal).sum(-1)


def from_replay(algorithm, policy, env, **arguments):
    env = rlkit.make_env(env)
    networks = [
        kind(env, (4,), normalize_obs=True) for kind in (policy, rlkit.ContinuousMLPQFunction)
    ]
    sizes = {"batch_size": 9, "n_envs": 3, "batches_per_itr": 2, "warmup_steps": 9}
    sizes |= {"minibatch_size": 8, "replay_capacity": 50, "learning_rate": (1e-2, 1e-3)}
    return algorithm(env, *networks, n_itr=N_ITR, **sizes | arguments)


def from_models(algorithm, **arguments):
    env = rlkit.make_env("Pendulum-v1")
    parts = rlkit.GaussianMLPPolicy(env, (4,)), rlkit.LinearFeatureBaseline(env, 1.0)
    dynamics = rlkit.DynamicsEnsemble(env, 2, (4,), max_epochs=2)
    sizes = {"batch_size": 20, "n_envs": 2, "max_path_length": 10, "horizon": 4}
    sizes |= {"policy_steps": 2, "imagined_batch_size": 40}
    return algorithm(env, *parts, dynamics, n_itr=N_ITR, **sizes | DAMPED | arguments)


def normalized_critic(env):
    return rlkit.MLPBaseline(env, (4,), "relu", layer_norm=True, n_epochs=1, minibatch_size=8)


ALGORITHMS = {
    "sac-her": lambda: from_replay(
        rlkit.SAC, rlkit.TanhGaussianMLPPolicy, DriftToGoal, her=True, n_step=2, **EVALUATED
    ),
    "td3": lambda: from_replay(rlkit.TD3, rlkit.DeterministicMLPPolicy, Drift),
    "me-trpo": lambda: from_models(rlkit.METRPO, start_from_data=True, agreement=0),
    "mb-mpo": lambda: from_models(rlkit.MBMPO),
    "trpo-prefits": lambda: on_policy(rlkit.TRPO, normalized_critic, baseline_prefits=2, **DAMPED),
    "ppo-desired-kl": lambda: on_policy(
        rlkit.PPO, normalized_critic, desired_kl=(1e-5, 1e-6), learning_rate=(1e-2, 1e-3), **PASSES
    ),
}


def experiment(variant):
    ALGORITHMS[variant["name"]]().train()
