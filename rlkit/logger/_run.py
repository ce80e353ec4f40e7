"""Pointing the logger at a run's directory."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rlkit._checks import InputError
from rlkit.logger._csv import Cell, CsvOutput, as_text
from rlkit.logger._snapshots import save_last_params
from rlkit.logger._state import State, states
from rlkit.logger._text import log, write_to_files
from rlkit.run.directory import DEBUG_LOG, PROGRESS, RunDirectory, is_interruption


class _Progress(CsvOutput):
    """progress.csv, in which every row stands once, however often the run was resumed."""

    def __init__(self, run: RunDirectory) -> None:
        super().__init__(run.path / PROGRESS)
        self._run = run
        header, rows = self.read()
        found = len(rows)
        # A user's own loop may resume from files of its own, or start again from its seed. Its
        # first row tells which.
        own_loop = rows and "algorithm" not in run.metadata
        self._first_row = dict(zip(header, rows[0], strict=False)) if own_loop else None
        if run.snapshot is None:
            run.kept_rows = found if own_loop else 0
        else:
            resume = run.snapshot["resume"]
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
        first, self._first_row = self._first_row, None
        if first and any(first.get(k) != v for k, v in as_text(row).items() if "Time" not in k):
            self._run.skip_to_snapshot()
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
        save_last_params()
    except Exception:
        with suppress(OSError):
            write_to_files(traceback.format_exc())
        raise
    except BaseException as error:
        if is_interruption(error):
            with suppress(OSError):
                log(f"Interrupted. {run.way_on()}")
        raise
    finally:
        states.pop()
