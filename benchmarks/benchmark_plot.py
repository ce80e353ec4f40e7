"""Time `rlkit plot` or `report` on made-up runs as wide as real ones, up to the written file."""

import argparse
import io
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--runs", type=int, default=200)
parser.add_argument("--rows", type=int, default=10_000)
parser.add_argument("--columns", type=int, default=30)
parser.add_argument("--report", action="store_true")
args = parser.parse_args()

rng = np.random.default_rng(0)
others = [f"Column{index}" for index in range(args.columns - 3)]
header = ",".join(["Iteration", "TotalEnvSteps", "AverageReturn", *others])
# Formatting numbers is slower than reading them, so the runs share their other columns.
text = io.StringIO()
np.savetxt(text, rng.normal(size=(args.rows, len(others))), "%.17g", ",")
tails = text.getvalue().splitlines()

with tempfile.TemporaryDirectory() as scratch:
    for index in range(args.runs):
        run = Path(scratch, f"run{index}")
        run.mkdir()
        variant = {"env": f"Env{index % 4}", "step_size": index // 4 % 5, "seed": index // 20}
        (run / "variant.json").write_text(json.dumps(variant))
        steps = rng.integers(2000, 2100, args.rows).cumsum().tolist()
        returns = rng.normal(0.1, 1, args.rows).cumsum().tolist()
        rows = zip(range(args.rows), steps, returns, tails, strict=True)
        lines = [header, *(f"{i},{x},{y},{tail}" for i, x, y, tail in rows), ""]
        (run / "progress.csv").write_text("\n".join(lines))
    size = sum(file.stat().st_size for file in Path(scratch).glob("*/progress.csv"))
    start = time.perf_counter()
    name, output = ("report", "report.html") if args.report else ("plot", "plot.png")
    command = [sys.executable, "-m", "rlkit", name, scratch, "-o", f"{scratch}/{output}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start

usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(
    f"{args.runs} runs of {args.rows} rows and {args.columns} columns ({size / 1e6:.0f} MB): "
    f"{seconds:.1f} s, of CPU {usage.ru_utime + usage.ru_stime:.1f} s"
)
