"""The envs that one process holds, and the requests that a back end passes to them."""

import sys
from typing import Any, NamedTuple

from rlkit.checks import InputError
from rlkit.envs.adapters.env_set import EnvSet, Unit, batches_of
from rlkit.envs.adapters.infos import drop_unpicklable
from rlkit.envs.generators import attribute_holders
from rlkit.envs.learned import Batch
from rlkit.logger.text import warn
from rlkit.run.context import one_blas_thread
from rlkit.run.crawl import standing_still
from rlkit.run.seeds import derive_seed, drawn_globals, isolated_globals
from rlkit.run.trust import trusting
from rlkit.samplers.calls import CallHistory, Message
from rlkit.samplers.loop import Job, Report, StepLoop
from rlkit.samplers.totals import ATARI_PATIENCE, EndsWhenStuck, add_up, steps_per_trace
from rlkit.samplers.trace import Trace
from rlkit.types import Episode


class Share(NamedTuple):
    """What one process did in a batch."""

    traces: list[Trace]
    policy_time: float
    env_time: float
    drew_globals: bool  # whether an env used a global generator that it has no stream of
    episodes: list[Episode]  # in place of the traces, if the job wants totals
    dropped_infos: set[str]  # the keys of entries that cannot leave a worker
    normalized: list[Batch]  # what the normalisers of each unit have seen
    has_wrappers: bool  # others that may learn
    is_replayed: bool  # whether a snapshot holds the actions of the running episodes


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
            f"{occasion} is not exact. Give it state_dict() and load_state_dict(), or use "
            "whole_paths=True"
        )


class EnvGroup:
    """`indices` number its units, which are single envs or shards."""

    def __init__(self, indices: range) -> None:
        self.indices = indices
        self.units: list[Unit] = []

    def handle(self, name: str, seed: int, args: tuple[Any, ...], report: Report) -> Any:
        """A policy that draws from a global generator gets the same numbers as in a worker of the
        same share, and leaves the learner's alone."""
        if name == "get_states":  # it draws nothing, and comes with every snapshot
            with standing_still():
                return [unit.get_state() for unit in self.units]
        self._globals_seed = derive_seed(seed, "globals", self.indices[0])
        with isolated_globals(self._globals_seed), one_blas_thread():
            return getattr(self, name)(report, *args)

    def build(
        self, report: Report, envs: EnvSet, seed: int, states: Any, calls: CallHistory
    ) -> list[int | range]:
        """Make the envs and restore them. Returns those whose episodes could not go on."""
        self._envs, lost, seen = envs, [], {}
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
                    before = {"cut": None, "record": None, "now": state["record"]["start"]}
                    self.units[-1].restore(state | before, calls.messages)
                    is_restored = False
            if not is_restored:
                lost.append(getattr(unit, "indices", index))
            report(0)
        return lost

    def collect(self, report: Report, job: Job) -> Share:
        had_torch, env = "torch" in sys.modules, self._envs.recipe
        traces: list[Trace] = []
        episodes: list[Episode] = []
        seen: list[Batch] = []
        policy_time, env_time, n_steps = 0.0, 0.0, 0

        def report_all(steps: int) -> None:
            report(n_steps + steps)

        batch: Any
        for batch in batches_of(self.units):
            if not any(job.quotas[index] for index in batch.indices):
                continue
            if job.discount is None:
                loop = StepLoop(batch, job)
                traces += loop.run(report_all)
            else:
                loop = StepLoop(
                    EndsWhenStuck(batch, ATARI_PATIENCE) if env.origin.atari else batch, job
                )
                episodes += add_up(loop.run(report_all, steps_per_trace(env)), env, job.discount)
            policy_time, env_time = policy_time + loop.policy_time, env_time + loop.env_time
            n_steps += loop.n_transitions
            units = getattr(batch, "slots", [batch])
            seen += [unit.learners.seen() for unit in units if unit.learners.normalizers]
        drawn = drawn_globals(self._globals_seed) - job.actor.global_generators
        drew_globals = bool(drawn if had_torch else drawn - {"torch"})
        sent = [infos for trace in traces for infos in trace.env_infos if self._envs.is_on_workers]
        dropped = set().union(*map(drop_unpicklable, sent))
        first = self.units[0]
        kind = bool(first.learners.wrappers), bool(getattr(first, "is_replayed", False))
        return Share(traces, policy_time, env_time, drew_globals, episodes, dropped, seen, *kind)

    def call(self, report: Report, message: Message, attribute: str | None) -> list[Any]:
        """`attribute` says what the message sets, for whoever keeps a history of the requests."""
        return [result for unit in self.units for result in unit.call(message)]

    def sample_tasks(self, report: Report, n: int, seed: int) -> list[Any]:
        tasks = self.units[0].sample_tasks(n, seed) if self.indices[0] == 0 else []
        if self.indices[0] == 0 and len(tasks) != n:
            raise InputError(f"the env's sample_tasks({n}) gave {len(tasks)} tasks")
        return tasks

    def get_wrappers(self, report: Report) -> dict[str, Any] | None:
        """The state of those wrappers of env 0 that may learn."""
        return self.units[0].learners.wrappers_state() if self.indices[0] == 0 else None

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
