"""The totals of episodes, summed over the paths that batches have cut them into.

The work is done on a table, a dict of arrays with a row for each segment of an episode. Its
columns `env_index`, `start`, `stop` and `ends` say where a segment lies, and `path_id` when it was
sampled. When segments are merged, a column whose name begins with "max" keeps its largest value,
and any other is summed.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from rlkit.arrays import (
    all_on_host,
    as_array,
    astype,
    copied,
    is_numeric,
    is_tensor,
    library_of,
    like,
    map_leaves,
    on_host,
    reduce_segments,
    take,
)
from rlkit.data.lazy_list import LazyList
from rlkit.data.paths import BATCH_SHIFT, LAST_ROWS, SAMPLER_SHIFT, SCORED, PathArrays, PathBatch
from rlkit.data.teams import agent_columns, team_segments, team_totals
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.tasks.rl2 import TRIAL_RETURNS
from rlkit.envs.values import one_number
from rlkit.logger.text import warn
from rlkit.types import Array, Columns, Episode, Path, PlainData

Table = dict[str, np.ndarray]
_ALWAYS = {"return": float, "discounted_return": float, "length": int, "env_index": int}
_NOT_FOR_TOTALS = {*LAST_ROWS, *LAST_ROWS.values(), "actions", "agent_infos", SCORED}
_PLACE = {"env_index": int, "start": int, "stop": int, "ends": bool, "path_id": int}


class Episodes(LazyList, PlainData):
    """Finished episodes. It is also a list with a dict for each, which is made on first use.

    `totals` has an array (episodes,) under `return`, `discounted_return`, `length` and `env_index`,
    and a dict of such arrays under `info_sums`. Some envs add `success`, `agent_returns`, or the
    returns of a trial's first and last episode. An episode that lacks one of those has nan.
    With several tasks, `task` has the name of each episode's.
    """

    _totals: Columns

    @classmethod
    def from_totals(cls, totals: Columns) -> Self:
        episodes = cls()
        episodes._totals = totals
        episodes._hold_places(len(totals["return"]))
        return episodes

    @classmethod
    def join(cls, groups: Iterable[Sequence[Episode]]) -> Self:
        """The episodes of all the groups, which may also be plain lists."""
        parts = [(g if isinstance(g, Episodes) else cls(g)).totals for g in groups if len(g)]
        if not parts:
            return cls()
        return cls.from_totals(_stacked(parts, [len(part["return"]) for part in parts]))

    @property
    def totals(self) -> Columns:
        if not self._has_dicts:
            return self._totals
        nothing: Columns = {key: np.zeros(0, dtype) for key, dtype in _ALWAYS.items()}
        return nothing | {"info_sums": {}} | _columns_of(self)

    def in_env_order(self) -> Self:
        order = self.totals["env_index"].argsort(kind="stable")
        return self.from_totals(map_leaves(lambda column: column[order], self.totals))

    def to_plain_data(self) -> dict[str, Any]:
        return {"episodes": list(self)}

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        return cls(plain["episodes"])

    def _cut(self) -> list[Episode]:
        episodes = _rows_of(self._totals, len(self))
        for episode in episodes:
            for key in ("success", *TRIAL_RETURNS):
                if np.isnan(episode.get(key, 0)):
                    del episode[key]
            if "success" in episode:
                episode["success"] = bool(episode["success"])
        return episodes


def _rows_of(columns: Columns, n: int) -> list[dict[Any, Any]]:
    values = {k: _rows_of(c, n) if isinstance(c, dict) else c.tolist() for k, c in columns.items()}
    return [{key: column[row] for key, column in values.items()} for row in range(n)]


def _columns_of(rows: Sequence[Mapping[Any, Any]]) -> Columns:
    columns: Columns = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        if any(isinstance(row.get(key), dict) for row in rows):
            columns[key] = _columns_of([row.get(key, {}) for row in rows])
        else:
            columns[key] = as_array([row.get(key, np.nan) for row in rows])
    return columns


def _stacked(tables: Sequence[Columns], sizes: Sequence[int]) -> Columns:
    """One table of all the rows. A column that some tables lack is nan in their rows."""
    joined: Columns = {}
    for key, example in {key: column for table in tables for key, column in table.items()}.items():
        if isinstance(example, dict):
            joined[key] = _stacked([table.get(key, {}) for table in tables], sizes)
        else:
            pairs = zip(tables, sizes, strict=True)
            joined[key] = np.concatenate([t[key] if key in t else [np.nan] * n for t, n in pairs])
    return joined


class EpisodeTracker:
    """Sums each episode over its paths, whichever batches they are in."""

    def __init__(self) -> None:
        # The episodes that have begun and not ended, each as one segment.
        self.running: Table = {key: np.zeros(0, dtype) for key, dtype in _PLACE.items()}

    def state_dict(self) -> dict[str, Table]:
        return {"running": self.running}

    def load_state_dict(self, state: dict[str, Table]) -> None:
        self.running = state["running"]

    def add(self, paths: Sequence[Path], discount: float, env: EnvRecipe) -> Episodes:
        """The episodes that end in these paths of the env, in the order of their last paths.

        The paths may be in any order. An episode of which a part went elsewhere is left out, since
        its sums would be wrong.
        """
        if not (paths := PathBatch.from_paths(paths)):
            return Episodes()
        if env.agents:
            paths, places, firsts = _team_segments(paths)
            table = _segments(paths, discount, "team_timesteps")
            table |= agent_columns(paths, table, self.running, discount, len(env.agents))
            table = _merged(table | places, firsts)
        else:
            table = _sampling_order(paths) | _segments(paths, discount, "timesteps")
        table, same_stream = self._after_running(table)
        continues = same_stream & (table["start"][1:] == table["stop"][:-1]) & ~table["ends"][:-1]
        firsts = np.append(True, ~continues).nonzero()[0]
        is_latest = np.logical_or.reduceat(np.append(~same_stream, True), firsts)
        table = _merged(table, firsts)
        place, is_repeat = table.pop("max place"), table.pop("max repeats") > 0
        is_whole, ends = table["start"] == 0, table["ends"]
        goes_on = is_whole & ~ends & is_latest & ~is_repeat
        self.running = {key: column[goes_on] for key, column in table.items()}
        ended = (is_whole & ends).nonzero()[0]
        ended = ended[place[ended].argsort()]
        table = {key: column[ended] for key, column in table.items()}
        if env.tasks:
            names = np.array(list(env.tasks))
            task = names[table["env_index"] % len(names)]
            return Episodes.from_totals(_totals(table) | {"task": task})
        return Episodes.from_totals(
            _totals(table) | (team_totals(table, env) if env.agents else {})
        )

    def _after_running(self, table: Table) -> tuple[Table, np.ndarray]:
        """Add the running episodes to the segments, and sort each env's as they were sampled.

        Also returns whether each row but the last is followed by one of the same env and sampler.
        """
        n_running, n_new, is_numbered = (
            len(self.running["stop"]),
            len(table["stop"]),
            table["path_id"][0] >= 0,
        )
        if n_running:
            running = self.running | dict.fromkeys(
                ("max place", "max repeats"), np.zeros(n_running, int)
            )
            running["path_id"] = np.where(is_numbered, running["path_id"], -1)
            table = _stacked([running, table], (n_running, n_new))
        is_old = np.arange(n_running + n_new) < n_running
        keys = is_old == is_numbered, table["path_id"], table["max repeats"], table["env_index"]
        order = np.lexsort((table["start"] * is_numbered, *keys))  # a path's pieces share its id
        table, is_old = {key: column[order] for key, column in table.items()}, is_old[order]
        envs, repeats, samplers = (
            table["env_index"],
            table["max repeats"],
            table["path_id"] >> SAMPLER_SHIFT,
        )
        same_stream = (envs[1:] == envs[:-1]) & (repeats[1:] == repeats[:-1])
        same_stream &= (samplers[1:] == samplers[:-1]) | (samplers[:-1] < 0)
        # A sampler that starts afresh counts from 0 again, so no old row ends a new episode.
        return table, same_stream & (is_old[:-1] | ~is_old[1:])


def _sampling_order(paths: PathBatch) -> Table:
    """For each path: its id, its place in the batch, and how many before it are the same.

    Unless all paths have an id, none counts, and they are taken in the order in which they come.
    """
    ids, places = paths.path_ids, np.arange(len(paths))
    repeats = np.zeros_like(places)
    if ids.min() < 0:
        ids = repeats - 1
    elif (ids[1:] <= ids[:-1]).any():
        # The pieces that a hook has cut a path into have its id too, but each begins elsewhere.
        starts = on_host(take(paths.steps["timesteps"], np.append(0, paths.stops[:-1])))
        kinds = np.unique(np.stack([ids, starts], 1), axis=0, return_inverse=True)[1].ravel()
        order = kinds.argsort(kind="stable")
        repeats[order] = places - kinds[order].searchsorted(kinds[order])
    return {"path_id": ids, "max place": places, "max repeats": repeats}


def _team_segments(paths: PathBatch) -> tuple[PathBatch, Table, np.ndarray]:
    """A team's paths as they were sampled, the places of their segments, and where those begin."""
    table = _sampling_order(paths)
    order = np.lexsort((table["path_id"], table["max repeats"]))
    if (order != table["max place"]).any():
        paths = PathBatch(map(list(paths).__getitem__, order))
        table = {key: column[order] for key, column in table.items()}
    begins_batch = np.diff([table["path_id"] >> BATCH_SHIFT, table["max repeats"]]).any(0)
    places, begins_segment = team_segments(paths)
    return paths, table | places, np.append(True, begins_batch | begins_segment).nonzero()[0]


def copy_for_totals(paths: PathBatch) -> PathBatch:
    """A copy of what a tracker reads, so that it can take many small batches in one call later."""
    if (arrays := paths.held_arrays) is None:
        return PathBatch(
            {key: copy.deepcopy(path[key]) for key in path if key not in _NOT_FOR_TOTALS}
            for path in paths
        )
    steps = {key: arrays.steps[key] for key in arrays.steps if key not in _NOT_FOR_TOTALS}
    endings = {key: arrays.endings[key] for key in arrays.endings if key not in _NOT_FOR_TOTALS}
    endings["path_id"] = paths.path_ids
    return PathBatch.from_held(PathArrays(map_leaves(copied, steps), arrays.stops, endings))


def count_env_steps(paths: PathBatch, env: EnvRecipe) -> int:
    """The steps that the envs took, however many agents acted in each."""
    if not (env.agents and paths):
        return paths.n_steps
    _, table, firsts = _team_segments(paths)
    table = _merged(table, firsts)
    return int((table["stop"] - table["start"]).sum())


def _merged(table: Table, firsts: np.ndarray) -> Table:
    """A row for each run of rows. The runs begin at `firsts`."""
    merged = {}
    for key, column in table.items():
        if key in _PLACE or key.startswith("max "):
            merged[key] = (np.fmin if key == "start" else np.fmax).reduceat(column, firsts)
        else:
            merged[key] = np.add.reduceat(np.where(column == column, column, 0), firsts)
    return merged


def _segments(paths: PathBatch, discount: float, clock: str) -> Table:
    """A row for each path. `clock` is the key that counts the steps of the episode.

    The steps are summed where they are, and only this table goes to the host.
    """
    steps, stops = paths.steps, paths.stops
    timesteps, rewards = steps[clock], astype(steps["rewards"], float).reshape(-1)
    where, times = library_of(rewards).where, astype(timesteps, float)
    sums, maxima = {"return": rewards, "discounted_return": rewards * discount**times}, {}
    for key, column in _scalar_infos(steps.get("env_infos", {})):
        values = like(rewards, column)
        is_reported = values == values  # nan marks the steps that lacked the key
        sums[f"info {key}"] = where(is_reported, values, 0.0)
        # The two names come with two conventions: reached at any step, and held at the last.
        if key == "success":
            maxima["max success"] = astype(is_reported & (values != 0), float)
        elif key == "is_success":
            # The latest report is the largest. It is odd if any agent failed at that step.
            maxima["max report of success"] = where(is_reported, 2 * times + (values == 0), -1)
        elif key in TRIAL_RETURNS:
            maxima[f"max {key}"] = values
    table = {
        "env_index": paths.env_indices,
        "start": timesteps[np.concatenate([[0], stops[:-1]])],
        "stop": timesteps[stops - 1] + 1,
        "ends": paths.terminated | paths.truncated,
    }
    table |= reduce_segments(sums, stops, "sum") | reduce_segments(maxima, stops, "max")
    return all_on_host(table)


def _totals(table: Table) -> Columns:
    """The rows of whole episodes, as `Episodes.totals`."""
    totals: Columns = {key: table[key] for key in ("return", "discounted_return")}
    totals["length"], totals["env_index"] = table["stop"], table["env_index"]
    infos = [key for key in table if key.startswith("info ")]
    totals["info_sums"] = {key.removeprefix("info "): table[key] for key in infos}
    for key in ("success", *TRIAL_RETURNS):
        if f"max {key}" in table:
            totals[key] = table[f"max {key}"]
    if (reports := table.get("max report of success")) is not None:
        totals["success"] = np.fmax(totals.get("success", np.nan), 1 - reports % 2)
    return totals


def _scalar_infos(infos: Columns, prefix: str = "") -> Iterator[tuple[str, Array]]:
    """The infos that hold one number at each step, as floats (N,) with nan for a missing one."""
    for key, column in infos.items():
        if isinstance(column, dict):
            yield from _scalar_infos(column, f"{prefix}{key}.")
        elif (numbers := _one_number_each(column)) is not None:
            yield f"{prefix}{key}", numbers
        elif not prefix and key in ("success", "is_success"):
            value = next((v for v in column if v is not None and one_number(v) is None), None)
            if value is not None:
                warn(
                    f"info[{key!r}] is not one true or false value, so SuccessRate leaves it out: "
                    f"it has the type {type(value).__name__} and the shape {as_array(value).shape}"
                )


def _one_number_each(column: Array) -> Array | None:
    if is_tensor(column) or is_numeric(column):
        return astype(column.reshape(-1), float) if math.prod(column.shape[1:]) == 1 else None
    numbers = np.full(len(column), np.nan)
    for step, value in enumerate(column):
        if value is not None:
            if isinstance(value, str) or (number := one_number(value)) is None:
                return None
            numbers[step] = number
    return None if np.isnan(numbers).all() else numbers
