"""Where a search keeps its runs, by which results and trackers tell them apart."""

import os
import re
from pathlib import Path

RECORD, BEST = "search.json", "best.json"
TRIALS, FINAL, WINNER = "trials", "final", "winner"  # its stages, each with a folder


def run_in_search(root: Path, stage: str, trial: int, seed: int) -> Path:
    return root / stage / f"trial={trial},seed={seed}"


def place_in_search(run_dir: Path) -> dict[str, str]:
    """Give the stage and the trial of a search's run, and nothing for any other."""
    path = Path(os.path.abspath(run_dir))
    match = re.fullmatch(r"trial=(\d+),seed=\d+", path.name)
    if not match or not (path.parent.parent / RECORD).is_file():
        return {}
    return {"stage": path.parent.name, "trial": match[1]}
