"""What a batch of envs did: noted step by step, and then sorted env by env."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from rlkit.envs.adapters.infos import Columns, concatenate_columns, stack_infos
from rlkit.types import Actor, Infos, Step


class Trace(NamedTuple):
    """`steps` has arrays (N, ...) with all of one env's steps, and then the next env's."""

    steps: Columns
    env_infos: list[Columns]  # for each env, as they must not depend on which others are here
    envs: list[int]
    lengths: list[int]
    # For each env's paths: (length, first timestep, terminated, truncated, last observation)
    segments: list[list[tuple[Any, ...]]]
    last_states: Sequence[np.ndarray] = ()  # for each path, if `steps` has `states`


class StepRecord:
    """It keeps each step's arrays and joins them at the end, which is faster than writing them into
    arrays of [time, env], and needs no guess of how long the batch will be."""

    def __init__(self, n_rows: int) -> None:
        self._steps: list[tuple[Any, ...]] = []
        self.states: list[np.ndarray] = []  # from before each step, if they are wanted
        self._skipped: list[int] = []
        self._n_rows, self._size = n_rows, 0

    def add(
        self, rows: np.ndarray, obs: np.ndarray, actions: np.ndarray, agent_infos: Infos, step: Step
    ) -> None:
        self._steps.append((rows, obs, actions, agent_infos, step.rewards, step.infos))
        if step.restarted:
            self._skipped += [self._size + place for place in step.restarted]
        self._size += len(rows)

    def sorted(self, lengths: Sequence[int], actor: Actor) -> tuple[Columns, list[Columns]]:
        """The first `lengths[row]` transitions of each row, and each row's env infos."""
        rows, obs, actions, agent_infos, rewards, infos = zip(*self._steps, strict=True)
        sizes = list(map(len, rows))
        order = self._order(np.concatenate(rows), lengths)
        joined = {
            "observations": np.concatenate(obs),
            "actions": np.concatenate(actions),
            "rewards": np.concatenate(rewards),
            "agent_infos": actor.finish(concatenate_columns(agent_infos, sizes)),
        }
        if self.states:
            joined["states"] = np.concatenate(self.states)
        env_infos: list[Columns] = [{} for _ in lengths]
        if any(infos):
            by_step = chain(*(each or [{}] * n for each, n in zip(infos, sizes, strict=True)))
            in_order = iter(np.fromiter(by_step, object)[order].tolist())
            env_infos = [stack_infos(list(islice(in_order, length))) for length in lengths]
        return _taken(joined, order), env_infos

    def _order(self, rows: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
        rows = rows.astype(np.min_scalar_type(self._n_rows))  # small integers sort in linear time
        rows[self._skipped] = self._n_rows
        order = rows.argsort(kind="stable")[: len(rows) - len(self._skipped)]
        if len(order) == sum(lengths):
            return order
        # Rows that cannot pause have stepped on past their last path.
        counts = np.bincount(rows[order], minlength=self._n_rows)
        place_in_row = np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts)
        return order[place_in_row < np.repeat(lengths, counts)]


def _taken(columns: Columns, order: np.ndarray) -> Columns:
    """`take` is several times faster than indexing with an array."""
    return {
        key: _taken(column, order) if isinstance(column, dict) else column.take(order, 0)
        for key, column in columns.items()
    }
