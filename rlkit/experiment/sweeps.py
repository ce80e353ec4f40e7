"""A grid of variants and seeds, several runs at once."""

import inspect
import json
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from tabulate import tabulate

from rlkit import logger
from rlkit.checks import InputError, check_bool, check_choice, check_int, check_optional_int
from rlkit.envs.wrappers.by_name import check_wrappers
from rlkit.experiment.config import Config, check_path, read_config, with_config
from rlkit.experiment.launcher import check_sendable, needs_launcher, pack_launcher
from rlkit.experiment.presets import train_variant
from rlkit.experiment.runs import (
    CompareOnly,
    changes_of_variant,
    check_folder,
    check_settings,
    lengths,
)
from rlkit.experiment.settings import checked_variant, settings_of_run
from rlkit.experiment.sweep_entries import Entry, Variants, list_entries, list_variants
from rlkit.experiment.sweep_grid import with_config_axes
from rlkit.experiment.sweep_processes import (
    OUTPUT,
    POLL_SECONDS,
    LocalProcess,
    RayTask,
    RunRequest,
    end_all,
)
from rlkit.experiment.sweep_resources import check_gpus_per_run, gpus_for, room_here, room_on_ray
from rlkit.experiment.tracking.process import is_all_sent
from rlkit.experiment.training import train
from rlkit.logger.console import progress_bar, using_console
from rlkit.logger.state import CONSOLES, state
from rlkit.run.arguments import summarize
from rlkit.run.context import BACKENDS, Context, current
from rlkit.run.directory import INITIAL, METADATA, VARIANT, describe_error, read_metadata
from rlkit.run.files import StrPath, read_json
from rlkit.run.learners import torchrun_learners
from rlkit.run.nested import Settings
from rlkit.run.platforms import has_process_groups
from rlkit.run.signals import raising_on_sigterm
from rlkit.run.terminal import outliving_the_terminal
from rlkit.training.progress import Callback, check_callbacks

_DONE = ("finished", "finished earlier")


class SweepError(RuntimeError):
    """Some runs failed. It is raised when all the others have ended."""


@with_config
def run_sweep(
    fn: Callable[..., object],
    variants: Variants,
    seeds: Iterable[int] | None = None,
    *,
    exp_prefix: str = "sweep",
    log_dir: StrPath | None = None,
    n_jobs: int | None = None,
    n_parallel: int = 1,
    backend: str = "process",
    index: int | None = None,
    snapshot_mode: str = "last",
    snapshot_gap: int = 1,
    dry_run: bool = False,
    gpus_per_run: float | None = None,
    console: str = "table",
    config: StrPath | None = None,
    wrapper: str | Sequence[str] | None = None,
    init_from: StrPath | None = None,
    trusted: bool = False,
    allow_changes: bool = False,
    compiler: str = "auto",
    n_learners: int = 1,
    callbacks: Sequence[Callback] = (),
    track: str | None = None,
) -> list[Path]:
    """Run `fn(variant)` for each variant and seed, and return the run directories in that order.

    They lie in `log_dir` or `data/<exp_prefix>`. Unfinished runs are resumed. For a finished one,
    `fn` is called only as far as its `train()`, to see that it still builds the same. If any run
    fails or differs, a `RuntimeError` follows when the rest have ended.

    fn: an experiment function; or `rlkit.train`, whose arguments the variants then hold.
    variants: a dict of lists, which stands for their product; a list of dicts; or a generator.
    seeds: by default each variant's `seed`, or else 1.
    n_jobs: runs at once; by default as many as there are CPUs for.
    n_parallel: the workers of each run, which are processes on its own machine.
    backend: where the runs go: to this machine's cores, or with "ray" to a cluster's.
    index: run only this entry, counted from 0.
    dry_run: list the entries and their status, and run nothing.
    gpus_per_run: on Ray, the share of a GPU that a run reserves; by default a whole one, if its
        variant's `device` is "cuda".
    console: "table" logs each run's start and end, "line" shows one bar, and "none" nothing.
    config, wrapper, init_from, trusted, callbacks: those of `train`, for each run of a sweep of it.
    allow_changes: accept runs whose env or settings differ. Those that go on record the change.
    compiler: what runs each run's replayed updates, as in `run_experiment`.
    n_learners: the learners of each run, each with `n_parallel` workers, on the run's machine.
    track: "wandb" or "mlflow", which gets each run, with the seeds of a variant as a group.
    """
    if not callable(fn):
        raise InputError(f"fn must be a function of the variant, not {fn!r}")
    if current().directory is not None:
        raise InputError("run_sweep cannot be called inside a run")
    if torchrun_learners():
        raise InputError("run_sweep starts its own processes; use n_learners in place of torchrun")
    n_learners = check_int("n_learners", n_learners)
    options = check_settings(
        n_parallel, "process", snapshot_mode, snapshot_gap, "table", compiler, n_learners, track
    )
    options["allow_changes"] = check_bool("allow_changes", allow_changes)
    check_choice("console", console, CONSOLES)
    check_choice("backend", backend, BACKENDS)
    n_jobs = check_optional_int("n_jobs", n_jobs)
    gpus_per_run = check_gpus_per_run(gpus_per_run, backend)
    if log_dir is None:
        log_dir = Path("data", check_folder("exp_prefix", exp_prefix))
    root = check_path("log_dir", log_dir).resolve()
    if (root / METADATA).exists():
        raise InputError(f"{root} holds a run; a sweep needs a directory to put its runs in")
    if init_from is not None:  # a run's name holds it, and `run/` is the same as `run`
        init_from = str(check_path("init_from", init_from))
    shared = {"wrapper": wrapper and check_wrappers(wrapper), "init_from": init_from}
    shared = {name: value for name, value in shared.items() if value is not None}
    file = read_config(config)
    if fn is train:
        listed = [shared | variant for variant in list_variants(variants)]
        variants = with_config_axes(listed, file, trusted, seeds is not None)
    elif unused := [*shared, *file.entries, *["callbacks"] * bool(callbacks)]:
        raise InputError(f"{unused[0]} is for a sweep of rlkit.train; put it in the variants of fn")
    entries = dict(enumerate(list_entries(variants, seeds)))
    if index is not None:
        if (index := check_int("index", index, at_least=0)) not in entries:
            raise InputError(f"index is {index}, but the entries are 0 to {len(entries) - 1}")
        entries = {index: entries[index]}
    if fn is train:
        fn, entries = (
            partial(train_variant, callbacks=check_callbacks(callbacks)),
            _with_presets(entries, root, backend, check_bool("trusted", trusted)),
        )
    is_ray = backend == "ray"
    gpus = {e.name: gpus_for(e.variant, gpus_per_run) if is_ray else 0 for e in entries.values()}
    if n_learners > 1 and any(gpus.values()):
        raise InputError("on Ray a run gets at most one GPU, so n_learners must be 1")
    check_sendable((fn, entries))

    outcomes = {n: _status(root / e.name, e, allow_changes) for n, e in entries.items()}
    for number, entry in entries.items():
        if track and outcomes[number] in _DONE and not is_all_sent(root / entry.name, track):
            outcomes[number] = f"finished, but not all in {track}"
    # Only building it shows whether the user's code still makes the run that has finished.
    compared = {
        entry.name
        for number, entry in entries.items()
        if outcomes[number] in _DONE
        and not allow_changes
        and needs_launcher(fn, entry.variant)
        and "algorithm" in read_metadata(root / entry.name)
    }
    due = {n: e for n, e in entries.items() if outcomes[n] not in _DONE or e.name in compared}

    def make_request(entry: Entry) -> RunRequest:
        launcher = pack_launcher(CompareOnly(fn) if entry.name in compared else fn, entry.variant)
        return RunRequest(
            root / entry.name, launcher, options | {"seed": entry.seed}, gpus[entry.name]
        )

    if check_bool("dry_run", dry_run) or not due:
        with using_console("table" if dry_run else console):
            _show(root, entries, outcomes)
        return [root / entry.name for entry in entries.values()]
    if not has_process_groups():
        raise InputError("a sweep needs Linux or macOS; here, call train or run_experiment in turn")
    with raising_on_sigterm(), outliving_the_terminal(), using_console(console):
        n_cpus = options["n_parallel"] * n_learners
        shares = {gpus[entry.name] for entry in due.values()}
        room = room_on_ray(n_cpus, shares) if is_ray else room_here(n_cpus)
        n_jobs, kind = min(n_jobs or room, len(due)), RayTask if is_ray else LocalProcess
        root.mkdir(parents=True, exist_ok=True)
        n_running = len(due) - len(compared)
        checking = f", and checking that {len(compared)} have not changed" * bool(compared)
        logger.log(
            f"Running {n_running} of {len(entries)} runs in {root}{checking}, {n_jobs} at a time"
        )
        try:
            _run_all(due, lambda entry: kind(make_request(entry)), n_jobs, outcomes)
        finally:
            _show(root, entries, outcomes)
        finished = (root / due[number].name for number in due if outcomes[number] in _DONE)
        if track and not all(is_all_sent(run_dir, track) for run_dir in finished):
            logger.log(f"{track} lacks a part of some runs; the same sweep again sends that")
    if failed := [number for number in due if outcomes[number] not in _DONE]:
        raise SweepError(
            f"{len(failed)} of {len(entries)} runs failed; the first one's output is in "
            f"{root / due[failed[0]].name / OUTPUT}. It {outcomes[failed[0]]}"
        )
    return [root / entry.name for entry in entries.values()]


def _with_presets(
    entries: dict[int, Entry], root: Path, backend: str, trusted: bool
) -> dict[int, Entry]:
    """Add the presets to each variant, and check it once for all seeds. The names stay."""
    full: dict[tuple[int, Path | str], Settings] = {}
    with_presets = {}
    for number, entry in entries.items():
        earlier = root / entry.name
        stored = earlier if (earlier / INITIAL).exists() else json.dumps(settings_of_run(earlier))
        if (key := (id(entry.variant), stored)) not in full:
            given = {name: value for name, value in entry.variant.items() if name != "seed"}
            config = given.pop("config", None) or Config()
            # The GPUs of a Ray cluster need not be on this machine.
            context = Context(device="cpu" if backend == "ray" else None)
            options = inspect.signature(run_sweep).parameters
            full[key] = checked_variant(given, config, context, earlier, options, trusted)[0]
        with_presets[number] = entry._replace(variant=full[key])
    return with_presets


def _status(directory: Path, entry: Entry, allow_changes: bool) -> str:
    if not (directory / METADATA).exists():
        return "not started"
    with suppress(OSError, InputError, KeyError):  # the run itself will say what is wrong
        if (status := read_metadata(directory)["status"]) != "finished":
            return str(status)
        stored = read_json(directory / VARIANT)
        if not allow_changes and changes_of_variant(stored, entry.variant, entry.seed):
            return "finished with other settings"
        same = lengths(stored) == lengths(summarize(entry.variant))
        return "finished earlier" if same else "finished at another length"
    return "unreadable"


def _run_all(
    due: dict[int, Entry],
    start: Callable[[Entry], LocalProcess | RayTask],
    n_jobs: int,
    outcomes: dict[int, str],
) -> None:
    waiting = deque(due)
    running: dict[int, LocalProcess | RayTask] = {}
    is_detailed = state().console == "table"

    def note(number: int, failure: str | None) -> None:
        if failure is None and outcomes[number] in _DONE:
            return  # it was only compared
        outcomes[number] = "finished" if failure is None else f"failed: {failure}"
        if failure is not None or is_detailed:
            logger.log(f"{due[number].name} {outcomes[number]}")

    def position() -> tuple[float, str]:
        n_ended = len(due) - len(waiting) - len(running)
        return n_ended / len(due), f"{n_ended} of {len(due)} runs"

    try:
        with progress_bar(*position()) as update_bar:
            while waiting or running:
                while waiting and len(running) < n_jobs:
                    number = waiting.popleft()
                    try:
                        running[number] = start(due[number])
                    except OSError as error:
                        note(number, describe_error(error))
                    else:
                        if is_detailed and outcomes[number] not in _DONE:
                            logger.log(f"{due[number].name} started")
                time.sleep(POLL_SECONDS)
                for number in [number for number, process in running.items() if process.is_done()]:
                    note(number, running.pop(number).failure)
                update_bar(*position())
    finally:
        for number in running:
            if outcomes[number] not in _DONE:
                outcomes[number] = "interrupted"
        end_all(running.values())


def _show(root: Path, entries: dict[int, Entry], outcomes: dict[int, str]) -> None:
    rows = [(number, entry.name, outcomes[number]) for number, entry in entries.items()]
    counts = Counter(outcome.partition(":")[0] for outcome in outcomes.values())
    table = tabulate(rows, ("index", "run", "status"), "plain", disable_numparse=True)
    total = ", ".join(f"{count} {status}" for status, count in counts.items())
    table = "" if state().console == "line" else f"{table}\n"
    logger.log(f"{table}{root}: {total}", with_timestamp=False)
