"""Kill trainings at random moments, resume each, and compare it with the undisturbed run.

    python scripts/check_kills.py --kills 300

They cover every family of algorithms but A3C, whose runs all differ, and have wrappers and
callbacks with state. The kills are SIGKILL, SIGTERM and SIGINT after a random time, and a death in
the middle of a snapshot's write. The exit status is 1 if any final CSV or policy differs. It needs
MuJoCo, and Linux or macOS.
"""

import os

# The runs are forks of this process, which spares each the imports. Only one thread forks safely.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import argparse
import csv
import itertools
import json
import multiprocessing
import random
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces, wrappers

import rlkit

N_ITR = 6
WAYS = ("SIGKILL", "in a snapshot", "SIGKILL", "SIGTERM", "SIGKILL", "in a snapshot", "SIGINT")


class Curriculum(gymnasium.Wrapper):
    """It counts its episodes, and draws from NumPy's global generator."""

    episodes = 0

    def reset(self, **keywords):
        self.episodes += 1
        return super().reset(**keywords)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 0.01 * (self.episodes + np.random.normal()), *rest


class Guessing:
    """Two agents, each of which is paid for naming the number that it sees."""

    possible_agents, max_cycles, score = ("a", "b"), 7, 0

    def observation_space(self, agent):
        return spaces.Discrete(3)

    action_space = observation_space

    def show(self):
        self.shown = {agent: random.randrange(3) for agent in self.possible_agents}
        return self.shown

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.show(), {}

    def step(self, actions):
        self.score += 0.001
        rewards = {name: (actions[name] == self.shown[name]) + self.score for name in actions}
        never = dict.fromkeys(actions, False)
        return self.show(), rewards, never, never, {}


def wrapped(name, normalizes=True):
    def build():
        env = Curriculum(gymnasium.make(name, max_episode_steps=40))
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(env)) if normalizes else env

    return rlkit.make_env(build)


def vector_env(num_envs):
    return wrappers.vector.NormalizeObservation(gymnasium.make_vec("CartPole-v1", num_envs))


def on_policy(algorithm, env, policy=rlkit.MLPPolicy, size=(16,), **arguments):
    parts = env, policy(env, size, normalize_obs=True), rlkit.MLPBaseline(env, (16,), n_epochs=1)
    sizes = {"n_itr": N_ITR, "batch_size": 100, "n_envs": 4, "whole_paths": False}
    return algorithm(*parts, **sizes, **arguments)


def maml():
    env = wrapped("rlkit/PointEnvRandGoal-v0", normalizes=False)
    parts = env, rlkit.GaussianMLPPolicy(env, (16,)), rlkit.LinearFeatureBaseline(env)
    sizes = {"meta_batch_size": 2, "paths_per_task": 3, "max_path_length": 10}
    return rlkit.MAMLPPO(*parts, n_itr=N_ITR, **sizes)


def off_policy(algorithm, env, *networks, **arguments):
    sizes = {"batch_size": 16, "batches_per_itr": 3, "warmup_steps": 32, "replay_capacity": 150}
    parts = (network(env, (16,)) for network in networks)
    return algorithm(env, *parts, n_itr=N_ITR, updates_per_step=0.25, **sizes, **arguments)


def model_based(algorithm):
    env = rlkit.make_env("Pendulum-v1")
    parts = rlkit.GaussianMLPPolicy(env, (8,)), rlkit.LinearFeatureBaseline(env)
    dynamics = rlkit.DynamicsEnsemble(env, 2, (8,), max_epochs=2)
    sizes = {"batch_size": 40, "n_envs": 2, "max_path_length": 20, "horizon": 5}
    sizes |= {"policy_steps": 2, "imagined_batch_size": 40}
    return algorithm(env, *parts, dynamics, n_itr=N_ITR, **sizes)


EVALUATED = {"eval_interval": 2, "eval_episodes": 1}
Q_FUNCTION = rlkit.ContinuousMLPQFunction
# Their number has no factor in common with that of the ways, so each meets every way.
TRAININGS = {
    "TRPO": lambda: on_policy(rlkit.TRPO, wrapped("Pendulum-v1"), **EVALUATED),
    "PPO on MuJoCo": lambda: on_policy(rlkit.PPO, wrapped("Hopper-v5"), n_epochs=2, **EVALUATED),
    "PPO with a team": lambda: on_policy(rlkit.PPO, rlkit.make_env(Guessing), n_epochs=2),
    "VPG with a GRU": lambda: on_policy(
        rlkit.VPG, wrapped("Pendulum-v1"), rlkit.GaussianGRUPolicy, 8
    ),
    "A2C on shards": lambda: on_policy(
        rlkit.A2C, rlkit.make_vec_env(vector_env, 2), updates_per_itr=2
    ),
    "ACKTR": lambda: on_policy(rlkit.ACKTR, wrapped("CartPole-v1"), updates_per_itr=2),
    "MAML": maml,
    "DQN": lambda: off_policy(
        rlkit.DQN, wrapped("CartPole-v1"), rlkit.MLPQPolicy, prioritized=True, **EVALUATED
    ),
    "SAC": lambda: off_policy(
        rlkit.SAC, wrapped("Reacher-v5"), rlkit.TanhGaussianMLPPolicy, Q_FUNCTION
    ),
    "TD3": lambda: off_policy(
        rlkit.TD3, wrapped("Pendulum-v1"), rlkit.DeterministicMLPPolicy, Q_FUNCTION
    ),
    "ME-TRPO": lambda: model_based(rlkit.METRPO),
    "MB-MPO": lambda: model_based(rlkit.MBMPO),
}


class Shaking:
    """A callback that disturbs the policy with numbers from a generator of its own."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, algo, itr, row):
        weights = algo.policy.get_param_values()
        algo.policy.set_param_values(weights + 1e-3 * self.rng.normal(size=len(weights)))


def launcher(name):
    steps = []

    def count(algo, itr, row):
        steps.append(row["TotalEnvSteps"])
        rlkit.logger.record_tabular("SumOfSteps", sum(steps))

    TRAININGS[name]().train([Shaking(), count])


def die_in_snapshot(number, n_bytes):
    """The kernel kills this process when it has written `n_bytes` of that snapshot."""
    opened = itertools.count()

    def hook(event, arguments):
        is_snapshot = event == "open" and str(arguments[0]).endswith("params.pt.tmp")
        if is_snapshot and next(opened) == number:
            resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, n_bytes))

    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.addaudithook(hook)


def start(name, directory, gap=1, n_parallel=1, death=None):
    def train():
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if death:
            die_in_snapshot(*death)
        options = {"seed": 1, "resume": True, "snapshot_gap": gap, "n_parallel": n_parallel}
        try:
            rlkit.run_experiment(lambda _: launcher(name), log_dir=directory, **options)
        except KeyboardInterrupt:
            sys.exit(130)

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    return process


def finish(*arguments):
    process = start(*arguments)
    process.join()
    return process.exitcode == 0


def outcome(directory):
    with open(directory / "progress.csv", newline="") as file:
        rows = [[i for i in row.items() if "Time" not in i[0]] for row in csv.DictReader(file)]
    files = sorted({"params.pt", "best.pt"} & set(os.listdir(directory)))
    policies = [rlkit.load_policy(directory / file).state_dict() for file in files]
    return rows, [{key: value.numpy().tobytes() for key, value in p.items()} for p in policies]


def status(directory):
    file = directory / "metadata.json"
    return json.loads(file.read_text())["status"] if file.exists() else "not started"


def kill(name, directory, gap, way, seconds, size, rng):
    """Whether the run was stopped before its end."""
    if way == "in a snapshot":
        process = start(name, directory, gap, death=(rng.randrange(3), rng.randrange(1, size)))
    else:
        process = start(name, directory, gap)
        while process.is_alive() and not directory.exists():
            time.sleep(0.001)
        time.sleep(rng.uniform(0, seconds))
        if process.is_alive():
            os.kill(process.pid, getattr(signal, way))
    process.join()
    return process.exitcode != 0 and status(directory) != "finished"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    arguments = parser.parse_args()
    rng, counts, differing = random.Random(arguments.seed), Counter(), 0
    torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()  # it imports for seconds
    for build in TRAININGS.values():
        build()
    with tempfile.TemporaryDirectory() as scratch:
        fresh = (Path(scratch, str(number)) for number in itertools.count())
        undisturbed = {}
        for name in TRAININGS:
            directory, begun = next(fresh), time.monotonic()
            if not finish(name, directory):
                sys.exit(f"the undisturbed {name} failed")
            seconds, size = time.monotonic() - begun, (directory / "params.pt").stat().st_size
            undisturbed[name] = outcome(directory), seconds, size
        plan = zip(range(arguments.kills), itertools.cycle(TRAININGS), itertools.cycle(WAYS))
        for number, name, way in plan:
            (expected, seconds, size), gap = undisturbed[name], rng.choice([1, 2])
            while not kill(name, directory := next(fresh), gap, way, seconds, size, rng):
                pass  # too late: draw another moment
            left = status(directory)
            left += ", snapshot half written" * any(directory.glob(".*.pt.tmp"))
            n_parallel = 2 if number % 5 == 4 else 1
            same = finish(name, directory, gap, n_parallel) and outcome(directory) == expected
            counts[f"{way}, leaving it {left}"] += 1
            differing += not same
            print(f"{number} {name} {way} ({left}): {'same' if same else 'DIFFERENT'}", flush=True)
    print(*(f"{count:4} {kind}" for kind, count in sorted(counts.items())), sep="\n")
    print(f"{arguments.kills - differing} of {arguments.kills} resumed runs equal the undisturbed")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
