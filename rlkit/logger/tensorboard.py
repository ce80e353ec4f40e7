"""The table as TensorBoard's event files."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rlkit.checks import InputError, import_extra
from rlkit.logger.state import Row, state
from rlkit.run.context import current
from rlkit.run.files import StrPath

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

    from rlkit.run.directory import RunDirectory

_STEP_COLUMNS = ("TotalEnvSteps", "Iteration")
IN_EACH_RUN = ("tensorboard", None)  # the key of the output that writes into each run's directory


class TensorBoardOutput:
    """Gives rows to torch's SummaryWriter, and flushes each, so that a kill loses none."""

    def __init__(self, directory: Path | None) -> None:
        self._writer_class = import_extra("torch.utils.tensorboard").SummaryWriter
        self._directory = directory
        self._writer: SummaryWriter | None = None
        self._run: RunDirectory | None = None
        self._step_column: str | None = None
        self._step = -1

    def write(self, row: Row) -> None:
        run = current().directory
        directory = self._directory or (run and run.path / "tensorboard")
        if not directory:
            raise InputError("outside run_experiment, add_tensorboard_output needs a directory")
        if self._directory is None and run is not self._run:
            self.close()
        numbers = {key: value for key, value in row.items() if not isinstance(value, str)}
        if self._writer is None:
            self._run = run
            self._step_column = next((key for key in _STEP_COLUMNS if key in numbers), None)
        if self._step_column is None:
            self._step = run.rows - 1 if run else self._step + 1
        elif math.isfinite(step := numbers.get(self._step_column, math.nan)):
            self._step = int(step)

        directory.mkdir(parents=True, exist_ok=True)  # in case it was deleted during the run
        if self._writer is None:
            # purge_step makes TensorBoard drop what an earlier attempt wrote from this step on.
            self._writer = self._writer_class(str(directory), purge_step=self._step)
        for key, value in numbers.items():
            if not math.isnan(value):
                self._writer.add_scalar(key, float(value), self._step)
        self._writer.flush()

    def close(self) -> None:
        """End the writer's thread. A later row starts a new file."""
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


def _key(directory: StrPath | None) -> tuple[str, Path | None]:
    return "tensorboard", None if directory is None else Path(directory).expanduser().resolve()


def add_tensorboard_output(directory: StrPath | None = None) -> None:
    """Write every row from now on for TensorBoard: by default to `tensorboard` in the directory of
    whichever run logs it. The step is the row's TotalEnvSteps, its Iteration, or else its number.
    """
    key = _key(directory)
    if key[1] is not None:
        key[1].mkdir(parents=True, exist_ok=True)
    state().tabular_outputs.setdefault(key, TensorBoardOutput(key[1]))


def remove_tensorboard_output(directory: StrPath | None = None) -> None:
    """Close the output that `add_tensorboard_output` opened for this directory."""
    output = state().tabular_outputs.pop(_key(directory), None)
    if not isinstance(output, TensorBoardOutput):
        raise InputError(f"{directory or 'the run'} has no TensorBoard output")
    output.close()


@contextmanager
def writing_tensorboard(is_wanted: bool) -> Iterator[None]:
    """Write the rows of the runs in the block for TensorBoard, if that is wanted."""
    if not is_wanted:
        yield
        return
    add_tensorboard_output()
    try:
        yield
    finally:
        remove_tensorboard_output()
