"""What the logger remembers between calls. Each run has a separate state."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rlkit.logger.csv_output import Cell

SNAPSHOT_MODES = ("last", "all", "gap", "none")
CONSOLES = ("table", "line", "none")


class Output(Protocol):
    def write(self, row: dict[str, Cell]) -> None: ...


@dataclass
class State:
    console: str = "table"
    prefixes: list[str] = field(default_factory=list)
    text_outputs: list[Path] = field(default_factory=list)
    held_lines: dict[Path, list[str]] = field(default_factory=dict)  # not to be written yet
    warned: set[str] = field(default_factory=set)
    said: set[str] = field(default_factory=set)
    # The weights that this iteration's losses reach outside their optimizers, each with a copy.
    outside_weights: dict[Any, Any] = field(default_factory=dict)
    tabular_prefixes: list[str] = field(default_factory=list)
    tabular_outputs: dict[Any, Output] = field(default_factory=dict)
    row: dict[str, Cell] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # of the values in a cell that is a mean
    collected: list[tuple[str, Any]] | None = None  # what a loss records, while it runs
    iteration: object = field(default_factory=object)  # a token that changes with each row
    algorithm: Any = None  # the one whose `train` is running
    snapshot_dir: Path | None = None
    snapshot_mode: str = "last"
    snapshot_gap: int = 1
    unsaved: tuple[int, dict[str, Any]] | None = None  # the newest params that the gap passed over


states = [State()]


def state() -> State:
    return states[-1]
