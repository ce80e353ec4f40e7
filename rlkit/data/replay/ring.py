"""A ring of rows that link to the rows before and after them in their episodes."""

from collections.abc import Iterable
from functools import cache
from typing import Any, NoReturn

import numpy as np

from rlkit.arrays import library_of, on_host, take
from rlkit.checks import InputError
from rlkit.data.replay.placement import Device, cast, dtype_of, placed, zeros_like_rows
from rlkit.types import Array, Columns

# In place of a link: the episode begins here; or it has more steps, which the ring does not hold.
START, UNKNOWN = -1, -2


@cache
def _dtype_for(stored: np.dtype, new: np.dtype) -> np.dtype:
    """The dtype in which a column holds both. Whole numbers join floats in the floats' dtype."""
    if (stored.kind == "f") == (new.kind == "f"):
        return np.promote_types(stored, new)
    return stored if stored.kind == "f" else new


def missing_like(column: Array, n: int) -> np.ndarray:
    """n rows of nan, for steps that lack this column."""
    dtype = dtype_of(column) if dtype_of(column).kind == "f" else np.float32
    return np.full((n, *column.shape[1:]), np.nan, dtype)


class Ring:
    """Rows have serial numbers. A row holds an observation, and the step that led to it.

    So episodes of many envs may be interleaved, and no observation is stored twice. A step is
    usable while the ring holds the `history` observations before its row, or all since the start.

    The columns may be tensors on a `device`. The links and `usable` are always NumPy's, so the host
    keeps the books without a read. The device has a copy of the links, for sampling.
    """

    device: Device = None
    n_given = 0  # the first rows came from a dataset, so a run need not save them
    _device_links: Array = None  # "before" and `after`, (2, capacity)

    def __init__(self, capacity: int, history: int) -> None:
        self.capacity, self.history = capacity, history
        self.columns: Columns = {}  # "before" holds the links
        self.after = np.full(capacity, UNKNOWN)
        self.usable = np.zeros(capacity, bool)
        self.n_usable = 0
        self.first = self.stop = 0  # the serial numbers that it holds

    def __getitem__(self, key: tuple[str, Array]) -> Array:
        return take(self.columns[key[0]], key[1] % self.capacity)

    def previous(self, serials: Array) -> Array:
        """The rows before these. Both are on the ring's device, as are those of `following`."""
        links = self.columns["before"] if self.device is None else self._device_links[0]
        return take(links, serials % self.capacity)

    def following(self, serials: Array) -> Array:
        links = self.after if self.device is None else self._device_links[1]
        return take(links, serials % self.capacity)

    def rows(self, start: int, stop: int) -> Columns:
        """A copy of these rows, as NumPy's arrays."""
        slots = np.arange(start, stop) % self.capacity
        return {name: on_host(take(column, slots)) for name, column in self.columns.items()}

    def move_to(self, device: Device) -> None:
        """Keep the columns as tensors on this device."""
        links = np.stack([self.columns.get("before", self.after), self.after])
        self.columns, (self._device_links,) = _placed(device, self.columns), placed(device, links)
        self.device = device

    def serials(self, slots: Array) -> Array:
        return self.first + (slots - self.first) % self.capacity

    def align(self, rows: Columns, names: Iterable[str]) -> Columns:
        """Make the rows and the ring agree on these columns. Whichever lacks one gets it as nan."""
        rows = dict(rows)
        for name in names if self.columns else ():
            if name in rows and name not in self.columns:
                missing = {name: missing_like(rows[name], self.capacity)}
                self.columns |= _placed(self.device, missing)
            elif name in self.columns and name not in rows:
                rows[name] = missing_like(self.columns[name], len(rows["rewards"]))
        return rows

    def _make_columns_for(self, rows: Columns) -> None:
        """Allocate the columns for the first rows. Later rows must fit them, but may widen them.

        Afterwards each of `rows` has the dtype of its column.
        """
        if not self.columns:
            for name, column in rows.items():
                self.columns[name] = zeros_like_rows(column, self.capacity)
        stored = self.columns
        if stored.keys() != rows.keys():
            self._refuse(rows)
        for name, column in rows.items():
            if stored[name].shape[1:] != column.shape[1:]:
                self._refuse(rows)
        for name, column in rows.items():
            if stored[name].dtype != column.dtype:
                dtype = _dtype_for(dtype_of(stored[name]), dtype_of(column))
                stored[name], rows[name] = cast(stored[name], dtype), cast(column, dtype)

    def _refuse(self, rows: Columns) -> NoReturn:
        old, new = [{k: tuple(v.shape[1:]) for k, v in t.items()} for t in (self.columns, rows)]
        name = next(name for name in old | new if old.get(name) != new.get(name))
        was, now = (
            f"the shape {shapes[name]} at each step" if name in shapes else "been missing"
            for shapes in (old, new)
        )
        raise InputError(f"in the buffer {name!r} has {was}, but in the new steps {now}")

    def append(self, rows: Columns) -> np.ndarray:
        """Add rows, overwriting the oldest. Returns the slots whose `usable` may have changed."""
        self._make_columns_for(rows := _placed(self.device, rows))
        stop = self.stop + len(rows["before"])
        first = max(self.first, stop - self.capacity)
        affected, lost = [], np.arange(self.first, min(first, self.stop))
        for _ in range(self.history if len(lost) else 0):
            lost = self.after[lost % self.capacity]
            lost = lost[lost >= 0]
            affected.append(lost[lost >= first] % self.capacity)

        new = np.arange(max(first, self.stop), stop)
        slots, kept = new % self.capacity, slice(-len(new), None)
        self.first, self.stop = first, stop
        before = self.columns["before"][slots] = rows.pop("before")[kept]
        self.after[slots] = UNKNOWN
        is_held = before >= first
        continued = before[is_held] % self.capacity
        self.after[continued] = new[is_held]
        targets = slots if self.device is None else self._upload_links(slots, continued)
        for name, column in rows.items():
            self.columns[name][targets] = column[kept]

        # A new row is unusable if it reaches back to a lost one, and so is any older row that does.
        usable = self._has_history(before)
        self.n_usable += int(np.count_nonzero(usable) - np.count_nonzero(self.usable[slots]))
        self.usable[slots] = usable
        for orphans in affected:
            self.n_usable -= int(np.count_nonzero(self.usable[orphans]))
            self.usable[orphans] = False
        return np.concatenate([*affected, slots])

    def _upload_links(self, slots: np.ndarray, continued: np.ndarray) -> Array:
        """Copy the links in all these slots to the device. Returns the first `slots` there."""
        changed = np.concatenate([slots, continued])  # one that repeats gets the same links twice
        links = np.stack([self.columns["before"][changed], self.after[changed]])
        changed, links = placed(self.device, changed, links)
        self._device_links[:, changed] = links
        return changed[: len(slots)]

    def _has_history(self, before: np.ndarray) -> np.ndarray:
        """Whether the rows with these links are steps whose earlier frames the ring holds."""
        whole = before >= self.first
        for _ in range(self.history - 1):
            before = np.where(before >= self.first, self["before", before], before)
            whole &= (before == START) | (before >= self.first)
        return whole

    def stacks(self, serials: Array) -> Array:
        """Each row and those before it, (n, history). An episode's first row is repeated."""
        if self.history == 1:
            return serials[:, None]
        stack, xp = [serials], library_of(serials)
        for _ in range(self.history - 1):
            before = self.previous(stack[0])
            stack.insert(0, xp.where(before == START, stack[0], before))
        return xp.stack(stack, 1)

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("device", "_device_links")}
        return state | {"columns": {name: on_host(x) for name, x in self.columns.items()}}


def _placed(device: Device, rows: Columns) -> Columns:
    """The rows, with all but their links on the device."""
    if device is None:
        return dict(rows)
    names = [name for name in rows if name != "before"]
    return rows | dict(zip(names, placed(device, *map(rows.get, names)), strict=True))
