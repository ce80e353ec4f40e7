"""Hindsight experience replay (Andrychowicz et al., 2017), with its "future" goals."""

from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import compress, repeat
from operator import getitem, setitem
from typing import Any, Self

import numpy as np

from rlkit.arrays import as_array, is_numeric
from rlkit.checks import InputError, check_float
from rlkit.data.paths import PathBatch
from rlkit.data.replay.buffer import Contents, ReplayBuffer
from rlkit.data.replay.frames import members_of
from rlkit.data.replay.goals import GoalFunctions, RealSteps
from rlkit.data.replay.new_paths import NewPaths, env_infos_of
from rlkit.data.replay.ring import Ring
from rlkit.run.files import StrPath
from rlkit.types import Columns, EnvLike

_INFO = "info."  # starts the name of a column that holds an entry of the env's infos
_NESTED = "\t"  # joins the keys of a nested entry, which may have dots of their own
_N_RECENT_ROWS, _CHANCE = 4096, 1e-9  # for telling whether episodes end because of their goals
_new_episode = partial(array, "q")  # a growing array of serial numbers


class HindsightReplay(ReplayBuffer):
    """A replay buffer whose samples pretend that the agent wanted what it later achieved.

    The env observes a Dict with `achieved_goal` and `desired_goal`, and has
    `compute_reward(achieved_goal, desired_goal, info)`. A relabelled step gets the goal that was
    achieved after it or after a later step of its episode, with the rewards and the ending that
    this goal gives. Steps are relabelled when they are sampled, so each is stored once.

    n_goals: relabelled steps in a sample for each one that keeps its goal, on average.

    The other arguments are those of `ReplayBuffer`. This buffer always holds NumPy's arrays, as the
    env's methods take those.
    """

    _episodes: "_EpisodeIndex | None" = None
    _max_queued_bytes = 0  # the env may contradict a step, which `add_paths` must say at once

    def __init__(
        self,
        env: EnvLike,
        capacity: int,
        *,
        n_goals: float = 4,
        n_step: int = 1,
        discount: float = 0.99,
        priority_exponent: float = 0.0,
        seed: int | None = None,
    ) -> None:
        self._functions = GoalFunctions(env)
        self.n_goals = check_float("n_goals", n_goals, 0)
        super().__init__(
            self._functions.env.spec,
            capacity,
            n_step=n_step,
            discount=discount,
            priority_exponent=priority_exponent,
            seed=seed,
        )

    def clear(self) -> None:
        super().clear()
        # Whether a goal ends an episode, once that has been seen.
        self._ends_at_goal: bool | None = None

    # Storing

    def _move_beside(self, paths: PathBatch) -> None:
        pass

    def _read(self, paths: PathBatch) -> NewPaths:
        """The steps also keep the numeric infos, which the reward may depend on."""
        new = super()._read(paths)
        if (_lacks_last_observation(paths) & new.has_ended & ~new.drops_last_step).any():
            raise InputError(
                "hindsight replay needs the goal that a terminal step achieved, but the env does "
                "not give the observation after it; make the env give that, or do without her"
            )
        new.columns.update(_numeric_infos(env_infos_of(paths), _INFO))
        if not self._functions.knows_endings and self._ends_at_goal is not False:
            self._watch_endings(new)
        return new

    def _watch_endings(self, new: NewPaths) -> None:
        """Learn whether reaching a goal ends an episode.

        An episode that ends on arrival suggests so, and one that goes on there disproves it. A
        reward that ignores the goal, as for a fall, makes no arrival.
        """
        functions, infos, following = (
            self._functions,
            _infos_of(new.columns),
            new.next_observations(),
        )
        was_there, is_there = (
            functions.endings(obs[:, functions.achieved], following[:, functions.desired], infos)
            for obs in (new.observations, following)
        )
        if (arrives := is_there & ~was_there).any():
            self._ends_at_goal = bool(new.columns["terminals"][arrives].all())

    def _append(self, rows: Columns, weights: np.ndarray | None = None) -> None:
        """Append rows, if their steps have the outcomes that the env's methods compute."""
        ring, steps = self._ring, self._real_steps(rows)
        if len(steps.rewards):
            self._functions.check(steps)
            if rows.keys() - ring.columns.keys():
                self._functions.refuse_goals_in_infos(steps)
        super()._append(ring.align(rows, filter(_is_info, [*ring.columns, *rows])), weights)
        if steps.terminals.any() and self._ends_at_goal is None:
            self._refuse_endings_near_goals()

    def _refuse_endings_near_goals(self) -> None:
        """Refuse a task that ends near its goal, if the env's methods do not end it for that."""
        ring, functions, serials = self._ring, self._functions, self._recent_steps()
        obs, terminals = self._observations(serials).astype(float), ring["terminals", serials]
        achieved, desired = obs[:, functions.achieved], obs[:, functions.desired]
        distances = np.linalg.norm(achieved - desired, axis=1)
        nearest = distances < distances[~terminals].min(initial=np.inf)
        if not nearest.any() or terminals.mean() ** nearest.sum() >= _CHANCE:
            return
        row, goals = np.flatnonzero(nearest)[-1], np.concatenate([achieved, desired])
        far = goals[np.linalg.norm(goals - achieved[row], axis=1).argmax()]
        asked = achieved[[row, row]], np.stack([desired[row], far])
        if functions.endings(*asked, self._infos_at(serials[[row, row]])).tolist() != [True, False]:
            raise InputError(
                "episodes terminate near their goals, but the env's methods do not show how near, "
                "so relabelled steps would get wrong endings; give the env a "
                "compute_terminated(achieved_goal, desired_goal, info) that tells by the two goals"
            )
        self._ends_at_goal = True

    def _recent_steps(self) -> np.ndarray:
        """The serial numbers of the newest steps."""
        ring = self._ring
        serials = np.arange(max(ring.first, ring.stop - _N_RECENT_ROWS), ring.stop)
        return serials[ring.usable[serials % self.capacity]]

    def _infos_at(self, serials: np.ndarray) -> np.ndarray:
        columns = (name for name in self._ring.columns if _is_info(name) or name == "rewards")
        return _infos_of({name: self._ring[name, serials] for name in columns})

    def _real_steps(self, rows: Columns) -> RealSteps:
        """The steps among rows that are stored, or are about to be appended."""
        ring, functions, is_step = self._ring, self._functions, rows["before"] >= 0
        obs = np.concatenate([rows[f"frames {i}"] for i in range(len(self._members))], 1)
        obs, before = obs.astype(np.float32, copy=False), rows["before"][is_step]
        earlier = obs[(before - ring.stop).clip(0)]
        if (is_stored := before < ring.stop).any():
            earlier[is_stored] = self._observations(before[is_stored])
        obs, steps = obs[is_step], {name: column[is_step] for name, column in rows.items()}
        goals = obs[:, functions.achieved], obs[:, functions.desired], earlier[:, functions.desired]
        return RealSteps(*goals, _infos_of(steps), steps["rewards"], steps["terminals"])

    # Sampling

    def _path_keys(self) -> list[str]:
        return [name for name in super()._path_keys() if not _is_info(name)]

    def _steps(self, serials: np.ndarray) -> dict[str, np.ndarray]:
        steps = super()._steps(serials)
        rows = np.flatnonzero(self._rng.random(len(serials)) < self.n_goals / (self.n_goals + 1))
        if len(rows):
            if self._episodes is None or self._episodes.ring is not self._ring:
                self._check_stored_steps()
                self._episodes = _EpisodeIndex(self._ring)
            future = self._episodes.later_rows(serials[rows], self._rng.random(len(rows)))
            goals = self._observations(future)[:, self._functions.achieved]
            for name, column in self._towards(goals, serials[rows]).items():
                steps[name][rows] = column
            for name in ("observations", "next_observations"):
                steps[name][rows, self._functions.desired] = goals
        return steps

    def _check_stored_steps(self) -> None:
        """Refuse a file that was loaded with another env than the one that filled it."""
        serials = self._recent_steps()
        rows = {name: self._ring[name, serials] for name in self._ring.columns}
        self._functions.check(self._real_steps(rows))

    def _towards(self, goals: np.ndarray, serials: np.ndarray) -> Columns:
        """Up to `n_step` steps from each of these rows, as they would have gone with its goal."""
        n, ends = len(serials), serials.copy()
        rewards, discounts = np.zeros(n, np.float32), np.ones(n, np.float32)
        terminals, going = np.zeros(n, bool), np.arange(n)
        for step in range(self.n_step):
            if step:
                after = self._ring.after[ends[going] % self.capacity]
                goes_on = (after >= 0) & ~terminals[going]
                if not len(going := going[goes_on]):
                    break
                ends[going] = after[goes_on]
            reward, terminals[going] = self._outcomes(goals[going], ends[going])
            rewards[going] += discounts[going] * reward
            discounts[going] *= self.discount
        return {
            "rewards": rewards,
            "next_observations": self._observations(ends),
            "terminals": terminals,
            "discounts": discounts * ~terminals,
        }

    def _outcomes(self, goals: np.ndarray, serials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The reward of each step for its new goal, and whether the task then ends."""
        functions, ring, obs = self._functions, self._ring, self._observations(serials)
        infos = self._infos_at(serials)
        achieved, ended = obs[:, functions.achieved], ring["terminals", serials]
        if functions.knows_endings or self._ends_at_goal:
            if ended.any():  # an ending that the old goal does not explain, such as a fall, stays
                old = achieved[ended], obs[ended, functions.desired], infos[ended]
                ended[ended] = ~functions.endings(*old)
            ended |= functions.endings(achieved, goals, infos)
        return functions.rewards(achieved, goals, infos), ended

    # Saving

    def stored_contents(self) -> Contents:
        contents = super().stored_contents()
        contents.header.update(
            ends_at_goal=self._ends_at_goal, takes_batches=self._functions.takes_batches
        )
        return contents

    def restore_contents(
        self, header: dict[str, Any], parts: Iterable[Columns], weights: np.ndarray
    ) -> None:
        super().restore_contents(header, parts, weights)
        self._ends_at_goal = header.get("ends_at_goal")
        self._functions.takes_batches = header.get("takes_batches", True)

    @classmethod
    def load(cls, path: StrPath, env: EnvLike = None, *, n_goals: float = 4) -> Self:
        """The buffer that `save` wrote. The file holds no code, so this needs the env again."""
        return cls._filled_from(cls(env, 2, n_goals=n_goals, seed=0), path)

    def _filled_from(self, path: StrPath) -> Self:
        super()._filled_from(path)
        if self._members != members_of(self._functions.env.observation_space):
            raise InputError("the buffer holds observations of another space than this env's")
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_episodes": None}


class _EpisodeIndex:
    """The rows of each episode in their order, which the ring's links give only one at a time."""

    def __init__(self, ring: Ring) -> None:
        self.ring, self._stop = ring, 0
        # By slot: the serial numbers of the row's episode, and the row's own place among them.
        self._episode = np.empty(ring.capacity, object)
        self._place = np.zeros(ring.capacity, int)

    def later_rows(self, serials: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """For each row, the one at this share, from 0 to 1, of its episode's rows from it on.

        Those are newer than the row itself, so the ring still holds them.
        """
        self._catch_up()
        slots = serials % self.ring.capacity
        episodes, places = self._episode[slots], self._place[slots]
        n_left = np.fromiter(map(len, episodes), int) - places
        chosen = places + (shares * n_left).astype(int)
        return np.fromiter(map(getitem, episodes, chosen.tolist()), int)

    def _catch_up(self) -> None:
        """Add the rows that are new in the ring to their episodes."""
        ring, start = self.ring, max(self._stop, self.ring.first)
        if start == ring.stop:
            return
        serials = np.arange(start, ring.stop)
        before, slots = ring["before", serials], serials % ring.capacity
        # A head is an episode's first new row. It goes on with an old episode, or begins one.
        follows, begins = before >= start, before < ring.first
        episodes, places = self._episode[before % ring.capacity], np.zeros(len(serials), int)
        episodes[begins] = np.fromiter(map(_new_episode, repeat((), int(begins.sum()))), object)
        places[~follows] = list(map(len, episodes[~follows]))
        # Each pass doubles how far back the links reach, until all have reached their heads.
        heads, distances = np.where(follows, before, serials) - start, follows.astype(int)
        while follows[heads].any():
            heads, distances = heads[heads], distances + distances[heads]
        self._episode[slots], self._place[slots] = episodes[heads], places[heads] + distances
        list(map(array.append, episodes[heads], serials.tolist()))
        self._stop = ring.stop


def _lacks_last_observation(paths: PathBatch) -> np.ndarray:
    if (arrays := paths.held_arrays) is None:
        return np.array([not path.get("has_last_observation", True) for path in paths])
    return as_array(arrays.endings.get("has_last_observation", True)) == 0


def _is_info(name: str) -> bool:
    return name.startswith(_INFO)


def _numeric_infos(infos: Columns, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    for key, column in infos.items():
        if isinstance(column, dict):
            yield from _numeric_infos(column, f"{prefix}{key}{_NESTED}")
        elif is_numeric(column := as_array(column)):
            yield f"{prefix}{key}", column


def _infos_of(steps: Columns) -> np.ndarray:
    """An array with a dict for each step, as goal envs take it for a batch.

    A dict lacks the entries that its step did not report.
    """
    infos: list[dict[str, Any]] = [{} for _ in steps["rewards"]]
    for name in filter(_is_info, steps):
        *outer_keys, key = name.removeprefix(_INFO).split(_NESTED)
        column = steps[name]
        is_reported = ~np.isnan(column).all(tuple(range(1, column.ndim)))
        holders = list(compress(infos, is_reported.tolist()))
        for outer in outer_keys:
            holders = list(map(dict.setdefault, holders, repeat(outer), map(dict, repeat(()))))
        list(map(setitem, holders, repeat(key), column[is_reported]))
    return np.array(infos, object)
