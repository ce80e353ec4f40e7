"""Training without a launcher."""

import os
import re
from pathlib import Path
from typing import Any

from rlkit._checks import InputError
from rlkit.experiment.presets import build_algorithm, make_variant, train_variant
from rlkit.experiment.runs import run_experiment
from rlkit.run.files import StrPath
from rlkit.run.seeds import isolated_globals

_MOST_WORKERS = 8


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def train(
    algo: str,
    env: str,
    *,
    seed: int | None = None,
    log_dir: StrPath | None = None,
    n_parallel: int | None = None,
    snapshot_mode: str = "last",
    snapshot_gap: int = 1,
    resume: bool = False,
    **settings: Any,
) -> Path:
    """Train an algorithm, by name, on a gymnasium id with its presets. Returns the run directory.

    `settings` are arguments of the algorithm, and `env_args`, `policy` (mlp, gru, lstm or conv),
    `policy_args`, `baseline` (mlp, conv, shared, linear or zero) and `baseline_args`.
    `n_parallel` defaults to the cores, up to 8.
    """
    variant = make_variant(algo, env, settings)
    try:
        with isolated_globals():
            build_algorithm(variant)  # a bad setting should leave no directory behind
    except TypeError as error:
        if "keyword argument" not in str(error):
            raise
        raise ArgumentError(str(error).replace(".__init__()", "")) from None
    return run_experiment(
        train_variant,
        variant,
        exp_prefix=re.sub(r"[^\w.-]", "-", f"{algo}_{env}"),
        log_dir=log_dir,
        seed=seed,
        n_parallel=min(usable_cores(), _MOST_WORKERS) if n_parallel is None else n_parallel,
        snapshot_mode=snapshot_mode,
        snapshot_gap=snapshot_gap,
        resume=resume,
    )


class ArgumentError(InputError, TypeError):
    """A misspelt argument: a TypeError as anywhere else, and a user's mistake."""
