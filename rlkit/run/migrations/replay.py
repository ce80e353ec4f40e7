"""The lists of replay files in older formats."""

from collections.abc import Sequence
from typing import Any


def upgrade_replay_files(files: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    """Format 1 has no checksums."""
    return [(*file, None)[:4] for file in files]
