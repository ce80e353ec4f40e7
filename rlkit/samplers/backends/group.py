"""The envs that one process holds, and the requests that a back end passes to them."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from rlkit.checks import InputError
from rlkit.data.episodes import Episodes
from rlkit.data.paths import PathBatch
from rlkit.envs.adapters.infos import drop_unpicklable
from rlkit.envs.copies.env_set import EnvSet, batches_of
from rlkit.envs.copies.held import Job, SavedEnv
from rlkit.envs.copies.shard import Shard
from rlkit.envs.copies.single import EnvCopy
from rlkit.envs.layers import attribute_holders
from rlkit.envs.wrappers.learned import Batch
from rlkit.logger.text import warn
from rlkit.run.context import one_blas_thread
from rlkit.run.crawl import standing_still
from rlkit.run.seeds import derive_seed, drawn_globals, isolated_globals
from rlkit.run.trust import trusting
from rlkit.samplers.calls import CallHistory, Message
from rlkit.samplers.device_loop import loop_for
from rlkit.samplers.loop import Report, StepLoop
from rlkit.samplers.playing import play

_SMALL_BATCH = 256  # steps
_ISOLATION_INTERVAL = 64  # small batches


class WorkerResult(NamedTuple):
    """What one process did in a batch."""

    paths: PathBatch
    episodes: Episodes  # in place of the paths, if the job wants totals
    policy_time: float
    env_time: float
    normalized: list[Batch]  # what the normalisers of each unit have seen
    has_wrappers: bool  # others that may learn
    is_replayed: bool  # whether a snapshot holds the actions of the running episodes
    drew_globals: bool  # whether an env used a global generator that it has no stream of
    dropped_infos: set[str]  # the keys of entries that cannot leave a worker
    logs: list[Mapping[str, list[float]]]  # what each simulator has reported for the CSV


def warn_of_lost_episodes(lost: list[int | range], occasion: str) -> None:
    """`lost` has single envs by their numbers, and shards as ranges of them."""
    if envs := [index for index in lost if isinstance(index, int)]:
        warn(
            f"envs {envs} did not replay to their saved observations, so they go on from new "
            f"episodes and this {occasion} is not exact. An env that remembers across episodes "
            "outside its attributes, as in a simulator, needs state_dict() and load_state_dict()"
        )
    elif lost:
        warn(
            "the vector env's state cannot be saved, so it begins new episodes and this "
            f"{occasion} is not exact. Give it state_dict() and load_state_dict(); or, unless "
            "it is a simulator that should be reset only once, use whole_paths=True"
        )


class EnvGroup:
    """`indices` number its units, which are single envs or shards."""

    def __init__(self, indices: range) -> None:
        self.indices = indices
        self.units: list[EnvCopy | Shard] = []
        self._loops: list[StepLoop] = []
        self._has_drawn_globals = False

    def handle(self, name: str, seed: int, args: tuple[Any, ...], report: Report) -> Any:
        """Answer a request, and leave the process's global generators as they were."""
        if name == "get_states":  # it draws nothing, and comes with every snapshot
            with standing_still():
                return self._states()
        with one_blas_thread():
            if name == "collect":
                return self.collect(report, *args)
            with isolated_globals(derive_seed(seed, "globals", self.indices[0])):
                return getattr(self, name)(report, *args)

    def _with_places(self) -> Iterator[tuple[EnvCopy | Shard, StepLoop, int]]:
        """Each unit, with the loop that steps it and its number there."""
        places = ((loop, number) for loop in self._loops for number in range(len(loop.streams)))
        return ((unit, *place) for unit, place in zip(self.units, places, strict=True))

    def _states(self) -> list[SavedEnv]:
        return [
            unit.save() | {"episodes": loop.save_episodes(number)}
            for unit, loop, number in self._with_places()
        ]

    def build(
        self, report: Report, envs: EnvSet, seed: int, states: Any, calls: CallHistory
    ) -> list[int | range]:
        """Make the envs and restore them. Returns those whose episodes could not go on."""
        lost: list[int | range] = []
        self._envs, episodes, seen = envs, [], {}
        for index in self.indices:
            self.units.append(unit := envs.build(index, seed))
            seen[id(attribute_holders(unit.env)[-1])] = (
                unit  # kept, so that no later env gets its id
            )
            if len(seen) < len(self.units):
                raise InputError("the env function must build a new env each time it is called")
            state = states and states[index]
            with trusting(envs.is_trusted):
                try:
                    is_restored = unit.restore(state, calls.messages)
                except Exception:
                    if not (state and state["record"]):
                        raise
                    # An env that has left its record may refuse old actions, as a masked one does.
                    self.units.pop().close()
                    self.units.append(envs.build(index, seed))
                    before = {"episodes": None, "record": None, "now": state["record"]["start"]}
                    self.units[-1].restore(state | before, calls.messages)
                    is_restored = False
            if not is_restored:
                lost.append(unit.indices if isinstance(unit, Shard) else index)
            episodes.append(state["episodes"] if state and is_restored else None)
            report(0)
        self._loops = list(map(loop_for, batches_of(self.units)))
        for (_, loop, number), saved in zip(self._with_places(), episodes, strict=True):
            if saved is not None:
                loop.restore_episodes(number, saved)
        return lost

    def collect(self, report: Report, job: Job) -> WorkerResult:
        """Run the job on each of the loops that has a part in it."""
        paths: list[PathBatch] = []
        episodes: list[Episodes] = []
        policy_time, env_time, n_steps, seen = 0.0, 0.0, 0, []

        def report_all(steps: int) -> None:
            report(n_steps + steps)

        for number, loop in enumerate(self._loops):
            indices = loop.envs.indices
            if job.until == "episodes" and not job.quotas[indices.start : indices.stop].any():
                continue
            with self._own_globals(job, indices[0]) if self._isolates(job) else nullcontext():
                if job.discount is None:
                    paths += loop.run(job, report_all)
                else:
                    episodes.append(play(loop, job, job.discount, self._envs.recipe, report_all))
            policy_time, env_time = policy_time + loop.policy_time, env_time + loop.env_time
            n_steps += loop.n_transitions
            units = self.units if len(self._loops) == 1 else [self.units[number]]
            seen += [unit.learners.seen() for unit in units if unit.learners.normalizers]
        batch, first = PathBatch.join(paths), self.units[0]
        dropped: set[str] = set()
        if self._envs.is_on_workers and batch:
            dropped = drop_unpicklable(infos := batch.steps["env_infos"])
            batch = batch.with_steps(env_infos=infos) if dropped else batch
        return WorkerResult(
            *(batch, Episodes.join(episodes), policy_time, env_time, seen),
            *(
                bool(first.learners.wrappers),
                bool(first.is_replayed),
                self._has_drawn_globals,
                dropped,
            ),
            [loop.logged for loop in self._loops if loop.logged],
        )

    def _isolates(self, job: Job) -> bool:
        """Whether the batch runs on global generators of its own.

        Envs have their own streams wherever rlkit can see that they need them, so this is for a
        policy that draws, and for finding an env that rlkit has missed. It takes as long as several
        steps, so most of the small batches in the learner's process go without.
        """
        is_small = job.until == "step" and len(job.quotas) * job.quotas[0] < _SMALL_BATCH
        has_cause = job.actor.global_generators or self._has_drawn_globals or job.is_evaluation
        is_sampled = not job.seed % _ISOLATION_INTERVAL or self._envs.is_on_workers
        return bool(has_cause or is_sampled or not is_small)

    @contextmanager
    def _own_globals(self, job: Job, first_env: int) -> Iterator[None]:
        seed, had_torch = derive_seed(job.seed, "globals", first_env), "torch" in sys.modules
        with isolated_globals(seed):
            yield
            drawn = drawn_globals(seed) - job.actor.global_generators
        self._has_drawn_globals |= bool(drawn if had_torch else drawn - {"torch"})

    def call(self, report: Report, message: Message, attribute: str | None) -> list[Any]:
        """`attribute` says what the message sets, for whoever keeps a history of the requests."""
        return [result for unit in self.units for result in unit.receive(message)]

    def sample_tasks(self, report: Report, n: int, seed: int) -> list[Any]:
        tasks = self.units[0].draw_tasks(n, seed) if self.indices[0] == 0 else []
        if self.indices[0] == 0 and len(tasks) != n:
            raise InputError(f"the env's sample_tasks({n}) gave {len(tasks)} tasks")
        return tasks

    def get_wrappers(self, report: Report, n: int) -> list[dict[str, Any] | None]:
        """The state of the wrappers that may learn, for its share of the first `n` units."""
        return [x.learners.wrappers_state() for x in self.units[: max(0, n - self.indices[0])]]

    def close(self) -> None:
        while self.units:
            self.units.pop().close()


class InProcess:
    """The back end with no workers."""

    def __init__(self, n_envs: int) -> None:
        self._group = EnvGroup(range(n_envs))

    def request(self, name: str, seed: int, *args: Any, report: Report | None = None) -> list[Any]:
        return [self._group.handle(name, seed, args, report or (lambda steps: None))]

    def close(self, wait: bool = True) -> None:
        self._group.close()
