"""DQN on classic control, pixels and Pong; teams on simple_spread. All with the presets."""

import argparse
import contextlib
import io
import resource
import sys
import tempfile
import time
from pathlib import Path

import gymnasium

from rlkit import RandomPolicy, evaluate, load_policy, load_progress, make_env, train

SPREAD = "mpe/simple_spread-v4"


@contextlib.contextmanager
def trained(algo, env, seed, **settings):
    with tempfile.TemporaryDirectory() as run_dir:
        with contextlib.redirect_stdout(io.StringIO()):
            train(algo, env, seed=seed, log_dir=run_dir, n_parallel=1, **settings)
        yield Path(run_dir)


def score(policy, env, n_episodes):
    returns = evaluate(policy, env, n_episodes, seed=0)["returns"]
    return f"{returns.mean():.2f} +- {returns.std(ddof=1) / n_episodes**0.5:.2f}"


def control(env, seed, **settings):
    with trained("dqn", env, seed, **settings) as run:
        steps = load_progress(run)["TotalEnvSteps"][-1]
        best, final = (score(load_policy(file), env, 100) for file in (run / "best.pt", run))
    print(f"{env}, seed {seed}, {steps:,.0f} steps: best {best}, final {final}", flush=True)


def pixels(seed):
    sys.path.append(str(Path(__file__).parents[1]))
    gymnasium.register("Catch-v0", "tests.toy_envs:Catch")
    control("Catch-v0", seed, n_timesteps=20_000)


def teams(seed):
    print(f"random play: {score(RandomPolicy(make_env(SPREAD)), SPREAD, 100)}")
    for algo, settings in (
        ("ppo", {"discount": 0.9, "batch_size": 1000}),
        ("dqn", {"per_agent": True}),
    ):
        with trained(algo, SPREAD, seed, n_timesteps=40_000, **settings) as run:
            print(
                f"{algo} {settings}, seed {seed}: {score(load_policy(run), SPREAD, 100)}",
                flush=True,
            )


def pong(seed):
    """The preset, but for its length and a shorter warm-up."""
    start, sizes = time.process_time(), {"batches_per_itr": 125, "warmup_steps": 4000}
    with trained("dqn", "ALE/Pong-v5", seed, n_timesteps=args.pong_steps, **sizes) as run:
        log = load_progress(run)
        on_disk = sum(file.stat().st_size for file in run.glob("replay/*"))
    for name, rows in ("warm-up", slice(0, 2)), ("learning", slice(2, None)):
        print(f"{name}: {2000 / log['ItrTime'][rows].mean():.0f} steps/s")
    print(f"{log['TotalEnvSteps'][-1]:,.0f} steps in {time.process_time() - start:.0f} CPU seconds")
    print(f"updates took {log['OptimizeTime'].sum() / log['ItrTime'].sum():.0%} of the time")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"peak memory {peak:.0f} MB; replay on disk {on_disk / 1e6:.0f} MB")
    print(f"training returns: {log['AverageReturn'].round(1)}")


CASES = {
    "cartpole": lambda seed: control("CartPole-v1", seed),
    "acrobot": lambda seed: control("Acrobot-v1", seed),
    "pixels": pixels,
    "teams": teams,
    "pong": pong,
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="+", choices=CASES)
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
parser.add_argument("--pong-steps", type=int, default=30_000)
args = parser.parse_args()
for case in args.cases:
    for seed in args.seeds:
        CASES[case](seed)
