"""The table as TensorBoard's event files."""

import math
import os
import time
from pathlib import Path
from typing import Any

from rlkit.checks import InputError, import_extra
from rlkit.logger.csv_output import Cell
from rlkit.logger.state import state
from rlkit.run.context import current
from rlkit.run.files import StrPath

_STEPS = ("TotalEnvSteps", "Iteration")


class _TensorBoard:
    """Writes each row at once, with no thread and no open file, so a kill loses nothing."""

    def __init__(self, directory: Path | None) -> None:
        self._events = import_extra("tensorboard.compat.proto.event_pb2")
        self._records = import_extra("tensorboard.summary.writer.record_writer")
        self._directory = directory
        self._file: Path | None = None
        self._run: Any = None
        self._axis: str | None = None
        self._step = -1

    def write(self, row: dict[str, Cell]) -> None:
        run, events = current().directory, []
        directory = self._directory or (run and run.path / "tensorboard")
        if not directory:
            raise InputError("outside run_experiment, add_tensorboard_output needs a directory")
        numbers = {key: value for key, value in row.items() if not isinstance(value, str)}
        is_new = self._file is None or (run is not self._run and self._directory is None)
        if is_new or self._file is None:
            # TensorBoard reads a directory's files in the order of their names.
            seconds, rest = divmod(time.time_ns(), 10**9)
            self._file = directory / f"events.out.tfevents.{seconds}.{rest:09}.{os.getpid()}"
            self._run, self._axis = run, next((key for key in _STEPS if key in numbers), None)
        if self._axis is None:
            self._step = run.rows - 1 if run else self._step + 1
        elif math.isfinite(step := numbers.get(self._axis, math.nan)):
            self._step = int(step)

        def event(**fields: Any) -> Any:
            return self._events.Event(wall_time=time.time(), step=self._step, **fields)

        if is_new:
            # A start makes TensorBoard drop what a killed attempt wrote from this step on.
            start = self._events.SessionLog(status=self._events.SessionLog.START)
            events += [event(file_version="brain.Event:2"), event(session_log=start)]
        events.append(event())
        for key, value in numbers.items():
            if not math.isnan(value):
                events[-1].summary.value.add(tag=key, simple_value=value)
        directory.mkdir(parents=True, exist_ok=True)
        with self._file.open("ab") as file:
            for own in events:
                self._records.RecordWriter(file).write(own.SerializeToString())


def _key(directory: StrPath | None) -> tuple[str, Path | None]:
    return "tensorboard", None if directory is None else Path(directory).expanduser().resolve()


def add_tensorboard_output(directory: StrPath | None = None) -> None:
    """Write every row from now on for TensorBoard: by default to `tensorboard` in the directory of
    whichever run logs it. The step is the row's TotalEnvSteps, its Iteration, or else its number.
    """
    key = _key(directory)
    if key[1] is not None:
        key[1].mkdir(parents=True, exist_ok=True)
    state().tabular_outputs.setdefault(key, _TensorBoard(key[1]))


def remove_tensorboard_output(directory: StrPath | None = None) -> None:
    if state().tabular_outputs.pop(_key(directory), None) is None:
        raise InputError(f"{directory or 'the run'} has no TensorBoard output")
