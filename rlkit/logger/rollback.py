"""Making a run's files agree with the snapshot from which it goes on. Nothing is deleted."""

import io
import itertools
import math
from contextlib import suppress
from pathlib import Path

import torch

from rlkit.checks import InputError
from rlkit.logger.csv_output import column_names, csv_table, json_lines
from rlkit.logger.saving import by_iteration, earlier_bests
from rlkit.logger.state import Row
from rlkit.logger.text import log
from rlkit.run.directory import METADATA, ROWS, RunDirectory
from rlkit.run.files import replace_file
from rlkit.run.snapshot_files import BEST, read_snapshot


def roll_back(run: RunDirectory, rows: list[Row]) -> None:
    """Set aside all that came after the snapshot: rows, kept snapshots, videos and best.pt.

    If a kill stops this halfway, the next resume finishes it.
    """
    places = (
        (run.path / f"dropped_rows_{n}.csv", run.path / f"dropped_{n}") for n in itertools.count(1)
    )
    table, folder = next(pair for pair in places if not any(map(Path.exists, pair)))
    itr = _saved_itr(run)
    if later_rows := rows[run.kept_rows :]:
        replace_file(table, csv_table(later_rows, column_names(rows)))
        log(f"The rows after the snapshot will be computed again; the old ones are in {table}")
    if snapshots := later_snapshots(run):
        folder.mkdir()
        replace_file(folder / ROWS, json_lines(rows))  # those snapshots resume only with these
        replace_file(folder / METADATA, run.earlier_metadata)  # it says when each change came
        _move(snapshots, folder)
    if run.resumed and "algorithm" in run.metadata:  # in a user's own loop, these are the user's
        for pattern in ("itr_*.mp4", "itr_*.gif"):
            _move(_after(itr, by_iteration(run.path / "videos", pattern)), folder / "videos")
        _restore_best(run.path / BEST, itr, folder)
        if not (run.path / BEST).exists():
            _rebuild_best(run.path / BEST, rows[: run.kept_rows])
    if folder.exists():
        log(f"The files that were written after the snapshot are now in {folder}")


def later_snapshots(run: RunDirectory) -> list[Path]:
    """List the kept snapshots that are newer than params.pt, as they are after a user goes back."""
    return _after(_saved_itr(run), by_iteration(run.path, "itr_*.pt"))


def _saved_itr(run: RunDirectory) -> int:
    return -1 if run.saved_itr is None else run.saved_itr


def _restore_best(best: Path, itr: int, folder: Path) -> None:
    versions = _after(itr, earlier_bests(best.parent))
    if best.exists() and (versions or _is_later(best, itr)):
        _move([best], folder)
    if versions and not _is_later(versions[0], itr):
        replace_file(best, versions[0].read_bytes())
    _move(versions[::-1], folder)  # the first goes last, since a second try would need it


def _rebuild_best(best: Path, rows: list[Row]) -> None:
    """Make best.pt from the snapshot of the best row's iteration, if that one was kept."""
    returns = {row.get("Iteration"): row.get("EvalAverageReturn") for row in rows}
    numbers = {itr: r for itr, r in returns.items() if isinstance(r, float) and not math.isnan(r)}
    itr = max(numbers, key=numbers.__getitem__, default=None)
    with suppress(FileNotFoundError, InputError):
        content = read_snapshot(best.with_name(f"itr_{itr}.pt"))
        content["params"]["eval_return"] = numbers[itr]
        torch.save(content, stream := io.BytesIO())
        replace_file(best, stream.getvalue())


def _is_later(snapshot: Path, itr: int) -> bool:
    try:
        return bool(read_snapshot(snapshot)["itr"] > itr)
    except InputError:  # a resume does not need best.pt, so a damaged one must not stop it
        return False


def _after(itr: int, files: dict[int, Path]) -> list[Path]:
    return [file for number, file in files.items() if number > itr]


def _move(files: list[Path], folder: Path) -> None:
    for file in files:
        folder.mkdir(parents=True, exist_ok=True)
        file.rename(folder / file.name)
