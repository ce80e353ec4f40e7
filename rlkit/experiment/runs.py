"""Starting and resuming a run."""

import inspect
import secrets
import traceback
import warnings
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from rlkit import logger
from rlkit.checks import InputError, check_bool, check_choice, check_int, check_optional_int
from rlkit.experiment.launcher import Experiment, open_launcher, pack_launcher
from rlkit.logger.console import using_console
from rlkit.logger.run_output import logging_to
from rlkit.logger.state import CONSOLES, SNAPSHOT_MODES
from rlkit.logger.text import warn
from rlkit.run.arguments import refuse_changes, summarize
from rlkit.run.context import BACKENDS, Context, activate, current, one_run_at_a_time
from rlkit.run.directory import LAUNCHER, PROGRESS, VARIANT, RunDirectory, read_metadata
from rlkit.run.files import StrPath, read_json, replace_file, write_json
from rlkit.run.platforms import ACCELERATE_THREADS, has_unlimited_accelerate
from rlkit.run.seeds import draw_seed
from rlkit.run.signals import raising_on_sigterm
from rlkit.run.terminal import outliving_the_terminal
from rlkit.tracing.marks import author_at, describe
from rlkit.training.loop import check_device


@one_run_at_a_time()
def run_experiment(
    fn: Experiment,
    variant: Mapping[str, Any] | None = None,
    exp_prefix: str = "experiment",
    exp_name: str | None = None,
    log_dir: StrPath | None = None,
    seed: int | None = None,
    n_parallel: int = 1,
    backend: str = "process",
    snapshot_mode: str = "last",
    snapshot_gap: int = 1,
    resume: bool = False,
    *,
    console: str = "table",
) -> Path:
    """Call `fn(variant)` here, logging to `log_dir` or `data/<exp_prefix>/<exp_name>`; return that.

    `seed`, `n_parallel` and `backend` are the defaults for whatever `fn` builds. Without a seed it
    takes the variant's, or draws one. A directory that holds a run is refused, unless `resume`:
    then the same call starts the run, continues it, or finds nothing left to do.

    `console` is what the terminal shows: each row's "table", one "line" with a bar, or "none".
    """
    if not callable(fn):
        raise InputError(f"fn must be a function of the variant, not {fn!r}")
    if not isinstance(variant, Mapping | None):
        raise InputError(f"variant must be a dict, not {variant!r}")
    variant = dict(variant or {})
    seed = check_optional_int("seed", variant.get("seed") if seed is None else seed, at_least=0)
    if variant.get("seed") not in (None, seed):
        raise InputError(f"seed is {seed}, but the variant's seed is {variant['seed']}")
    settings = check_settings(n_parallel, backend, snapshot_mode, snapshot_gap, console)
    settings["length"] = {}
    if check_bool("resume", resume) and log_dir is None and exp_name is None:
        raise InputError("resume=True needs a log_dir or an exp_name, to find the run again")
    if log_dir is None:
        if exp_name is None:
            exp_name = f"{exp_prefix}_{datetime.now():%Y_%m_%d_%H_%M_%S}_{secrets.token_hex(2)}"
        folders = check_folder("exp_prefix", exp_prefix), check_folder("exp_name", exp_name)
        log_dir = Path("data", *folders)
    path = Path(log_dir).expanduser().resolve()
    _run(fn, variant, RunDirectory(path, resume), exp_name or path.name, seed, settings)
    return path


@one_run_at_a_time()
def resume_experiment(
    run_dir: StrPath,
    *,
    n_itr: int | None = None,
    n_timesteps: int | None = None,
    n_parallel: int | None = None,
    backend: str | None = None,
    device: str | None = None,
    console: str | None = None,
    trusted: bool = False,
) -> Path:
    """Go on with a run, by the function stored in its directory. That runs stored code.

    `n_itr` or `n_timesteps` is the new total length, and `device` where the run learns from now
    on. Both hold for later calls of this too.
    """
    path = Path(run_dir).expanduser().resolve()
    metadata = read_metadata(path)
    settings = metadata["settings"]
    if n_itr is not None or n_timesteps is not None:
        if "algorithm" not in metadata and (path / PROGRESS).exists():
            raise InputError(
                f"{path} has a loop of its own, so only its launcher can set its length"
            )
        settings["length"] = {
            "n_itr": check_optional_int("n_itr", n_itr),
            "n_timesteps": check_optional_int("n_timesteps", n_timesteps),
        }
    settings["n_parallel"] = check_optional_int("n_parallel", n_parallel) or settings["n_parallel"]
    if backend is not None:
        settings["backend"] = check_choice("backend", backend, BACKENDS)
    settings["console"] = settings.get("console", "table") if console is None else console
    check_settings(*(settings[name] for name in inspect.signature(check_settings).parameters))
    if device is not None:
        check_device(device)
        settings["device"] = str(device)
    with open_launcher(path, settings.get("device")) as (fn, variant):
        if "device" in variant and "device" in settings:
            variant = variant | {"device": settings["device"]}
        _run(fn, variant, RunDirectory(path, resume=True), path.name, None, settings)
    return path


def check_settings(
    n_parallel: Any, backend: Any, snapshot_mode: Any, snapshot_gap: Any, console: Any
) -> dict[str, Any]:
    return {
        "n_parallel": check_int("n_parallel", n_parallel),
        "backend": check_choice("backend", backend, BACKENDS),
        "snapshot_mode": check_choice("snapshot_mode", snapshot_mode, SNAPSHOT_MODES),
        "snapshot_gap": check_int("snapshot_gap", snapshot_gap),
        "console": check_choice("console", console, CONSOLES),
    }


def check_folder(name: str, value: Any) -> str:
    if not isinstance(value, str) or value in ("", ".", "..") or set(value) & set("/\\\0"):
        raise InputError(f"{name} must be one folder's name, not {value!r}; for a path use log_dir")
    return value


def _run(
    fn: Experiment,
    variant: dict[str, Any],
    run: RunDirectory,
    name: str,
    seed: int | None,
    settings: dict[str, Any],
) -> None:
    if current().directory is not None:
        raise InputError("run_experiment cannot be called inside another run")
    with raising_on_sigterm(), outliving_the_terminal(), using_console(settings["console"]), run:
        earlier = run.metadata if run.resumed else {}
        name = earlier.get("exp_name", name)
        seed = earlier.get("seed", draw_seed()) if seed is None else seed
        record = summarize(variant) | {"seed": seed, "exp_name": name}
        if run.resumed:
            if (run.path / VARIANT).exists():
                refuse_changes(read_json(run.path / VARIANT), record, run.path)
            if earlier.get("status") == "finished" and _cannot_go_on(run, record, settings):
                advice = "give its variant a larger n_itr or n_timesteps"
                if run.snapshot is None:
                    advice = "start a new run, since this one kept no snapshot"
                logger.log(f"{run.path} has already finished. To go on, {advice}")
                return
        launcher = _packed(fn, variant)

        def write_files() -> None:
            write_json(run.path / VARIANT, record)
            if launcher is not None:
                replace_file(run.path / LAUNCHER, launcher)

        run.metadata = earlier | {"exp_name": name, "seed": seed, "settings": settings}
        run.on_start.append(write_files)
        context = Context(
            seed, settings["n_parallel"], settings["backend"], run, settings["length"]
        )
        context.device = settings.get("device")
        with (
            activate(context, seed),
            logging_to(run, name, settings["snapshot_mode"], settings["snapshot_gap"]),
        ):
            if not run.resumed:
                run.start()
            logger.log(f"{'Resuming' if run.resumed else 'Starting'} {run.path} with seed {seed}")
            if has_unlimited_accelerate():
                warn(
                    "NumPy was loaded with no limit on its threads, so this run may be slower and "
                    f"may depend on n_parallel; set {ACCELERATE_THREADS}=1 in the shell"
                )
            if changes := run.note_versions():
                logger.log(f"It goes on with {changes}, and may differ from an uninterrupted run")
            _call(fn, variant)
            run.start()


def _call(fn: Experiment, variant: dict[str, Any]) -> None:
    """A launcher may end itself with `sys.exit()`. In code that rlkit has called, such as an env's,
    that is no success, because the work is not done."""
    try:
        fn(variant)
    except SystemExit as ending:
        _, *frames = (frame for frame, _ in traceback.walk_tb(ending.__traceback__))
        if ending.code or not any(author_at(frame) == "rlkit" for frame in frames):
            raise
        raise InputError(
            f"{describe(frames[-1].f_code)} called sys.exit() before the run had finished; to stop "
            "a run early, return True from a callback"
        ) from ending


def lengths(record: dict[str, Any]) -> dict[str, Any]:
    """The part of a variant that may give a finished run more to do."""
    found = {}
    for key, value in record.items():
        if key in ("n_itr", "n_timesteps") or (
            isinstance(value, dict) and (value := lengths(value))
        ):
            found[key] = value
    return found


def _cannot_go_on(run: RunDirectory, record: dict[str, Any], settings: dict[str, Any]) -> bool:
    """Whether a finished run has no snapshot from which its function could go further."""
    longer = settings["length"] or lengths(record) != lengths(read_json(run.path / VARIANT))
    if run.snapshot is None and longer:
        raise InputError(f"{run.path} is finished, and has no snapshot to go on from")
    return run.snapshot is None or not (longer or "algorithm" in run.metadata)


def _packed(fn: Experiment, variant: dict[str, Any]) -> bytes | None:
    try:
        return pack_launcher(fn, variant)
    except Exception as error:
        warnings.warn(
            f"the experiment function cannot be pickled ({error}), so `rlkit resume` will not "
            "work for this run; running the launcher again with resume=True will",
            stacklevel=5,
        )
        return None
