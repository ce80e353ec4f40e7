"""The launchers of the stored runs in tests/fixtures/cut-*. Those runs name this module and what is
in it, so add to it, but change nothing. It uses the public names of release 0.1.0 alone."""

from collections import deque

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import rlkit
from rlkit import logger

N_ITR = 5
CUT_EPISODES = {"batch_size": 21, "n_envs": 3, "whole_paths": False}
EVALUATED = {"eval_interval": 1, "eval_episodes": 2}


class Drift(gymnasium.Env):
    """A point on a line. It only adds and multiplies, so it replays alike on every CPU."""

    max_path_length = 9

    def __init__(self, discrete=False):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(-1, 1, (1,))
        self.discrete, self.wind, self.episodes = discrete, 0.0, 0

    def sample_tasks(self, n):
        return self.np_random.uniform(-0.3, 0.3, n).tolist()

    def set_task(self, task):
        self.wind = task

    def blow_like(self, policy):
        self.wind += 0.01 * policy.action_space.flat_dim

    def state_dict(self):
        return {"episodes": self.episodes}

    def load_state_dict(self, state):
        self.episodes = state["episodes"]

    def observe(self):
        return np.float32([self.x, self.episodes / 10])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.episodes = self.np_random.uniform(-1, 1), self.episodes + 1
        return self.observe(), {}

    def step(self, action):
        self.x += 0.25 * (action - 1 if self.discrete else float(action[0])) + self.wind
        return (
            self.observe(),
            -self.x * self.x,
            self.np_random.random() < 0.05,
            False,
            {"x": self.x},
        )


class Picture(Drift):
    def __init__(self):
        super().__init__(discrete=True)
        self.observation_space = spaces.Box(0, 255, (5, 5, 1), np.uint8)

    def observe(self):
        picture = np.zeros((5, 5, 1), np.uint8)
        picture[:, min(max(round(self.x) + 2, 0), 4)] = 200
        return picture


class Pair:
    """Two agents, each of which is rewarded for naming the number that it sees."""

    possible_agents = ("a", "b")
    max_cycles = 5

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self):
        self.shown = {agent: int(self.rng.integers(3)) for agent in self.possible_agents}
        return self.shown

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        return self.observe(), {}

    def step(self, actions):
        rewards = {agent: float(actions[agent] == self.shown[agent]) for agent in actions}
        never = dict.fromkeys(actions, False)
        return self.observe(), rewards, never, never, {}


class Reinforce(rlkit.BatchPolopt):
    """Its private names are also those of rlkit's own first-order algorithms."""

    def init_opt(self):
        self.optimizer = torch.optim.Adam(self.policy.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.rng = np.random.default_rng(3)
        self._rate, self._notes = 1.0, deque(maxlen=3)

    def optimize_policy(self, itr, samples_data):
        log_prob = self.policy.distribution(samples_data).log_prob(samples_data["actions"])
        self._rate *= 0.5 + self.rng.random()
        loss = -self._rate * (log_prob * samples_data["advantages"]).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self._notes.append(loss.item())
        logger.record_tabular("RecentLoss", np.mean(self._notes))


def on_policy(algorithm, baseline=rlkit.MLPBaseline, policy=None, env=Drift, **arguments):
    env = rlkit.make_env(env)
    policy = policy(env) if policy else rlkit.MLPPolicy(env, (4,), normalize_obs=True)
    if baseline is rlkit.MLPBaseline:
        baseline = rlkit.MLPBaseline(env, (4,), n_epochs=2, minibatch_size=8)
    else:
        baseline = baseline(policy if baseline is rlkit.SharedBaseline else env)
    return algorithm(env, policy, baseline, n_itr=N_ITR, **CUT_EPISODES | arguments)


def maml(algorithm, **arguments):
    env = rlkit.make_env(Drift)
    parts = env, rlkit.GaussianMLPPolicy(env, (4,)), rlkit.LinearFeatureBaseline(env, 0.1)
    return algorithm(*parts, n_itr=N_ITR, meta_batch_size=2, paths_per_task=3, **arguments)


def dqn(env, policy, **arguments):
    sizes = {"batch_size": 9, "n_envs": 3, "batches_per_itr": 2, "warmup_steps": 9}
    sizes |= {"minibatch_size": 8, "replay_capacity": 50, "target_interval": 4}
    schedules = {"learning_rate": (1e-2, 1e-3), "epsilon": (1.0, 0.1), "updates_per_step": 0.3}
    return rlkit.DQN(env, policy, n_itr=N_ITR, **sizes | schedules | arguments)


def extra_losses():
    paths = rlkit.collect_demonstrations(Drift, rlkit.RandomPolicy(Drift), 4, seed=1)
    return [
        rlkit.ImitationLoss(paths, (1, 0), minibatch_size=8),
        rlkit.MirrorLoss([0, 1], [0], obs_signs=[-1, 1], action_signs=[-1]),
    ]


def small_conv(env):
    return rlkit.CategoricalConvPolicy(env, (2,), (3,), (2,), hidden_sizes=(4,))


def stacked_pictures():
    return gymnasium.wrappers.FrameStackObservation(Picture(), 2)


DAMPED = {"optimizer_args": {"reg_coeff": 0.5, "cg_iters": 3}}
PASSES = {"n_epochs": 2, "minibatch_size": 8}
ALGORITHMS = {
    "trpo": lambda: on_policy(rlkit.TRPO, step_size=(0.05, 0.01), **DAMPED, **EVALUATED),
    "tnpg": lambda: on_policy(rlkit.TNPG, rlkit.LinearFeatureBaseline, whole_paths=True, **DAMPED),
    "vpg-gru": lambda: on_policy(
        rlkit.VPG, rlkit.ZeroBaseline, lambda env: rlkit.GaussianGRUPolicy(env, 3)
    ),
    "ppo": lambda: on_policy(
        rlkit.PPO, learning_rate=(1e-2, 0), entropy_coeff=(0.1, 0), **PASSES, **EVALUATED
    ),
    "ppo-extra-losses": lambda: on_policy(
        rlkit.PPO,
        policy=lambda env: rlkit.GaussianMLPPolicy(env, (4,), learn_std=False),
        action_std=(1, 0.2),
        extra_losses=extra_losses(),
        **PASSES,
    ),
    "ppo-lstm-shared": lambda: on_policy(
        rlkit.PPO,
        rlkit.SharedBaseline,
        lambda env: rlkit.CategoricalLSTMPolicy(env, 3, normalize_obs=True),
        lambda: Drift(discrete=True),
        **PASSES,
    ),
    "a2c-conv": lambda: on_policy(
        rlkit.A2C,
        lambda env: rlkit.ConvBaseline(env, (2,), (3,), (2,), hidden_sizes=(4,)),
        small_conv,
        Picture,
        updates_per_itr=2,
        learning_rate=(1e-2, 1e-3),
    ),
    "acktr": lambda: on_policy(rlkit.ACKTR, updates_per_itr=2, inverse_interval=4, damping=0.5),
    "a3c": lambda: on_policy(rlkit.A3C, updates_per_itr=2),
    "maml-trpo": lambda: maml(rlkit.MAMLTRPO, **DAMPED, **EVALUATED),
    "maml-vpg": lambda: maml(rlkit.MAMLVPG, learning_rate=(1e-2, 0)),
    "maml-ppo": lambda: maml(rlkit.MAMLPPO, n_epochs=2),
    "dqn-prioritized": lambda: dqn(
        stacked_pictures,
        rlkit.ConvQPolicy(stacked_pictures, (2,), (3,), (2,), hidden_sizes=(4,), dueling=True),
        prioritized=True,
        n_step=3,
        double=True,
        **EVALUATED,
    ),
    "dqn-team": lambda: dqn(
        Pair, rlkit.AgentPolicies({agent: rlkit.MLPQPolicy(Pair, (4,)) for agent in "ab"})
    ),
    "subclass": lambda: on_policy(Reinforce, rlkit.LinearFeatureBaseline),
}


def experiment(variant):
    ALGORITHMS[variant["name"]]().train()


def own_loop(variant):
    """The manual's random search, with episodes that run across batches."""
    env = rlkit.make_env(Drift)
    policy, first, best = rlkit.GaussianMLPPolicy(env.spec, hidden_sizes=()), 0, -np.inf
    with rlkit.VectorizedSampler(env, policy, **CUT_EPISODES) as sampler:
        if (logger.get_snapshot_dir() / "params.pt").exists():
            snapshot = rlkit.load_snapshot(logger.get_snapshot_dir())
            policy.load_state_dict(snapshot["policy"].state_dict())
            sampler.load_state_dict(snapshot["sampler"])
            first, best = snapshot["itr"] + 1, snapshot["best"]
        for itr in range(first, N_ITR):
            sampler.call("blow_like", policy)
            weights = policy.get_param_values()
            trial = weights + np.random.default_rng(itr).normal(size=len(weights))
            paths = sampler.obtain_samples(itr, params=[trial], deterministic=True)
            if (score := np.mean([path["rewards"].sum() for path in paths])) > best:
                best = score
                policy.set_param_values(trial)
            logger.record_tabular("Score", score)
            logger.record_tabular("BestScore", best)
            logger.dump_tabular()
            logger.save_itr_params(
                itr, {"policy": policy, "sampler": sampler.state_dict(), "best": best}
            )
