"""What learners, workers, larger jobs and files cost."""

import io
import json
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np

import rlkit
from benchmarks.processes import apart, cores
from benchmarks.workloads.serve import peak_mb
from rlkit.algos.maml import groups
from rlkit.logger.csv_output import CsvOutput
from rlkit.run.pickling import dumps
from rlkit.samplers.backends.pool import WorkerPool

CHEETAH = "HalfCheetah-v5"
QUIET = {"n_parallel": 1, "console": "none"}


def progress_of(trainer, *arguments, **options):
    """The log of a run that is not kept."""
    with tempfile.TemporaryDirectory() as folder:
        return rlkit.load_progress(trainer(*arguments, log_dir=folder, **QUIET, **options))


def wide_networks(variant):
    """Train with 256-256 networks, and log what the learners pool."""
    env, hidden, n_itr = rlkit.make_env(CHEETAH), (256, 256), variant["n_itr"]
    if variant["name"] == "SAC":
        kinds = rlkit.TanhGaussianMLPPolicy, rlkit.ContinuousMLPQFunction
        sizes = {"n_itr": n_itr, "batches_per_itr": 25, "warmup_steps": 100}
        algo = rlkit.SAC(env, *(kind(env.spec, hidden) for kind in kinds), **sizes)
    else:
        policy = rlkit.GaussianMLPPolicy(env.spec, hidden, init_std=0.5, normalize_obs=True)
        sizes = {"n_itr": n_itr, "batch_size": 16384, "n_envs": 16, "whole_paths": False}
        if variant["name"] == "TRPO":
            algo = rlkit.TRPO(env, policy, rlkit.LinearFeatureBaseline(env.spec), **sizes)
        else:
            sizes |= {"minibatch_size": 4096, "learning_rate": 1e-3}
            algo = rlkit.PPO(env, policy, rlkit.MLPBaseline(env.spec, hidden), **sizes)

    def record_traffic(algo, itr, row):
        rlkit.logger.record_tabular("Collectives", algo.learners.traffic[0])
        rlkit.logger.record_tabular("Bytes", algo.learners.traffic[1])

    algo.train([record_traffic])


def per_iteration(name, n_itr, **options):
    """The medians over the iterations after the first two, which import and compile."""
    variant = {"name": name, "n_itr": 2 + n_itr}
    log = progress_of(rlkit.run_experiment, wide_networks, variant, snapshot_mode="none", **options)
    columns = "TotalEnvSteps", "Time", "Collectives", "Bytes"
    return {column: np.median(np.diff(log[column][1:])) for column in columns}


def learners(rounds=5, only=("PPO", "TRPO", "SAC"), compiler="numba"):
    """Two learners, beside one and beside two independent runs."""
    if len(two := cores()[:2]) < 2:
        sys.exit("this part needs two cores")
    for name, n_updates in {"PPO": 40, "TRPO": 1, "SAC": 500}.items():
        if name not in only:
            continue

        def run(on, seed=0, name=name):
            options = {"n_learners": len(on), "seed": seed, "compiler": compiler}
            return apart("costs:per_iteration", on, name=name, n_itr=rounds, **options)

        with ThreadPoolExecutor(2) as pool:
            plans = [run(two[:1])], [*pool.map(run, [two[:1], two[1:]], [0, 1])], [run(two)]
        rates = [sum(x["TotalEnvSteps"] / x["Time"] for x in runs) for runs in plans]
        labels = "one learner", "two runs", "two learners"
        row = {"algorithm": name} | {x: f"{y:,.0f}" for x, y in zip(labels, rates, strict=True)}
        row["collectives"] = f"{plans[2][0]['Collectives'] / n_updates:.3g}"
        yield row | {"kB": f"{plans[2][0]['Bytes'] / n_updates / 1000:,.0f}"}


def trpo_costs(**sizes):
    def experiment(variant):
        env = rlkit.make_env("Pendulum-v1")
        parts = env, rlkit.GaussianMLPPolicy(env.spec, (64, 64)), rlkit.LinearFeatureBaseline(env)
        rlkit.TRPO(*parts, whole_paths=False, **variant["sizes"]).train()

    def train(**sizes):
        log = progress_of(rlkit.run_experiment, experiment, {"sizes": sizes}, seed=1)
        return log["TotalEnvSteps"][-1]

    train(batch_size=16, n_envs=2, n_itr=2)  # this loads the libraries
    memory, start = peak_mb(), time.process_time()
    steps = train(**sizes)
    microseconds = (time.process_time() - start) / steps * 1e6
    return {"CPU µs a step": f"{microseconds:.0f}", "added MB": f"{peak_mb() - memory:.0f}"}


def scaling():
    """How TRPO's time and memory grow with the job."""
    usual = {"batch_size": 5000, "n_envs": 16, "n_itr": 4}
    for grown in [], ["batch_size"], ["n_envs"], ["n_itr"], ["batch_size", "n_envs"]:
        sizes = usual | {name: 10 * usual[name] for name in grown}
        label = ", ".join(f"`{name}`" for name in grown) or "nothing"
        yield {"ten times larger": label} | apart("costs:trpo_costs", cores()[-1:], **sizes)


def cheetah_sampler(n_parallel, **options):
    env = rlkit.make_env(CHEETAH)
    policy = rlkit.GaussianMLPPolicy(env.spec, (64, 64))
    sizes = {"n_envs": n_parallel, "whole_paths": False, "n_parallel": n_parallel}
    return rlkit.VectorizedSampler(env, policy, 1000 * n_parallel, **sizes, **options)


def median_ms(function, rounds):
    """The median milliseconds of a call: of wall time, and of this process's CPU."""
    times = []
    for _ in range(rounds):
        wall, cpu = time.perf_counter(), time.process_time()
        function()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    return 1e3 * np.median(times, 0)


def batch_costs(n_parallel, **options):
    with cheetah_sampler(n_parallel, **options) as sampler:
        sampler.obtain_samples(log=False)
        short = median_ms(lambda: sampler.obtain_samples(batch_size=n_parallel, log=False), 50)
        long = median_ms(lambda: sampler.obtain_samples(log=False), 5)
    return "{:.1f}, {:.1f}, {:.1f} ms".format(*short, long[1])


def worker_sizes():
    import psutil

    exchange, sizes = WorkerPool.exchange, []

    def counting(pool, message, report=None):
        results = exchange(pool, message, report)
        sizes.append(f"{len(message) / 1e3:.1f}, {len(dumps(results[0])) / 1e3:.1f} kB")
        return results

    with cheetah_sampler(1, timeout=600) as sampler:
        sampler.obtain_samples(batch_size=500, log=False)
        with mock.patch.object(WorkerPool, "exchange", counting):
            sampler.obtain_samples(log=False)
            sampler.state_dict()
        memory = psutil.Process().children()[0].memory_info().rss / 1e6
    return {
        "1000 steps: sent, received": sizes[0],
        "a checkpoint: sent, received": sizes[1],
        "a worker's memory": f"{memory:.0f} MB",
    }


def workers():
    """What a worker costs the learner. It needs the extras `ray` and `dev`."""
    from tests.loopback import python_on_loopback

    costs = {
        "no worker": apart("costs:batch_costs", n_parallel=1),
        "2 processes": apart("costs:batch_costs", n_parallel=2),
        "2, with `max_restarts`": apart("costs:batch_costs", n_parallel=2, max_restarts=1),
        "10 processes": apart("costs:batch_costs", n_parallel=10),
    }
    job = json.dumps(["costs:batch_costs", None, None, {"n_parallel": 2, "backend": "ray"}])
    with tempfile.TemporaryDirectory() as folder:
        options = {"stdout": subprocess.PIPE, "cwd": folder}
        with python_on_loopback("-m", "benchmarks.workloads.serve", job, **options) as ray:
            costs["2 Ray actors"] = json.loads(ray.stdout.readline())
    return [{"case": x, "cost": y} for x, y in (costs | apart("costs:worker_sizes")).items()]


def maml_costs(group_numbers=groups.GROUP_NUMBERS, **settings):
    groups.GROUP_NUMBERS = group_numbers
    env = "rlkit/PointEnvRandGoal-v0"
    log = progress_of(rlkit.train, "maml-trpo", env, seed=0, n_itr=3, **settings)
    sampling = sum(column for name, column in log.items() if name.endswith("ExecTime"))
    return min(sampling[1:]), min(log["OptimizeTime"][1:]), peak_mb()


def maml(rounds=3):
    """An iteration of MAML-TRPO on 2D navigation, as the tasks grow in number."""
    tasks = 10, 20, 40
    costs = [[apart("costs:maml_costs", meta_batch_size=n) for n in tasks] for _ in range(rounds)]
    for n, (sampling, update, memory) in zip(tasks, np.min(costs, 0), strict=True):
        row = {"tasks": n, "sampling, s": f"{sampling:.2f}", "update, s": f"{update:.2f}"}
        yield row | {"MB": f"{memory:.0f}"}


def maml_batching():
    """MAML's update for 20 tasks, in a loop and in one vmap."""
    for paths in (1, 4, 20):
        row, sizes = {"steps a task": 100 * paths}, {"meta_batch_size": 20, "paths_per_task": paths}
        for name, numbers in ("loop, s", 0), ("vmap, s", 10**12):
            row[name] = f"{apart('costs:maml_costs', group_numbers=numbers, **sizes)[1]:.2f}"
        yield row


def pong_costs(n_timesteps=30_000):
    sizes = {"n_timesteps": n_timesteps, "batches_per_itr": 125, "warmup_steps": 4000}
    run = rlkit.train("dqn", "ALE/Pong-v5", seed=1, log_dir="run", **QUIET, **sizes)
    log, on_disk = rlkit.load_progress(run), sum(x.stat().st_size for x in run.glob("replay/*"))
    return {
        "warm-up, steps/s": f"{2000 / log['ItrTime'][:2].mean():.0f}",
        "learning, steps/s": f"{2000 / log['ItrTime'][2:].mean():.0f}",
        "in updates": f"{log['OptimizeTime'].sum() / log['ItrTime'].sum():.0%}",
        "MB": f"{peak_mb():.0f}",
        "replay on disk, MB": f"{on_disk / 1e6:.0f}",
    }


def pong():
    """The time and the memory of DQN's preset on Pong."""
    return [apart("costs:pong_costs")]


def snapshot_share():
    """The row and the snapshot are written after `ItrTime` is taken, but count in `Time`."""

    def seconds(mode):
        log = progress_of(rlkit.train, "ppo", "Pendulum-v1", n_itr=40, seed=1, snapshot_mode=mode)
        own = log["ItrTime"][1:]
        return np.median(own), np.median(np.diff(log["Time"]) - own)

    own, row_and_snapshot = seconds("last")
    return (row_and_snapshot - seconds("none")[1]) / (own + row_and_snapshot)


def row_costs(folder):
    """The CPU milliseconds to add a row to a short CSV and to a long one, in turns."""
    row = dict.fromkeys((f"Column{number}" for number in range(20)), 0.12345)
    outputs = {n_rows: CsvOutput(folder / f"{n_rows}.csv") for n_rows in (1000, 100_000)}
    for n_rows, output in outputs.items():
        output.path.write_text(",".join(row) + "\n" + (",".join(["0.12345"] * 20) + "\n") * n_rows)
    calls = [lambda output=output: output.write(row) for output in outputs.values()]
    return np.median([[median_ms(call, 1)[1] for call in calls] for _ in range(201)], 0)


def make_up_runs(folder, n_runs=200, n_rows=10_000):
    rng, text = np.random.default_rng(0), io.StringIO()
    columns = ["Iteration", "TotalEnvSteps", "AverageReturn", *(f"Column{i}" for i in range(27))]
    # Formatting numbers is slower than reading them, so the runs share their other columns.
    np.savetxt(text, rng.normal(size=(n_rows, 27)), "%.17g", ",")
    tails = text.getvalue().splitlines()
    for index in range(n_runs):
        (run := folder / f"run{index}").mkdir()
        variant = {"env": f"Env{index % 4}", "step_size": index // 4 % 5, "seed": index // 20}
        (run / "variant.json").write_text(json.dumps(variant))
        steps = rng.integers(2000, 2100, n_rows).cumsum().tolist()
        returns = rng.normal(0.1, 1, n_rows).cumsum().tolist()
        rows = zip(range(n_rows), steps, returns, tails, strict=True)
        lines = [",".join(columns), *(f"{i},{x},{y},{tail}" for i, x, y, tail in rows), ""]
        (run / "progress.csv").write_text("\n".join(lines))


def command_costs(*arguments):
    """The seconds of wall time and of CPU that an rlkit command takes."""

    def clocks():
        return np.array(
            [time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])]
        )

    start = clocks()
    subprocess.run([sys.executable, "-m", "rlkit", *arguments], check=True, capture_output=True)
    return clocks() - start


def files(rounds=5):
    """Writing snapshots and rows, and reading 200 long runs."""
    share = median(snapshot_share() for _ in range(rounds))
    costs = {"a snapshot of PPO on Pendulum-v1": f"{share:.0%} of an iteration"}
    with tempfile.TemporaryDirectory() as name:
        short, long = row_costs(folder := Path(name))
        costs["a CSV row, after 1000 and 100,000"] = f"{short:.2f}, {long:.2f} ms of CPU"
        make_up_runs(folder)
        costs["`rlkit plot`"] = f"{command_costs('plot', name, '-o', folder / 'a.png')[0]:.1f} s"
        cpu = command_costs("report", name, "-o", folder / "a.html")[1]
        costs["`rlkit report`"] = f"{cpu:.0f} s of CPU"
    return [{"case": case, "cost": cost} for case, cost in costs.items()]
