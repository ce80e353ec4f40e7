"""When snapshots are written, and under which names."""

import re
import warnings
from pathlib import Path
from typing import Any

from rlkit.checks import check_choice, check_int
from rlkit.logger.state import SNAPSHOT_MODES, state
from rlkit.logger.text import warn
from rlkit.run.context import current
from rlkit.run.files import StrPath, replace_file


def set_snapshot_dir(path: StrPath | None) -> None:
    """Write snapshots to this directory, or nowhere if it is None. `run_experiment` sets it."""
    state().snapshot_dir = None if path is None else Path(path).resolve()


def get_snapshot_dir() -> Path | None:
    """The directory that snapshots go to. Inside `run_experiment`, that is the run's own."""
    return state().snapshot_dir


def set_snapshot_mode(mode: str) -> None:
    """Keep the newest snapshot (`last`), `all`, one at each `gap` as well, or `none`."""
    state().snapshot_mode = check_choice("snapshot_mode", mode, SNAPSHOT_MODES)


def get_snapshot_mode() -> str:
    """Which snapshots are kept; see `set_snapshot_mode`."""
    return state().snapshot_mode


def set_snapshot_gap(gap: int) -> None:
    """Take a snapshot once in this many iterations, unless the mode is `all` or `none`."""
    state().snapshot_gap = check_int("snapshot_gap", gap)


def get_snapshot_gap() -> int:
    """The number of iterations between snapshots."""
    return state().snapshot_gap


def files_due(itr: int, last: bool = False) -> list[str]:
    """The names under which the mode and the gap keep this iteration's snapshot."""
    mode, on_gap = state().snapshot_mode, itr % state().snapshot_gap == 0
    if mode == "none" or state().snapshot_dir is None:
        return []
    # params.pt comes last: once it is there, a resume will not repeat this iteration.
    if mode == "all" or (mode == "gap" and on_gap):
        return [f"itr_{itr}.pt", "params.pt"]
    return ["params.pt"] if on_gap or last else []


def write_snapshot(names: list[str], itr: int, params: dict[str, Any], **resume: Any) -> None:
    from rlkit.run.snapshot_files import BEST, pack_snapshot  # logging alone must not import torch

    directory, run = state().snapshot_dir, current().directory
    if directory is None or not names or current().learners.rank:
        return
    if run is not None:
        if run.rows < run.kept_rows:
            return  # an earlier attempt got further than this
        run.start()
        if "params.pt" in names:
            resume.update(rows=run.rows, row_pending=bool(state().row))
            resume.update(run_id=run.metadata["run_id"], last_row=run.last_row)
    data = pack_snapshot(itr, params, resume, warn)
    directory.mkdir(parents=True, exist_ok=True)
    if run is not None and directory == run.path and BEST in names and run.saved_itr is not None:
        _keep_best(directory / BEST, itr, run.saved_itr)
    for name in names:
        replace_file(directory / name, data)
    if run is not None and directory == run.path and "params.pt" in names:
        run.saved_itr = itr
        _delete_unneeded_bests(directory)
        for action in run.on_write:
            action(True)


def save_itr_params(itr: int, params: dict[str, Any]) -> None:
    """Store `params` for `load_snapshot`, if the mode and the gap call for it at `itr`.

    `load_policy` reads the entry `"policy"`, and `rlkit eval` the entry `"env"` too.
    """
    if not isinstance(params, dict):
        raise TypeError(f"params must be a dict, not a {type(params).__name__}")
    itr = check_int("itr", itr, at_least=0)
    names, run = files_due(itr), current().directory
    if run is not None and run.trained and run.path == state().snapshot_dir:
        warnings.warn(
            "train() writes this run's snapshots, so save_itr_params writes own_params.pt; to add "
            "entries to the snapshots, override get_itr_snapshot",
            stacklevel=2,
        )
        names = ["own_params.pt"]
    state().unsaved = None if names else (itr, params)
    write_snapshot(names, itr, params)


def save_last_params() -> None:
    """Keep the last params of a user's loop that has ended, whatever the gap."""
    if (unsaved := state().unsaved) is not None:
        write_snapshot(files_due(unsaved[0], last=True), *unsaved)


# An earlier best.pt is kept for as long as a snapshot may go back to it: `best_before_N.pt` is what
# best.pt held until iteration N replaced it.


def by_iteration(folder: Path, pattern: str) -> dict[int, Path]:
    """Find the files whose names have an iteration in place of the pattern's `*`, in order."""
    numbered = re.compile(re.escape(pattern).replace(r"\*", "([0-9]+)"))
    matches = ((numbered.fullmatch(file.name), file) for file in folder.glob(pattern))
    return dict(sorted((int(match[1]), file) for match, file in matches if match))


def earlier_bests(folder: Path) -> dict[int, Path]:
    return by_iteration(folder, "best_before_*.pt")


def _keep_best(best: Path, itr: int, saved_itr: int) -> None:
    """Copy best.pt before `itr` replaces it, if it is the one of the snapshot of `saved_itr`."""
    if best.exists() and max(earlier_bests(best.parent), default=-1) <= saved_itr:
        replace_file(best.with_name(f"best_before_{itr}.pt"), best.read_bytes())


def _delete_unneeded_bests(folder: Path) -> None:
    """Delete the versions that no itr_N.pt goes back to. Call it once params.pt is up to date."""
    earlier = earlier_bests(folder)
    kept = list(by_iteration(folder, "itr_*.pt")) if earlier else []
    for itr, file in earlier.items():
        if not kept or kept[0] >= itr:
            file.unlink()
        kept = [later for later in kept if later >= itr]
