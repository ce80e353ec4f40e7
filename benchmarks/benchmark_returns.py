"""The final policies of the value-based, model-based and game presets, with deterministic actions.

Runs are kept under --out, where `rlkit plot` reads them, and a finished one is not trained again.
FetchReach needs the package gymnasium-robotics.
"""

import argparse
import contextlib
import io
import sys
from pathlib import Path

import gymnasium
import numpy as np

from rlkit import (
    VectorizedSampler,
    evaluate,
    load_progress,
    load_snapshot,
    make_env,
    make_multitask_env,
    run_experiment,
    train,
)
from rlkit.experiment.presets import build_algorithm, make_variant

sys.path.append(str(Path(__file__).parents[1]))
gymnasium.register("BitFlipping-v0", "tests.toy_goals:BitFlipping")
BLIND = "CartPoleWithoutVelocities-v1"
gymnasium.register(BLIND, "tests.toy_cartpole:CartPoleWithoutVelocities", max_episode_steps=500)
FETCH, SHORT = "gymnasium_robotics:FetchReach-v4", {"max_path_length": 200}

# The algorithm, the env, real steps, episodes to play, and further settings.
CASES = {
    "sac-pendulum": ("sac", "Pendulum-v1", 10_000, 100, {}),
    "td3-pendulum": ("td3", "Pendulum-v1", 20_000, 100, {}),
    "ddpg-pendulum": ("ddpg", "Pendulum-v1", 20_000, 100, {}),
    "sac-cheetah": ("sac", "HalfCheetah-v5", 100_000, 20, {}),
    "td3-cheetah": ("td3", "HalfCheetah-v5", 100_000, 20, {}),
    "pqn-cartpole": ("pqn", "CartPole-v1", 500_000, 100, {}),
    "pqn-acrobot": ("pqn", "Acrobot-v1", 500_000, 100, {}),
    "pqn-memory": ("pqn", BLIND, 500_000, 100, {"policy": "lstm"}),
    "pqn-pong": ("pqn", "ALE/Pong-v5", 5_000_000, 10, {"vectorized": True}),
    "dqn-her-bits": ("dqn", "BitFlipping-v0", 10_000, 200, {"her": True}),
    "dqn-bits": ("dqn", "BitFlipping-v0", 10_000, 200, {}),
    "sac-her-fetch": ("sac", FETCH, 20_000, 100, {"her": True}),
    "sac-fetch": ("sac", FETCH, 20_000, 100, {}),
    "me-trpo-pendulum": ("me-trpo", "Pendulum-v1", 10_000, 100, {}),
    "mb-mpo-pendulum": ("mb-mpo", "Pendulum-v1", 10_000, 100, {}),
    "trpo-pendulum": ("trpo", "Pendulum-v1", 10_000, 100, {}),
    "me-trpo-short-cheetah": ("me-trpo", "HalfCheetah-v5", 100_000, 20, SHORT),
    "mb-mpo-short-cheetah": ("mb-mpo", "HalfCheetah-v5", 100_000, 20, SHORT),
    "trpo-short-cheetah": ("trpo", "HalfCheetah-v5", 100_000, 20, SHORT),
    "sac-short-cheetah": ("sac", "HalfCheetah-v5", 100_000, 20, SHORT),
}
SPEAKER, MUTED = "mpe/simple_speaker_listener-v4", {"wrapper": "tests.toy_teams:Muted"}
CASES |= {
    "ppo-tictactoe": ("ppo", "classic/tictactoe-v3", 1_000_000, 4000, {}),
    "ppo-connect-four": ("ppo", "classic/connect_four-v3", 3_000_000, 4000, {}),
    "ppo-speaker": ("ppo", SPEAKER, 1_000_000, 500, {}),
    "ppo-muted-speaker": ("ppo", SPEAKER, 1_000_000, 500, MUTED),
}
RUNNERS = {"cheetah": "HalfCheetah-v5", "hopper": "Hopper-v5", "walker": "Walker2d-v5"}
CASES |= {
    f"{algo}-{name}": (algo, env, 100_000, 20, {})
    for algo in ("tqc", "crossq", "td7")
    for name, env in RUNNERS.items()
}
CASES |= {f"{algo}-swimmer": (algo, "Swimmer-v5", 2_000_000, 20, {}) for algo in ("cem", "cma-es")}
GRAVITIES = {f"g{g}": {"g": float(g)} for g in (4, 7, 10, 13)}
CASES |= {
    f"sac-pendulum-{name}": ("sac", "Pendulum-v1", 10_000, 100, {"env_args": arguments})
    for name, arguments in GRAVITIES.items()
}
CASES["sac-pendulum-tasks"] = ("sac", "Pendulum-v1", 40_000, 100, {"tasks": GRAVITIES})


def train_tasks(algo, env, n_timesteps, device, tasks, **options):
    """As `train` does, but with one policy for a task with each of these arguments of the env."""
    envs = make_multitask_env({name: make_env(env, **its) for name, its in tasks.items()})
    variant = make_variant(algo, env, {"n_timesteps": n_timesteps, "device": device})
    run_experiment(lambda variant: build_algorithm(variant, envs).train(), variant, **options)


def final_score(run, n_episodes, **task):
    """The mean return; or for a goal env, the share of the episodes that end in success."""
    snapshot = load_snapshot(run, trusted=True)
    if snapshot["env"].takes_turns:  # the share of losses, or of wins, against random play
        games = evaluate(snapshot["policy"], snapshot["env"], n_episodes, seed=0)
        return games["losses" if "tictactoe" in run.name else "wins"].mean()
    parts = make_env(snapshot["env"], **task), snapshot["policy"], 1, snapshot["max_path_length"]
    with VectorizedSampler(*parts, n_envs=10, seed=0) as sampler:
        paths = sampler.obtain_samples(n_paths=n_episodes, deterministic=True, log=False)
    if "is_success" in paths[0]["env_infos"]:
        return np.mean([path["env_infos"]["is_success"][-1] for path in paths])
    return np.mean([path["rewards"].sum() for path in paths])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="+", choices=CASES)
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
parser.add_argument("--out", type=Path, default=Path("data/returns"))
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
for case in args.cases:
    algo, env, n_steps, n_episodes, settings = CASES[case]
    scores, seconds = [], []
    for seed in args.seeds:
        run = args.out / f"{case}-seed{seed}"
        options = {"seed": seed, "log_dir": run, "n_parallel": 1, "resume": True}
        with contextlib.redirect_stdout(io.StringIO()):
            trainer = train_tasks if "tasks" in settings else train
            trainer(algo, env, n_timesteps=n_steps, device=args.device, **options, **settings)
        by_task = {x: final_score(run, n_episodes, task=x) for x in settings.get("tasks", ())}
        for name, score in by_task.items():
            print(f"{case}, seed {seed}, {name}: {score:.4g}")
        scores.append(np.mean([*by_task.values()]) if by_task else final_score(run, n_episodes))
        seconds.append(load_progress(run)["Time"][-1])
    each = ", ".join(f"{score:.4g}" for score in scores)
    print(f"| {case} | {np.mean(scores):.4g} | {each} | {max(seconds):.0f} s at most |", flush=True)
