"""What a batch of envs did: noted step by step, and then sorted into paths."""

from itertools import chain
from typing import Any

import numpy as np

from rlkit.arrays import concatenate, copied, like, map_leaves, take
from rlkit.data.paths import PathArrays, PathBatch
from rlkit.envs.adapters.infos import concatenate_columns, join_reports, stack_infos
from rlkit.types import Actor, Array, Columns


class StepRecord:
    """The arrays of each step of the loop, which `paths` joins and sorts. That is faster than
    writing them into arrays of [time, env], and needs no guess of how long the batch will be.

    steps: for each step of the loop, the rows that took it, their observations, actions, agent
        infos and time steps, the `Step`, whether each row's episode ended, and None or whether it
        is left out.
    states: those before each step, if they are wanted.
    last_observations, last_states: what followed each step that ended a path, in the order of
        the steps and their rows.
    has_last: for a simulator, whether each of those observations is the true one.
    """

    def __init__(self, indices: range) -> None:
        self._indices = indices
        self.steps: list[tuple[Any, ...]] = []
        self.states: list[Array] = []
        self.last_observations: list[Array] = []
        self.last_states: list[Array] = []
        self.has_last: list[np.ndarray] = []

    def paths(self, actor: Actor, is_cut: bool) -> PathBatch:
        """The recorded steps, row by row. With `is_cut`, the last step ends a path in every row."""
        rows, obs, actions, agent_infos, timesteps, steps, ends, skipped = zip(
            *self.steps, strict=True
        )
        _, rewards, terminated, _, infos, _ = zip(*steps, strict=True)
        sizes, all_rows, has_ended = list(map(len, rows)), _joined(rows), _joined(ends)
        order = self._order(all_rows, skipped, sizes)

        def in_order(parts: Any) -> Array:
            if order is not None:
                return take(_joined(parts), order)
            return copied(parts[0]) if len(parts) == 1 else concatenate(parts)

        finished = actor.finish(concatenate_columns(agent_infos, sizes))
        columns = {
            "observations": in_order(obs),
            "actions": in_order(actions),
            "rewards": in_order(rewards).astype(float, copy=False),
            **({"states": in_order(self.states)} if self.states else {}),
            "terminals": in_order(terminated),
            "timesteps": in_order(timesteps),
            "env_infos": _env_infos(infos, sizes, order),
            "agent_infos": map_leaves(lambda column: in_order([column]), finished),
        }
        is_last = has_ended.copy()
        is_last[-sizes[-1] :] |= is_cut
        # Each path's last step, among the sorted steps and among the steps as they were taken.
        stops = (is_last if order is None else is_last[order]).nonzero()[0]
        lasts = stops if order is None else order[stops]
        followers = None if order is None else is_last.cumsum()[lasts] - 1

        def of_paths(parts: Any) -> Array:
            return _joined(parts) if followers is None else take(_joined(parts), followers)

        endings = {
            "truncated": has_ended[lasts] > columns["terminals"][stops],
            "last_observation": of_paths(self.last_observations),
            "env_index": all_rows[lasts] + self._indices.start,
        }
        if self.has_last:
            endings["has_last_observation"] = of_paths(self.has_last)
        if self.states:
            endings["last_state"] = like(obs[0], of_paths(self.last_states))
        if not isinstance(obs[0], np.ndarray):
            columns = map_leaves(lambda column: like(obs[0], column), columns)
        return PathBatch.from_held(PathArrays(columns, stops + 1, endings))

    def _order(
        self, rows: np.ndarray, skipped: tuple[Any, ...], sizes: list[int]
    ) -> np.ndarray | None:
        """The places of the recorded steps, sorted by row and then by time.

        It is None if they are sorted already, as those of one row or of one step are.
        """
        n_rows, keeps_all = len(self._indices), all(mask is None for mask in skipped)
        if keeps_all and 1 in (n_rows, len(sizes)):
            return None
        rows = rows.astype(np.min_scalar_type(n_rows))  # small integers sort in linear time
        if keeps_all:
            return rows.argsort(kind="stable")
        masks = [np.zeros(n, bool) if m is None else m for m, n in zip(skipped, sizes, strict=True)]
        rows[is_skipped := np.concatenate(masks)] = n_rows
        return rows.argsort(kind="stable")[: len(rows) - np.count_nonzero(is_skipped)]


def _joined(parts: Any) -> Array:
    return parts[0] if len(parts) == 1 else concatenate(parts)


def _env_infos(infos: tuple[Any, ...], sizes: list[int], order: np.ndarray | None) -> Columns:
    """A vector env's step has its infos as columns, and a list of envs has a dict for each row."""
    if (first := next(filter(None, infos), None)) is None:
        return {}
    if isinstance(first, dict):
        return join_reports(infos, sizes, np.arange(sum(sizes)) if order is None else order)
    by_step = list(chain(*[each or [{}] * n for each, n in zip(infos, sizes, strict=True)]))
    return stack_infos(by_step if order is None else list(map(by_step.__getitem__, order.tolist())))
