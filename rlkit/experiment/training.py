"""Training without a launcher."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rlkit.checks import InputError, check_choice
from rlkit.envs.reading import RULES
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spec import reading_rules_of
from rlkit.experiment.presets import build_algorithm, train_variant, variant_and_env
from rlkit.experiment.runs import run_experiment
from rlkit.run.context import BACKENDS, Context, activate
from rlkit.run.directory import read_metadata
from rlkit.run.files import StrPath
from rlkit.run.platforms import has_process_groups, usable_cores
from rlkit.run.seeds import isolated_globals
from rlkit.samplers.backends.cluster import cpus_by_node

_MAX_WORKERS = 8


def train(
    algo: str,
    env: str,
    *,
    seed: int | None = None,
    log_dir: StrPath | None = None,
    n_parallel: int | None = None,
    backend: str = "process",
    snapshot_mode: str = "last",
    snapshot_gap: int = 1,
    resume: bool = False,
    **settings: Any,
) -> Path:
    """Train an algorithm, by name, on a gymnasium id with its presets. Returns the run directory.

    `settings` are arguments of the algorithm, and `env_args`, `policy` (mlp, gru, lstm or conv),
    `policy_args`, `baseline` (mlp, conv, shared, linear or zero) and `baseline_args`. With
    `vectorized=True` the env is made by `make_vec_env`, which takes the `env_args`.
    `read_as` is that of `make_env`. `action_mask` says whether to use `with_action_mask`, which by
    default is done if the env has a mask. `episodes_per_trial` puts `RL2Env` around a task env.
    `n_parallel` defaults to the cores, up to 8: this machine's, or with `backend="ray"` the
    cluster's.
    """
    variant, recipe = checked_variant(
        algo, env, settings, backend, reading_rules_in(log_dir if resume else None)
    )
    return run_experiment(
        partial(train_variant, env=recipe),
        variant,
        exp_prefix=re.sub(r"[^\w.-]", "-", f"{algo}_{env}"),
        log_dir=log_dir,
        seed=seed,
        n_parallel=_default_workers(backend) if n_parallel is None else n_parallel,
        backend=backend,
        snapshot_mode=snapshot_mode,
        snapshot_gap=snapshot_gap,
        resume=resume,
    )


def _default_workers(backend: str) -> int:
    if backend == "ray":
        return max(1, min(sum(cpus_by_node()), _MAX_WORKERS))
    return min(usable_cores(), _MAX_WORKERS) if has_process_groups() else 1


def reading_rules_in(run_dir: StrPath | None) -> int:
    """A run that is there already goes on reading its env as it did when it began."""
    path = None if run_dir is None else Path(run_dir).expanduser()
    with suppress(OSError, InputError):  # the run itself will say what is wrong
        return reading_rules_of(read_metadata(path) if path else {})
    return RULES


def checked_variant(
    algo: str, env: str, settings: dict[str, Any], backend: str = "process", rules: int = RULES
) -> tuple[dict[str, Any], EnvRecipe]:
    """`variant_and_env`, tried out: a bad setting should leave no directory."""
    variant, recipe = variant_and_env(algo, env, settings, rules)
    context = Context(backend=check_choice("backend", backend, BACKENDS))
    try:
        with isolated_globals(), activate(context, seed=0):
            build_algorithm(variant, recipe)
    except TypeError as error:
        if "keyword argument" not in str(error):
            raise
        raise ArgumentError(str(error).replace(".__init__()", "")) from None
    return variant, recipe


class ArgumentError(InputError, TypeError):
    """A misspelt argument: a TypeError as anywhere else, and a user's mistake."""
