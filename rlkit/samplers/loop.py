"""The step loop. Every back end runs it, on each `EnvBatch` that it holds."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from rlkit.arrays import all_finite
from rlkit.checks import InputError
from rlkit.envs.adapters.infos import copy_info
from rlkit.envs.learned import Learned
from rlkit.run.seeds import derive_generator
from rlkit.samplers.noise import Noise
from rlkit.samplers.trace import StepRecord, Trace
from rlkit.types import Actor, Cut, EnvBatch, Step

Report = Callable[[int], None]  # takes the number of steps so far
REPORT_SECONDS = 0.1
# Where a batch waits for an episode that has no time limit, it is an error to pass either of these.
MAX_EPISODE_STEPS = 1_000_000
MAX_EPISODE_BYTES = 10**9  # of its observations, if they are kept


@dataclass
class Job:
    """One batch. The lists have an entry for every env of the sampler."""

    seed: int
    actor: Actor
    quotas: list[int]  # in the unit that `until` names
    until: str  # "step": stop at the quota; "episode end": then finish; "episodes": count them
    max_path_length: int | None
    reset_options: Any
    tasks: list[Any] | None
    discount: float | None = None  # if given, only the episodes' totals are wanted, and no paths
    state_space: Any = field(default=None, kw_only=True)  # if given, `state()` is recorded
    learned: Learned = field(default_factory=Learned, kw_only=True)  # what the wrappers begin with
    is_evaluation: bool = field(default=False, kw_only=True)  # then the normalisers learn no more


@dataclass(slots=True)
class _Row:
    """An env's progress through the batch."""

    number: int  # in its EnvBatch
    rng: np.random.Generator
    quota: int
    is_done: bool
    episode_start: int = 0  # the loop's step; negative if the episode began in an earlier batch
    n_restarts: int = 0  # the loop's steps in which it made no transition
    length: int = 0  # its transitions in finished paths
    n_traced: int = 0  # those of them that an earlier trace holds
    n_paths: int = 0
    resets: list[int] = field(default_factory=list)  # the transitions before which it was reset
    segments: list[tuple[Any, ...]] = field(default_factory=list)
    cut: Cut | None = None
    last_states: list[np.ndarray] = field(default_factory=list)  # one for each segment, or none


class StepLoop:
    """Steps a batch of envs until each has met its quota.

    An env's resets and noise come from its own generator, in an order that its own steps alone
    decide, so its paths do not depend on which other envs share the loop.
    """

    obs: np.ndarray  # (active rows, obs_dim)

    def __init__(self, batch: EnvBatch, job: Job) -> None:
        self.batch, self.job = batch, job
        self.rows = [
            _Row(number, derive_generator(job.seed, index), quota, is_done=not quota)
            for number, index in enumerate(batch.indices)
            for quota in [job.quotas[index]]
        ]
        self.n_steps, self.n_transitions, self.policy_time, self.env_time = 0, 0, 0.0, 0.0
        self.n_unfinished = sum(not row.is_done for row in self.rows)
        self.limit = job.max_path_length or (math.inf if job.until == "step" else self._cap())
        self.next_limit = 0.0  # no episode reaches the time limit before this step
        self.share = sum(row.quota for row in self.rows) if job.until == "step" else math.inf

    def _cap(self) -> int:
        space = self.batch.spec.observation_space
        step_bytes = space.flat_dim * np.dtype(space.flat_dtype).itemsize
        keeps_steps = self.job.discount is None
        return min(MAX_EPISODE_STEPS, MAX_EPISODE_BYTES // (step_bytes if keeps_steps else 1))

    def run(self, report: Report, steps_per_trace: int = 0) -> Iterator[Trace]:
        """The batch as one trace, or in pieces that each cover `steps_per_trace` steps."""
        actor, record = self.job.actor, StepRecord(len(self.rows))
        began = reported = perf_counter()
        self._begin()
        while self.n_unfinished:
            if steps_per_trace and self.n_steps and not self.n_steps % steps_per_trace:
                for row, obs in zip(self.active, self.obs.copy(), strict=True):
                    if not row.is_done:
                        self._add_segment(row, obs, False, False)
                yield self._trace(record)
                record = StepRecord(len(self.rows))
            start = perf_counter()
            actions, agent_infos = actor.act(self.obs, self.noise.take(), self.env_indices)
            if actor.may_diverge and not all_finite(actions):
                where = self._describe(self.numbers[np.isfinite(actions).all(1).argmin()])
                raise InputError(f"the policy gave a nan or infinite action for {where}")
            self.policy_time += perf_counter() - start

            if self.read_states:
                record.states.append(self.read_states(self.numbers))
            step = self.batch.step(self.numbers, actions)
            record.add(self.number_array, self.obs, actions, agent_infos, step)
            self.obs = step.observations
            self.n_steps += 1
            self.n_transitions += len(actions) - len(step.restarted)
            if step.restarted:
                self._restart(step.restarted)
            if step.ended or self.n_steps >= self.next_limit or self.n_transitions >= self.share:
                self._end_paths(step)
            if start - reported > REPORT_SECONDS:
                report(self.n_transitions)
                reported = start
        self.env_time = perf_counter() - began - self.policy_time
        yield self._trace(record)

    def _begin(self) -> None:
        """Go on with the episodes that the last batch cut, and begin the others."""
        job, space = self.job, self.batch.spec.observation_space
        job.actor.start(np.array(self.batch.indices))
        cuts = self.batch.begin(job, self._describe)
        self.read_states = None
        if job.state_space is not None:
            self.read_states = self.batch.state_reader(job.state_space, self._describe)
        self._set_active([row for row in self.rows if row.quota or not self.batch.can_pause])
        block = 64 if job.until == "episodes" else min(256, max(job.quotas))
        self.noise = Noise(job.actor, [row.rng for row in self.active], block)
        self.obs = np.zeros((len(self.active), space.flat_dim), space.flat_dtype)
        for place, row in enumerate(self.active):
            if (cut := cuts[row.number]) is not None:
                self.obs[place], row.episode_start = cut.observation, -cut.timestep
                if cut.policy_state is not None:
                    job.actor.begin_episode(self.batch.indices[row.number], cut.policy_state)
        self._reset([place for place, row in enumerate(self.active) if cuts[row.number] is None])

    def _set_active(self, rows: list[_Row]) -> None:
        """The rows that are stepped. Arrays of the loop have a place for each of them."""
        self.active, self.numbers = rows, [row.number for row in rows]
        self.number_array = np.array(self.numbers, int)
        self.env_indices = self.number_array + self.batch.indices[0]

    def _reset(self, places: Sequence[int]) -> None:
        rows, given = [self.active[place] for place in places], self.job.reset_options
        options = [given] * len(rows)
        if given:
            options = [given(row.rng) if callable(given) else copy_info(given) for row in rows]
        # Seeding is slow, so only a row's first reset in a batch has a seed.
        seeds = [None if row.resets else int(row.rng.integers(2**31)) for row in rows]
        for row in rows:
            row.resets.append(self.n_steps - row.n_restarts)
        if rows:
            self._begin_episodes(rows)
            numbers = [row.number for row in rows]
            self.obs[places] = self.batch.reset(numbers, seeds, options)
            for row, timestep in zip(rows, self.batch.first_timesteps(numbers), strict=False):
                row.episode_start -= timestep
                self.next_limit = min(self.next_limit, row.episode_start + self.limit)

    def _restart(self, places: Sequence[int]) -> None:
        """The last step was only a reset for these rows, as under next-step autoreset."""
        self.noise.put_back(places)
        rows = [self.active[place] for place in places]
        for row in rows:
            row.n_restarts += 1
        self._begin_episodes(rows)

    def _begin_episodes(self, rows: list[_Row]) -> None:
        begin_episode, first_index = self.job.actor.begin_episode, self.batch.indices[0]
        for row in rows:
            row.episode_start = self.n_steps
            begin_episode(first_index + row.number)

    def _end_paths(self, step: Step) -> None:
        """Close the paths that end with this step. Then reset their rows, or stop stepping them."""
        is_last, places = self.n_transitions >= self.share, step.ended
        if is_last:
            places = range(len(self.active))
        elif checks_limit := self.n_steps >= self.next_limit:
            latest = self.n_steps - self.limit
            at_limit = (i for i, row in enumerate(self.active) if row.episode_start <= latest)
            places = sorted({*places, *at_limit})
        n_unfinished = self.n_unfinished
        for place, last_obs in zip(places, self.obs.take(places, 0), strict=True):
            if not (row := self.active[place]).is_done:
                self._end_path(
                    row, last_obs, step.terminated[place], step.truncated[place], is_last
                )
        if self.read_states:
            rows = [row for row in self.active if len(row.last_states) < len(row.segments)]
            for row, state in zip(rows, self.read_states([r.number for r in rows]), strict=True):
                row.last_states.append(state)
        if not self.n_unfinished:
            return
        can_pause = self.batch.can_pause
        self._reset([place for place in places if not (can_pause and self.active[place].is_done)])
        if can_pause and self.n_unfinished < n_unfinished:
            kept = [place for place, row in enumerate(self.active) if not row.is_done]
            self._set_active([self.active[place] for place in kept])
            self.obs = self.obs[kept]
            self.noise.keep(kept)
        if checks_limit:
            self.next_limit = min(row.episode_start for row in self.active) + self.limit

    def _end_path(
        self, row: _Row, obs: np.ndarray, terminated: Any, truncated: Any, is_last: bool
    ) -> None:
        timestep, terminated = self.n_steps - row.episode_start, bool(terminated)
        if timestep >= self.limit and not (terminated or truncated or self.job.max_path_length):
            raise InputError(
                f"the episode of env {self.batch.indices[row.number]} has no time limit, and has "
                f"not ended in {timestep:,} steps; set max_path_length"
            )
        truncated = not terminated and bool(truncated or timestep >= self.limit)
        row.n_paths += self._add_segment(row, obs, terminated, truncated)
        if not (terminated or truncated):
            policy_state = self.job.actor.state_of(self.batch.indices[row.number])
            row.cut = Cut(obs.copy(), timestep, policy_state)
        count = row.n_paths if self.job.until == "episodes" else row.length
        if is_last or (self.job.until != "step" and count >= row.quota):
            row.is_done = True
            self.n_unfinished -= 1

    def _add_segment(self, row: _Row, obs: np.ndarray, terminated: bool, truncated: bool) -> bool:
        """Make a path of the row's transitions since its last one. False if there are none."""
        if length := self.n_steps - row.n_restarts - row.length:
            first_timestep = self.n_steps - row.episode_start - length
            row.segments.append((length, first_timestep, terminated, truncated, obs))
            row.length += length
        return length > 0

    def _trace(self, record: StepRecord) -> Trace:
        lengths = [row.length - row.n_traced for row in self.rows]
        segments = [row.segments for row in self.rows]
        steps, env_infos = record.sorted(lengths, self.job.actor)
        stop = 0
        for row, length in zip(self.rows, lengths, strict=True):
            stop += length
            row.n_traced, row.segments = row.length, []
            if row.cut is not None:
                actions = steps["actions"][stop - length : stop]
                self.batch.cut(row.number, row.cut, actions, row.resets)
        last_states = [state for row in self.rows for state in row.last_states]
        return Trace(steps, env_infos, list(self.batch.indices), lengths, segments, last_states)

    def _describe(self, number: int) -> str:
        timestep = self.n_steps - self.rows[number].episode_start
        name = f"env {self.batch.indices[number]}"
        name += "" if self.batch.can_pause else f" (row {number})"
        return f"{name} at step {timestep} of its episode"
