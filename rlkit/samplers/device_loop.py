"""The step loop for envs of tensors that reset their own rows.

`StepLoop` looks at each step's flags before it takes the next, and would wait for a GPU every time.
This one takes a round of steps blind, reads all their results at once, and only then works out
where the episodes began and ended.
"""

import math
from collections.abc import Iterator
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from rlkit.arrays import all_on_host, any_true, copied, like
from rlkit.data.paths import PathBatch
from rlkit.envs.adapters.tensor_env import PendingStep, TensorEnvBatch
from rlkit.envs.batch import EnvBatch, Step
from rlkit.envs.copies.held import HeldEnvs, Job
from rlkit.envs.copies.shard import Shard
from rlkit.envs.values import BadValue
from rlkit.samplers.loop import REPORT_SECONDS, Report, StepLoop, act_on_host
from rlkit.samplers.record import StepRecord
from rlkit.types import Array, Infos

_SHORTEST_WAIT = 8  # steps of a round that waits for episodes to end


def loop_for(envs: HeldEnvs) -> StepLoop:
    is_on_device = isinstance(envs, Shard) and isinstance(envs.inner, TensorEnvBatch)
    return DeviceLoop(envs) if is_on_device else StepLoop(envs)


class _Taken(NamedTuple):
    observations: Array
    actions: Array
    agent_infos: Infos
    pending: PendingStep


class DeviceLoop(StepLoop):
    """All rows are stepped until the last has met its quota.

    A row is idle while it is in an episode that is not recorded: one that a time limit has cut, or
    that a simulator was in when whole episodes were asked for.
    """

    envs: Shard
    _is_done: np.ndarray
    _kept_limit: float | None = None  # a time limit at which the env has ended an episode itself

    def run(
        self, job: Job, report: Report, steps_per_piece: int = 0, stepped: EnvBatch | None = None
    ) -> Iterator[PathBatch]:
        if stepped is not None or job.state_space is not None:  # these look at every step
            yield from super().run(job, report, steps_per_piece, stepped)
            return
        began = perf_counter()
        self._stepped = self.envs
        self._begin(job)
        self._record, self._lasts = StepRecord(self.envs.indices), list[tuple[Array, np.ndarray]]()
        self.n_transitions, self.policy_time, self._n_steps = 0, 0.0, 0
        n_recorded, is_over, self._block = 0, False, self._noise_block()
        while not is_over:
            goal = self._n_steps + self._steps_in_round()
            while self._n_steps < goal and not is_over:
                n = min(goal - self._n_steps, self._steps_to_limit(), steps_per_piece or math.inf)
                for taken, step in self._take_steps(int(n), report):
                    if not is_over:
                        n_recorded += 1
                        is_over = self._note(taken, step, n_recorded)
                        is_cut = is_over and job.until == "step"
                        is_cut |= steps_per_piece > 0 and not n_recorded % steps_per_piece
                        self._note_endings(taken.pending, step, is_cut)
                        if is_cut and not is_over:
                            yield self._paths(is_cut)
                self._reset_idle_rows()
        if job.until == "step":
            self.observations, self.timesteps = self._obs, self._timesteps
            self.memory = job.actor.memory()
            self.envs.end(self.timesteps)
        self.logged = self.envs.simulator.log.take() if self.envs.simulator else {}
        self.env_time = perf_counter() - began - self.policy_time
        yield self._paths(is_cut)

    def _begin(self, job: Job) -> None:
        is_new = job.until == "episodes" or not any_true(self.timesteps >= 0)
        super()._begin(job)
        self._is_done, self._is_idle = self._quotas == 0, np.zeros(self.envs.num_envs, bool)
        limit, cuts_paths = job.max_path_length, job.until == "step"
        if not cuts_paths:  # the steps past the batch's end must not depend on earlier batches
            self._kept_limit = None
        if simulator := self.envs.simulator:
            simulator.log.skip()
            if is_new:
                self._timesteps = simulator.clocks(self.streams[0] if cuts_paths else None)
                self._is_idle = (self._timesteps > 0) & (not cuts_paths)
            if limit == self.envs.spec.max_path_length:
                limit = None  # some end an episode a step later than they say
        self._limit = limit or (math.inf if cuts_paths else self._cap())

    def _steps_in_round(self) -> int:
        """As many steps as are surely needed. Past those, a round adds a quarter to the batch."""
        if self._job.until == "step":
            return math.ceil((self._quotas.sum() - self.n_transitions) / self.envs.num_envs)
        if self._job.until == "episode end" and not self._n_steps:
            return int(self._quotas.max())
        limit = self._job.max_path_length or math.inf
        longest_wait = max(1, limit - self._timesteps[~self._is_done].min())
        return int(min(max(_SHORTEST_WAIT, self._n_steps // 4), longest_wait))

    def _steps_to_limit(self) -> float:
        """The steps until a row may need a reset that the env would not make itself."""
        if self.envs.simulator or self._kept_limit == self._limit:
            return math.inf
        return max(1, self._limit - int(self._timesteps.max()))

    def _take_steps(self, n: int, report: Report) -> Iterator[tuple[_Taken, Step]]:
        """Take n steps, and then give each with its results, which are read together."""
        taken: list[_Taken] = []
        reported, failure = perf_counter(), None
        try:
            for _ in range(n):
                taken.append(self._take_step())
                if perf_counter() - reported > REPORT_SECONDS:
                    report(self.n_transitions + len(taken) * self.envs.num_envs)
                    reported = perf_counter()
        except Exception as error:
            failure = error  # an earlier step may show its cause, such as a nan
        results = all_on_host([(each.actions.sum(), each.pending.results) for each in taken])
        adapter: Any = self.envs.inner
        try:
            for each, (sum_of_actions, of_env) in zip(taken, results, strict=True):
                if not np.isfinite(sum_of_actions):
                    self._check_actions(each.actions)
                yield each, adapter.settle(each.pending, of_env)
            if failure is not None:
                raise failure
        except BadValue as error:
            raise self.envs.located(error, self._rows) from None

    def _take_step(self) -> _Taken:
        start, actor, obs = perf_counter(), self._job.actor, self._obs
        if not self._n_steps % (block := self._block):
            self._noise = self._draw_noise(block)
        act = actor.act if actor.takes_tensors else partial(act_on_host, actor)
        actions, agent_infos = act(obs, self._noise[self._n_steps % block], self._indices)
        self.policy_time += perf_counter() - start
        pending = self.envs.advance(obs, actions)
        actor.begin_episodes_where(pending.is_new, self._indices)
        self._obs, self._n_steps = pending.observations, self._n_steps + 1
        return _Taken(obs, actions, agent_infos, pending)

    def _draw_noise(self, block: int) -> Array:
        actor, n = self._job.actor, self.envs.num_envs
        if not actor.takes_tensors:
            return super()._draw_noise(block)
        noise = actor.draw_noise_like(self._obs, self.streams[0], block * n)
        return noise.reshape(block, n, actor.noise_dim)

    def _note(self, taken: _Taken, step: Step, n_steps: int) -> bool:
        """Record the batch's step with this number, and tell whether that completes the batch."""
        timesteps, has_ended = self._timesteps, step.terminated | step.truncated
        restarted = np.zeros_like(has_ended) if step.restarted is None else step.restarted
        is_left_out = self._is_idle | restarted
        skipped = is_left_out | self._is_done
        self._timesteps = (timesteps + 1) * ~restarted
        if any_true(step.truncated & (self._timesteps == self._limit)):
            self._kept_limit = self._limit
        self._ends = ends = has_ended | self._at_limit(self._limit, has_ended)
        self._is_idle = (self._is_idle | ends) & ~has_ended
        self._timesteps[has_ended] = 0
        self.n_transitions += len(ends) - int(np.count_nonzero(is_left_out))
        skips = skipped if any_true(skipped) else None
        self._record.steps.append((self._rows, *taken[:3], timesteps, step, ends, skips))
        if self._job.until == "step":
            return self.n_transitions >= self._quotas.sum()
        if self._job.until == "episodes":
            self._quotas -= ends & ~skipped
        else:
            self._quotas += is_left_out
        quota = n_steps * (self._job.until == "episode end")
        self._is_done = self._is_done | (ends & ~skipped & (self._quotas <= quota))
        return bool(self._is_done.all())

    def _note_endings(self, pending: PendingStep, step: Step, is_cut: bool) -> None:
        if len(places := self._rows if is_cut else self._ends.nonzero()[0]):
            self._lasts.append((pending.last_observations, places))
            if self.envs.simulator:
                goes_on = ~(step.terminated | step.truncated)
                self._record.has_last.append(goes_on[places] | pending.has_last)

    def _reset_idle_rows(self) -> None:
        if not self.envs.simulator and any_true(self._is_idle):
            self._obs, self._kept_limit = copied(self._obs), None
            self._reset(self._is_idle.nonzero()[0])
            self._is_idle = np.zeros_like(self._is_idle)

    def _paths(self, is_cut: bool) -> PathBatch:
        """The paths of the steps that have been recorded since the last call."""
        record, lasts = self._record, self._lasts
        self._record, self._lasts = StepRecord(self.envs.indices), []
        observations, places = zip(*lasts, strict=True)
        parts = like(self._obs, np.concatenate(places)).split(list(map(len, places)))
        record.last_observations = [x[part] for x, part in zip(observations, parts, strict=True)]
        return record.paths(self._job.actor, is_cut)
