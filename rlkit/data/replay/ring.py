"""A ring of rows that link to the rows before and after them in their episodes."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from rlkit.checks import InputError
from rlkit.types import Columns

# In place of a link: the episode begins here; or it has more steps, which the ring does not hold.
START, UNKNOWN = -1, -2


@cache
def _dtype_for(stored: np.dtype, new: np.dtype) -> np.dtype:
    """The dtype in which a column holds both. Whole numbers join floats in the floats' dtype."""
    if (stored.kind == "f") == (new.kind == "f"):
        return np.promote_types(stored, new)
    return stored if stored.kind == "f" else new


def missing_like(column: np.ndarray, n: int) -> np.ndarray:
    """n rows of nan, for steps that lack this column."""
    dtype = column.dtype if column.dtype.kind == "f" else np.float32
    return np.full((n, *column.shape[1:]), np.nan, dtype)


class Ring:
    """Rows have serial numbers. A row holds an observation, and the step that led to it.

    So episodes of many envs may be interleaved, and no observation is stored twice. A step is
    usable while the ring holds the `history` observations before its row, or all since the start.
    """

    def __init__(self, capacity: int, history: int) -> None:
        self.capacity, self.history = capacity, history
        self.columns: Columns = {}  # "before" holds the links
        self.after = np.full(capacity, UNKNOWN)
        self.usable = np.zeros(capacity, bool)
        self.n_usable = 0
        self.first = self.stop = 0  # the serial numbers that it holds

    def __getitem__(self, key: tuple[str, np.ndarray]) -> np.ndarray:
        return self.columns[key[0]].take(key[1] % self.capacity, 0)

    def rows(self, start: int, stop: int) -> Columns:
        slots = np.arange(start, stop) % self.capacity
        return {name: column[slots] for name, column in self.columns.items()}

    def serials(self, slots: np.ndarray) -> np.ndarray:
        return self.first + (slots - self.first) % self.capacity

    def align(self, rows: Columns, names: Iterable[str]) -> Columns:
        """Make the rows and the ring agree on these columns. Whichever lacks one gets it as nan."""
        rows = dict(rows)
        for name in names if self.columns else ():
            if name in rows and name not in self.columns:
                self.columns[name] = missing_like(rows[name], self.capacity)
            elif name in self.columns and name not in rows:
                rows[name] = missing_like(self.columns[name], len(rows["rewards"]))
        return rows

    def _make_columns_for(self, rows: Columns) -> None:
        """Allocate the columns for the first rows. Later rows must fit them, but may widen them."""
        if not self.columns:
            for name, column in rows.items():
                self.columns[name] = np.zeros((self.capacity, *column.shape[1:]), column.dtype)
        old, new = [{k: v.shape[1:] for k, v in table.items()} for table in (self.columns, rows)]
        if old != new:
            name = next(name for name in old | new if old.get(name) != new.get(name))
            was, now = (
                f"the shape {shapes[name]} at each step" if name in shapes else "been missing"
                for shapes in (old, new)
            )
            raise InputError(f"in the buffer {name!r} has {was}, but in the new steps {now}")
        for name, column in rows.items():
            if (stored := self.columns[name]).dtype != column.dtype:
                dtype = _dtype_for(stored.dtype, column.dtype)
                self.columns[name] = stored.astype(dtype, copy=False)

    def append(self, rows: Columns) -> np.ndarray:
        """Add rows, overwriting the oldest. Returns the slots whose `usable` may have changed."""
        self._make_columns_for(rows)
        stop = self.stop + len(rows["before"])
        first = max(self.first, stop - self.capacity)
        affected, lost = [], np.arange(self.first, min(first, self.stop))
        for _ in range(self.history if len(lost) else 0):
            lost = self.after[lost % self.capacity]
            lost = lost[lost >= 0]
            affected.append(lost[lost >= first] % self.capacity)

        new = np.arange(max(first, self.stop), stop)
        slots, kept = new % self.capacity, slice(-len(new), None)
        for name, column in rows.items():
            self.columns[name][slots] = column[kept]
        self.first, self.stop = first, stop
        before = rows["before"][kept]
        self.after[slots] = UNKNOWN
        is_held = before >= first
        self.after[before[is_held] % self.capacity] = new[is_held]

        # A new row is unusable if it reaches back to a lost one, and so is any older row that does.
        usable = self._has_history(before)
        self.n_usable += int(np.count_nonzero(usable) - np.count_nonzero(self.usable[slots]))
        self.usable[slots] = usable
        for orphans in affected:
            self.n_usable -= int(np.count_nonzero(self.usable[orphans]))
            self.usable[orphans] = False
        return np.concatenate([*affected, slots])

    def _has_history(self, before: np.ndarray) -> np.ndarray:
        """Whether the rows with these links are steps whose earlier frames the ring holds."""
        whole = before >= self.first
        for _ in range(self.history - 1):
            before = np.where(before >= self.first, self["before", before], before)
            whole &= (before == START) | (before >= self.first)
        return whole

    def stacks(self, serials: np.ndarray) -> np.ndarray:
        """Each row and those before it, (n, history). An episode's first row is repeated."""
        if self.history == 1:
            return serials[:, None]
        stack = [serials]
        for _ in range(self.history - 1):
            before = self["before", stack[0]]
            stack.insert(0, np.where(before == START, stack[0], before))
        return np.stack(stack, 1)
