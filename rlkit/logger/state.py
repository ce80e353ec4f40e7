"""What the logger remembers between calls. Each run has a separate state."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

Cell = int | float | str
# One line of progress.csv, by the names of its columns. It has a `Cell` for each, but a row that
# is still being recorded also has `Unread` ones, until it is given to `read_cells`.
Row = dict[str, Any]
# What a call records while it runs: each column, its value, and whether that counts towards a mean.
Recorded = list[tuple[str, Any, bool]]

SNAPSHOT_MODES = ("last", "all", "gap", "none")
CONSOLES = ("table", "line", "none")


class Unread(list[tuple[Any, int]]):
    """The mean of numbers that may lie on a GPU, each with the times that it counts."""


class Requirement(str):
    """An error's message. It takes a column's place for a condition that lies on a GPU."""


class Output(Protocol):
    def write(self, row: Row) -> None: ...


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
    tabular_outputs: dict[object, Output] = field(default_factory=dict)
    row: Row = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # of the values in a cell that is a mean
    requirements: Row = field(default_factory=dict)  # the share of the times that each was met
    collected: Recorded | None = None  # while a loss runs, this takes the place of the row
    iteration: object = field(default_factory=object)  # a token that changes with each row
    algorithm: Any = None  # the one whose `train` is running
    snapshot_dir: Path | None = None
    snapshot_mode: str = "last"
    snapshot_gap: int = 1
    unsaved: tuple[int, dict[str, Any]] | None = None  # the newest params that the gap passed over


states = [State()]


def state() -> State:
    return states[-1]
