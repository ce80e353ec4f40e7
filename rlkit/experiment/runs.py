"""Starting and resuming a run."""

import inspect
import secrets
import shlex
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from rlkit import logger
from rlkit.checks import InputError, check_bool, check_choice, check_int, check_optional_int
from rlkit.experiment.config import Config
from rlkit.experiment.launcher import (
    Experiment,
    call_experiment,
    is_train,
    needs_launcher,
    open_launcher,
    pack_launcher,
)
from rlkit.experiment.learners import (
    RestartNote,
    dismiss,
    follow,
    joining_torchrun,
    lead,
    receive_run,
    starting_learners,
)
from rlkit.experiment.presets import train_variant
from rlkit.experiment.settings import checked_variant, stored_settings
from rlkit.experiment.tracking.process import Tracking, check_tracker
from rlkit.logger.console import using_console
from rlkit.logger.progress import refresh_progress
from rlkit.logger.rollback import later_snapshots
from rlkit.logger.run_output import logging_to
from rlkit.logger.state import CONSOLES, SNAPSHOT_MODES, State, states
from rlkit.logger.text import warn
from rlkit.run.arguments import (
    LENGTHS,
    OFFLINE_LENGTH,
    SCHEDULE_LENGTH,
    Changes,
    changes_between,
    describe_changes,
    fixed_part,
    holds_run_options,
    summarize,
)
from rlkit.run.compilers import check_compiler
from rlkit.run.context import BACKENDS, Context, activate, current, one_run_at_a_time
from rlkit.run.directory import (
    LAUNCHER,
    METADATA,
    PROGRESS,
    VARIANT,
    RunDirectory,
    read_metadata,
    resume_command,
)
from rlkit.run.files import StrPath, read_json, replace_file, write_json
from rlkit.run.learner_watch import Watch
from rlkit.run.learners import Learners, torchrun_learners
from rlkit.run.nested import Settings
from rlkit.run.platforms import ACCELERATE_THREADS, has_unlimited_accelerate
from rlkit.run.seeds import draw_seed
from rlkit.run.signals import raising_on_sigterm
from rlkit.run.terminal import outliving_the_terminal
from rlkit.training.claim import Compared
from rlkit.training.loop import check_device
from rlkit.training.signature import unnamed


@dataclass
class CompareOnly:
    """An experiment function whose `fn` is compared with a finished run, and not run."""

    fn: Experiment

    def __call__(self, variant: Settings) -> object:
        return self.fn(variant)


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
    allow_changes: bool = False,
    compiler: str = "auto",
    n_learners: int | None = None,
    track: str | None = None,
) -> Path:
    """Call `fn(variant)` here, logging to `log_dir` or `data/<exp_prefix>/<exp_name>`; return that.

    `seed`, `n_parallel` and `backend` are the defaults for whatever `fn` builds. Without a seed it
    takes the variant's, or draws one. A directory that holds a run is refused, unless `resume`:
    then the same call starts the run, continues it, or finds nothing left to do. A resume whose
    variant, env, schedules or other arguments differ is refused; with `allow_changes` it goes on,
    and the run records what changed and at which iteration.

    `console` is what the terminal shows: each row's "table", one "line" with a bar, or "none".

    `compiler` runs the replayed updates: "numba", "numpy", or "none" for plain autograd. "auto" is
    Numba for a long run, if the extra `fast` is installed. A resume keeps what it chose.

    `n_learners` processes each call `fn`, and train one policy on their shares of the envs. By
    default they are those that torchrun has started, or as many as a resumed run had, or one.

    `track` is "wandb" or "mlflow", which then gets the variant, the rows, the videos and the final
    policy. Only a call that names a tracker sends anything, so a resume names it again.
    """
    if not callable(fn):
        raise InputError(f"fn must be a function of the variant, not {fn!r}")
    if not isinstance(variant, Mapping | None):
        raise InputError(f"variant must be a dict, not {variant!r}")
    variant = dict(variant or {})
    seed = check_optional_int("seed", variant.get("seed") if seed is None else seed, at_least=0)
    if variant.get("seed") not in (None, seed):
        raise InputError(f"seed is {seed}, but the variant's seed is {variant['seed']}")
    settings = check_settings(
        n_parallel, backend, snapshot_mode, snapshot_gap, console, compiler, n_learners, track
    )
    settings["length"] = {}
    if check_bool("resume", resume) and log_dir is None and exp_name is None:
        raise InputError("resume=True needs a log_dir or an exp_name, to find the run again")
    if log_dir is None:
        if exp_name is None:
            exp_name = f"{exp_prefix}_{datetime.now():%Y_%m_%d_%H_%M_%S}_{secrets.token_hex(4)}"
        folders = check_folder("exp_prefix", exp_prefix), check_folder("exp_name", exp_name)
        log_dir = Path("data", *folders)
    path = Path(log_dir).expanduser().resolve()
    run = RunDirectory(path, resume, allow_changes=check_bool("allow_changes", allow_changes))
    if isinstance(fn, CompareOnly):
        run.metadata, run.resumed = read_metadata(path), True
        _compare(fn.fn, variant, run, settings)
        return path
    return _run(fn, variant, run, exp_name or path.name, seed, settings)


@one_run_at_a_time()
def resume_experiment(
    run_dir: StrPath,
    *,
    n_itr: int | None = None,
    n_timesteps: int | None = None,
    offline_updates: int | None = None,
    n_parallel: int | None = None,
    backend: str | None = None,
    device: str | None = None,
    console: str | None = None,
    compiler: str | None = None,
    n_learners: int | None = None,
    trusted: bool = False,
    allow_changes: bool = False,
    track: str | None = None,
) -> Path:
    """Go on with a run, from what its directory holds.

    `n_itr` or `n_timesteps` is the new total length, and `device` where the run learns from now
    on. Both hold for later calls of this too.

    offline_updates: a new total of updates on the dataset, for a run that has taken no env step.
    n_learners: the number of learners from now on. With another than before, it is not exact.
    trusted: run the code that is stored with the run. A run of `train` needs this only if it has
        code of your own, such as a wrapper or an env; a launcher's run always does.
    allow_changes: go on even if the env or a setting now differs, and record what has changed.
    track: "wandb" or "mlflow", which gets all that it lacks of the run, even of a finished one.
    """
    path = Path(run_dir).expanduser().resolve()
    metadata = read_metadata(path)
    settings = metadata["settings"]
    if offline_updates is not None:
        if metadata.get("arguments", {}).get("dataset") is None:
            raise InputError(f"{path} has not learned from a dataset, so it has no offline_updates")
        settings["length"] |= {
            "n_itr": None,
            OFFLINE_LENGTH: check_int(OFFLINE_LENGTH, offline_updates),
        }
    if n_itr is not None or n_timesteps is not None:
        if "algorithm" not in metadata and (path / PROGRESS).exists():
            raise InputError(
                f"{path} has a loop of its own, so only its launcher can set its length"
            )
        settings["length"] |= {
            "n_itr": check_optional_int("n_itr", n_itr),
            "n_timesteps": check_optional_int("n_timesteps", n_timesteps),
        }
    given: Settings = {"n_parallel": n_parallel, "backend": backend, "console": console}
    given["compiler"] = None if compiler == "auto" else compiler
    settings |= {name: value for name, value in given.items() if value is not None}
    settings["n_learners"] = n_learners
    settings["track"] = track  # what a directory holds must never send anything
    names = inspect.signature(check_settings).parameters
    settings |= check_settings(*(settings[name] for name in names))
    if device is not None:
        check_device(device)
        settings["device"] = str(device)
    run = RunDirectory(
        path, True, check_bool("trusted", trusted), check_bool("allow_changes", allow_changes)
    )
    flags: Settings = {"n-itr": n_itr, "n-timesteps": n_timesteps, "n-parallel": n_parallel}
    flags |= {"backend": backend, "device": device, "n-learners": n_learners}
    flags["offline-updates"] = offline_updates
    with _stored_experiment(run, metadata, flags) as (fn, variant):
        if "device" in variant and "device" in settings:
            variant = variant | {"device": settings["device"]}
        return _run(fn, variant, run, path.name, None, settings)


def _stored_experiment(
    run: RunDirectory, metadata: Settings, flags: Settings
) -> AbstractContextManager[tuple[Experiment, Settings]]:
    """Open the run's function and variant. A refusal gives a command with these `flags`."""
    needs_trust, device = metadata["needs_trust"], metadata["settings"].get("device")
    if run.trusted and (needs_trust or (run.path / LAUNCHER).exists()):
        return open_launcher(run.path, device)
    if not needs_trust:
        variant = stored_settings(run.path)
        if run.trusted or not needs_launcher(train_variant, variant):
            try:
                context = Context(device=device)
                variant, env = checked_variant(variant, Config(), context, run.path, ())
                return nullcontext((partial(train_variant, env=env), variant))
            except InputError as error:
                if (run.path / LAUNCHER).exists():  # the variant may only name a function
                    command = resume_command(run.path, metadata, trusted=True)
                    raise InputError(
                        f"{error}. If the run has code of yours, type `{command}`"
                    ) from error
                raise
    command = resume_command(run.path, metadata, trusted=True)
    command += "".join(f" --{k} {shlex.quote(str(v))}" for k, v in flags.items() if v is not None)
    command += " --allow-changes" * run.allow_changes
    raise InputError(
        f"resuming {run.path} runs code that is stored there or that it names. If you trust the "
        f"run, pass trusted=True or type `{command}`"
    )


def check_settings(
    n_parallel: int,
    backend: str,
    snapshot_mode: str,
    snapshot_gap: int,
    console: str,
    compiler: str,
    n_learners: int | None,
    track: str | None = None,
) -> Settings:
    return {
        "n_parallel": check_int("n_parallel", n_parallel),
        "backend": check_choice("backend", backend, BACKENDS),
        "snapshot_mode": check_choice("snapshot_mode", snapshot_mode, SNAPSHOT_MODES),
        "snapshot_gap": check_int("snapshot_gap", snapshot_gap),
        "console": check_choice("console", console, CONSOLES),
        "compiler": check_compiler(compiler),
        "n_learners": check_optional_int("n_learners", n_learners),
        "track": check_tracker(track),
    }


def check_folder(name: str, value: object) -> str:
    if not isinstance(value, str) or value in ("", ".", "..") or set(value) & set("/\\\0"):
        raise InputError(f"{name} must be one folder's name, not {value!r}; for a path use log_dir")
    return value


def _run(
    fn: Experiment,
    variant: Settings,
    run: RunDirectory,
    name: str,
    seed: int | None,
    settings: Settings,
) -> Path:
    """Take this process's part in the run, and return its directory."""
    if current().directory is not None:
        raise InputError("run_experiment cannot be called inside another run")
    with (
        raising_on_sigterm(),
        outliving_the_terminal(),
        using_console(settings["console"]),
        Tracking(settings["track"]) as tracking,
    ):
        if (n_asked := settings["n_learners"]) == 1 or not (learners := torchrun_learners()):
            tracking.follow(run)
            _hold(fn, variant, run, name, seed, settings)
            return run.path
        if n_asked not in (None, learners.count):
            raise InputError(f"n_learners is {n_asked}, but torchrun has started {learners.count}")
        with joining_torchrun(learners) as watch:
            if path := (note := RestartNote()).read(learners):
                run = RunDirectory(path, True, run.trusted, run.allow_changes)
            if learners.rank == 0:
                run.on_start.append(lambda: note.write(run.path))
                tracking.follow(run)
                _hold(fn, variant, run, name, seed, settings, watch)
                return run.path
            if isinstance(context := receive_run(learners), Path):
                return context
            assert context.directory is not None
            note.write(context.directory.path)
            follow(context, fn, variant)
            return context.directory.path


def _hold(
    fn: Experiment,
    variant: Settings,
    run: RunDirectory,
    name: str,
    seed: int | None,
    settings: Settings,
    watch: Watch | None = None,
) -> None:
    """Be the run's only learner, or its learner 0. Under torchrun, a `watch` has the others."""
    with run:
        earlier = run.metadata if run.resumed else {}
        n_before = earlier["settings"]["n_learners"] if earlier else 1
        learners = watch.learners if watch else Learners(0, settings["n_learners"] or n_before)
        settings["n_learners"] = learners.count
        name = earlier.get("exp_name", name)
        seed = earlier.get("seed", draw_seed()) if seed is None else seed
        if seed != earlier.get("seed", seed):
            raise InputError(
                f"cannot resume {run.path}: seed was {earlier['seed']} and is now {seed}. A run "
                "keeps its seed, so start this one in another directory"
            )
        if earlier and settings["compiler"] == "auto":
            settings["compiler"] = earlier["settings"]["compiler"]
        run.variant = summarize(variant) | {"seed": seed, "exp_name": name}
        run.has_presets = is_train(fn)
        if run.resumed and (run.path / VARIANT).exists():
            stored = read_json(run.path / VARIANT)
            if run.has_presets and SCHEDULE_LENGTH in stored:
                run.variant.setdefault(SCHEDULE_LENGTH, stored[SCHEDULE_LENGTH])
            run.note_changes(changes_of_variant(stored, run.variant | variant, seed))
        if earlier.get("status") == "finished" and _cannot_go_on(run, settings):
            if "algorithm" in earlier and not run.allow_changes:
                _compare(fn, variant, run, settings)
            advice = "give its variant a larger n_itr or n_timesteps"
            if run.snapshot is None:
                advice = "start a new run, since this one kept no snapshot"
            refresh_progress(run.path)
            logger.log(f"{run.path} has already finished. To go on, {advice}")
            dismiss(learners, run.path)
            return
        if learners.count > 1 and run.snapshot and "state" not in run.snapshot["resume"]:
            raise InputError(
                f"{run.path} has a loop of its own, whose snapshot holds only one learner's "
                "state; resume it with n_learners=1"
            )
        check_compiler(settings["compiler"])
        needs_trust = needs_launcher(fn, variant)
        launcher = _packed(fn, variant) if needs_trust else None

        def write_files() -> None:
            write_json(run.path / VARIANT, run.variant)
            if launcher is not None:
                replace_file(run.path / LAUNCHER, launcher)
            elif run.trusted and not needs_trust:
                (run.path / LAUNCHER).unlink(missing_ok=True)
            if run.changes:
                logger.log(f"From iteration {run.first_itr} on: {describe_changes(run.changes)}")

        run.metadata = earlier | {"exp_name": name, "seed": seed, "settings": settings}
        run.metadata["needs_trust"] = needs_trust
        run.on_start.append(write_files)
        with (
            activate(context := _context(run, settings, learners), seed),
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
            before = earlier.get("settings", settings)["compiler"]
            if before not in ("auto", settings["compiler"]):
                logger.log(f"Its compiler was {before}, so it differs from an uninterrupted run")
            if learners.count == 1:
                call_experiment(fn, variant)
            else:
                others = starting_learners(learners, fn, variant, run.path)
                with nullcontext(watch) if watch else others as watch:
                    lead(watch, context, fn, variant)
                if not run.trained:
                    warn("only an algorithm's train() shares its work among the n_learners")
            run.start()


def _context(run: RunDirectory, settings: Settings, learners: Learners) -> Context:
    workers = settings["n_parallel"], settings["backend"]
    context = Context(run.metadata["seed"], *workers, run, settings["length"], learners=learners)
    context.device, context.compiler = settings.get("device"), settings["compiler"]
    context.scorer = current().scorer
    return context


def _compare(fn: Experiment, variant: Settings, run: RunDirectory, settings: Settings) -> None:
    """Call `fn` as far as its `train()`, which refuses to stand for a run that was built otherwise.

    rlkit logs nothing meanwhile. The snapshot directory is a scratch one with the run's
    settings, so that a launcher which writes there before `train()` destroys nothing.
    """
    run.only_compares = True
    with tempfile.TemporaryDirectory() as scratch:
        for name in (VARIANT, METADATA):
            shutil.copy(run.path / name, scratch)
        states.append(State(console="none", snapshot_dir=Path(scratch), snapshot_mode="none"))
        try:
            # The default sizes depend on the number of learners that the run had.
            learners = Learners(0, run.metadata["settings"]["n_learners"], local_count=1)
            context = _context(run, settings, learners)
            with activate(context, run.metadata["seed"]), learners.alone(), suppress(Compared):
                call_experiment(fn, variant)
        finally:
            states.pop()


def changes_of_variant(stored: Settings, variant: Settings, seed: int) -> Changes:
    """How a variant differs from a run's variant.json, in what a resume may not change."""
    asked = summarize(variant, unnamed) | {"seed": seed, "exp_name": stored.get("exp_name")}
    return changes_between(fixed_part(stored), fixed_part(asked))


def lengths(record: Settings) -> Settings:
    """The part of a variant that may give a finished run more to do."""
    found = {}
    for key, value in record.items():
        is_length = key in (*LENGTHS, OFFLINE_LENGTH)
        if is_length or (holds_run_options(key, value) and (value := lengths(value))):
            found[key] = value
    return found


def _cannot_go_on(run: RunDirectory, settings: Settings) -> bool:
    """Whether a finished run has no snapshot from which its function could go further."""
    longer = settings["length"] or lengths(run.variant) != lengths(read_json(run.path / VARIANT))
    if run.snapshot is None and longer:
        raise InputError(f"{run.path} is finished, and has no snapshot to go on from")
    return run.snapshot is None or not (
        longer or "algorithm" in run.metadata or later_snapshots(run)
    )


def _packed(fn: Experiment, variant: Settings) -> bytes | None:
    try:
        return pack_launcher(fn, variant)
    except Exception as error:
        warnings.warn(
            f"the experiment function cannot be pickled ({error}), so `rlkit resume` will not "
            "work for this run; running the launcher again with resume=True will",
            stacklevel=6,
        )
        return None
