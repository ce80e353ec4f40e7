"""A grid of variants and seeds, several runs at once."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tabulate import tabulate

from rlkit import logger
from rlkit.checks import InputError, check_bool, check_choice, check_int, check_optional_int
from rlkit.experiment.dispatch import (
    GRACE_SECONDS,
    OUTPUT,
    POLL_SECONDS,
    LocalProcess,
    RayTask,
    RunRequest,
)
from rlkit.experiment.entries import Entry, list_entries
from rlkit.experiment.launcher import pack_launcher
from rlkit.experiment.presets import train_variant
from rlkit.experiment.runs import check_folder, check_settings, lengths
from rlkit.experiment.training import checked_variant, reading_rules_in, train
from rlkit.experiment.variants import VariantGenerator
from rlkit.run.arguments import refuse_changes, summarize
from rlkit.run.context import BACKENDS, current
from rlkit.run.directory import METADATA, VARIANT, describe_error, read_metadata
from rlkit.run.files import StrPath, read_json
from rlkit.run.pickling import dumps
from rlkit.run.platforms import has_process_groups, usable_cores
from rlkit.run.signals import raising_on_sigterm
from rlkit.run.terminal import outliving_the_terminal
from rlkit.samplers.backends.cluster import connect, cpus_by_node

_DONE = ("finished", "finished earlier")


class SweepError(RuntimeError):
    """Some runs failed. It is raised when all the others have ended."""


def run_sweep(
    fn: Callable[..., Any],
    variants: Mapping[str, Any] | Iterable[Mapping[str, Any]] | VariantGenerator,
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
) -> list[Path]:
    """Run `fn(variant)` for each variant and seed, and return the run directories in that order.

    They lie in `log_dir` or `data/<exp_prefix>`. Finished runs are skipped and others resumed. If
    any fails, a `RuntimeError` follows when the rest have ended.

    fn: an experiment function; or `rlkit.train`, whose arguments the variants then hold.
    variants: a dict of lists, which stands for their product; a list of dicts; or a generator.
    seeds: by default each variant's `seed`, or else 1.
    n_jobs: runs at once; by default as many as there are CPUs for.
    n_parallel: the workers of each run, which are processes on its own machine.
    backend: where the runs go: to this machine's cores, or with "ray" to a cluster's.
    index: run only this entry, counted from 0.
    dry_run: list the entries and their status, and run nothing.
    """
    if not callable(fn):
        raise InputError(f"fn must be a function of the variant, not {fn!r}")
    if current().directory is not None:
        raise InputError("run_sweep cannot be called inside a run")
    options = check_settings(n_parallel, "process", snapshot_mode, snapshot_gap)
    check_choice("backend", backend, BACKENDS)
    n_jobs = check_optional_int("n_jobs", n_jobs)
    if log_dir is None:
        log_dir = Path("data", check_folder("exp_prefix", exp_prefix))
    root = Path(log_dir).expanduser().resolve()
    if (root / METADATA).exists():
        raise InputError(f"{root} holds a run; a sweep needs a directory to put its runs in")
    entries = dict(enumerate(list_entries(variants, seeds)))
    if index is not None:
        if (index := check_int("index", index, at_least=0)) not in entries:
            raise InputError(f"index is {index}, but the entries are 0 to {len(entries) - 1}")
        entries = {index: entries[index]}
    if fn is train:
        fn, entries = train_variant, _with_presets(entries, root)
    try:
        dumps((fn, entries))
    except Exception as error:
        raise InputError(
            f"the function or a variant cannot be sent to another process ({error}); "
            "build such objects inside the function"
        ) from error

    def make_request(entry: Entry) -> RunRequest:
        launcher = pack_launcher(fn, entry.variant)
        return RunRequest(root / entry.name, launcher, options | {"seed": entry.seed})

    outcomes = {number: _status(root / entry.name, entry) for number, entry in entries.items()}
    due = {number: entry for number, entry in entries.items() if outcomes[number] not in _DONE}
    if check_bool("dry_run", dry_run) or not due:
        _show(root, entries, outcomes)
        return [root / entry.name for entry in entries.values()]
    if not has_process_groups():
        raise InputError("a sweep needs Linux or macOS; here, call train or run_experiment in turn")
    with raising_on_sigterm(), outliving_the_terminal():
        room = _room(backend, options["n_parallel"])
        n_jobs, kind = min(n_jobs or room, len(due)), RayTask if backend == "ray" else LocalProcess
        root.mkdir(parents=True, exist_ok=True)
        logger.log(f"Running {len(due)} of {len(entries)} runs in {root}, {n_jobs} at a time")
        try:
            _run_all(due, lambda entry: kind(make_request(entry)), n_jobs, outcomes)
        finally:
            _show(root, entries, outcomes)
    if failed := [number for number in due if outcomes[number] not in _DONE]:
        raise SweepError(
            f"{len(failed)} of {len(entries)} runs failed; the first one's output is in "
            f"{root / due[failed[0]].name / OUTPUT}"
        )
    return [root / entry.name for entry in entries.values()]


def _with_presets(entries: dict[int, Entry], root: Path) -> dict[int, Entry]:
    """The names stay those of what the user gave. Each variant is checked once, not each seed."""
    full: dict[tuple[int, int], dict[str, Any]] = {}
    with_presets = {}
    for number, entry in entries.items():
        rules = reading_rules_in(root / entry.name)
        if (key := (id(entry.variant), rules)) not in full:
            settings = {name: value for name, value in entry.variant.items() if name != "seed"}
            if not {"algo", "env"} <= settings.keys():
                raise InputError("in a sweep of train, each variant needs an algo and an env")
            algo, env = settings.pop("algo"), settings.pop("env")
            full[key] = checked_variant(algo, env, settings, rules=rules)[0]
        with_presets[number] = entry._replace(variant=full[key])
    return with_presets


def _status(directory: Path, entry: Entry) -> str:
    if not (directory / METADATA).exists():
        return "not started"
    with suppress(OSError, InputError, KeyError):  # the run itself will say what is wrong
        if (status := read_metadata(directory)["status"]) != "finished":
            return str(status)
        asked = summarize(entry.variant) | {"seed": entry.seed, "exp_name": None}
        stored = read_json(directory / VARIANT) | {"exp_name": None}
        try:
            refuse_changes(stored, asked, directory)
        except InputError:
            return "finished with other settings"
        same = lengths(stored) == lengths(asked)
        return "finished earlier" if same else "finished at another length"
    return "unreadable"


def _room(backend: str, n_parallel: int) -> int:
    """How many runs there are CPUs for."""
    if backend != "ray":
        return max(1, usable_cores() // n_parallel)
    nodes = cpus_by_node()
    if n_parallel > max(nodes):
        raise InputError(
            f"each run needs {n_parallel} CPUs on one node, but the Ray cluster's largest has "
            f"{max(nodes)}; lower n_parallel"
        )
    if connect().available_resources().get("CPU", 0) < n_parallel:
        logger.log("Other work holds the Ray cluster's CPUs; the runs will wait for them")
    return sum(n_cpus // n_parallel for n_cpus in nodes)


def _run_all(
    due: dict[int, Entry],
    start: Callable[[Entry], LocalProcess | RayTask],
    n_jobs: int,
    outcomes: dict[int, str],
) -> None:
    waiting = deque(due)
    running: dict[int, LocalProcess | RayTask] = {}

    def note(number: int, failure: str | None) -> None:
        outcomes[number] = "finished" if failure is None else f"failed: {failure}"
        logger.log(f"{due[number].name} {outcomes[number]}")

    try:
        while waiting or running:
            while waiting and len(running) < n_jobs:
                number = waiting.popleft()
                try:
                    running[number] = start(due[number])
                except OSError as error:
                    note(number, describe_error(error))
                else:
                    logger.log(f"{due[number].name} started")
            time.sleep(POLL_SECONDS)
            for number in [number for number, process in running.items() if process.is_done()]:
                note(number, running.pop(number).failure)
    finally:
        for number, process in running.items():
            outcomes[number] = "interrupted"
            process.stop()
        deadline = time.monotonic() + GRACE_SECONDS
        for process in running.values():
            process.end(deadline)


def _show(root: Path, entries: dict[int, Entry], outcomes: dict[int, str]) -> None:
    rows = [(number, entry.name, outcomes[number]) for number, entry in entries.items()]
    counts = Counter(outcome.partition(":")[0] for outcome in outcomes.values())
    table = tabulate(rows, ("index", "run", "status"), "plain", disable_numparse=True)
    total = ", ".join(f"{count} {status}" for status, count in counts.items())
    logger.log(f"{table}\n{root}: {total}", with_timestamp=False)
