"""The process that reads a run's files and sends them to a tracker. It does not load torch."""

import json
import os
import pickle
import re
import shutil
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from rlkit.checks import InputError
from rlkit.experiment.tracking.trackers import TRACKERS, Identity, Row
from rlkit.run.files import read_json, write_json
from rlkit.run.nested import Settings

_POLL_SECONDS = 2
_LONGEST_PAUSE = 60  # between tries, while the tracker is down
_TRIES_AT_THE_END = 3
_SECONDS_TO_LINGER = 20  # after the run's process has been killed
_ROWS_AT_ONCE = 50


def state_file(run_dir: Path, tracker: str) -> Path:
    return run_dir / "tracker" / f"{tracker}.json"


def read_state(file: Path) -> Settings:
    """What has been sent so far. Without that the tracker is still asked which rows it has."""
    with suppress(OSError, InputError):
        state = read_json(file)
        if all(isinstance(state.get(key, 0), int) for key in ("rows", "restarts", "closed_rows")):
            return state
    return {}


@dataclass
class Upload:
    """What to send where. The run and the uploader talk through files in the folder `exchange`."""

    tracker: str
    identity: Identity
    variant: Settings
    record: Path
    final_files: list[Path]
    exchange: Path

    def __post_init__(self) -> None:
        self.parent = os.getpid()  # the run's process
        self.request = self.exchange / "request"  # this object
        self.released = self.exchange / "released"  # how many rows may be sent
        self.note = self.exchange / "note"  # for the run to log
        self.state_file = state_file(self.record.parent, self.tracker)

    def state(self) -> Settings:
        return read_state(self.state_file)


class Uploader:
    """Sends the rows as the run releases them, and the rest once the run has ended."""

    def __init__(self, upload: Upload) -> None:
        self._upload = upload
        self._has_ended = threading.Event()
        self._status = ""
        self._lines: list[bytes] = []  # the rows that have been released
        self._offset = 0  # of the next one in the record

    def wait_for_the_run(self) -> None:
        """The run writes its last status and closes the pipe. A killed one only closes it."""
        self._status = os.read(0, 100).decode() or "interrupted"
        self._has_ended.set()

    def send_all(self) -> bool:
        """Try until all has been sent, or the run has ended and a few more tries have failed."""
        pause, tries_left = _POLL_SECONDS, _TRIES_AT_THE_END
        while tries_left:
            tries_left -= self._has_ended.is_set()
            try:
                self._send()
                return True
            except Exception as error:
                cause = re.sub(r"0x[0-9a-f]+", "", " ".join(str(error).split()))[:400]
                self._say(f"sending has failed ({type(error).__name__}: {cause})")
            self._has_ended.wait(pause := min(2 * pause, _LONGEST_PAUSE))
        return False

    def _send(self) -> None:
        upload, self._lines, self._offset = self._upload, [], 0
        state: Settings = upload.state() | {"completed_at_size": None}

        def save(**entries: object) -> None:
            state.update(entries)
            write_json(upload.state_file, state)

        save()
        # A run that has gone back behind what was sent must first show whether it repeats that.
        n_sent = state.get("rows", 0)
        while not (is_last := self._read_rows()) and len(self._lines) < n_sent:
            self._has_ended.wait(_POLL_SECONDS)
        if len(self._lines) < n_sent and self._status == "interrupted":
            return
        if self._fingerprint(n_sent) != state.get("last_row"):
            save(restarts=state.get("restarts", 0) + 1, rows=0, last_row=None, closed_rows=0)
        identity = upload.identity
        if restarts := state.get("restarts"):  # what the tracker has is no longer true
            identity = identity._replace(id=f"{identity.id}-{restarts}")

        tracker = TRACKERS[upload.tracker](
            identity, upload.variant, upload.state_file.parent, state
        )
        self._say(f"this run is {tracker.place}")
        n_sent = tracker.n_rows
        while True:
            while lines := self._lines[n_sent : n_sent + _ROWS_AT_ONCE]:
                rows = [self._row(number, line) for number, line in enumerate(lines, n_sent)]
                n_sent += len(rows)
                save(rows=n_sent, last_row=self._fingerprint(n_sent))
                tracker.send_rows(rows)
            if is_last:
                break
            self._has_ended.wait(_POLL_SECONDS)
            is_last = self._read_rows()
        is_whole = self._status != "interrupted"
        tracker.finish(self._status, list(filter(_is_own_file, upload.final_files)) * is_whole)
        save(completed_at_size=self._offset if is_whole else None)

    def _read_rows(self) -> bool:
        """Take the newly released rows from the record. Returns whether they are the last."""
        is_last, n_released = self._has_ended.is_set(), sys.maxsize
        if not is_last or self._status == "interrupted":
            n_released = int(self._upload.released.read_text() or 0)  # it is empty in mid-write
        with suppress(FileNotFoundError), self._upload.record.open("rb") as record:
            record.seek(self._offset)
            while len(self._lines) < n_released and (line := record.readline()).endswith(b"\n"):
                self._lines.append(line)
                self._offset += len(line)
        return is_last

    def _fingerprint(self, n_rows: int) -> str | None:
        """The last of the first `n_rows` without its times, which an exact resume repeats."""
        if not 0 < n_rows <= len(self._lines):
            return None
        cells = json.loads(self._lines[n_rows - 1])
        return json.dumps({name: cell for name, cell in cells.items() if "Time" not in name})

    def _row(self, number: int, line: bytes) -> Row:
        cells = {name: cell for name, cell in json.loads(line).items() if cell == cell}
        folder, itr = self._upload.record.with_name("videos"), cells.get("Iteration")
        videos = [folder / f"itr_{itr}.{kind}" for kind in ("mp4", "gif") if isinstance(itr, int)]
        return Row(number, cells, next(filter(_is_own_file, videos), None))

    def _say(self, text: str) -> None:
        with suppress(OSError):  # an address may hold a password, and the note is logged
            self._upload.note.write_text(re.sub(r"//[^/\s]*@", "//", text), "utf-8", "replace")


def _is_own_file(file: Path) -> bool:
    """A link in a run that somebody else made could lead to any of the user's files."""
    return file.is_file() and file.resolve() == file


def serve(request: str) -> None:
    """The program of the uploader. Its exit status says whether all has been sent."""
    upload: Upload = pickle.loads(Path(request).read_bytes())
    uploader, parent = Uploader(upload), upload.parent

    def leave(is_sent: bool) -> None:
        if os.getppid() != parent:
            shutil.rmtree(upload.exchange, ignore_errors=True)
        os._exit(not is_sent)  # a library's threads and exit handlers may hang

    def watch() -> None:
        uploader.wait_for_the_run()
        while os.getppid() == parent:  # a run that is alive ends this process itself
            time.sleep(1)
        time.sleep(_SECONDS_TO_LINGER)
        leave(False)

    threading.Thread(target=watch, daemon=True).start()
    upload.state_file.parent.mkdir(exist_ok=True)
    with filelock.FileLock(upload.state_file.with_suffix(".lock")):  # a killed attempt's may linger
        leave(uploader.send_all())
