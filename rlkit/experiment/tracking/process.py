"""The run's side of tracking: it starts the uploader, and says how many rows that may send.

The tracker's library is loaded only in the uploader's process, which reads the run's files. So
nothing that a tracker does can reach the training, its random draws or its speed.
"""

import hashlib
import importlib.util
import math
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from rlkit.checks import check_choice, missing_extra
from rlkit.experiment.tracking.trackers import TRACKERS, Identity
from rlkit.experiment.tracking.uploader import Upload, read_state, state_file
from rlkit.logger.saving import files_due
from rlkit.logger.text import log
from rlkit.run.directory import ROWS, VARIANT, RunDirectory
from rlkit.run.files import read_json
from rlkit.run.platforms import ONE_THREAD
from rlkit.run.snapshot_files import BEST, NEWEST

SECONDS_TO_FINISH = 20  # for a tracker that takes no rows meanwhile
_SECONDS_IF_INTERRUPTED = 5
_PROGRAM = (
    "import sys; request, *sys.path[:] = sys.argv[1:]; del sys.argv[1:];"
    "from rlkit.experiment.tracking.uploader import serve; serve(request)"
)
_DEFAULT_VARIABLES = {
    # The user has asked for their tracker, and not for reports to its makers.
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the uploader tries again by itself
}


def check_tracker(track: object) -> str | None:
    if track is None:
        return None
    name = check_choice("track", track, TRACKERS)
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:  # a mere folder of that name has no origin
        raise missing_extra(ModuleNotFoundError(name))
    return name


def is_all_sent(run_dir: Path, tracker: str) -> bool:
    """Whether the tracker has been sent the whole of this run, as it stands."""
    size = record.stat().st_size if (record := run_dir / ROWS).exists() else 0
    return read_state(state_file(run_dir, tracker)).get("completed_at_size") == size


class Tracking:
    """Sends the run that it `follow`s to a tracker, if one is named, and waits for that at exit."""

    def __init__(self, tracker: str | None) -> None:
        self._tracker = tracker
        self._run: RunDirectory | None = None
        self._uploader: tuple[subprocess.Popen[bytes], Upload] | None = None
        self._has_new_rows = False
        self._note = ""

    def __enter__(self) -> Self:
        return self

    def follow(self, run: RunDirectory) -> None:
        self._run = run
        run.on_start.append(lambda: self._begin(run))

    def _begin(self, run: RunDirectory) -> None:
        if self._tracker is None:
            for name in (name for name in TRACKERS if state_file(run.path, name).exists()):
                log(f"{name} gets nothing from this call; with --track {name} it catches up")
            return
        run.on_write.append(lambda is_snapshot: self._release_rows(run, is_snapshot))
        run.on_start.append(lambda: self._start(run))  # after the actions that ready the files

    def _start(self, run: RunDirectory) -> None:
        assert self._tracker is not None
        try:
            upload = Upload(
                self._tracker,
                _identity_of(run),
                read_json(run.path / VARIANT),
                record=run.path / ROWS,
                final_files=[run.path / name for name in (VARIANT, NEWEST, BEST)],
                exchange=Path(tempfile.mkdtemp(prefix="rlkit-tracker-")),
            )
            upload.request.write_bytes(pickle.dumps(upload))
            upload.released.write_text(str(run.kept_rows))
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, upload.request, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=_DEFAULT_VARIABLES | dict(os.environ) | ONE_THREAD,
                start_new_session=True,  # so that Ctrl-C leaves it time to finish
            )
        except OSError as error:
            log(f"The run goes on without {self._tracker}: {error}")
        else:
            self._uploader = process, upload

    def _release_rows(self, run: RunDirectory, is_snapshot: bool) -> None:
        """No tracker can take a row back, so one that a resume would drop waits for a snapshot."""
        self._has_new_rows = True
        if self._uploader and (is_snapshot or not (run.trained and files_due(0))):
            with suppress(OSError):
                self._uploader[1].released.write_text(str(run.rows))
            self._show_note(self._uploader[1])

    def _show_note(self, upload: Upload) -> None:
        with suppress(OSError):
            if (note := upload.note.read_text("utf-8", "replace")) not in ("", self._note):
                self._note = note
                log(f"{self._tracker}: {note}")

    def __exit__(self, kind: type | None, *_: object) -> None:
        if (run := self._run) is None or self._tracker is None:
            return
        if kind is None and self._uploader is None:  # the run had finished before this call
            self._start(run)
        if self._uploader is None:
            return
        process, upload = self._uploader
        try:
            self._wait(process, upload, run.metadata["status"])
        finally:
            process.kill()
            process.wait()
            self._show_note(upload)
            shutil.rmtree(upload.exchange, ignore_errors=True)
        if process.returncode:
            log(
                f"{self._tracker} may lack the end of {run.path}. The same call with resume=True, "
                f"or `rlkit resume` with --track {self._tracker}, sends what is missing"
            )

    def _wait(self, process: subprocess.Popen[bytes], upload: Upload, status: str) -> None:
        """Wait while the tracker takes rows: without limit only if this call has done no more."""
        assert process.stdin is not None
        patience = _SECONDS_IF_INTERRUPTED if status == "interrupted" else SECONDS_TO_FINISH
        deadline, n_sent = time.monotonic() + patience, None
        limit = time.monotonic() + 3 * patience if self._has_new_rows else math.inf
        with suppress(OSError), process.stdin:
            process.stdin.write(status.encode())
        while process.poll() is None and time.monotonic() < min(deadline, limit):
            time.sleep(0.05)
            if n_sent != (n_sent := upload.state().get("rows")):
                deadline = time.monotonic() + patience


def _identity_of(run: RunDirectory) -> Identity:
    """The run's names in a tracker. Those runs of a sweep that differ only in seed are a group."""
    run_id, name = run.metadata["run_id"] or "", run.metadata["exp_name"]
    if not re.fullmatch("[0-9a-f]{16}", run_id):
        run_id = _digest(str(run.path))
    group = None
    if of_sweep := re.fullmatch(r"(?:(.*),)?seed=\d+", name):
        group = "/".join(filter(None, [run.path.parent.name, of_sweep[1]]))
        if len(group) > 128:  # W&B takes no more
            group = f"{group[:111]}-{_digest(group)}"
    return Identity(run_id, name, group)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
