"""Launchers of stored runs whose envs, callbacks and subclasses hold every kind of state. The runs
in tests/fixtures/cut-* name this module and what is in it, so add to it, but change nothing."""

import random
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

import rlkit
from tests.released.launchers import DAMPED, N_ITR, PASSES, Drift, on_policy, small_conv

# Single envs


class Restless(Drift):
    """It draws from generators and spaces of its own, and takes values from its sampler."""

    def __init__(self):
        super().__init__()
        self.modern, self.legacy = np.random.default_rng(1), np.random.RandomState(2)
        self.helper = SimpleNamespace(plain=random.Random(3))
        self.gusts = spaces.Box(-0.1, 0.1, (1,))
        self.x, self.level, self.table, self.pushes = 0.0, 0, np.zeros(300), []

    def push(self, by):
        self.x += by
        self.pushes.append(by)

    def draws(self):
        own = [self.modern.random(), self.legacy.rand(), self.helper.plain.random()]
        return [*own, float(self.gusts.sample()[0]), float(self.action_space.sample()[0])]

    def step(self, action):
        self.x += 0.01 * sum(self.draws()) + 0.01 * self.level
        return super().step(action)

    def report(self):
        return [self.x, self.episodes, self.level, self.table, self.pushes, self.draws()]


class Fenced(Drift):
    """It may not move further from the middle."""

    def __init__(self):
        super().__init__(discrete=True)

    def action_masks(self):
        return np.array([self.x > 0, True, self.x <= 0])


def normalized_drift():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(Drift()))


class Board(Drift):
    """Release 0.1.0 took its first axis for the channels, and did not scale it."""

    def __init__(self):
        super().__init__(discrete=True)
        self.observation_space = spaces.Box(0, 4, (5, 5, 7))

    def observe(self):
        return np.full((5, 5, 7), min(4 * abs(self.x), 4), np.float32)


class Strong(Drift):
    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(-4, 4, (1,))


# Vector envs


class Rows(VectorEnv):
    """Points on a line. Its attributes hold views of one array, and a method of its own."""

    max_episode_steps = 9

    def __init__(self, num_envs):
        self.num_envs, self.autoreset_mode = num_envs, AutoresetMode.DISABLED
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.single_action_space = spaces.Box(-1, 1, (1,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.cells = np.zeros((num_envs, 2))
        self.x, self.steps = self.cells[:, 0], self.cells[:, 1]
        self.helper = SimpleNamespace(rng=np.random.default_rng(4), move=self.move)
        self.level = 0

    def move(self, by):
        self.x += by

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rows = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        self.x[rows], self.steps[rows] = self.np_random.uniform(-1, 1, rows.sum()), 0
        return np.float32(self.cells), {}

    def step(self, actions):
        self.helper.move(0.25 * actions[:, 0] + 0.01 * self.helper.rng.random() * self.level)
        self.steps += 1
        never = np.zeros(self.num_envs, bool)
        return np.float32(self.cells), -self.x * self.x, never, self.steps >= 9, {}

    def report(self):
        self.helper.move(1.0)  # this reaches `cells` only if the views and the method are its own
        return [self.cells.copy(), self.level, self.helper.rng.random()]


class RowsWithStateDict(Rows):
    def state_dict(self):
        return {"cells": self.cells, "level": self.level}

    def load_state_dict(self, state):
        self.cells[:], self.level = state["cells"], state["level"]


def limited_drift():
    return wrappers.TimeLimit(Drift(), 9)


def normalized_rows(num_envs):
    rows = SyncVectorEnv([limited_drift] * num_envs)
    return wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(rows))


# Callbacks


def send_level(algo, itr, row):
    algo.sampler.set("level", itr + 1)


def send_more(algo, itr, row):
    algo.sampler.set("table", np.arange(300.0) + itr)
    algo.sampler.call("push", 0.125 * (itr + 1))


class Tally:
    def __init__(self):
        self.steps, self.recent, self.rng = 0, deque(maxlen=2), np.random.default_rng(5)

    def __call__(self, algo, itr, row):
        self.steps += row["TotalEnvSteps"]
        self.recent.append(self.rng.random())


class Slotted:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0

    def __call__(self, algo, itr, row):
        self.total += itr + 1


class Diary:
    def __init__(self):
        self.pages = {}

    def write(self, algo, itr, row):
        self.pages[itr] = row["TotalEnvSteps"]


def note(seen, algo, itr, row, sums):
    seen.append(itr)
    sums += itr, 1


# Subclasses


class Ledger(list):
    def __init__(self):
        self.total = 0.0

    def enter(self, value):
        self.append(value)
        self.total += value


class CountingAdam(torch.optim.Adam):
    def __init__(self, params):
        super().__init__(params, 0.01)
        self.n_steps = 0

    def step(self):
        self.n_steps += 1
        return super().step()


class CountingSampler(rlkit.VectorizedSampler):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.n_paths = []

    def obtain_samples(self, *arguments, **keywords):
        paths = super().obtain_samples(*arguments, **keywords)
        self.n_paths.append(len(paths))
        return paths


class Collector(rlkit.BatchPolopt):
    """In its second iteration it makes objects that refer to those of `init_opt`."""

    def init_opt(self):
        self.optimizer, self.ledger = CountingAdam(self.policy.parameters()), Ledger()
        self.scale = torch.nn.Parameter(torch.ones(1))

    def optimize_policy(self, itr, samples_data):
        if itr == 1:
            self.late = SimpleNamespace(ledger=self.ledger, policy=self.policy, losses=[])
            self.late_optimizer = torch.optim.SGD([self.scale], 0.1, momentum=0.5)
            self.late_schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        log_prob = self.policy.distribution(samples_data).log_prob(samples_data["actions"])
        loss = -(self.scale * log_prob * samples_data["advantages"]).mean()
        self.optimizer.zero_grad()
        self.scale.grad = None
        loss.backward()
        self.optimizer.step()
        self.ledger.enter(loss.item())
        if itr >= 1:
            self.late_optimizer.step()
            self.late_schedule.step()
            self.late.losses.append(loss.item())


# The runs


def vpg(env, policy=None, **arguments):
    return on_policy(rlkit.VPG, rlkit.ZeroBaseline, policy, env, **arguments)


def held_by_users(algo, callbacks):
    tally, slotted, write, noting = callbacks
    late_weights = algo.late_optimizer.param_groups[0]["params"]
    return {
        "object": [tally.steps, list(tally.recent), tally.recent.maxlen, tally.rng.random()],
        "slots": slotted.total,
        "method": write.__self__.pages,
        "partial": [noting.args[0], noting.keywords["sums"]],
        "list": [list(algo.ledger), algo.ledger.total],
        "optimizer": algo.optimizer.n_steps,
        "sampler": list(algo.sampler.n_paths),
        "late": [algo.late.losses, algo.scale.detach(), algo.late_optimizer.state_dict()],
        "late schedule": algo.late_schedule.get_last_lr(),
        "identities": [
            algo.late.ledger is algo.ledger,
            algo.late.policy is algo.policy,
            algo.late_schedule.optimizer is algo.optimizer,
            late_weights[0] is algo.scale,
        ],
    }


def reported(algo, callbacks):
    return algo.sampler.call("report")


def normalizer_statistics(algo, callbacks):
    found = [algo.sampler.call(name)[0] for name in ("obs_rms", "return_rms")]
    return [[each.mean, each.var, each.count] for each in found]


ALGORITHMS = {
    "env-values": lambda: vpg(Restless),
    "env-normalizers": lambda: vpg(normalized_drift),
    "conv-board": lambda: vpg(Board, small_conv),
    "normalized-actions": lambda: vpg(rlkit.normalize(Strong)),
    "masks": lambda: vpg(rlkit.with_action_mask(Fenced)),
    "rl2": lambda: vpg(rlkit.RL2Env(Drift, 2), lambda env: rlkit.GaussianGRUPolicy(env, 2)),
    "task-context": lambda: vpg(rlkit.AppendTaskContext(rlkit.PointEnvRandGoal())),
    "mujoco": lambda: on_policy(rlkit.TRPO, rlkit.ZeroBaseline, env="Reacher-v5", **DAMPED),
    "vector-pickled": lambda: vpg(rlkit.make_vec_env(Rows, n_shards=2), n_envs=4, batch_size=28),
    "vector-state-dict": lambda: vpg(rlkit.make_vec_env(RowsWithStateDict)),
    "vector-normalizers": lambda: vpg(rlkit.make_vec_env(normalized_rows)),
    "users-objects": lambda: on_policy(Collector, rlkit.ZeroBaseline, sampler_cls=CountingSampler),
}
CALLBACKS = {
    "env-values": lambda: [send_level, send_more],
    "vector-pickled": lambda: [send_level],
    "vector-state-dict": lambda: [send_level],
    "users-objects": lambda: [
        Tally(),
        Slotted(),
        Diary().write,
        partial(note, [], sums=np.zeros(2)),
    ],
}
# What a user can read of a run's own state: a function of the algorithm and its callbacks.
OWN_VALUES = {
    "env-values": reported,
    "vector-pickled": reported,
    "vector-state-dict": reported,
    "vector-normalizers": normalizer_statistics,
    "users-objects": held_by_users,
}

SMALL = {"hidden_sizes": [4]}
ON_POLICY = {"batch_size": 24, "n_envs": 2, "whole_paths": False, "n_itr": N_ITR}
ON_POLICY |= {"policy_args": SMALL, "baseline_args": SMALL, **PASSES}
OFF_POLICY = {"batch_size": 6, "n_envs": 2, "batches_per_itr": 2, "warmup_steps": 6, "n_itr": N_ITR}
OFF_POLICY |= {"minibatch_size": 8, "replay_capacity": 50, "policy_args": SMALL}
# The arguments of `rlkit.train`.
COMMANDS = {
    "command-sac": {"algo": "sac", "env": "Pendulum-v1", "qf_args": SMALL, **OFF_POLICY},
    "command-dqn": {"algo": "dqn", "env": "CartPole-v1", **OFF_POLICY},
    "command-vectorized": {"algo": "ppo", "env": "CartPole-v1", "vectorized": True, **ON_POLICY},
    "command-wrapper": {
        "algo": "ppo",
        "env": "Pendulum-v1",
        "env_args": {"max_episode_steps": 10, "g": 2.0},
        "wrapper": 'gymnasium.wrappers:FrameStackObservation={"stack_size": 2}',
        "eval_env": "Pendulum-v1",
        "eval_episodes": 1,
        **ON_POLICY,
    },
}


def experiment(variant):
    ALGORITHMS[variant["name"]]().train(CALLBACKS.get(variant["name"], list)())
