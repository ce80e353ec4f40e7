"""Bringing what a run logs in another process to the outputs that were added in this one.

The run appends to files in its directory, which this process can read even if the run is on
another machine. So a user's function is called here, where it was added, and is never pickled.
"""

import json
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlkit.logger.csv_output import json_lines
from rlkit.logger.state import Output, Row, state
from rlkit.logger.table import add_tabular_output
from rlkit.logger.tensorboard import IN_EACH_RUN, add_tensorboard_output
from rlkit.logger.text import add_text_output, write_to_files
from rlkit.run.files import append_whole


@dataclass
class Sender:
    """The relay's end in the run's process."""

    rows: Path | None
    text: Path | None
    tensorboard: bool

    def add_outputs(self) -> None:
        if rows := self.rows:
            add_tabular_output(lambda row: append_whole(rows, json_lines([row]), sync=False))
        if self.text:
            add_text_output(self.text)
        if self.tensorboard:
            add_tensorboard_output()


class Relay:
    """The relay's end in the process that has the outputs."""

    def __init__(self, directory: Path) -> None:
        outputs = dict(state().tabular_outputs)
        tensorboard = outputs.pop(IN_EACH_RUN, None) is not None
        stem = directory / f".relay_{secrets.token_hex(4)}"
        rows = stem.with_suffix(".jsonl") if outputs else None
        text = stem.with_suffix(".log") if state().text_outputs else None
        self.sender = Sender(rows, text, tensorboard)
        self._directory = directory
        self._outputs: list[Output] = list(outputs.values())
        self._n_read = {file: 0 for file in (rows, text) if file}
        for file in self._n_read:
            file.touch()

    def deliver(self) -> None:
        """Give the outputs what the run has logged since the last call."""
        if lines := self._new_lines(self.sender.text):
            write_to_files(b"\n".join(lines).decode(errors="replace"))
        for line in self._new_lines(self.sender.rows):
            self._write(json.loads(line))

    def close(self) -> None:
        """Deliver what a stopped run has left, and delete the files."""
        with suppress(Exception):  # an output's error must not keep other runs from being ended
            self.deliver()
        while self._n_read:
            self._n_read.popitem()[0].unlink(missing_ok=True)

    def _write(self, row: Row) -> None:
        """Give the outputs a row. They can ask `get_snapshot_dir` whose it is, as in its run."""
        before, state().snapshot_dir = state().snapshot_dir, self._directory
        try:
            for output in self._outputs:
                output.write(row)
        finally:
            state().snapshot_dir = before

    def _new_lines(self, file: Path | None) -> list[bytes]:
        if file not in self._n_read or not file.exists():
            return []
        with file.open("rb") as stream:
            stream.seek(self._n_read[file])
            *lines, unfinished = stream.read().split(b"\n")
            self._n_read[file] = stream.tell() - len(unfinished)
        return lines
