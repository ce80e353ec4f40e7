"""How time and memory grow with the job, and what a worker costs. It prints one Markdown table.

    python benchmarks/benchmark_scaling.py

Linux only. It needs the extras `mujoco`, `ray` and `dev`.
"""

import os

# Each training is a fork of this process, so that its peak memory is its own.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import psutil

import rlkit
from rlkit.logger.csv_output import CsvOutput
from rlkit.run.pickling import dumps
from rlkit.samplers.backends.pool import WorkerPool

sys.path.append(str(Path(__file__).resolve().parent.parent))
from tests.loopback import python_on_loopback

USUAL = {"batch_size": 5000, "n_envs": 16, "n_itr": 4}


def show(case, measure, value):
    print(f"| {case} | {measure} | {value} |", flush=True)


def train(**sizes):
    def experiment(variant):
        env = rlkit.make_env("Pendulum-v1")
        parts = env, rlkit.GaussianMLPPolicy(env.spec, (64, 64)), rlkit.LinearFeatureBaseline(env)
        rlkit.TRPO(*parts, whole_paths=False, **sizes).train()

    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(None):
        run_dir = rlkit.run_experiment(experiment, log_dir=scratch, seed=1)
        return rlkit.load_progress(run_dir)["TotalEnvSteps"][-1]


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def measure_training(case, changes):
    train(batch_size=16, n_envs=2, n_itr=2)  # a fork has yet to touch the libraries' pages
    memory, start = peak_megabytes(), time.process_time()
    steps = train(**USUAL | changes)
    microseconds = (time.process_time() - start) / steps * 1e6
    value = f"{microseconds:.0f} µs; {peak_megabytes() - memory:.0f} MB"
    show(f"TRPO, {case}", "CPU time for a step; added peak memory", value)


def measure_logging():
    row = dict.fromkeys((f"Column{number}" for number in range(20)), 0.12345)
    with tempfile.TemporaryDirectory() as scratch:
        outputs = {n_rows: CsvOutput(Path(scratch, f"{n_rows}.csv")) for n_rows in (1000, 100_000)}
        seconds = {n_rows: [] for n_rows in outputs}
        for n_rows, output in outputs.items():
            line = ",".join(map(str, row.values())) + "\n"
            output.path.write_text(",".join(row) + "\n" + line * n_rows)
        # They take turns, as the machine's speed drifts. Only the first write reads the file.
        for _ in range(201):
            for n_rows, output in outputs.items():
                start = time.process_time()
                output.write(row)
                seconds[n_rows].append(time.process_time() - start)
    for n_rows, times in seconds.items():
        value = f"{statistics.median(times) * 1e3:.2f} ms"
        show(f"a CSV of {n_rows:,} rows", "CPU time to add a row of 20 columns", value)


def cheetah_sampler(n_parallel, **options):
    env = rlkit.make_env("HalfCheetah-v5")
    policy = rlkit.GaussianMLPPolicy(env.spec, (64, 64))
    sizes = {"n_envs": n_parallel, "whole_paths": False, "n_parallel": n_parallel}
    return rlkit.VectorizedSampler(env, policy, 1000 * n_parallel, **sizes, **options)


def median_batch(sampler, batch_size, rounds):
    """Milliseconds of wall time, and of the learner's CPU."""
    wall, cpu = [], []
    for _ in range(rounds):
        starts = time.perf_counter(), time.process_time()
        sampler.obtain_samples(batch_size=batch_size, log=False)
        wall.append(time.perf_counter() - starts[0])
        cpu.append(time.process_time() - starts[1])
    return statistics.median(wall) * 1e3, statistics.median(cpu) * 1e3


def measure_workers(case, n_parallel, **options):
    with cheetah_sampler(n_parallel, **options) as sampler:
        sampler.obtain_samples(log=False)
        wall, cpu = median_batch(sampler, n_parallel, 50)
        show(case, "a batch of 1 step each: wall; learner's CPU", f"{wall:.1f} ms; {cpu:.1f} ms")
        cpu = median_batch(sampler, None, 5)[1]
        show(case, "a batch of 1,000 steps each: learner's CPU", f"{cpu:.1f} ms")


def measure_bytes():
    exchange, sizes = WorkerPool.exchange, []

    def counting(pool, message, report=None):
        results = exchange(pool, message, report)
        sizes.append(f"{len(message) / 1e3:.1f} kB; {len(dumps(results[0])) / 1e3:.1f} kB")
        return results

    with cheetah_sampler(1, timeout=600) as sampler:
        sampler.obtain_samples(batch_size=500, log=False)
        with mock.patch.object(WorkerPool, "exchange", counting):
            sampler.obtain_samples(log=False)
            sampler.state_dict()
        memory = psutil.Process().children()[0].memory_info().rss / 1e6
    show("a worker", "a batch of 1,000 steps: sent; received", sizes[0])
    show("a worker", "a checkpoint after 1,500 steps: sent; received", sizes[1])
    show("a worker process", "resident memory", f"{memory:.0f} MB")


def main():
    print("| case | measure | value |\n| --- | --- | --- |", flush=True)
    train(batch_size=16, n_envs=2, n_itr=1)
    for case, changes in {
        "usual": {},
        "ten times the batch": {"batch_size": 50_000},
        "ten times the envs": {"n_envs": 160},
        "ten times the iterations": {"n_itr": 40},
        "ten times the batch and the envs": {"batch_size": 50_000, "n_envs": 160},
    }.items():
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=measure_training, args=(case, changes))
        process.start()
        process.join()
    measure_logging()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # MuJoCo writes a log where it runs
        measure_bytes()
        measure_workers("no worker", 1)
        measure_workers("2 processes", 2)
        measure_workers("2 processes, `max_restarts`", 2, max_restarts=1)
        measure_workers("10 processes", 10)
        with python_on_loopback(SCRIPT, "ray", stdout=subprocess.PIPE, text=True) as process:
            print(*(line for line in process.stdout if line.startswith("|")), sep="", end="")
    sys.exit(process.returncode)


SCRIPT = Path(__file__).resolve()

if __name__ == "__main__":
    if sys.argv[1:] == ["ray"]:
        measure_workers("2 Ray actors", 2, backend="ray")
    else:
        main()
