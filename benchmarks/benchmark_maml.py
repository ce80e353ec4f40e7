"""Seconds and peak memory of a MAML-TRPO iteration on 2D navigation, as the tasks grow in number.

With --batching: the update for small and large tasks, one task at a time and all in one vmap.
"""

import argparse
import contextlib
import io
import multiprocessing
import resource
import sys
import tempfile

from tabulate import tabulate


def measure(settings, group_numbers=None):
    """Runs in a process of its own, so that its peak memory is its own."""
    import rlkit
    from rlkit.algos.maml import groups

    if group_numbers is not None:
        groups.GROUP_NUMBERS = group_numbers
    with tempfile.TemporaryDirectory() as run_dir, contextlib.redirect_stdout(io.StringIO()):
        run = {"log_dir": run_dir, "seed": 0, "n_itr": 3, "n_parallel": 1}
        rlkit.train("maml-trpo", "rlkit/PointEnvRandGoal-v0", **run, **settings)
        progress = rlkit.load_progress(run_dir)
    sampling = sum(column for name, column in progress.items() if name.endswith("ExecTime"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )
    return min(sampling[1:]), min(progress["OptimizeTime"][1:]), round(peak)


def apart(*arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batching", action="store_true")
    if parser.parse_args().batching:
        headers = "steps for each task", "loop, s", "one vmap, s"
        rows = []
        for paths in (1, 4, 20):
            settings = {"meta_batch_size": 20, "paths_per_task": paths}
            rows.append((100 * paths, *(apart(settings, size)[1] for size in (0, 10**12))))
    else:
        headers = "tasks", "sampling, s", "update, s", "peak memory, MB"
        # The sizes take turns, and the best round counts, because a shared machine's speed drifts.
        rounds = [[(n, *apart({"meta_batch_size": n})) for n in (10, 20, 40)] for _ in range(3)]
        rows = [list(map(min, *repeats)) for repeats in zip(*rounds, strict=True)]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))
