"""What a simulator reports in `extras["log"]`, as columns."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlkit.arrays import all_on_host, as_array, copied, is_numeric, is_tensor
from rlkit.types import Array

Log = Mapping[str, Any] | None


class SimulatorLog:
    """Collects the entries that each step reports anew, without waiting for the device.

    Isaac Lab leaves its log in place until the next row resets. So an entry counts only if its
    dict, its object or its value is another than at the step before.
    """

    not_saved = ("_entries",)

    def __init__(self) -> None:
        self._log: Log = None
        self._entries: dict[str, tuple[Any, Any]] = {}  # each value, and a copy of it
        self._reports: list[tuple[str, Any, Any]] = []  # a key, a value, and one that it may repeat
        self._episodes: list[tuple[str, Array, Array]] = []  # a key, and the rows' values and ends

    def add(self, log: Log) -> None:
        before, self._entries = self._entries if log is self._log else {}, {}
        self._log = log
        for key, value in (log or {}).items():
            self._entries[key] = value, (copy := _copy(value))
            old, old_copy = before.get(key, (None, None))
            self._reports.append((_column_for(str(key)), copy, old_copy if value is old else None))

    def skip(self, log: Log = None) -> None:
        """Note a log that no new step has reported: that of a reset, or else the last one."""
        self.add(self._log if log is None else log)
        self._reports.clear()

    def add_episodes(self, totals: Mapping[str, Array], has_ended: Array) -> None:
        """Add ManiSkill's totals, each (num_envs,), of the rows whose episodes have ended."""
        self._episodes += [(f"episode/{key}", copied(x), has_ended) for key, x in totals.items()]

    def take(self) -> dict[str, list[float]]:
        """The numbers that each column has been given since the last call."""
        reports, episodes = all_on_host((self._reports, self._episodes))
        self._reports, self._episodes = [], []
        columns = defaultdict(list)
        for key, value, old in reports:
            array = as_array(value)
            if is_numeric(array) and array.size and not np.array_equal(array, old):
                columns[key].append(float(array.mean()))
        for key, values, has_ended in episodes:
            columns[key] += values[has_ended].astype(float).tolist()
        return {key: numbers for key, numbers in columns.items() if numbers}


def _column_for(key: str) -> str:
    """A name of the form of rlkit's own columns gets a prefix, so that both are kept."""
    return f"Log/{key}" if key.isalpha() and key[0].isupper() else key


def _copy(value: Any) -> Any:
    return copied(value) if is_tensor(value) or isinstance(value, np.ndarray) else value
