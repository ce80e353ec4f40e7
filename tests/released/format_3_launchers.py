"""Launchers of stored runs whose algorithms or envs came with format 3. The runs in
tests/fixtures/cut-* name this module and what is in it, so add to it, but change nothing."""

from functools import partial

import numpy as np
import torch
from gymnasium import spaces

import rlkit
from tests.released.launchers import CUT_EPISODES, N_ITR, PASSES, Drift, Pair, on_policy

DATASET = "drift/random-v0"


class Unlike(Pair):
    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "a" else 4)


class Turns:
    """Two players take turns to name the number that they see, for eight moves in all."""

    possible_agents = ("a", "b")
    max_cycles = 8

    def observation_space(self, agent):
        return spaces.Discrete(3)

    action_space = observation_space

    def agent_iter(self):
        raise NotImplementedError

    def observe(self, agent):
        return self.shown

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.rewards, self.moves = list(self.possible_agents), {}, 0
        self.hand_over()

    def step(self, action):
        if action is None:
            self.agents.remove(self.agent_selection)
            self.rewards = {}
        else:
            self.rewards = {self.agent_selection: float(action == self.shown)}
            self.moves += 1
        self.hand_over()

    def hand_over(self):
        self.shown = int(self.rng.integers(3))
        self.terminations = dict.fromkeys(self.agents, self.moves == 8)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection = self.agents[self.moves % len(self.agents)] if self.agents else None


class Simulator:
    """Points on a line, in tensors, with rsl_rl's contract and a group for the critic."""

    num_actions, max_episode_length = 1, 9

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.x, self.episode_length_buf = torch.ones(num_envs), torch.arange(num_envs)

    def get_observations(self):
        both = torch.stack([self.x, self.episode_length_buf.float()], 1)
        return {"policy": both[:, :1], "critic": both}

    def step(self, actions):
        self.x += 0.25 * actions[:, 0]
        self.episode_length_buf += 1
        rewards, late = -self.x * self.x, self.episode_length_buf >= 9
        self.x[late], self.episode_length_buf[late] = 1.0, 0
        return self.get_observations(), rewards, late, {"time_outs": late}


def windy():
    env = Drift()
    env.wind = 0.2
    return env


def write_dataset():
    paths = [rlkit.rollout(Drift, rlkit.RandomPolicy(Drift), seed=seed) for seed in range(3)]
    rlkit.save_paths(paths, Drift, DATASET)


def with_critic(algorithm, policy, qf=rlkit.ContinuousMLPQFunction, **arguments):
    networks = (kind(Drift, (4,), normalize_obs=True) for kind in (policy, qf))
    sizes = {"batch_size": 9, "n_envs": 3, "batches_per_itr": 2, "minibatch_size": 8}
    sizes |= {"replay_capacity": 50, "n_itr": N_ITR}
    return algorithm(Drift, *networks, **sizes | arguments)


def pqn():
    env = rlkit.make_env(partial(Drift, discrete=True))
    policy = rlkit.LSTMQPolicy(env, 3, hidden_sizes=(4,), normalize_obs=True)
    return rlkit.PQN(env, policy, n_itr=N_ITR, **CUT_EPISODES, **PASSES)


def population(algorithm):
    policy = rlkit.GaussianMLPPolicy(Drift, (), normalize_obs=True)
    return algorithm(Drift, policy, n_itr=N_ITR, population_size=8)


def own_policies(env):
    specs = env.agent_specs.items()
    return rlkit.AgentPolicies({agent: rlkit.MLPPolicy(spec, (4,)) for agent, spec in specs})


def ppo(env, policy=None, **critic):
    baseline = partial(rlkit.MLPBaseline, hidden_sizes=(4,), **critic)
    return on_policy(rlkit.PPO, baseline, policy, env, **PASSES)


ALGORITHMS = {
    "tqc": lambda: with_critic(
        rlkit.TQC,
        rlkit.TanhGaussianMLPPolicy,
        partial(rlkit.ContinuousMLPQFunction, n_quantiles=5),
        warmup_steps=9,
    ),
    "crossq": lambda: with_critic(
        rlkit.CrossQ,
        partial(rlkit.TanhGaussianMLPPolicy, batch_renorm=True),
        partial(rlkit.ContinuousMLPQFunction, batch_renorm=True),
        warmup_steps=9,
    ),
    "td7": lambda: with_critic(
        rlkit.TD7,
        partial(rlkit.TD7Policy, embedding_dim=3),
        partial(rlkit.TD7QFunction, embedding_dim=3),
        warmup_steps=9,
        target_interval=4,
    ),
    "iql": lambda: with_critic(
        rlkit.IQL,
        rlkit.GaussianMLPPolicy,
        dataset=DATASET,
        offline_updates=20,
        updates_per_step=2 / 9,
    ),
    "pqn": pqn,
    "cem": lambda: population(rlkit.CEM),
    "cma-es": lambda: population(rlkit.CMAES),
    "mappo": lambda: ppo(Pair, inputs="states"),
    "unlike-agents": lambda: ppo(Unlike, own_policies),
    "turns": lambda: ppo(Turns),
    "tasks": lambda: ppo(rlkit.make_multitask_env({"calm": Drift, "also": Drift, "windy": windy})),
    "simulator": lambda: ppo(rlkit.make_vec_env(Simulator)),
}


def experiment(variant):
    ALGORITHMS[variant["name"]]().train()
