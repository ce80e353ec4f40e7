"""Measure the share of an iteration that its snapshot takes.

    python benchmarks/benchmark_snapshots.py ppo Pendulum-v1

It trains with the presets in one process. The row and the snapshot are written after `ItrTime` is
taken, so their time is what `Time` gains beyond that. A run without snapshots gives the time of the
row alone.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import rlkit


def seconds(algo, env, n_itr, snapshot_mode, directory):
    """The medians of an iteration's own time and of the time between two iterations."""
    options = {"seed": 1, "n_parallel": 1, "console": "none", "snapshot_mode": snapshot_mode}
    rows = rlkit.load_progress(rlkit.train(algo, env, n_itr=n_itr, log_dir=directory, **options))
    own = rows["ItrTime"][1:]
    return np.median(own), np.median(np.diff(rows["Time"]) - own)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algo")
    parser.add_argument("env")
    parser.add_argument("--n-itr", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    training, shares = (arguments.algo, arguments.env, arguments.n_itr), []
    for _ in range(arguments.repeats):
        with tempfile.TemporaryDirectory() as scratch:
            own, both = seconds(*training, "last", Path(scratch, "last"))
            snapshot = both - seconds(*training, "none", Path(scratch, "none"))[1]
            size = Path(scratch, "last", "params.pt").stat().st_size
        shares.append(snapshot / (own + both))
        print(f"{1e3 * snapshot:.1f} of {1e3 * (own + both):.0f} ms, for {size // 1000} kB")
    print(f"The median share is {np.median(shares):.1%}")


if __name__ == "__main__":
    main()
