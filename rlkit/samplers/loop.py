"""The step loop. Every back end runs it, on its own share of the envs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from rlkit._checks import InputError
from rlkit.envs.spaces import Box, env_actions
from rlkit.policies.actors import Actor
from rlkit.run.seeds import derive_generator
from rlkit.samplers.infos import Columns, concatenate_columns, copy_info, stack_infos, take_rows
from rlkit.samplers.slot import EnvSlot

Report = Callable[[int], None]  # takes the number of steps so far
REPORT_SECONDS = 0.1
_NO_INFO: dict[str, Any] = {}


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


class Segment(NamedTuple):
    """A path within a trace."""

    stop: int
    first_timestep: int
    terminated: bool
    truncated: bool
    last_observation: np.ndarray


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


@dataclass(slots=True)
class _Lane:
    """An env's progress through the batch. Steps are counted from the start of the batch."""

    slot: EnvSlot
    row: int
    obs: np.ndarray  # its row of the loop's observations
    rng: np.random.Generator
    quota: int
    origin: int = 0  # the step at which its episode began: negative if that was in an earlier batch
    deadline: float = math.inf  # the step after which its path ends at the latest
    rewards: list[float] = field(default_factory=list)
    infos: list[dict[str, Any]] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    resets: list[int] = field(default_factory=list)

    def where(self) -> str:
        return f"env {self.slot.index} at step {len(self.rewards) - self.origin} of its episode"


class StepLoop:
    """Steps the envs together until each has met its own quota.

    An env's resets and noise come from its own generator, in an order that its own steps alone
    decide, so its trace does not depend on which other envs share the loop.
    """

    def __init__(self, slots: list[EnvSlot], job: Job) -> None:
        self.job, self.spec = job, slots[0].spec
        space = self.spec.observation_space
        self.obs = np.zeros((len(slots), space.flat_dim), space.flat_dtype)
        # Observations of this shape are flat already, and the call to flatten them is saved.
        is_flat = isinstance(space, Box) and len(space.shape) == 1
        self._flat_shape = space.shape if is_flat else None
        self.envs = np.array([slot.index for slot in slots])
        self.lanes = [
            _Lane(slot, row, self.obs[row], derive_generator(job.seed, slot.index), quota)
            for row, slot in enumerate(slots)
            if (quota := job.quotas[slot.index])
        ]
        self.step = 0

    def run(self, report: Report) -> Share:
        actor, active = self.job.actor, self.lanes
        if not active:
            return Share([], 0.0, 0.0)
        block = 64 if self.job.until == "episodes" else min(64, max(self.job.quotas))
        noise = np.zeros((block, len(self.obs), actor.noise_dim), np.float32)
        rows = np.array([lane.row for lane in active])
        envs, records = self.envs[rows], []
        n_steps, policy_time = 0, 0.0
        start = reported = perf_counter()
        actor.start(self.envs)
        for lane in active:
            self._enter(lane)
        while active:
            before = perf_counter()
            if self.step % block == 0:
                for lane in active:
                    noise[:, lane.row] = actor.draw_noise(lane.rng, block)
            obs = self.obs.take(rows, 0)
            actions, infos = actor.act(obs, noise[self.step % block].take(rows, 0), envs)
            if not _all_finite(actions):
                lane = active[np.isfinite(actions).all(1).argmin()]
                raise InputError(f"the policy gave a nan or infinite action for {lane.where()}")
            records.append((rows, obs, actions, infos))
            policy_time += perf_counter() - before

            n_steps += len(active)
            if finished := self._step_envs(active, env_actions(self.spec.action_space, actions)):
                active = [lane for lane in active if lane.row not in finished]
                rows = np.array([lane.row for lane in active], int)
                envs = self.envs[rows]
            if before - reported > REPORT_SECONDS:
                report(n_steps)
                reported = before
        env_time = perf_counter() - start - policy_time
        return Share(self._traces(records), policy_time, env_time)

    def _enter(self, lane: _Lane) -> None:
        slot = lane.slot
        if self.job.tasks is not None:
            slot.set_task(self.job.tasks[slot.index])
        if slot.observation is None or self.job.until == "episodes":
            self._reset(lane)
        else:
            lane.obs[:] = slot.observation
            self._set_origin(lane, -slot.timestep)

    def _set_origin(self, lane: _Lane, origin: int) -> None:
        lane.origin = origin
        lane.deadline = origin + (self.job.max_path_length or math.inf)
        if self.job.until == "step":
            lane.deadline = min(lane.deadline, lane.quota)

    def _reset(self, lane: _Lane) -> None:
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
            self.spec.observation_space._write(lane.obs, observation)
            if not _all_finite(lane.obs):
                raise InputError(_not_finite(lane.obs))
        except InputError as error:
            where = f"the reset of env {lane.slot.index}"
            raise InputError(f"bad observation from {where}: {error}") from None
        self.job.actor.begin_episode(lane.slot.index)

    def _step_envs(self, active: list[_Lane], actions: Any) -> set[int]:
        """Step each env once, and return the rows of those that have now met their quota."""
        write, flat_shape, ndarray = (
            self.spec.observation_space._write,
            self._flat_shape,
            np.ndarray,
        )
        step = self.step = self.step + 1
        ended, total = [], 0.0
        for lane, action in zip(active, actions, strict=True):
            try:
                result = lane.slot.env.step(action)
            except Exception as error:
                error.add_note(f"It was raised by {lane.where()}.")
                raise
            try:
                observation, reward, terminated, truncated, info = result
                if type(observation) is ndarray and observation.shape == flat_shape:
                    lane.obs[...] = observation
                else:
                    write(lane.obs, observation)
                lane.infos.append(copy_info(info) if info else _NO_INFO)
                reward = float(reward.item() if type(reward) is ndarray else reward)
            except (TypeError, ValueError, AttributeError) as error:
                raise InputError(_bad_step(lane, result, error)) from None
            lane.rewards.append(reward)
            total += reward
            if terminated or truncated or step >= lane.deadline:
                ended.append((lane, bool(terminated), bool(truncated)))
        if not (math.isfinite(total) and _all_finite(self.obs)):
            self._refuse_non_finite(active)
        return {end[0].row for end in ended if self._end_path(*end)}

    def _refuse_non_finite(self, active: list[_Lane]) -> None:
        for lane in active:
            reward = lane.rewards.pop()
            if not np.isfinite(lane.obs).all():
                raise InputError(f"bad observation from {lane.where()}: {_not_finite(lane.obs)}")
            if not math.isfinite(reward):
                raise InputError(f"bad reward from {lane.where()}: it is {reward}")
            lane.rewards.append(reward)

    def _end_path(self, lane: _Lane, terminated: bool, truncated: bool) -> bool:
        """Close the env's path, and begin the next unless the env is done with this batch."""
        at_limit = self.step - lane.origin == self.job.max_path_length
        truncated = (truncated or at_limit) and not terminated
        first_timestep = max(0, -lane.origin)
        lane.segments.append(
            Segment(self.step, first_timestep, terminated, truncated, lane.obs.copy())
        )
        if terminated or truncated:
            lane.slot.observation = None
        if (len(lane.segments) if self.job.until == "episodes" else self.step) >= lane.quota:
            return True
        self._reset(lane)
        return False

    def _traces(self, records: list[Any]) -> list[Trace]:
        rows, observations, actions, infos = zip(*records, strict=True)
        order = np.concatenate(rows).argsort(kind="stable")  # from step by step to env by env
        all_observations = np.concatenate(observations)[order]
        all_actions = np.concatenate(actions)[order]
        agent_infos = take_rows(concatenate_columns(infos, list(map(len, rows))), order)
        agent_infos = self.job.actor.finish(agent_infos)
        traces, start = [], 0
        for lane in self.lanes:
            own = slice(start, start + len(lane.rewards))
            start = own.stop
            if not (lane.segments[-1].terminated or lane.segments[-1].truncated):
                lane.slot.cut(all_actions[own], lane.resets, lane.obs)
            traces.append(
                Trace(
                    lane.slot.index,
                    all_observations[own],
                    all_actions[own],
                    np.array(lane.rewards),
                    stack_infos(lane.infos),
                    take_rows(agent_infos, own),
                    lane.segments,
                )
            )
        return traces


def _all_finite(array: np.ndarray) -> bool:
    return b"\0" not in np.isfinite(array).tobytes()  # a third of the cost of .all()


def _not_finite(obs: np.ndarray) -> str:
    column = np.isfinite(obs).argmin()
    return f"it is {obs[column]} in flat column {column}"


def _bad_step(lane: _Lane, result: Any, error: Exception) -> str:
    if not (isinstance(result, tuple | list) and len(result) == 5 and isinstance(result[4], dict)):
        return "the env's step must return (observation, reward, terminated, truncated, info)"
    if len(lane.infos) > len(lane.rewards):
        return f"bad reward from {lane.where()}: {result[1]!r} is not one number"
    return f"bad observation from {lane.where()}: {error}"
