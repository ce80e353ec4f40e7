"""The base class of off-policy algorithms. `run_iteration` shows what an iteration does."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

from rlkit import logger
from rlkit.algos.networks import check_own_networks
from rlkit.checks import (
    InputError,
    check_bool,
    check_float,
    check_int,
    check_limit,
    check_optional_int,
    check_positive,
)
from rlkit.data.advantages import as_float64
from rlkit.data.datasets import Dataset
from rlkit.data.episodes import copy_for_totals
from rlkit.data.paths import PathBatch
from rlkit.data.replay.buffer import ReplayBuffer
from rlkit.data.replay.frames import frame_stack_of
from rlkit.data.replay.hindsight import HindsightReplay
from rlkit.data.replay.placement import placed
from rlkit.envs.copies.env_set import rows_of_instance
from rlkit.envs.recipe import make_env
from rlkit.networks.modules import evaluation_mode
from rlkit.networks.policies.per_agent import observations_for, policies_in
from rlkit.networks.policies.random import RandomPolicy
from rlkit.run.compilers import UPDATES_WORTH_COMPILING
from rlkit.run.seeds import derive_seed
from rlkit.tracing.record import Record
from rlkit.tracing.units import record_for
from rlkit.training.columns import MergedRow, recorded_apart, timed
from rlkit.training.replay_state import LoopWithReplay
from rlkit.training.schedules import check_schedule, value_at
from rlkit.training.settings import setting
from rlkit.training.signature import refuse_arguments
from rlkit.types import Array, Columns, Path, Policy, SamplesData, Schedule

# Of observations. A CPU is quickest with what fits its cache, and a GPU with few copies.
_NUMBERS_DRAWN_AT_ONCE = {"cpu": 2**17, "cuda": 2**24}


class OffPolicyPolopt(LoopWithReplay):
    """Stores each batch in `self.replay`, and calls `optimize_policy`, which a subclass writes,
    on minibatches from there.

    batch_size: env steps between two rounds of updates.
    batches_per_itr: such batches in an iteration, which has one row.
    updates_per_step: updates for each env step after the warm-up.
    minibatch_size: replayed steps in an update.
    warmup_steps: act at random, and do not learn, for this many env steps. A run with a dataset
        has no warm-up.
    replay_capacity: observations that the replay buffer holds, besides those of a dataset.
    n_step: rewards that a replayed step sums before it bootstraps.
    prioritized: replay steps by the priorities that the algorithm gives them.
    priority_exponent: how much priorities count: 0 not at all, 1 in proportion.
    importance_exponent: how fully weights undo that, or a schedule: its start and its end.
    save_replay: keep the buffer in the run directory, which an exact resume needs.
    her: replay steps with goals that were achieved later, as `HindsightReplay` does.
    her_goals: such steps in a minibatch for each one that keeps its goal.
    dataset: the id of a Minari dataset, which the replay buffer begins with.
    offline_updates: updates on the dataset before any env step. The run then ends, unless
        n_timesteps is given. The last of them is followed by an evaluation, and eval_interval
        is 10 by default, except on a simulator or a vector env that is already made.
    """

    _not_saved: tuple[str, ...] = ("_checked_replay", "offline_updates")
    _updates_taken_offline = 0
    _checked_replay: ReplayBuffer | None = None
    refused_arguments: ClassVar = {"whole_paths": "a batch cuts its episodes"}

    def __init__(
        self,
        env: Any,
        policy: Policy,
        *,
        batch_size: int = 64,
        batches_per_itr: int = 32,
        updates_per_step: float = 0.25,
        minibatch_size: int = 64,
        warmup_steps: int = 1000,
        replay_capacity: int = 100_000,
        n_step: int = 1,
        prioritized: bool = False,
        priority_exponent: float = 0.6,
        importance_exponent: Schedule = (0.4, 1.0),
        save_replay: bool = True,
        her: bool = False,
        her_goals: float = 4,
        dataset: str | None = None,
        offline_updates: int | None = None,
        n_envs: int | None = None,
        **kwargs: Any,
    ) -> None:
        if type(self).optimize_policy is OffPolicyPolopt.optimize_policy:
            raise TypeError(f"{type(self).__name__} must define optimize_policy(itr, samples_data)")
        refuse_arguments(self.refused_arguments, kwargs)
        self.batches_per_itr = check_int("batches_per_itr", batches_per_itr)
        self.updates_per_step = check_positive("updates_per_step", updates_per_step)
        self.minibatch_size = check_int("minibatch_size", minibatch_size)
        check_limit("updates_per_step", self.updates_per_step)
        check_limit("minibatch_size", self.minibatch_size, "drawn_steps")
        self.warmup_steps = check_int("warmup_steps", warmup_steps, at_least=0)
        self.replay_capacity = check_int("replay_capacity", replay_capacity, at_least=2)
        self.n_step = check_int("n_step", n_step)
        self.prioritized = check_bool("prioritized", prioritized)
        self.priority_exponent = check_float("priority_exponent", priority_exponent, 0)
        self.importance_exponent = check_schedule("importance_exponent", importance_exponent)
        self.save_replay = check_bool("save_replay", save_replay)
        self.dataset = dataset
        self.offline_updates = check_optional_int("offline_updates", offline_updates, at_least=0)
        if (dataset is None) != (offline_updates is None):
            raise InputError("dataset and offline_updates go together; give both")
        if dataset is not None:
            if self.learners.count > 1:
                raise InputError("several learners cannot share a dataset; use n_learners=1")
            self.warmup_steps = self._updates_taken_offline = 0
            env = make_env(env)
            asks = (kwargs.get(name) for name in ("eval_env", "eval_env_args", "target_return"))
            is_only_copy = env.is_simulator or env.origin.is_vector_instance
            if not is_only_copy and all(value is None for value in asks):
                kwargs.setdefault("eval_interval", 10)
        if n_envs is None:
            env = make_env(env)
            n_envs = max(min(4, check_int("batch_size", batch_size)), self.learners.count)
            n_envs = rows_of_instance(env, self.learners.count) or n_envs
        super().__init__(
            env, policy, batch_size=batch_size, n_envs=n_envs, whole_paths=False, **kwargs
        )
        check_own_networks(policy)
        if dataset is not None and not self.n_timesteps and "n_itr" not in kwargs:
            if not self.offline_updates:
                raise InputError("with offline_updates=0, the run needs n_timesteps")
            self.n_itr = None
            self._run_length.horizon = (
                math.ceil(self.offline_updates / self._updates_per_itr()),
                None,
            )
        self._shaping_keys: tuple[str, ...] = ()  # those that `shape_rewards` has added to a path
        self._n_described = 0  # rows of the buffer that the observation statistics have seen
        rank, capacity = self.learners.rank, len(self._own_part(self.replay_capacity))
        if dataset is not None:
            opened = Dataset(dataset, self.env)
            capacity += opened.n_steps + opened.n_episodes
        options: dict[str, Any] = {
            "n_step": self.n_step,
            "discount": self.discount,
            "priority_exponent": self.priority_exponent * self.prioritized,
            "seed": derive_seed(self.seed, "replay", *([rank] if rank else [])),
        }
        if check_bool("her", her):
            n_goals = check_float("her_goals", her_goals, 0)
            self.replay = HindsightReplay(self.env, capacity, n_goals=n_goals, **options)
        elif her_goals != 4:
            raise InputError("her_goals needs her=True")
        else:
            stack, frame = frame_stack_of(self.env)
            self.replay = ReplayBuffer(frame, capacity, frame_stack=stack, **options)
        self.total_updates = 0
        self._updates_due = 0.0
        self._learns_from = self.warmup_steps  # in env steps

    def run_iteration(self, itr: int) -> SamplesData:
        """Sample and store paths, and learn from replayed steps. Returns the last minibatch."""
        if self.total_updates < (self.offline_updates or 0):
            minibatch = self._learn_offline(itr)
            self._updates_taken_offline = self.total_updates
        else:
            minibatch = self._learn_online(itr)
        logger.record_tabular("ReplaySize", self.learners.sum(len(self.replay)))
        logger.record_tabular("TotalUpdates", self.total_updates)
        return minibatch

    def _learn_online(self, itr: int) -> SamplesData:
        minibatch: SamplesData = {}
        sampled: list[PathBatch] = []
        with MergedRow(self.log_infos) as row:
            for _ in row.repeat(self.batches_per_itr):
                paths = PathBatch.from_paths(self.obtain_samples(itr))
                n_steps = self._count_steps(paths)
                with timed("OptimizeTime"):
                    sampled.append(copy_for_totals(paths))
                    self.replay._move_beside(paths)  # noqa: SLF001  (a hook may make them dicts)
                    with evaluation_mode(*self._trained_networks()):
                        self.log_diagnostics(paths)
                        self._store(self.process_paths(itr, self._shaped(itr, paths)))
                    self._before_updates()
                    if n_updates := self._count_updates(n_steps):
                        minibatch = self._take_updates(itr, n_updates, row)
                self._run_length.learnt_steps = self.total_env_steps  # for `progress`
                if n_updates:
                    self._refuse_diverged()
            episodes = self._episodes.add(PathBatch.join(sampled), self.discount, self.env)
            row.episodes.append(episodes)
        return minibatch

    def _learn_offline(self, itr: int) -> SamplesData:
        n_left = (self.offline_updates or 0) - self.total_updates
        with MergedRow(self.log_infos) as row, timed("OptimizeTime"):
            return self._take_updates(itr, min(n_left, self._updates_per_itr()), row)

    @property
    def progress(self) -> float:
        """From 0 to 1 over the length that the run first had, which a resume does not change.

        If it goes on online after `offline_updates`, each phase counts by its number of updates.
        """
        n_itr, n_timesteps = self._run_length.horizon
        if not (self.offline_updates and n_timesteps):
            return super().progress
        online = n_timesteps * self.updates_per_step
        done = min(self.current_itr * self._updates_per_itr(), self.offline_updates)
        done_online = online * self._run_length.progress(0, self.total_env_steps)
        share = (done + done_online) / (self.offline_updates + online)
        return min(1, max(share, self.current_itr / (n_itr or math.inf)))

    def obtain_samples(self, itr: int) -> list[Path]:
        if self.total_env_steps >= self.warmup_steps:
            return super().obtain_samples(itr)
        paths = self.sampler.obtain_samples(itr, policy=RandomPolicy(self.env.spec))
        return PathBatch.from_paths(paths).with_steps(old_log_prob=None)

    def process_paths(self, itr: int, paths: list[Path]) -> list[Path]:
        """Return the paths to store. Change, add or drop any; the logged returns stay the env's."""
        return paths

    def optimize_policy(self, itr: int, samples_data: SamplesData) -> None:
        """Take one step on a minibatch: what `ReplayBuffer.sample` gives, as tensors.

        A column that is recorded here holds the mean over the iteration's updates.
        """
        raise NotImplementedError

    @contextmanager
    def _around_iteration(self) -> Iterator[None]:
        with super()._around_iteration():
            if self.replay is not self._checked_replay:
                self._check_replay()
            self._settle_length()
            self._before_updates()
            yield

    def _check_replay(self) -> None:
        """Refuse a buffer that a launcher has put in `replay`, if it has other settings."""
        wanted = {"discount": self.discount} | ({"n_step": self.n_step} if self.n_step > 1 else {})
        wanted |= {"priority_exponent": self.priority_exponent} if self.prioritized else {}
        for name, value in wanted.items():
            if (used := getattr(self.replay, name, value)) != value:
                raise InputError(
                    f"{name} is {value}, but algo.replay was made with {used}; give both the same"
                )
        self._checked_replay = self.replay

    def _is_long_run(self) -> bool:
        steps = self._planned_steps(self.batch_size * self.batches_per_itr) - self.warmup_steps
        offline = self.offline_updates if self._run_length.horizon[1] else 0  # else it is in steps
        return steps * self.updates_per_step + (offline or 0) >= UPDATES_WORTH_COMPILING

    def _trained_networks(self) -> list[Any]:
        return policies_in(self.policy)

    def _before_updates(self) -> None:
        """Show all that has entered the buffer to the networks' observation statistics.

        They then describe what the networks learn from, with demonstrations and relabelled goals.
        """
        networks = [n for n in self._trained_networks() if getattr(n, "obs_stats", None)]
        self._n_described, chunks = self.replay.steps_since(self._n_described)
        while networks and self.learners.any(steps := next(chunks, None)):
            for network in networks:
                network.obs_stats.update(
                    observations_for(network, self.policy, steps, self.env.agents) if steps else ()
                )

    def _shaped(self, itr: int, paths: PathBatch) -> PathBatch:
        """The paths with the rewards to learn from, and with any key that `shape_rewards` adds."""
        if not paths:
            return paths
        sampled = [(path, set(path)) for path in paths] if self._shapes_rewards() else []
        rewards = self._shaped_rewards(itr, paths, as_float64(paths.steps["rewards"]))
        for path, keys in sampled:
            if added := path.keys() - keys - set(self._shaping_keys):
                self._shaping_keys += tuple(sorted(added))
        return paths.with_steps(rewards=rewards)

    def _store(self, paths: list[Path]) -> None:
        if not isinstance(paths, list | tuple):
            raise InputError("process_paths must return the list of paths to store")
        batch = PathBatch.from_paths(paths)
        self.replay.add_paths(self.replay.conform_paths(batch, self._shaping_keys))

    def _count_updates(self, n_steps: int) -> int:
        """The number of updates due for the env steps just collected. A fraction carries over."""
        n_steps = min(n_steps, self.total_env_steps - self._learns_from)
        if n_steps <= 0 or self.learners.any(not len(self.replay)):
            return 0
        count, self._updates_due = divmod(self._updates_due + n_steps * self.updates_per_step, 1)
        return int(count)

    def _take_updates(self, itr: int, n_updates: int, row: MergedRow) -> SamplesData:
        """Call `optimize_policy` on so many minibatches, and return the last.

        Once a call has been recorded as a whole, its replay goes on through all that are drawn.
        """
        for steps, rows in self._draw_minibatches(n_updates):
            done, may_replay = 0, len(rows) > 1
            while done < len(rows):
                n_taken = self._replay_updates(itr, steps, rows[done:], row) if may_replay else 0
                if not n_taken:
                    with recorded_apart() as columns:
                        self.optimize_policy(itr, rows_of(steps, rows[done]))
                    row.add(columns, 1)
                    n_taken = 1
                done += n_taken
                self.total_updates += n_taken
        return rows_of(steps, rows[-1])

    def _replay_updates(
        self, itr: int, steps: SamplesData, rows: np.ndarray, row: MergedRow
    ) -> int:
        """Take as many of the updates on these `rows` as need no Python, and return how many."""
        record = record_for(self.optimize_policy, itr, rows_of(steps, rows[0]))
        return replay_on_rows(record, steps, rows, row)

    def _draw_minibatches(self, n_left: int) -> Iterator[tuple[SamplesData, np.ndarray]]:
        """Replayed steps, and the rows (n, minibatch_size) of each minibatch among them, until
        there have been `n_left` minibatches.

        Uniform draws do not depend on the updates, so many are made at once.
        """
        while n_left:
            n, size, replay = 1, len(self._own_part(self.minibatch_size)) or 1, self.replay
            is_uniform = not replay.priority_exponent
            kinds = (ReplayBuffer, HindsightReplay) if is_uniform else (ReplayBuffer,)
            if type(replay) in kinds and "sample" not in vars(replay):
                numbers = size * self.env.observation_space.flat_dim
                n = max(1, min(n_left, _NUMBERS_DRAWN_AT_ONCE[self.device.type] // numbers))
            exponent = value_at(self.importance_exponent, self.progress) if self.prioritized else 1
            rows = np.arange(n * size if is_uniform else size).reshape(-1, size)
            samples: Iterable[Columns]
            if is_uniform or n == 1:
                samples = [replay.sample(n * size, exponent)]
            else:
                samples = replay._samples_by_priority(n, size, exponent)  # noqa: SLF001
            for steps in samples:
                if exponent and not is_uniform and self.learners.are_pooling:
                    steps["weights"] *= self._importance_among_learners(steps["indices"], exponent)
                yield dict(zip(steps, placed(self.device, *steps.values()), strict=True)), rows
            n_left -= n

    def _importance_among_learners(self, indices: Array, exponent: float) -> Array:
        """The factor that leaves the weight 1 only to the rarest step of all learners' draws."""
        expected_draws = len(indices) * self.replay._least_chance(indices)  # noqa: SLF001
        importance = expected_draws**-exponent
        return importance / self.learners.max(importance)

    # The dataset

    def _updates_per_itr(self) -> int:
        """An offline iteration has as many updates as an online one."""
        return max(1, round(self.batch_size * self.batches_per_itr * self.updates_per_step))

    def _offline_iterations(self) -> int:
        """Those that have been run, and those that the remaining offline updates take."""
        n_left = (self.offline_updates or 0) - self.total_updates
        return self.current_itr + math.ceil(n_left / self._updates_per_itr())

    def _last_offline_update(self) -> float:
        """`offline_updates` if the run ends with those, and infinity if it is to go on online."""
        is_online = self.n_timesteps or (self.n_itr and self.total_env_steps)
        return math.inf if is_online else self.offline_updates or math.inf

    def _is_finished(self) -> bool:
        return self.total_updates >= self._last_offline_update() or super()._is_finished()

    def _limits_of_run(self) -> list[int | None]:
        return super()._limits_of_run() + [self.offline_updates] * bool(self.offline_updates)

    def _settle_length(self) -> None:
        if self.offline_updates is None:
            return
        taken = self._updates_taken_offline
        self.offline_updates = max(self.offline_updates, taken)  # a run does not get shorter
        if self.total_env_steps and self.offline_updates > taken:
            raise InputError(
                f"offline_updates cannot rise from {taken} once the run has gone online; raise "
                "n_timesteps instead"
            )
        if (
            self._last_offline_update() < math.inf
            and (self.n_itr or 0) > self._offline_iterations()
        ):
            raise InputError(
                f"n_itr is {self.n_itr}, but the offline_updates take {self._offline_iterations()} "
                "iterations; raise offline_updates, or give n_timesteps to go on online"
            )

    def _longer_length(self) -> tuple[str, int]:
        if self.total_env_steps or (last := self._last_offline_update()) == math.inf:
            return super()._longer_length()
        if self.n_itr and self.n_itr < self._offline_iterations() and self.total_updates < last:
            return "n_itr", self._offline_iterations()
        return "offline_updates", 2 * int(last)

    def _share_done(self) -> float:
        if not self.offline_updates or (self.total_env_steps and not self.n_timesteps):
            return super()._share_done()
        n_updates = self.offline_updates + (self.n_timesteps or 0) * self.updates_per_step
        return max(self.total_updates / n_updates, super()._share_done())

    def _is_evaluation_due(self, itr: int) -> bool:
        ends_offline = self.total_updates == self.offline_updates and not self.total_env_steps
        return bool(self.eval_interval and ends_offline) or super()._is_evaluation_due(itr)

    def _store_given(self, path: Path) -> None:
        with evaluation_mode(*self._trained_networks()):
            self._store(self.process_paths(0, self._shaped(0, PathBatch([path]))))

    # The attributes whose new values go to the replay buffer, and those that it cannot change

    def _pass_on_discount(self, discount: float) -> float:
        self.replay.discount = discount = check_float("discount", discount, 0, 1)
        return discount

    def _pass_on_n_step(self, n_step: int) -> int:
        self.replay.n_step = n_step = check_int("n_step", n_step)
        return n_step

    discount: float = setting(_pass_on_discount)
    n_step: int = setting(_pass_on_n_step)
    replay_capacity: int = setting()
    dataset: str | None = setting()
    priority_exponent: float = setting()


def replay_on_rows(
    record: Record | None, steps: SamplesData, rows: np.ndarray, row: MergedRow
) -> int:
    """Replay a record on each of `rows` (n, minibatch_size). Returns how many it has taken."""
    if record is None:
        return 0
    with recorded_apart() as columns:
        n, _ = record.replay_on_rows(list(steps.values()), rows)
    row.add(columns, n)
    return n


def rows_of(steps: SamplesData, rows: np.ndarray) -> SamplesData:
    """A minibatch of consecutive rows."""
    if len(rows) >= len(steps["observations"]):
        return steps
    picked = slice(int(rows[0]), int(rows[-1]) + 1)
    return {key: tensor[picked] for key, tensor in steps.items()}
