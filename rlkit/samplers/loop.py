"""The step loop. Every back end runs it, on its own share of the envs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, compress
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from rlkit.checks import InputError
from rlkit.envs.spaces import env_actions
from rlkit.run.seeds import derive_generator
from rlkit.samplers.infos import (
    Columns,
    concatenate_columns,
    copy_info,
    stack_infos,
    take_rows,
)
from rlkit.samplers.slot import EnvSlot
from rlkit.samplers.stepping import Stepper, all_finite, write_observation
from rlkit.types import Actor

Report = Callable[[int], None]  # takes the number of steps so far
REPORT_SECONDS = 0.1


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


# A path within a trace: where it stops, its first timestep, whether it terminated, whether it was
# truncated, and its last observation.
Segment = tuple[int, int, bool, bool, np.ndarray]


class Trace(NamedTuple):
    """All that one env did in a batch."""

    env_index: int
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    env_infos: Columns
    agent_infos: Columns
    segments: list[Segment]


class Share(NamedTuple):
    traces: list[Trace]
    policy_time: float
    env_time: float
    drew_globals: bool = False  # whether an env used a global generator


@dataclass(slots=True)
class _Lane:
    """An env's progress through the batch. Steps are counted from the start of the batch."""

    slot: EnvSlot
    rng: np.random.Generator
    quota: int
    origin: int = 0  # the step at which its episode began: negative if that was in an earlier batch
    deadline: float = math.inf  # the step after which its path ends at the latest
    resets: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)


class StepLoop:
    """Steps the envs together until each has met its own quota.

    An env's resets and noise come from its own generator, in an order that its own steps alone
    decide, so its trace does not depend on which other envs share the loop.
    """

    def __init__(self, slots: list[EnvSlot], job: Job) -> None:
        self.job, self.spec = job, slots[0].spec
        job.actor.start(np.array([slot.index for slot in slots]))
        self.lanes = [
            _Lane(slot, derive_generator(job.seed, slot.index), quota)
            for slot in slots
            if (quota := job.quotas[slot.index])
        ]
        self.step = 0
        self.block = 64 if job.until == "episodes" else min(256, max(job.quotas))
        # These have a row for each env that is still active.
        self.active = self.lanes
        space = self.spec.observation_space
        self.obs = np.zeros((len(self.lanes), space.flat_dim), space.flat_dtype)
        self.noise = np.zeros((self.block, len(self.lanes), job.actor.noise_dim), np.float32)

    def run(self, report: Report) -> Share:
        if not self.lanes:
            return Share([], 0.0, 0.0)
        records: list[Any] = []
        start = perf_counter()
        for row, lane in enumerate(self.lanes):
            self._enter(row, lane)
        stepper = Stepper(self.spec.observation_space, self._where)
        self._policy_time, self._n_steps, self._reported = 0.0, 0, start
        while self.active:
            finished = self._run_until_one_finishes(stepper, records, report)
            kept = [row for row in range(len(self.active)) if row not in finished]
            self.active = [self.active[row] for row in kept]
            self.obs, self.noise = self.obs[kept], self.noise[:, kept]
        env_time = perf_counter() - start - self._policy_time
        return Share(self._traces(records), self._policy_time, env_time)

    def _run_until_one_finishes(
        self, stepper: Stepper, records: list[Any], report: Report
    ) -> set[int]:
        """Returns the rows of the envs that have met their quota."""
        actor, active, action_space = self.job.actor, self.active, self.spec.action_space
        envs = np.array([lane.slot.index for lane in active])
        steps = [lane.slot.env.step for lane in active]
        rows = range(len(active))
        deadline = 0.0  # no lane's is earlier
        finished: set[int] = set()
        while not finished:
            before = perf_counter()
            if self.step % self.block == 0:
                for row, lane in enumerate(active):
                    self.noise[:, row] = actor.draw_noise(lane.rng, self.block)
            obs = self.obs
            actions, agent_infos = actor.act(obs, self.noise[self.step % self.block], envs)
            if actor.may_diverge and not all_finite(actions):
                where = self._where(int(np.isfinite(actions).all(1).argmin()))
                raise InputError(f"the policy gave a nan or infinite action for {where}")
            self._policy_time += perf_counter() - before

            outcome = stepper.step(steps, env_actions(action_space, actions))
            self.obs, rewards, terminated, truncated, infos = outcome
            records.append((envs, obs, actions, rewards, infos, agent_infos))
            step = self.step = self.step + 1
            if step >= deadline or any(terminated) or any(truncated):
                flagged = compress(rows, map(any, zip(terminated, truncated, strict=True)))
                for row in rows if step >= deadline else flagged:
                    ended = terminated[row] or truncated[row] or step >= active[row].deadline
                    if ended and self._end_path(row, bool(terminated[row]), bool(truncated[row])):
                        finished.add(row)
                if step >= deadline:
                    deadline = min(lane.deadline for lane in active)
            self._n_steps += len(active)
            if before - self._reported > REPORT_SECONDS:
                report(self._n_steps)
                self._reported = before
        return finished

    def _where(self, row: int) -> str:
        lane = self.active[row]
        return f"env {lane.slot.index} at step {self.step - lane.origin} of its episode"

    def _enter(self, row: int, lane: _Lane) -> None:
        slot = lane.slot
        if self.job.tasks is not None:
            slot.set_task(self.job.tasks[slot.index], self.job.seed)
        if slot.observation is None or self.job.until == "episodes":
            self._reset(row, lane)
        else:
            self.obs[row] = slot.observation
            self._set_origin(lane, -slot.timestep)
            if slot.policy_state is not None:
                self.job.actor.begin_episode(slot.index, slot.policy_state)

    def _set_origin(self, lane: _Lane, origin: int) -> None:
        lane.origin = origin
        lane.deadline = origin + (self.job.max_path_length or math.inf)
        if self.job.until == "step":
            lane.deadline = min(lane.deadline, lane.quota)

    def _reset(self, row: int, lane: _Lane) -> None:
        options = self.job.reset_options
        self._set_origin(lane, self.step)
        try:
            options = options(lane.rng) if callable(options) else options and copy_info(options)
            seed = None if lane.resets else int(lane.rng.integers(2**31))
            lane.resets.append(self.step)
            observation = lane.slot.reset(seed, options, self.job.until == "step")
        except Exception as error:
            error.add_note(f"It was raised in the reset of env {lane.slot.index}.")
            raise
        try:
            write_observation(self.spec.observation_space, self.obs[row], observation)
        except InputError as error:
            where = f"the reset of env {lane.slot.index}"
            raise InputError(f"bad observation from {where}: {error}") from None
        self.job.actor.begin_episode(lane.slot.index)

    def _end_path(self, row: int, terminated: bool, truncated: bool) -> bool:
        """Close the env's path, and begin the next unless the env is done with this batch."""
        lane = self.active[row]
        at_limit = self.step - lane.origin >= (self.job.max_path_length or math.inf)
        truncated = (truncated or at_limit) and not terminated
        first_timestep = max(0, -lane.origin)
        lane.segments.append(
            (self.step, first_timestep, terminated, truncated, self.obs[row].copy())
        )
        if terminated or truncated:
            lane.slot.observation = None
        if (len(lane.segments) if self.job.until == "episodes" else self.step) >= lane.quota:
            return True
        self._reset(row, lane)
        return False

    def _traces(self, records: list[Any]) -> list[Trace]:
        envs, observations, actions, rewards, infos, agent_infos = zip(*records, strict=True)
        order = np.concatenate(envs).argsort(kind="stable")  # from step by step to env by env
        joined = concatenate_columns(agent_infos, list(map(len, envs)))
        columns = {
            "observations": np.concatenate(observations),
            "actions": np.concatenate(actions),
            "rewards": np.fromiter(chain(*rewards), float, len(order)),
            "env_infos": np.fromiter(chain(*infos), object, len(order)),
            "agent_infos": self.job.actor.finish(joined),
        }
        traces, start = [], 0
        for lane in self.lanes:
            n_steps, _, terminated, truncated, last_observation = lane.segments[-1]
            own = take_rows(columns, order[start : start + n_steps])
            start += n_steps
            own["env_infos"] = stack_infos(own["env_infos"].tolist())
            traces.append(Trace(lane.slot.index, segments=lane.segments, **own))
            if not (terminated or truncated):
                lane.slot.cut(own["actions"], lane.resets, last_observation)
                lane.slot.policy_state = self.job.actor.state_of(lane.slot.index)
        return traces
