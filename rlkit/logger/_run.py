"""Pointing the logger at a run's directory."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rlkit._checks import InputError
from rlkit.logger._csv import Cell, CsvOutput
from rlkit.logger._state import State, states
from rlkit.logger._text import write_to_files
from rlkit.run.directory import DEBUG_LOG, PROGRESS, RunDirectory


class _Progress(CsvOutput):
    """progress.csv, in which every row stands once, however often the run was resumed."""

    def __init__(self, run: RunDirectory) -> None:
        super().__init__(run.path / PROGRESS)
        self._run = run
        if run.snapshot is not None:
            resume, found = run.snapshot["resume"], len(self.read()[1])
            if found < resume["rows"]:
                raise InputError(
                    f"cannot resume: {self.path} has {found} rows, but had {resume['rows']} when "
                    "the snapshot was written; put the whole file back"
                )
            # A user's loop may save its snapshot just before it dumps that iteration's row.
            run.kept_rows = min(found, resume["rows"] + resume["row_pending"])
        run.on_start.append(self._drop_rows_after_snapshot)

    def _drop_rows_after_snapshot(self) -> None:
        self.rewrite(self._run.kept_rows)

    def write(self, row: dict[str, Cell]) -> None:
        if self._run.rows >= self._run.kept_rows:
            self._run.start()
            super().write(row)
        self._run.rows += 1


@contextmanager
def logging_to(run: RunDirectory, name: str, mode: str, gap: int) -> Iterator[None]:
    outer, progress = states[-1], _Progress(run)
    states.append(
        State(
            prefixes=[*outer.prefixes, f"[{name}] "],
            text_outputs=[*outer.text_outputs, run.path / DEBUG_LOG],
            tabular_outputs=outer.tabular_outputs | {progress.path: progress},
            snapshot_dir=run.path,
            snapshot_mode=mode,
            snapshot_gap=gap,
        )
    )
    try:
        yield
    except Exception:
        with suppress(OSError):
            write_to_files(traceback.format_exc())
        raise
    finally:
        states.pop()
