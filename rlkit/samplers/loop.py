"""The step loop. Every back end runs it, on each batch of envs that it holds."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from rlkit.arrays import all_finite, any_true, like, on_host, take
from rlkit.checks import InputError
from rlkit.data.paths import PathBatch
from rlkit.envs.adapters.infos import copy_info
from rlkit.envs.batch import EnvBatch, ResetOptions
from rlkit.envs.copies.held import HeldEnvs, Job
from rlkit.envs.states import read_states
from rlkit.run.seeds import derive_generator
from rlkit.samplers.record import StepRecord
from rlkit.types import Actor, Array, Infos

Report = Callable[[int], None]  # takes the number of steps so far
REPORT_SECONDS = 0.1
# Where a batch waits for an episode that has no time limit, it is an error to pass either of these.
MAX_EPISODE_STEPS = 1_000_000
MAX_EPISODE_BYTES = 10**9  # of its observations, if they are kept


class StepLoop:
    """Steps one batch of envs until each row has met its quota, and keeps their running episodes.

    Action noise comes from one stream for each single env, and from one for a whole shard. A
    stream goes on for as long as an episode does, and is otherwise seeded from the batch's seed.
    So no path depends on which other envs share the process.
    """

    # Within a batch, these have an entry for each row that is still stepped.
    _rows: np.ndarray
    _obs: Array
    _timesteps: np.ndarray
    _quotas: np.ndarray  # less the episodes, or plus the unrecorded steps, that a row has had
    logged: Mapping[str, list[float]] = {}  # the numbers that a simulator gave each of its columns

    def __init__(self, envs: HeldEnvs) -> None:
        self.envs, n = envs, envs.num_envs
        self._all_rows, self._all_indices = np.arange(n), np.array(envs.indices)
        # Where the last batch left each row. A time step of -1 says that no episode goes on.
        self.observations: Array = None
        self.timesteps = np.full(n, -1)
        self.memory: Array | None = None  # the actor's, (num_envs, memory_dim)
        self.streams: list[np.random.Generator | None] = [None] * (n // envs.rows_per_stream)

    def run(
        self, job: Job, report: Report, steps_per_piece: int = 0, stepped: EnvBatch | None = None
    ) -> Iterator[PathBatch]:
        """The paths as one batch, or in pieces that each cover `steps_per_piece` steps.

        `stepped` is a wrapper of the envs to use for this batch.
        """
        began = reported = perf_counter()
        self._stepped = envs = stepped or self.envs
        self._begin(job)
        actor, record = job.actor, StepRecord(self.envs.indices)
        act, needs_check = actor.act, actor.may_diverge
        if not isinstance(self._obs, np.ndarray):
            act = act if actor.takes_tensors else partial(act_on_host, actor)
        limit = job.max_path_length or (math.inf if job.until == "step" else self._cap())
        share = int(self._quotas.sum()) if job.until == "step" else math.inf
        n_steps, next_limit, block = 0, 0.0, self._noise_block()
        self.n_transitions, self.policy_time = 0, 0.0
        while True:
            start, rows, obs, timesteps = perf_counter(), self._rows, self._obs, self._timesteps
            if not n_steps % block:
                self._noise = self._draw_noise(block)
            actions, agent_infos = act(obs, self._noise[n_steps % block], self._indices)
            if needs_check and not all_finite(actions):
                self._check_actions(actions)
            self.policy_time += perf_counter() - start
            if job.state_space is not None:
                record.states.append(read_states(envs, rows, job.state_space, self._describe))

            step = envs.step(rows, actions)
            n_steps += 1
            self._obs, self._timesteps = step.observations, timesteps + 1
            self.n_transitions += len(rows)
            ends, skipped = step.terminated | step.truncated, self._is_done
            if step.restarted is not None:
                skipped = self._restart(step.restarted)
            if n_steps >= next_limit:
                ends = ends | self._at_limit(limit, ends)
                next_limit = n_steps + max(1, limit - int(self._timesteps.max()))
            record.steps.append((rows, obs, actions, agent_infos, timesteps, step, ends, skipped))

            is_full = self.n_transitions >= share
            is_cut = is_full or (steps_per_piece > 0 and not n_steps % steps_per_piece)
            if is_cut or any_true(ends):
                ended = ends.nonzero()[0]
                self._record_endings(record, self._all_rows[: len(rows)] if is_cut else ended)
                if is_full or not self._go_on(ended, n_steps):
                    break
                if self._begins_late:
                    next_limit = min(next_limit, n_steps + limit - int(self._timesteps.max()))
                if is_cut:
                    yield record.paths(actor, is_cut)
                    record = StepRecord(self.envs.indices)
            if start - reported > REPORT_SECONDS:
                report(self.n_transitions)
                reported = start
        if job.until == "step":
            self.observations, self.timesteps = self._obs, np.where(ends, -1, self._timesteps)
            self.memory = actor.memory()
            self.envs.end(self.timesteps)
        self.env_time = perf_counter() - began - self.policy_time
        yield record.paths(actor, is_cut)

    def _begin(self, job: Job) -> None:
        """Go on with the episodes that the last batch cut, and begin the others."""
        envs, indices = self.envs, self.envs.indices
        self._job, self._begins_late = job, False
        self._rows, self._indices = self._all_rows, self._all_indices
        self._quotas = job.quotas[indices.start : indices.stop].copy()
        self._is_done: np.ndarray | None = None  # marks the rows that step on unrecorded
        is_new = job.until == "episodes" or job.tasks is not None
        goes_on = np.zeros(len(indices), bool) if is_new else self.timesteps >= 0
        self._timesteps = self.timesteps * goes_on
        if job.until == "episodes":
            self._finish_rows(self._quotas == 0)
        envs.begin(job, self._rows, goes_on, self._describe)
        self.timesteps[self._rows] = -1
        job.actor.start(self._all_indices, self.memory)
        self._obs = self.observations if any_true(goes_on) else None
        is_reset = ~goes_on[self._rows]
        if any_true(is_reset) or None in self.streams:
            stream_goes_on = goes_on if envs.rows_per_stream == 1 else [any_true(goes_on)]
            for number in self._stream_numbers():
                if self.streams[number] is None or not stream_goes_on[number]:
                    first = indices[number * envs.rows_per_stream]
                    self.streams[number] = derive_generator(job.seed, first)
        if any_true(is_reset):
            self._reset(is_reset.nonzero()[0])

    def _check_actions(self, actions: Array) -> None:
        if not (is_finite := np.isfinite(on_host(actions)).all(1)).all():
            where = self._describe(self._rows[is_finite.argmin()])
            raise InputError(f"the policy gave a nan or infinite action for {where}")

    def _stream_numbers(self) -> list[int]:
        return self._rows.tolist() if self.envs.rows_per_stream == 1 else [0]

    def _noise_block(self) -> int:
        """The steps whose noise is drawn at once. This must not depend on the other envs."""
        most = 64 if self.envs.rows_per_stream == 1 else 8
        return most if self._job.until == "episodes" else min(4 * most, int(self._quotas[0]))

    def _draw_noise(self, block: int) -> np.ndarray:
        """The noise of the next steps, (block, rows, noise_dim)."""
        actor, numbers = self._job.actor, self._stream_numbers()
        n = len(self._rows) // len(numbers)
        draws = [actor.draw_noise(self.streams[number], block * n) for number in numbers]
        parts = [draw.reshape(block, n, actor.noise_dim) for draw in draws]
        return np.concatenate(parts, 1, dtype=np.float32)

    def _reset(self, places: np.ndarray) -> None:
        rows, given = self._rows[places], self._job.reset_options
        options: ResetOptions = None
        if callable(given):
            options = [given(self.streams[row // self.envs.rows_per_stream]) for row in rows]
        elif given is not None:
            per_stream = min(len(rows), self.envs.rows_per_stream)  # a shard's rows share one copy
            options = [copy_info(given) for _ in range(len(rows) // per_stream)] * per_stream
        self._job.actor.begin_episodes(self._indices[places])
        first = self._stepped.reset(rows, None, options)
        if self._obs is None:
            self._obs = first
        else:
            self._obs[places] = first
        self._timesteps[places] = first_timesteps = self.envs.first_timesteps(rows)
        self._begins_late = not isinstance(first_timesteps, int) or first_timesteps > 0

    def _restart(self, restarted: np.ndarray) -> np.ndarray:
        """The last step only reset these rows. Returns the rows in which it is not recorded."""
        self._timesteps[restarted] = 0
        self.n_transitions -= int(np.count_nonzero(restarted))
        self._job.actor.begin_episodes(self._indices[restarted])
        if self._job.until == "episode end":
            self._quotas += restarted
        return restarted if self._is_done is None else restarted | self._is_done

    def _at_limit(self, limit: float, has_ended: np.ndarray) -> np.ndarray:
        at_limit = self._timesteps >= limit
        if not self._job.max_path_length:
            is_endless = at_limit & ~has_ended & (True if self._is_done is None else ~self._is_done)
            if any_true(is_endless):
                raise InputError(
                    f"the episode of env {self._indices[is_endless.argmax()]} has no time limit, "
                    f"and has not ended in {limit:,} steps; set max_path_length"
                )
        return at_limit

    def _cap(self) -> int:
        space = self.envs.spec.observation_space
        step_bytes = space.flat_dim * np.dtype(space.flat_dtype).itemsize
        keeps_steps = self._job.discount is None
        return min(MAX_EPISODE_STEPS, MAX_EPISODE_BYTES // (step_bytes if keeps_steps else 1))

    def _record_endings(self, record: StepRecord, places: np.ndarray) -> None:
        """Keep what follows the last step of these rows' paths, before a reset replaces it."""
        record.last_observations.append(take(self._obs, places))
        if (space := self._job.state_space) is not None:
            rows = self._rows[places]
            record.last_states.append(read_states(self.envs, rows, space, self._describe))

    def _go_on(self, ended: np.ndarray, n_steps: int) -> bool:
        """Reset the rows at the places `ended`, or stop them. False once all rows are done."""
        if self._job.until != "step":
            self._quotas[ended] -= self._job.until == "episodes"
            is_done = np.zeros(len(self._rows), bool)
            is_done[ended] = self._quotas[ended] <= n_steps * (self._job.until == "episode end")
            if any_true(is_done):
                if (is_done if self._is_done is None else is_done | self._is_done).all():
                    return False
                if self.envs.can_pause:
                    self._obs, self._noise = self._obs[~is_done], self._noise[:, ~is_done]
                    ended = (ended - is_done.cumsum()[ended])[~is_done[ended]]
                self._finish_rows(is_done)
        if len(ended):
            self._reset(ended)
        return True

    def _finish_rows(self, is_done: np.ndarray) -> None:
        """These rows have met their quotas. They pause, or else step on unrecorded."""
        if self.envs.can_pause:
            self._rows, self._indices = self._rows[~is_done], self._indices[~is_done]
            self._timesteps, self._quotas = self._timesteps[~is_done], self._quotas[~is_done]
        else:
            self._is_done = is_done if self._is_done is None else is_done | self._is_done

    def _describe(self, row: int) -> str:
        timestep = self._timesteps[self._rows.searchsorted(row)]
        name = f"env {self.envs.indices[row]}" + ("" if self.envs.can_pause else f" (row {row})")
        return f"{name} at step {timestep} of its episode"

    # Snapshots. Each single env and each shard is a unit, which may be restored in any process.

    def save_episodes(self, unit: int) -> dict[str, Any] | None:
        """Where a unit's rows are, or None if none of their episodes goes on."""
        rows = slice(unit * self.envs.rows_per_stream, (unit + 1) * self.envs.rows_per_stream)
        if not any_true(self.timesteps[rows] >= 0):
            return None
        stream = self.streams[unit]
        return {
            "observations": on_host(self.observations[rows]).copy(),
            "timesteps": self.timesteps[rows].copy(),
            "memory": None if self.memory is None else on_host(self.memory[rows]).copy(),
            "stream": stream and stream.bit_generator.state,
        }

    def restore_episodes(self, unit: int, saved: dict[str, Any]) -> None:
        rows = slice(unit * self.envs.rows_per_stream, (unit + 1) * self.envs.rows_per_stream)

        def with_rows(all_rows: Array | None, these: np.ndarray) -> Array:
            if all_rows is None:
                empty = np.zeros((self.envs.num_envs, these.shape[1]), these.dtype)
                all_rows = self.envs.as_observations(empty)
            all_rows[rows] = like(all_rows, these)
            return all_rows

        self.observations = with_rows(self.observations, saved["observations"])
        self.timesteps[rows] = saved["timesteps"]
        if saved["memory"] is not None:
            self.memory = with_rows(self.memory, saved["memory"])
        if saved["stream"] is not None:
            self.streams[unit] = stream = derive_generator(0)
            stream.bit_generator.state = copy.deepcopy(saved["stream"])


def act_on_host(
    actor: Actor, obs: Array, noise: np.ndarray, envs: np.ndarray
) -> tuple[Array, Infos]:
    """Let a random or a scripted policy act for an env of tensors."""
    actions, infos = actor.act(on_host(obs), noise, envs)
    return like(obs, actions), infos
