"""Training without a launcher."""

import inspect
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rlkit.checks import check_bool, check_choice, check_optional_int
from rlkit.experiment.config import check_path, read_config, with_config
from rlkit.experiment.presets import train_variant
from rlkit.experiment.runs import run_experiment
from rlkit.experiment.settings import checked_variant
from rlkit.logger.tensorboard import writing_tensorboard
from rlkit.run.context import BACKENDS, Context, one_run_at_a_time
from rlkit.run.files import StrPath
from rlkit.run.learners import Learners, torchrun_learners
from rlkit.run.platforms import has_process_groups, usable_cores
from rlkit.samplers.backends.cluster import cpus_by_node
from rlkit.training.progress import Callback, check_callbacks

_MAX_WORKERS = 8


@one_run_at_a_time()
@with_config
def train(
    algo: str | None = None,
    env: str | None = None,
    *,
    seed: int | None = None,
    log_dir: StrPath | None = None,
    n_parallel: int | None = None,
    backend: str = "process",
    snapshot_mode: str = "last",
    snapshot_gap: int = 1,
    resume: bool = False,
    config: StrPath | None = None,
    wrapper: str | Sequence[str] | None = None,
    init_from: StrPath | None = None,
    console: str = "table",
    tensorboard: bool = False,
    trusted: bool = False,
    allow_changes: bool = False,
    compiler: str = "auto",
    n_learners: int | None = None,
    callbacks: Sequence[Callback] = (),
    track: str | None = None,
    **settings: Any,
) -> Path:
    """Train an algorithm, by name, on a gymnasium id with its presets. Returns the run directory.

    `settings` are arguments of the algorithm, and `env_args`, `policy` (mlp, gru, lstm or conv),
    `policy_args`, `baseline` (mlp, conv, shared, linear or zero) and `baseline_args`. With
    `vectorized=True` the env is made by `make_vec_env`, which takes the `env_args`.
    `read_as` is that of `make_env`. `action_mask` says whether to use `with_action_mask`, which by
    default is done if the env has a mask. `episodes_per_trial` puts `RL2Env` around a task env.
    `n_parallel` defaults to the cores, up to 8: this machine's, or with `backend="ray"` the
    cluster's. On Windows it defaults to 1.

    config: a TOML file, or a run's variant.json, with the arguments that this call leaves out.
    wrapper: `module:Name` or `module:Name={"argument": 1}`; or a list of those, innermost first.
    init_from: a run or a snapshot to start from, with its networks and the settings of its env.
    console: what the terminal shows: each row's "table", one "line" with a bar, or "none".
    tensorboard: also write each row for TensorBoard.
    trusted: import the modules that a variant.json names, or the env of `init_from`.
    resume: go on with the run in `log_dir`, if there is one, with its settings for those left out.
    allow_changes: resume even if the settings or the env differ, and record what has changed.
    compiler: what runs the replayed updates, as in `run_experiment`.
    n_learners: processes that train the policy together, as in `run_experiment`. Each has
        `n_parallel` workers, and by default its share of the cores.
    callbacks: functions of `(algo, itr, row)`, as for an algorithm's `train`.
    track: "wandb" or "mlflow", to send the run there, as in `run_experiment`.
    """
    callbacks = check_callbacks(callbacks)
    named = {"algo": algo, "env": env, "wrapper": wrapper, "init_from": init_from}
    given = {name: value for name, value in named.items() if value is not None} | settings
    log_dir = None if log_dir is None else check_path("log_dir", log_dir)
    n_learners = check_optional_int("n_learners", n_learners)
    learners = (n_learners != 1 and torchrun_learners()) or Learners(0, n_learners or 1)
    variant, recipe = checked_variant(
        given,
        read_config(config),
        Context(backend=check_choice("backend", backend, BACKENDS), learners=learners),
        earlier=log_dir if resume else None,
        options=inspect.signature(train).parameters,
        trusted=check_bool("trusted", trusted),
    )
    with writing_tensorboard(check_bool("tensorboard", tensorboard)):
        return run_experiment(
            partial(train_variant, env=recipe, callbacks=callbacks),
            variant,
            exp_prefix=re.sub(r"[^\w.-]", "-", f"{variant['algo']}_{variant['env']}"),
            log_dir=log_dir,
            seed=seed,
            n_parallel=_default_workers(backend, learners) if n_parallel is None else n_parallel,
            backend=backend,
            snapshot_mode=snapshot_mode,
            snapshot_gap=snapshot_gap,
            resume=resume,
            console=console,
            allow_changes=allow_changes,
            compiler=compiler,
            n_learners=n_learners,
            track=track,
        )


def _default_workers(backend: str, learners: Learners) -> int:
    if backend == "ray":
        return max(1, min(sum(cpus_by_node()) // learners.count, _MAX_WORKERS))
    cores = max(1, usable_cores() // learners.local_count)
    return min(cores, _MAX_WORKERS) if has_process_groups() else 1
