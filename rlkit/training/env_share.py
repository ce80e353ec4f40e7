"""The samplers of a run with several learners."""

import weakref
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from rlkit.checks import InputError
from rlkit.envs.copies.env_set import EnvSet, with_time_limit
from rlkit.envs.copies.shard import Shard
from rlkit.envs.copies.single import EnvCopy
from rlkit.run.context import current
from rlkit.samplers.backends.group import InProcess, warn_of_lost_episodes
from rlkit.samplers.backends.pool import WorkerPool
from rlkit.samplers.loop import Report
from rlkit.samplers.vectorized import VectorizedSampler


@dataclass(frozen=True)
class _EnvShare(EnvSet):
    """An `EnvSet` whose unit 0 is the unit `first_unit` of all the learners' envs."""

    first_unit: int = 0
    n_learners: int = 1

    @property
    def n_units(self) -> int:
        return max(super().n_units, self.n_learners)  # a vector env has a shard for each

    def build(self, number: int, seed: int) -> EnvCopy | Shard:
        return super().build(self.first_unit + number, seed)


class WatchedSampler(VectorizedSampler):
    """Its envs' steps show that the learner does not hang."""

    def _request(self, name: str, seed: int, *args: Any, report: Report | None = None) -> list[Any]:
        def note(steps: int) -> None:
            current().learners.note_progress()
            if report is not None:
                report(steps)

        return super()._request(name, seed, *args, report=note)


class SamplerOfShare(WatchedSampler):
    """Steps this learner's share of the envs. Each keeps the index that it has with one learner."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.env.origin.is_vector_instance:
            raise InputError(
                "several learners cannot share out a vector env that is already made; give "
                "make_vec_env a function of num_envs"
            )
        if self.n_envs < (count := current().learners.count):
            raise InputError(f"n_envs is {self.n_envs}; raise it to n_learners, {count}")

    def _start(self, purpose: str = "sampling") -> InProcess | WorkerPool:
        if self._backend is not None:
            return self._backend
        recipe = with_time_limit(self.env, self.max_path_length)
        self.env.returns_tensors  # noqa: B018  (it may build a copy, so ask before any other is open)
        envs = _EnvShare(recipe, self.n_envs, purpose, is_trusted=self._are_states_trusted)
        envs = replace(envs, n_learners=current().learners.count)
        units = current().learners.share(envs.n_units)
        n_workers = min(self.n_parallel, len(units))
        is_on_workers = n_workers > 1 or self._needs_worker()
        envs = replace(envs, first_unit=units.start, is_on_workers=is_on_workers)
        options: dict[str, Any] = {"backend": self.backend, "max_restarts": self.max_restarts}
        backend = (
            WorkerPool(len(units), n_workers, self.timeout, **options)
            if is_on_workers
            else InProcess(len(units))
        )
        self._backend, self._finalizer = backend, weakref.finalize(self, backend.close)
        lost = self._request("build", self.seed, envs, self.seed, self._states, self._calls)
        self._states = None
        warn_of_lost_episodes(list(chain(*lost)), "resume")
        return backend
