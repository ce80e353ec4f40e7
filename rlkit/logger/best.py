"""Earlier versions of best.pt, which are kept for as long as a snapshot may go back to them.

`best_before_N.pt` is what best.pt held until iteration N replaced it.
"""

import re
from pathlib import Path

from rlkit.run.files import replace_file


def by_iteration(folder: Path, pattern: str) -> dict[int, Path]:
    """Find the files whose names have an iteration in place of the pattern's `*`, in order."""
    numbered = re.compile(re.escape(pattern).replace(r"\*", "([0-9]+)"))
    matches = ((numbered.fullmatch(file.name), file) for file in folder.glob(pattern))
    return dict(sorted((int(match[1]), file) for match, file in matches if match))


def earlier_bests(folder: Path) -> dict[int, Path]:
    return by_iteration(folder, "best_before_*.pt")


def keep_best(best: Path, itr: int, saved_itr: int) -> None:
    """Copy best.pt before `itr` replaces it, if it is the one of the snapshot of `saved_itr`."""
    if best.exists() and max(earlier_bests(best.parent), default=-1) <= saved_itr:
        replace_file(best.with_name(f"best_before_{itr}.pt"), best.read_bytes())


def delete_unneeded_bests(folder: Path) -> None:
    """Delete the versions that no itr_N.pt goes back to. Call it once params.pt is up to date."""
    earlier = earlier_bests(folder)
    kept = list(by_iteration(folder, "itr_*.pt")) if earlier else []
    for itr, file in earlier.items():
        if not kept or kept[0] >= itr:
            file.unlink()
        kept = [later for later in kept if later >= itr]
