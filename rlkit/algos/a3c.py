"""Asynchronous advantage actor-critic (Mnih et al., 2016)."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlkit import logger
from rlkit.algos.a2c import A2C, RMSPROP
from rlkit.baselines.neural import learns_with_policy, observations_and_returns
from rlkit.checks import InputError
from rlkit.optimizers.shared_rmsprop import SharedRMSprop
from rlkit.policies.statistics import RunningStats
from rlkit.run.keys import Keys
from rlkit.run.seeds import derive_seed, seed_globals
from rlkit.samplers.backends.pool import WorkerPool
from rlkit.samplers.backends.worker import WorkerError
from rlkit.samplers.calls import CallHistory
from rlkit.samplers.loop import Report
from rlkit.training.columns import merge_rows
from rlkit.types import SamplesData


class A3C(A2C):
    """A2C in several processes at once, each of which updates shared weights without a lock.

    The order of their updates is left to chance, so no two runs are the same.

    batch_size: env steps for one update of one worker.
    n_envs: envs of each worker.
    updates_per_itr: updates in an iteration, by all workers together.
    """

    _keys = Keys(fixed={"restarts": "_restarts"}, transient=("_pool", "_counts"))
    _pool: WorkerPool | None = None

    def __init__(
        self,
        env: Any,
        policy: Any,
        baseline: Any,
        *,
        batch_size: int = 40,
        n_envs: int | None = 8,
        updates_per_itr: int = 20,
        **kwargs: Any,
    ) -> None:
        kwargs.update(batch_size=batch_size, n_envs=n_envs, updates_per_itr=updates_per_itr)
        super().__init__(env, policy, baseline, **kwargs)
        if not learns_with_policy(baseline):
            name = type(baseline).__name__
            raise InputError(
                f"A3C cannot share a {name}; use MLPBaseline, ConvBaseline or SharedBaseline"
            )
        if self.device.type != "cpu" or self.optimizer.weights.dtype != torch.float32:
            raise InputError(
                "A3C shares float32 weights in the CPU's memory, so device must be 'cpu'"
            )
        if any(getattr(part, "track_running_stats", False) for part in policy.modules()):
            name = type(policy).__name__
            raise InputError(f"A3C cannot train {name}: its workers do not share batch statistics")
        if self.sampler.backend != "process":
            raise InputError(
                "A3C's workers share one machine's memory, so backend must be 'process'; "
                "on Ray, use A2C"
            )
        self._restarts = 0

    def _make_optimizer(self) -> SharedRMSprop:
        return SharedRMSprop(self._trained(), **RMSPROP)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_pool": None, "_counts": None}

    def _start_workers(self) -> WorkerPool:
        n_workers, square_avg = self.sampler.n_parallel, self.optimizer.square_avg
        self._pool = pool = WorkerPool(n_workers, n_workers, self.sampler.timeout, _Learner)
        with tempfile.NamedTemporaryFile(
            dir="/dev/shm" if os.path.isdir("/dev/shm") else None
        ) as file:
            # Written out, so that a lack of room is an error here and not a crash later.
            Path(file.name).write_bytes(bytes(8 * (n_workers + len(square_avg))))
            self._counts, shared = _map_memory(file.name, n_workers)
            self.optimizer.weights, self.optimizer.square_avg = (
                shared[0],
                shared[1].copy_(square_avg),
            )
            pool.request("attach", derive_seed(self.seed, self.current_itr), file.name, n_workers)
        return pool

    def _learn(self) -> list[Any]:
        """The workers learn until they have made an iteration's steps together; then they wait."""
        while True:
            try:
                pool = self._pool or self._start_workers()
                self.optimizer.push()
                self._counts[:] = 0
                return pool.request("learn", 0, self, self.updates_per_itr * self.batch_size)
            except WorkerError as error:
                if self._restarts == self.sampler.max_restarts:
                    raise
                # It may have died in mid-update, so all start again from the iteration's weights.
                self._restarts += 1
                logger.log(f"{error}; starting the iteration again with new workers")
                self._close_workers(wait=False)

    def _iterate(self, itr: int) -> SamplesData:
        self._follow_schedules()
        shares = self._learn()
        self.optimizer.pull()
        self.total_env_steps += int(self._counts.sum())

        rows, batches = ([x for share in shares for x in share[part]] for part in range(2))
        samples_data = {
            key: [x for batch in batches for x in batch[key]] for key in ("paths", "episodes")
        }
        merge_rows(rows, samples_data["episodes"], self.log_infos, len(shares))
        self._record_terms()
        self.baseline._update_stats_keeping_values(*observations_and_returns(samples_data["paths"]))
        self._update_obs_stats(samples_data["paths"])
        return samples_data

    def _close_workers(self, wait: bool) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close(wait)

    def _close(self, wait: bool) -> None:
        self._close_workers(wait)
        super()._close(wait)


def _map_memory(file: str, n_workers: int) -> tuple[np.ndarray, torch.Tensor]:
    """Each worker's step count, which it alone writes; and the weights over RMSprop's averages."""
    memory = np.asarray(np.memmap(file, np.int64, "r+"))
    return memory[:n_workers], torch.from_numpy(memory[n_workers:].view(np.float32)).view(2, -1)


class _Learner:
    """A worker. It gets the algorithm anew in each iteration, and keeps its own envs."""

    def __init__(self, indices: range) -> None:
        self.number = indices[0]
        self.kept: dict[str, Any] = {}

    def handle(self, name: str, seed: int, args: tuple[Any, ...], report: Report) -> Any:
        if name == "learn":
            return self.learn(report, *args)
        self.seed = derive_seed(seed, self.number)
        self.counts, self.shared = _map_memory(*args)
        return seed_globals(self.seed)

    def learn(self, report: Report, algo: A3C, n_steps: int) -> tuple[list[Any], ...]:
        calls, given = algo.sampler._calls, algo.sampler
        if not self.kept:
            vars(algo.sampler).update(
                seed=self.seed, n_parallel=1, timeout=None, max_restarts=0, _states=None
            )
            algo.sampler._calls = CallHistory()
            self.kept = {"sampler": algo.sampler, "_episodes": algo._episodes}
        vars(algo).update(self.kept)
        algo.sampler.policy = algo.policy
        algo.sampler.max_path_length = given.max_path_length
        algo.sampler.whole_paths = given.whole_paths
        attributes = {place: name for name, places in calls.sets.items() for place in places}
        for place in range(len(algo.sampler._calls.messages), len(calls.messages)):
            algo.sampler._send(calls.messages[place], attributes.get(place))
        for module in (*algo.policy.modules(), *algo.baseline.modules()):
            if isinstance(module, RunningStats):
                module.frozen = True  # the parent updates them, from all workers' steps
        algo.optimizer.weights, algo.optimizer.square_avg = self.shared

        rows, batches, first = [], [], algo.total_env_steps
        while (done := int(self.counts.sum())) < n_steps:
            algo.total_env_steps = first + done
            algo.optimizer.pull()
            row, samples_data = algo._update_apart(algo.current_itr)
            self.counts[self.number] += algo.total_env_steps - first - done
            rows.append(row)
            paths = samples_data["paths"]
            if not algo.store_paths:
                paths = [
                    dict(
                        zip(
                            ("observations", "returns"),
                            observations_and_returns(paths),
                            strict=True,
                        )
                    )
                ]
            batches.append({"paths": paths, "episodes": samples_data["episodes"]})
            report(done)
        return rows, batches

    def close(self) -> None:
        if self.kept:
            self.kept["sampler"].close()
