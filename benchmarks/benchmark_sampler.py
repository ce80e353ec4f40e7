"""The sampler's steps a second, beside bare `env.step` calls on the same envs in the same run.

The contenders take turns in each round, so that a machine whose speed drifts treats them alike.
"""

import argparse
import multiprocessing
import statistics
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import gymnasium
from tabulate import tabulate

from rlkit import MLPPolicy, VectorizedSampler, make_env, set_seed

N_ENVS = 16


def bare_stepper(env_id, batch_size, n_envs=N_ENVS):
    """Steps and resets alone, with actions drawn beforehand: the limit for one core."""
    envs = [gymnasium.make(env_id) for _ in range(n_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    space = envs[0].action_space
    space.seed(0)
    draw = (lambda: int(space.sample())) if space.shape == () else space.sample
    actions = [[draw() for _ in envs] for _ in range(batch_size // n_envs)]

    def run():
        for row in actions:
            for env, action in zip(envs, row, strict=True):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()

    return run


def serve_bare(connection, env_id, batch_size):
    run = bare_stepper(env_id, batch_size // 2, N_ENVS // 2)
    while connection.recv():
        connection.send(run())


@contextmanager
def two_bare_steppers(env_id, batch_size):
    """Half of the bare work in each of two processes: the limit for two workers on this machine."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = zip(spawn.Pipe(), spawn.Pipe(), strict=True)
    for connection in theirs:
        spawn.Process(target=serve_bare, args=(connection, env_id, batch_size), daemon=True).start()

    def run():
        for connection in ours:
            connection.send(True)
        for connection in ours:
            connection.recv()

    yield run
    for connection in ours:
        connection.send(False)


def measure(env_id, batch_size, rounds):
    env = make_env(env_id)
    policy = MLPPolicy(env.spec, hidden_sizes=(64, 64), normalize_obs=True)
    with ExitStack() as stack:
        contenders = {"bare env.step": bare_stepper(env_id, batch_size)}
        for name, n_parallel in ("in process", 1), ("2 workers", 2):
            sampler = VectorizedSampler(
                env, policy, batch_size, n_envs=N_ENVS, whole_paths=False, n_parallel=n_parallel
            )
            contenders[name] = partial(stack.enter_context(sampler).obtain_samples, 0)
        contenders["bare, 2 processes"] = stack.enter_context(two_bare_steppers(env_id, batch_size))
        rates = {name: [] for name in contenders}
        for _ in range(rounds + 1):
            for name, run in contenders.items():
                start = time.perf_counter()
                run()
                rates[name].append(batch_size / (time.perf_counter() - start))
    bare = rates["bare env.step"][1:]
    for name, (_warm_up, *measured) in rates.items():
        ratios = [rate / limit for rate, limit in zip(measured, bare, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4)
        yield (
            env_id,
            name,
            round(statistics.median(measured)),
            f"{median:.2f}",
            f"{low:.2f}-{high:.2f}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=["CartPole-v1", "HalfCheetah-v5"])
    parser.add_argument("--batch-size", type=int, default=4096, help="a multiple of 16")
    parser.add_argument("--rounds", type=int, default=25)
    args = parser.parse_args()
    if args.batch_size % N_ENVS or args.batch_size < N_ENVS or args.rounds < 2:
        parser.error("--batch-size must be a multiple of 16, and --rounds at least 2")
    set_seed(0)
    rows = [row for env_id in args.envs for row in measure(env_id, args.batch_size, args.rounds)]
    headers = "env", "loop", "steps/s", "of bare", "quartiles"
    print(tabulate(rows, headers, "github", disable_numparse=True))
