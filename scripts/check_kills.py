"""Kill trainings at random moments, resume each, and compare it with the undisturbed run.

    python scripts/check_kills.py --kills 100

The kills are SIGKILL, SIGTERM and SIGINT after a random time, and a death in the middle of a
snapshot's write. The exit status is 1 if any final CSV or policy differs. Linux and macOS only.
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

import torch

import rlkit

N_ITR = 6
WAYS = ("SIGKILL", "in a snapshot", "SIGKILL", "SIGTERM", "SIGKILL", "in a snapshot", "SIGINT")


def on_policy(algorithm, **arguments):
    env = rlkit.make_env("Pendulum-v1", max_episode_steps=40)
    policy = rlkit.GaussianMLPPolicy(env.spec, (16,), normalize_obs=True)
    baseline = rlkit.MLPBaseline(env.spec, (16,), n_epochs=1)
    sizes = {"n_itr": N_ITR, "batch_size": 100, "n_envs": 4, "whole_paths": False}
    return algorithm(env, policy, baseline, **sizes, **arguments)


def maml():
    env = rlkit.make_env("rlkit/PointEnvRandGoal-v0")
    parts = env, rlkit.GaussianMLPPolicy(env.spec, (16,)), rlkit.LinearFeatureBaseline(env.spec)
    sizes = {"meta_batch_size": 2, "paths_per_task": 3, "max_path_length": 10}
    return rlkit.MAMLPPO(*parts, n_itr=N_ITR, **sizes)


def dqn():
    env = rlkit.make_env("CartPole-v1")
    sizes = {"batch_size": 16, "batches_per_itr": 3, "warmup_steps": 32, "replay_capacity": 150}
    return rlkit.DQN(env, rlkit.MLPQPolicy(env.spec, (16,)), n_itr=N_ITR, **sizes)


TRAININGS = {
    "TRPO": lambda: on_policy(rlkit.TRPO, eval_interval=2, eval_episodes=1),
    "PPO": lambda: on_policy(rlkit.PPO, n_epochs=2),
    "MAML": maml,
    "DQN": dqn,
}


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
            rlkit.run_experiment(lambda _: TRAININGS[name]().train(), log_dir=directory, **options)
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
    parser.add_argument("--kills", type=int, default=100)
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
            n_parallel = 2 if number % 9 == 8 else 1
            same = finish(name, directory, gap, n_parallel) and outcome(directory) == expected
            counts[f"{way}, leaving it {left}"] += 1
            differing += not same
            print(f"{number} {name} {way} ({left}): {'same' if same else 'DIFFERENT'}", flush=True)
    print(*(f"{count:4} {kind}" for kind, count in sorted(counts.items())), sep="\n")
    print(f"{arguments.kills - differing} of {arguments.kills} resumed runs equal the undisturbed")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
