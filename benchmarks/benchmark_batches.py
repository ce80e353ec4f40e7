"""What vector envs gain, and what a tiny batch costs, on one core.

Each row has two works. They run in processes of their own, and take turns in each round, so that a
machine whose speed drifts treats them alike.
"""

import argparse
import contextlib
import io
import os
import resource
import subprocess
import sys
import time
from functools import partial
from statistics import median, quantiles

import rlkit


def sampling(env_id, n_envs, steps_each, vectorized=False, stores=False):
    env = rlkit.make_vec_env(env_id) if vectorized else rlkit.make_env(env_id)
    policy = rlkit.MLPPolicy(env.spec, hidden_sizes=(64, 64), normalize_obs=True)
    size = n_envs * steps_each
    sampler = rlkit.VectorizedSampler(env, policy, size, n_envs=n_envs, whole_paths=False)
    replay = rlkit.ReplayBuffer(env.spec, 100_000)

    def run():
        paths = sampler.obtain_samples()
        if stores:
            replay.add_paths(paths)
        return sum(len(path["rewards"]) for path in paths)

    return run


def meta_learning(n_tasks, vectorized=False):
    """Whole iterations with the class's defaults: 20 episodes of each task, before and after."""
    env = (rlkit.make_vec_env if vectorized else rlkit.make_env)("rlkit/PointEnvRandGoal-v0")

    def run():
        rlkit.set_seed(0)
        policy, times = rlkit.GaussianMLPPolicy(env.spec, (64, 64)), []
        algo = rlkit.MAMLTRPO(
            env,
            policy,
            rlkit.LinearFeatureBaseline(env.spec),
            meta_batch_size=n_tasks,
            n_itr=2,
        )
        with contextlib.redirect_stdout(io.StringIO()):
            algo.train([lambda *_: times.append((time.perf_counter(), algo.total_env_steps))])
        (start, steps_before), (stop, steps) = times  # the first iteration builds the envs
        return steps - steps_before, stop - start

    return run


WORKS = {
    **{
        f"{n} native CartPoles": partial(sampling, "CartPole-v1", n, 128, True)
        for n in (4, 16, 256, 2560)
    },
    **{f"{n} CartPoles": partial(sampling, "CartPole-v1", n, 128) for n in (4, 16, 256)},
    "batches of 1, stored": partial(sampling, "HalfCheetah-v5", 1, 1, stores=True),
    "batches of 4096, stored": partial(sampling, "HalfCheetah-v5", 16, 256, stores=True),
    "batches of 4096 on one env, stored": partial(sampling, "HalfCheetah-v5", 1, 4096, stores=True),
    **{f"MAML, {n} tasks, vector": partial(meta_learning, n, True) for n in (40, 400)},
    "MAML, 40 tasks": partial(meta_learning, 40),
}
# A work, and the work that it is held to.
ROWS = [
    *((f"{n} native CartPoles", f"{n} CartPoles") for n in (4, 16, 256)),
    ("2560 native CartPoles", "256 native CartPoles"),
    ("batches of 1, stored", "batches of 4096, stored"),
    ("batches of 1, stored", "batches of 4096 on one env, stored"),
    ("MAML, 40 tasks, vector", "MAML, 40 tasks"),
    ("MAML, 400 tasks, vector", "MAML, 40 tasks, vector"),
]


def serve(work):
    """For each line of input, work for a while, and print the steps a second and the peak MB."""
    rlkit.set_seed(0)
    run = WORKS[work]()
    for _ in sys.stdin:
        steps = seconds = 0
        while seconds < 0.5:
            start, result = time.perf_counter(), run()
            n, spent = (
                result if isinstance(result, tuple) else (result, time.perf_counter() - start)
            )
            steps, seconds = steps + n, seconds + spent
        print(
            steps / seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, flush=True
        )


@contextlib.contextmanager
def server(work):
    core = str(max(os.sched_getaffinity(0)))
    command = ["taskset", "-c", core, sys.executable, __file__, "--serve", work]
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=variables, **pipes) as process:

        def ask():
            print(file=process.stdin, flush=True)
            return [float(number) for number in process.stdout.readline().split()]

        ask()  # to warm up
        yield ask


def compare(work, other):
    with server(work) as ours, server(other) as theirs:
        rounds = [(*ours(), *theirs()) for _ in range(args.rounds)]
    rates, peaks, other_rates, other_peaks = zip(*rounds, strict=True)
    low, ratio, high = quantiles(a / b for a, b in zip(rates, other_rates, strict=True))
    cells = [work, f"{median(rates):,.0f}", other, f"{median(other_rates):,.0f}", f"{ratio:.2f}"]
    cells += [f"{low:.2f}-{high:.2f}", f"{peaks[-1]:.0f}, {other_peaks[-1]:.0f}"]
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "works", nargs="*", help="only the rows whose work has one of these in its name"
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        sys.exit(serve(args.serve))
    print("| work | steps/s | beside | steps/s | ratio | quartiles | MB |\n" + "| --- " * 7 + "|")
    for work, other in ROWS:
        if any(part in work for part in args.works or [""]):
            compare(work, other)
