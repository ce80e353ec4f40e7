"""A run's directory: its lock, its metadata, and how far an earlier attempt got."""

import errno
import importlib.metadata
import os
import platform
import secrets
import shlex
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from types import TracebackType, UnionType
from typing import Any, Self

import filelock

from rlkit.checks import InputError
from rlkit.run.arguments import Changes, describe_changes
from rlkit.run.files import read_json, write_json
from rlkit.run.migrations import FORMAT_VERSION
from rlkit.run.migrations.metadata import refuse_foreign_snapshot, upgrade_metadata
from rlkit.run.nested import Settings
from rlkit.run.snapshot_files import NEWEST, OTHER_LEARNERS, Snapshot, check_version, read_snapshot

PROGRESS = "progress.csv"
ROWS = "rows.jsonl"
DEBUG_LOG = "debug.log"
VARIANT = "variant.json"
METADATA = "metadata.json"
LAUNCHER = "launcher.pkl"
INITIAL = "init.pt"
LOCK = ".lock"
_ENTRIES: dict[str, type | UnionType] = {
    "exp_name": str,
    "seed": int,
    "settings": dict,
    "run_id": str | None,
    "needs_trust": bool,
}
_SETTINGS = {"n_parallel", "backend", "snapshot_mode", "snapshot_gap", "console", "length"}
_HOLDER = ".holder"
_SPARE_BYTES = 2**16
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def read_metadata(directory: Path) -> Settings:
    if not (directory / METADATA).is_file():
        raise FileNotFoundError(f"{directory} is not a run directory: it has no {METADATA}")
    metadata = read_json(directory / METADATA)
    check_version(metadata.get("format_version"), directory / METADATA)
    metadata = upgrade_metadata(metadata, directory / VARIANT)
    for key, kind in _ENTRIES.items():
        if key not in metadata or not isinstance(metadata[key], kind):
            raise InputError(f"{directory / METADATA} is damaged: it has no valid {key!r}")
    if missing := _SETTINGS - metadata["settings"].keys():
        raise InputError(f"{directory / METADATA} is damaged: its settings lack {min(missing)!r}")
    if "algorithm" in metadata and not isinstance(metadata.get("arguments"), dict):
        raise InputError(f"{directory / METADATA} is damaged: it has no valid 'arguments'")
    return metadata


def _results(directory: Path) -> list[Path]:
    names = (PROGRESS, ROWS, NEWEST, "best.pt", "itr_*.pt")
    return [file for name in names for file in directory.glob(name)]


def is_false_start(directory: Path, metadata: Settings) -> bool:
    """Whether the run failed before its first row, so that another may take its place."""
    return metadata.get("status") == "failed" and not _results(directory)


def command_on(verb: str, directory: Path, metadata: Settings, trusted: bool = False) -> str:
    """The command `rlkit VERB` for this run, as a message suggests it."""
    trust = " --trusted" if trusted or metadata["needs_trust"] else ""
    return f"rlkit {verb} {shlex.quote(str(directory))}{trust}"


def resume_command(directory: Path, metadata: Settings, trusted: bool = False) -> str:
    tracker = metadata["settings"].get("track")
    track = f" --track {shlex.quote(str(tracker))}" if tracker else ""
    return command_on("resume", directory, metadata, trusted) + track


class RunDirectory:
    """A run's directory and its metadata. It holds the run's lock while it is entered.

    An earlier attempt's files stay as they are until `start`, so a refused resume loses nothing.
    """

    def __init__(
        self, path: Path, resume: bool, trusted: bool = True, allow_changes: bool = False
    ) -> None:
        self.path = path
        self.trusted = trusted  # whether code that is stored in the directory may run
        self.allow_changes = allow_changes
        self.changes: Changes = {}  # what this attempt has changed
        self.variant: Settings = {}  # what variant.json holds once the run starts
        self.has_presets = False  # whether it is a run of `train`, whose variant is its settings
        self.only_compares = False  # whether the launcher is to end when `train()` begins
        self.metadata: Settings = {}
        self.resumed = False
        self.earlier_metadata = b""  # the file as this attempt found it
        self.snapshot: Snapshot | None = None  # the earlier attempt's newest, encoded
        self.saved_itr: int | None = None  # the iteration that params.pt holds
        self.kept_rows = 0  # rows of the earlier attempt that its snapshot covers
        self.rows = 0  # rows that this attempt has logged, or skipped by loading the snapshot
        self.last_row: list[tuple[str, str]] = []  # a resume checks the rows against these cells
        self.on_start: list[Callable[[], None]] = []
        self.on_write: list[Callable[[bool], None]] = []  # gets True for params.pt, False for a row
        self.trained = False
        self._resume = resume
        self._started = False
        self._killed_holder: bytes | None = None
        self._lock = filelock.FileLock(path / LOCK, blocking=False)

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file, so it cannot be a run directory")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            holder = ""
            with suppress(OSError):
                holder = (self.path / _HOLDER).read_text("utf-8", "replace").strip()
            raise InputError(f"{self.path} is in use by {holder or 'another process'}") from None
        try:
            self._sign()
            self._read_earlier_attempt()
        except BaseException:
            self._unsign()
            self._lock.release()
            raise
        return self

    def _sign(self) -> None:
        """Say who holds the lock. The padding is room for the last status on a full disk."""
        since = f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %Z}"
        holder = f"process {os.getpid()} on {platform.node()}, since {since}\n"
        with suppress(OSError):
            self._killed_holder = (self.path / _HOLDER).read_bytes()
        with suppress(OSError):
            (self.path / _HOLDER).write_text(holder.ljust(_SPARE_BYTES), "utf-8")

    def _unsign(self) -> None:
        with suppress(OSError):
            if self._started or self._killed_holder is None:
                (self.path / _HOLDER).unlink()
            else:
                (self.path / _HOLDER).write_bytes(self._killed_holder)

    def _read_earlier_attempt(self) -> None:
        if not (self.path / METADATA).exists():
            if taken := _results(self.path) or list(self.path.glob(VARIANT)):
                raise FileExistsError(
                    f"{self.path} already holds {taken[0].name}, but no {METADATA} to resume "
                    "from; choose another directory"
                )
            return
        metadata = read_metadata(self.path)
        if is_false_start(self.path, metadata):
            return
        if not self._resume:
            raise FileExistsError(
                f"{self.path} already holds a run; choose another directory, or go on with this "
                f"one by resume=True or `{resume_command(self.path, metadata)}`"
            )
        self.metadata, self.resumed = metadata, True
        if (self.path / NEWEST).exists():
            self.snapshot = read_snapshot(self.path / NEWEST)
            if "rows" not in self.snapshot["resume"]:
                raise InputError(f"{self.path / NEWEST} holds a policy, but no state to resume")
            refuse_foreign_snapshot(self.path, self.snapshot, metadata)
            self.saved_itr = self.snapshot["itr"]
        elif any(self.path.glob("itr_[1-9]*.pt")):  # a kill may leave itr_0.pt alone
            raise InputError(f"{self.path} has no {NEWEST}; copy an itr_N.pt to that name")

    def note_changes(self, changes: Changes) -> None:
        """Refuse what differs from the earlier attempt, unless changes are allowed."""
        if changes and not self.allow_changes:
            raise InputError(
                f"cannot resume {self.path}: {describe_changes(changes)}. Start a run in another "
                "directory; or, to go on in this one and have the change recorded, pass "
                "allow_changes=True (--allow-changes on the command line)"
            )
        self.changes |= changes

    @property
    def first_itr(self) -> int:
        """The iteration with which this attempt begins."""
        return 0 if self.snapshot is None else int(self.snapshot["itr"]) + 1

    @property
    def n_saved_learners(self) -> int | None:
        """The number of learners that wrote the snapshot which is being resumed."""
        if self.snapshot is None:
            return None
        return 1 + len(self.snapshot["resume"].get(OTHER_LEARNERS, ()))

    def folder_of(self, rank: int) -> Path:
        """A learner's `get_snapshot_dir()`."""
        return self.path / f"learner_{rank}" if rank else self.path

    @property
    def has_changed(self) -> bool:
        """Whether a change has been allowed since the snapshot that is being resumed."""
        starts = (change["from_iteration"] for change in self._history_of_changes())
        return self.snapshot is not None and self.first_itr in starts

    def _history_of_changes(self) -> list[Settings]:
        """List the allowed changes. A run that goes back to a snapshot takes later ones along."""
        history = [
            change | {"from_iteration": min(change["from_iteration"], self.first_itr)}
            for change in self.metadata.get("changes", [])
        ]
        if self.changes and not self._started:
            changed = {name: {"old": old, "new": new} for name, (old, new) in self.changes.items()}
            history.append({"from_iteration": self.first_itr, "changed": changed})
        return history

    def start(self) -> None:
        """Take the directory over."""
        if self._started:
            return
        self.earlier_metadata = (self.path / METADATA).read_bytes() if self.resumed else b""
        # First, since from the next line on an interruption writes the metadata as it stands.
        history = self._history_of_changes()
        self.metadata = _provenance() | self.metadata | ({"changes": history} if history else {})
        self._started = True
        for leftover in self.path.glob(".*.pt.tmp"):  # of a kill in mid-write
            leftover.unlink()
        self.metadata.pop("error", None)
        self.update(status="running", pid=os.getpid(), host=platform.node())
        for action in self.on_start:
            action()

    def note_versions(self) -> str:
        """Record the packages whose versions differ from the last attempt's, and describe them."""
        history, known = self.metadata.get("version_changes", []), self.metadata.get("versions", {})
        for change in history:
            known = known | change["versions"]
        new = {name: now for name, now in _versions().items() if known.get(name, now) != now}
        if new:
            change = {"after_iteration": self.saved_itr, "versions": new}
            self.metadata["version_changes"] = [*history, change]
        return ", ".join(f"{name} {now} instead of {known[name]}" for name, now in new.items())

    def skip_to_snapshot(self) -> None:
        """Note that the launcher has loaded the snapshot, and will not log its rows again."""
        self.rows = max(self.rows, self.kept_rows)

    def update(self, **entries: Any) -> None:
        self.metadata.update(entries)
        write_json(self.path / METADATA, self.metadata)

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._unsign()
            if isinstance(error, OSError) and error.errno in _NO_ROOM:
                full = OSError(
                    error.errno,
                    f"the run in {self.path} stopped for lack of disk space ({error.strerror}"
                    f"{f': {error.filename}' if error.filename else ''}). {self.way_on()}",
                )
                self._record_ending(full)
                raise full from error
            self._record_ending(error)
        finally:
            self._lock.release()

    def _record_ending(self, error: BaseException | None) -> None:
        if not self._started:
            return
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.update(status="finished")
            return
        status = "interrupted" if is_interruption(error) else "failed"
        status = "pruned" if is_pruning(error) else status
        with suppress(OSError):  # a full disk must not hide the first error
            self.update(status=status, error=describe_error(error))

    def way_on(self) -> str:
        """Say what a run that stops now has saved, and how it goes on."""
        if self.saved_itr is None:
            return "No iteration is saved yet, so a resume starts again"
        return (
            f"The last good iteration is {self.saved_itr}; go on from it with resume=True or "
            f"`{resume_command(self.path, self.metadata)}`"
        )


class FollowedDirectory(RunDirectory):
    """What a learner other than 0 knows of the run. It changes none of the run's files."""

    def __init__(self, run: RunDirectory, rank: int, count: int) -> None:
        self.__dict__ = vars(run) | {"_lock": None, "earlier_metadata": b""}
        self.on_start, self.on_write = [], []
        if run.snapshot is not None and "state" in (resume := run.snapshot["resume"]):
            states = [resume["state"], *resume.get(OTHER_LEARNERS, ())]
            is_same_count = len(states) == count
            own = {"state": states[rank if is_same_count else 0]}
            own[OTHER_LEARNERS] = [None] * (len(states) - 1)
            self.snapshot = run.snapshot | {"params": {}, "resume": resume | own}

    def start(self) -> None:
        pass

    def update(self, **entries: Any) -> None:
        self.metadata.update(entries)


def is_interruption(error: BaseException) -> bool:
    """Whether this is Ctrl-C, or an exit with a status, as handlers of SIGTERM make."""
    return not isinstance(error, Exception) and bool(getattr(error, "code", True))


def is_pruning(error: BaseException) -> bool:
    """Whether this is Optuna's `TrialPruned`, by which a search gives a run up."""
    return isinstance(error, getattr(sys.modules.get("optuna"), "TrialPruned", ()))


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("rlkit-polopt", "torch", "numpy", "gymnasium", "mujoco"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _provenance() -> Settings:
    return {
        "format_version": FORMAT_VERSION,
        "run_id": secrets.token_hex(8),
        "command": sys.orig_argv,
        "versions": _versions(),
        "git_commit": _git_commit(),
    }


def _git_commit() -> str | None:
    """The working directory's commit, with `-dirty` after it if tracked files have changed."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
