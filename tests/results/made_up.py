"""Run directories with chosen numbers."""

import json
from pathlib import Path

import numpy as np


def write_run(path, returns, variant=None, status="finished", **columns):
    rows = np.arange(len(returns))
    columns = {"Iteration": rows, "TotalEnvSteps": 100 * (rows + 1)} | columns
    columns["AverageReturn"] = returns
    lines = [columns, *zip(*columns.values(), strict=True)]
    path = Path(path)
    path.mkdir(parents=True)
    (path / "progress.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    if variant is not None:
        (path / "variant.json").write_text(json.dumps(variant | {"exp_name": str(path)}))
        (path / "metadata.json").write_text(json.dumps({"status": status}))
    return path


def write_seeds(path, curves, **variant):
    for seed, returns in enumerate(curves):
        write_run(Path(path, f"s{seed}"), returns, variant | {"seed": seed})
