"""Asynchronous advantage actor-critic (Mnih et al., 2016).

Each worker has a copy of the algorithm and envs of its own. Again and again it reads the shared
weights, samples a batch, and applies A2C's update to the shared weights.
"""

import io
import os
import tempfile
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from rlkit import logger
from rlkit.algos.a2c import A2C, RMSPROP
from rlkit.algos.batch_polopt import BatchPolopt
from rlkit.arrays import on_host
from rlkit.baselines.critic import Critic, is_critic, update_statistics_preserving_values
from rlkit.checks import InputError
from rlkit.data.episodes import Episodes, EpisodeTracker
from rlkit.data.paths import PathBatch
from rlkit.logger.csv_output import Row
from rlkit.networks.layers import layer_with_changing_buffers
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.networks.statistics import RunningStats
from rlkit.optimizers.shared_rmsprop import SharedRMSprop
from rlkit.run.object_contents import not_saved
from rlkit.run.seeds import derive_seed, seed_globals
from rlkit.samplers.backends.pool import WorkerPool
from rlkit.samplers.backends.worker import WorkerError
from rlkit.samplers.loop import Report
from rlkit.samplers.vectorized import VectorizedSampler
from rlkit.training.columns import MergedRow, recorded_apart, share_times
from rlkit.training.processing import update_obs_stats
from rlkit.training.progress import Callback
from rlkit.training.signature import parameters_of
from rlkit.types import Baseline, Columns, SamplesData

# The parent keeps these up.
_COUNTERS_AND_PARTS = (
    *("total_env_steps", "sampler", "optimizer", "_episodes", "_scheduled_rate"),
    *("_run_length", "_run_evaluator", "_run_clock", "_keys_read"),
)
# What a worker reports of an update: its columns, its paths, and its episodes' totals.
_Update = tuple[Row, list[Columns], Columns]


class A3C(A2C):
    """A2C in several processes at once, each of which updates shared weights without a lock.

    The order of their updates is left to chance, so no two runs are the same.

    batch_size: env steps for one update of one worker.
    n_envs: envs of each worker.
    updates_per_itr: updates in an iteration, by all workers together.
    """

    allows_several_learners = False
    _not_saved = ("_restarts", "_pool", "_counts")
    _pool: WorkerPool | None = None
    _counts: np.ndarray | None = None
    baseline: Critic
    optimizer: SharedRMSprop

    def __init__(
        self,
        env: Any,
        policy: StochasticPolicy,
        baseline: Baseline,
        *,
        batch_size: int = 40,
        n_envs: int | None = 8,
        updates_per_itr: int = 20,
        **kwargs: Any,
    ) -> None:
        kwargs.update(batch_size=batch_size, n_envs=n_envs, updates_per_itr=updates_per_itr)
        super().__init__(env, policy, baseline, **kwargs)
        if not is_critic(baseline):
            name = type(baseline).__name__
            raise InputError(
                f"A3C cannot share a {name}; use MLPBaseline, ConvBaseline, SharedBaseline "
                "or another NeuralBaseline, with trains_with_policy"
            )
        if self.device.type != "cpu" or self.optimizer.weights.dtype != torch.float32:
            raise InputError(
                "A3C shares float32 weights in the CPU's memory, so device must be 'cpu'"
            )
        for network in policy, baseline:
            if (layer := layer_with_changing_buffers(network)) is not None:
                raise InputError(
                    f"A3C cannot train {type(network).__name__}: its workers do not share batch "
                    f"statistics or other buffers that change, as in its {type(layer).__name__}"
                )
        if self.sampler.backend != "process":
            raise InputError(
                "A3C's workers share one machine's memory, so backend must be 'process'; "
                "on Ray, use A2C"
            )
        if self.env.normalizer_names:
            raise InputError(
                "A3C's workers cannot pool the statistics of NormalizeObservation or "
                "NormalizeReward; use A2C, or the policy's normalize_obs=True"
            )
        if self._reward_scales:
            raise InputError("A3C's workers cannot pool the scales of the tasks' rewards; use A2C")
        self._restarts = 0

    def _make_optimizer(self, weights: list[torch.nn.Parameter]) -> SharedRMSprop:
        return SharedRMSprop(weights, **RMSPROP)

    def _start_workers(self) -> WorkerPool:
        n_workers, square_avg = self.sampler.n_parallel, self.optimizer.square_avg
        self._pool = pool = WorkerPool(n_workers, n_workers, self.sampler.timeout, _Worker)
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

    def _learn_in_workers(self) -> list[list[_Update]]:
        """The workers learn until they have made an iteration's steps together; then they wait."""
        while True:
            try:
                pool = self._pool or self._start_workers()
                self.optimizer.push()
                assert self._counts is not None
                self._counts[:] = 0
                by_worker = pool.request("learn", 0, self._learn_in_worker)
                self.total_env_steps += int(self._counts.sum())
                return by_worker
            except WorkerError as error:
                if self._restarts == self.sampler.max_restarts:
                    raise
                # It may have died in mid-update, so all start again from the iteration's weights.
                self._restarts += 1
                logger.log(f"{error}; starting the iteration again with new workers")
                self._close_workers(wait=False)

    def train(self, callbacks: Sequence[Callback] = ()) -> None:
        try:
            super().train(callbacks)
        except BaseException:
            self._close_workers(wait=False)
            raise
        self._close_workers(wait=True)

    def run_iteration(self, itr: int) -> SamplesData:
        """Let the workers make `updates_per_itr` updates, and merge their columns."""
        by_worker = self._learn_in_workers()
        self.optimizer.pull()
        paths = PathBatch()
        with MergedRow(self.log_infos) as merged:
            for row, its_paths, totals in chain(*by_worker):
                merged.rows.append(share_times(row, len(by_worker)))
                merged.episodes.append(Episodes.from_totals(totals))
                paths += its_paths
        # The statistics jump by a whole iteration's steps, which would upset the values.
        update_statistics_preserving_values(self.baseline, paths)
        update_obs_stats(self.policy, paths)
        return {"paths": paths, "episodes": Episodes.join(merged.episodes)}

    def _learn_in_worker(self, worker: "_Worker", report: Report) -> list[_Update]:
        """Make a worker's updates. This runs on that worker's copy of the algorithm."""
        batch_size = self.batch_size
        self.sampler = worker.sampler = self.sampler.replica(worker.seed, worker.sampler)
        self.batch_size = batch_size
        self._episodes = worker.episodes = worker.episodes or self._episodes
        self.optimizer.weights, self.optimizer.square_avg = worker.shared
        for module in (*self.policy.modules(), *self.baseline.modules()):
            if isinstance(module, RunningStats):
                module.frozen = True  # the parent updates them, from all workers' steps
        n_steps, self.updates_per_itr = self.updates_per_itr * self.batch_size, 1
        updates, first, own_state = [], self.total_env_steps, self._state_of_subclass()
        while (done := int(worker.counts.sum())) < n_steps:
            self.total_env_steps = first + done
            self.optimizer.pull()
            with recorded_apart() as row:
                samples_data = BatchPolopt.run_iteration(self, self.current_itr)
            worker.counts[worker.number] += self.total_env_steps - first - done
            paths = samples_data["paths"]
            if not self.store_paths:  # the statistics need only these, and no ends of paths
                steps = PathBatch.from_paths(paths).steps
                keys = {"observations", "returns", *self.baseline.value_inputs.keys}
                paths = [{key: on_host(steps[key]) for key in keys}]
            updates.append((row, paths, Episodes.join([samples_data["episodes"]]).totals))
            report(done)
        for name, _ in sorted(self._state_of_subclass().items() - own_state.items()):
            raise InputError(
                f"a hook changed {name}, but A3C's hooks run on copies in its workers, so that "
                "change would be lost; use A2C, or list the attribute in `not_saved`"
            )
        return updates

    def _state_of_subclass(self) -> dict[str, int]:
        """A hash of each setting and of each attribute that a subclass has added, by its name."""
        attributes, built_in = vars(self), {*parameters_of(A3C), *_COUNTERS_AND_PARTS}
        shared = [self, self.policy, self.baseline, self.optimizer, self.sampler]
        settings = {name for name in parameters_of(A3C) if np.isscalar(attributes.get(name))}
        names = (attributes.keys() - built_in | settings) - not_saved(self)
        return {name: _hash_of(attributes[name], shared) for name in names}

    def _close_workers(self, wait: bool) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close(wait)


def _hash_of(value: object, shared: list[object]) -> int:
    """A hash of a value's pickle, without the `shared` objects that it may refer to."""
    places, file = {id(part): place for place, part in enumerate(shared)}, io.BytesIO()
    pickler = cloudpickle.Pickler(file)
    pickler.persistent_id = lambda part: places.get(id(part))
    pickler.dump(value)
    return hash(file.getvalue())


def _map_memory(file: str, n_workers: int) -> tuple[np.ndarray, torch.Tensor]:
    """Map the shared file: the workers' step counts; the weights and RMSprop's averages, (2, n)."""
    memory = np.asarray(np.memmap(file, np.int64, "r+"))
    return memory[:n_workers], torch.from_numpy(memory[n_workers:].view(np.float32)).view(2, -1)


class _Worker:
    """A worker gets the algorithm anew in each iteration, but keeps its envs and episodes."""

    def __init__(self, indices: range) -> None:
        self.number = indices[0]
        self.sampler: VectorizedSampler | None = None
        self.episodes: EpisodeTracker | None = None

    def handle(self, name: str, seed: int, args: tuple[Any, ...], report: Report) -> Any:
        if name == "learn":
            (learn,) = args
            return learn(self, report)
        self.seed = derive_seed(seed, self.number)
        self.counts, self.shared = _map_memory(*args)
        return seed_globals(self.seed)

    def close(self) -> None:
        if self.sampler is not None:
            self.sampler.close()
