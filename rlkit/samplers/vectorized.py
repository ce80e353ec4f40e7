"""The sampler that users see."""

import copy
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from statistics import fmean
from time import perf_counter
from typing import Any, Self

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from tqdm import tqdm

from rlkit import logger
from rlkit.actors.tasks import TaskActor
from rlkit.arrays import on_host
from rlkit.checks import (
    InputError,
    check_bool,
    check_choice,
    check_int,
    check_limit,
    check_optional_int,
    check_positive,
)
from rlkit.data.episodes import Episodes
from rlkit.data.paths import BATCH_SHIFT, SAMPLER_SHIFT, PathBatch
from rlkit.data.teams import refuse_late_rewards, split_by_agent
from rlkit.data.turns import split_by_turns
from rlkit.envs.copies.env_set import EnvSet, check_n_envs, rows_of_instance, with_time_limit
from rlkit.envs.copies.held import Job, Until
from rlkit.envs.recipe import EnvRecipe, make_env
from rlkit.envs.states import States
from rlkit.envs.wrappers.learned import Learned, learned_with, note_learned, pooled
from rlkit.logger.state import state as logger_state
from rlkit.logger.table import record_columns
from rlkit.logger.text import log_once, warn
from rlkit.run.context import BACKENDS, current, resolve_seed
from rlkit.run.migrations import FORMAT_VERSION
from rlkit.run.migrations.samplers import upgrade_sampler_state
from rlkit.run.seeds import derive_seed
from rlkit.run.stored_pickles import dump_stored, load_stored
from rlkit.run.trust import is_trusting, refuse_code
from rlkit.samplers.acting import add_log_prob, make_actor
from rlkit.samplers.backends.group import InProcess, WorkerResult, warn_of_lost_episodes
from rlkit.samplers.backends.pool import WorkerPool
from rlkit.samplers.calls import CallHistory, Message
from rlkit.samplers.cautions import (
    check_policy,
    refuse_shared_state,
    warn_of_endless_episodes,
    warn_of_env_habits,
    warn_of_overshoot,
)
from rlkit.samplers.loop import Report
from rlkit.samplers.playing import bytes_per_step
from rlkit.samplers.quotas import count_tasks, default_n_envs, episode_quotas, spread
from rlkit.samplers.teams import for_unlike_agents, score_moves, seated, seen_from
from rlkit.types import Actor, Columns, Policy

_MANY_CALL_BYTES = 2**21


class VectorizedSampler:
    """Collects paths from `n_envs` copies of an env, here or on `n_parallel` workers.

    Each env takes `ceil(batch_size / n_envs)` steps. With `whole_paths` it then finishes its
    episode; without, it stops there and goes on in the next batch. The default is to finish, except
    on a simulator, which would have to be reset for every batch. The paths depend on `seed` and
    `n_envs`, never on `n_parallel` or `backend`, which makes the workers processes or Ray actors.

    The envs of `make_vec_env` are stepped as vector envs, each until it has its rows' share.

    A worker is lost if it dies, or makes no step for `timeout` seconds. Each is replaced up to
    `max_restarts` times, with no effect on the paths; after that its loss is an error. With either
    argument, or on Ray, even `n_parallel=1` uses a worker.

    With `states`, paths also have `states` and `last_state`, from the env's `state()`.

    With `shared`, each of a run's learners steps only its `own_envs`, and gets only their paths.
    All sizes, counts and lists of tasks are still those of all the envs. Without `shared`, each
    learner has all the envs, and a default `seed` of its own.

    The envs are built on first use and live until `close()` or the end of a `with` block.
    """

    # The crawl leaves these out of a subclass: `state_dict` has them, or a resume may change them.
    _not_saved = (
        *("_calls", "_states", "_are_states_trusted", "_built_with", "_statistics", "_may_learn"),
        *("_recorded_states", "_backend", "_finalizer", "_held_moves"),
        *("n_parallel", "backend", "timeout", "max_restarts", "_share", "_is_seeded_by_rank"),
    )
    _backend: InProcess | WorkerPool | None = None
    _share: range | None = None  # of the envs, if other learners step the rest
    _is_seeded_by_rank = False
    _held_moves: Columns = {}  # noqa: RUF012  (of games with turns; it is replaced, never changed)
    _may_learn = False  # whether the envs have wrappers of the user's
    is_for_evaluation = False  # then its envs have what training's have learned

    def __init__(
        self,
        env: Any,
        policy: Policy,
        batch_size: int,
        max_path_length: int | None = None,
        n_envs: int | None = None,
        whole_paths: bool | None = None,
        n_parallel: int | None = None,
        backend: str | None = None,
        seed: int | None = None,
        *,
        timeout: float | None = None,
        max_restarts: int = 0,
        states: bool = False,
        shared: bool = False,
    ) -> None:
        self.env = make_env(env)
        for_unlike_agents(policy, self.env)
        self.policy = check_policy(policy, self.env.spec)
        self.batch_size = check_int("batch_size", batch_size)
        self.whole_paths = whole_paths_for(self.env, whole_paths)
        limits = (
            check_optional_int("max_path_length", max_path_length),
            self.env.spec.max_path_length,
        )
        self.max_path_length = min(filter(None, limits), default=None)
        n_learners = current().learners.count if check_bool("shared", shared) else 1
        n_envs = check_optional_int("n_envs", n_envs) or rows_of_instance(self.env, n_learners)
        if not n_envs:
            usual = default_n_envs(self.batch_size, self.max_path_length, self.whole_paths)
            n_envs = max(usual, self.env.origin.n_shards, n_learners)
        self.n_envs = check_n_envs(self.env, n_envs, n_learners)
        if n_learners > 1:
            self._share_out(self.n_envs)
        check_limit("a batch's size in bytes", self.batch_size * bytes_per_step(self.env), "bytes")
        self.n_parallel = check_optional_int("n_parallel", n_parallel) or current().n_parallel
        self.backend = check_choice("backend", backend or current().backend, BACKENDS)
        self.timeout = None if timeout is None else check_positive("timeout", timeout)
        self.max_restarts = check_int("max_restarts", max_restarts, at_least=0)
        if self.env.origin.is_vector_instance and self._needs_worker():
            raise InputError(
                "a vector env that is already made runs in this process, with no timeout, "
                "max_restarts or Ray; for those, give make_vec_env a function of num_envs"
            )
        with_time_limit(self.env, self.max_path_length)  # to refuse early what cannot have it
        self.seed = resolve_seed(seed, "sampler")
        if seed is None and not shared and (rank := current().learners.rank):
            self.seed, self._is_seeded_by_rank = derive_seed(self.seed, "learner", rank), True
        self._n_batches = self._n_task_draws = 0
        self._calls = CallHistory()
        self._states: list[dict[str, Any]] | None = None  # for the envs that are built next
        self._are_states_trusted = True
        self._statistics: Mapping[str, Any] = {}  # those of the envs' normalisers, pooled
        self._recorded_states: States | None = None
        self._built_with = {
            "max_path_length": self.max_path_length,
            "whole_paths": self.whole_paths,
        }
        if check_bool("states", states):
            self.record_states()

    def record_states(self) -> Any:
        """From now on, paths have `states` and `last_state`. Returns their space."""
        self._recorded_states = self.env.find_states()
        return self._recorded_states.space

    @property
    def own_envs(self) -> range:
        """The indices of the envs that this learner steps."""
        return self._share or range(self.n_envs)

    def _share_out(self, n_groups: int) -> None:
        """Take this learner's share of so many equal groups of envs, such as a task's."""
        groups, size = current().learners.share(n_groups), self.n_envs // n_groups
        self._share = range(groups.start * size, groups.stop * size)

    def _own_groups(self, size: int) -> range:
        """The numbers of those groups of `size` envs in which this learner has any."""
        return range(self.own_envs.start // size, math.ceil(self.own_envs.stop / size))

    def _of_all_learners(self, own: Any, what: str) -> list[Any]:
        return current().learners.gather(own, what) if self._share else [own]

    def obtain_samples(
        self,
        itr: int = 0,
        *,
        batch_size: int | None = None,
        n_paths: int | Sequence[int] | None = None,
        reset_args: Sequence[Any] | None = None,
        params: Sequence[Any] | None = None,
        return_dict: bool = False,
        reset_options: dict[str, Any] | Callable[[np.random.Generator], Any] | None = None,
        policy: Policy | None = None,
        deterministic: bool = False,
        log: bool = True,
        log_prefix: str = "",
    ) -> Any:
        """A `PathBatch` of paths, in env order. `itr` labels the progress bar; every call is new.

        batch_size: another number of steps for this call.
        n_paths: exactly this many new, whole episodes; or a list with a count for each env.
        reset_args: a task for each equal group of envs, given to their `set_task`.
        params: the policy's weights for each group, as flat vectors or dicts by name.
        return_dict: a dict of batches, keyed by the task's number, or else by the env's.
        reset_options: gymnasium's `options`, or a function that draws them from a generator.
        policy, deterministic: act with another policy; act deterministically.
        log, log_prefix: whether the three time columns are recorded, and how their names start.
        """
        n_tasks = count_tasks(reset_args, params, self.n_envs)
        per_task = self.n_envs // (n_tasks or self.n_envs)
        quotas, until = self._quotas(batch_size, n_paths, n_tasks or 1)
        if not (
            reset_options is None or isinstance(reset_options, dict) or callable(reset_options)
        ):
            raise InputError("reset_options must be a dict, or a function of a generator")
        policy = self.policy if policy is None else check_policy(policy, self.env.spec)
        policy = for_unlike_agents(policy, self.env)
        self._start()

        start = perf_counter()
        actor = self._actor(policy, deterministic, params)
        if log and actor.why_untraced:
            log_once(
                "The policy acts through torch, so the run depends on n_parallel: "
                + actor.why_untraced
            )
        if until == "step" and min(self.env.origin.n_shards, self.n_envs) > self.n_parallel:
            refuse_shared_state(actor)
        results: list[WorkerResult] = []
        while True:
            results += (new := self._collect(itr, actor, quotas, until, reset_args, reset_options))
            paths = PathBatch.join([result.paths for result in new])
            if self.max_path_length is None and until == "step" and new[0].is_replayed:
                warn_of_endless_episodes(self.env, paths)
            paths = self._by_agent(paths, policy) if self.env.agents else paths
            if paths or not (self.env.takes_turns and until == "step"):  # or all moves are held
                break
        paths.number_paths(_first_path_id(self.seed, self._n_batches))

        if log:
            policy_time, env_time = max([(r.policy_time, r.env_time) for r in results], key=sum)
            rest = perf_counter() - start - policy_time - env_time
            logger.record_tabular(f"{log_prefix}PolicyExecTime", policy_time)
            logger.record_tabular(f"{log_prefix}EnvExecTime", env_time)
            logger.record_tabular(f"{log_prefix}ProcessExecTime", rest)
            for columns in chain(*(result.logs for result in results)):
                for name, numbers in columns.items():
                    record_columns([(log_prefix + name, fmean(numbers), True)], len(numbers))
        if params is None:
            add_log_prob(paths, policy, actor, None)
            if not return_dict:
                return paths
        counts = np.bincount(on_host(paths.env_indices) // per_task, None, self.n_envs // per_task)
        own = self._own_groups(per_task)
        batches = dict(zip(own, paths.split(counts[own.start : own.stop]), strict=True))
        if params is not None:
            for number, batch in batches.items():
                add_log_prob(batch, policy, actor, params[number])
        return batches if return_dict else PathBatch.join(list(batches.values()))

    def _by_agent(self, paths: PathBatch, policy: Policy) -> PathBatch:
        """Split a team's paths, which `policy` drew, into those of its agents."""
        env, joins = self.env, bool(self._recorded_states and self._recorded_states.are_joined)
        if env.takes_turns:
            held, score = self._held_moves, partial(score_moves, policy, env)
            paths, self._held_moves = split_by_turns(paths, held, env.agents, joins, score)
        else:
            refuse_late_rewards(paths := split_by_agent(paths, env.agents, joins), env.agents)
        return paths

    def play_episodes(
        self,
        itr: int,
        n_episodes: int,
        deterministic: bool,
        discount: float,
        reset_args: Sequence[Any] | None = None,
        params: Sequence[Any] | None = None,
        *,
        opponent: Policy | None = None,
        first_seat: int = 0,
    ) -> Episodes:
        """The totals of the episodes that `obtain_samples(n_paths=n_episodes)` would give.

        Of several tasks, each plays so many. With an `opponent`, the policy plays an equal share of
        them in each agent's seat. They then have its own `return`, its `seat`, and whether it was a
        `win`, a `draw` or a `loss`.
        """
        n_episodes *= len(self.env.tasks) or 1
        how = itr, deterministic, discount, reset_args, params
        if opponent is None:
            return self._play(for_unlike_agents(self.policy, self.env), n_episodes, *how)
        counts = np.roll(spread(n_episodes, len(self.env.agents)), first_seat).tolist()
        return Episodes.join(
            seen_from(seat, self._play(seated(self.policy, opponent, self.env, seat), n, *how))
            for seat, n in enumerate(counts)
            if n
        )

    def _play(
        self,
        policy: Policy,
        n_episodes: int,
        itr: int,
        deterministic: bool,
        discount: float,
        reset_args: Sequence[Any] | None,
        params: Sequence[Any] | None,
    ) -> Episodes:
        quotas, until = self._quotas(
            None, n_episodes, count_tasks(reset_args, params, self.n_envs) or 1
        )
        self._start("evaluation")
        actor = self._actor(policy, deterministic, params)
        results = self._collect(itr, actor, quotas, until, reset_args, None, discount)
        return Episodes.join(result.episodes for result in results)

    def _actor(self, policy: Policy, deterministic: bool, params: Sequence[Any] | None) -> Actor:
        if params is None:
            return make_actor(policy, self.env, deterministic, len(self.own_envs))
        own = self._own_groups(size := self.n_envs // len(params))
        make = partial(make_actor, policy, self.env, deterministic, len(self.own_envs))
        return TaskActor([make(params[number]) for number in own], size, own.start)

    def _quotas(self, batch_size: Any, n_paths: Any, n_tasks: int) -> tuple[np.ndarray, Until]:
        if n_paths is not None:
            if batch_size is not None:
                raise InputError("give batch_size or n_paths, not both")
            return episode_quotas(n_paths, self.n_envs, n_tasks), "episodes"
        steps = check_int("batch_size", self.batch_size if batch_size is None else batch_size)
        if self.whole_paths:
            warn_of_overshoot(self.env, self.n_envs, self.max_path_length or 0)
        quotas = np.full(self.n_envs, math.ceil(steps / self.n_envs))
        return quotas, "episode end" if self.whole_paths else "step"

    def _collect(
        self,
        itr: int,
        actor: Actor,
        quotas: np.ndarray,
        until: Until,
        tasks: Any,
        options: Any,
        discount: float | None = None,
    ) -> list[WorkerResult]:
        if tasks is not None:
            tasks = [task for task in tasks for _ in range(self.n_envs // len(tasks))]
        # Lending `np.random` to an env drops the spare normal draw that it may hold. That must not
        # depend on where the envs are.
        set_bit_generator(get_bit_generator())
        seed = _first_batch_seed(self.seed) + self._n_batches
        job = Job(seed, actor, quotas, until, self.max_path_length, options, tasks, discount)
        if (states := self._recorded_states) and not states.are_joined and discount is None:
            job.state_space = states.space
        job.is_evaluation = self.is_for_evaluation or discount is not None
        if job.is_evaluation:
            job.learned = learned_with(self.policy) or self.env.learned_by_wrappers
        else:
            job.learned = (
                Learned(self._statistics) if self._n_batches else learned_with(self.policy)
            )
        if logger_state().console == "table" and sys.stderr and sys.stderr.isatty():
            n_steps = None if until == "episodes" else int(quotas[self.own_envs].sum())
            with _progress_bar(itr, n_steps) as report:
                results = self._request("collect", seed, job, report=report)
        else:
            results = self._request("collect", seed, job)
        self._n_batches += 1
        warn_of_env_habits(self.env, results)
        self._may_learn = any(result.has_wrappers for result in results)
        if not job.is_evaluation and any(result.normalized for result in results):
            own = [seen for result in results for seen in result.normalized]
            self._statistics = pooled(chain(*self._of_all_learners(own, "the envs' normalisers")))
            self._publish(replace(learned_with(self.policy), statistics=self._statistics))
        return results

    def publish_learned(self) -> None:
        """Hand what the envs' wrappers have learned to the policy and the recipe, from which
        evaluation and snapshots take it."""
        wrappers = None
        if self._backend is not None and self._may_learn:
            names = list(self.env.tasks)
            own = list(chain(*self._request("get_wrappers", self.seed, len(names) or 1)))
            states = self._of_env_0(own, "its wrappers")
            by_task = {name: state for name, state in zip(names, states, strict=False) if state}
            wrappers = {"by_task": by_task} if by_task else states[0]
        self._publish(Learned(self._statistics, wrappers))

    def _of_env_0(self, own: Any, what: str) -> Any:
        """What the first env of all has given, where `own` is from this learner's first."""
        if not self._share:
            return own
        return load_stored(current().learners.broadcast(dump_stored(own), f"env 0 and {what}"))

    def _publish(self, learned: Learned) -> None:
        note_learned(self.policy, learned)
        self.env.learned_by_wrappers = learned

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every env, and return the results in env order.

        A resume makes the same calls again, at the same points of the running episodes.
        """
        message = dump_stored((name, args, kwargs))
        results = self._send(message)
        n_bytes = self._calls.call_bytes
        if n_bytes - len(message) <= _MANY_CALL_BYTES < n_bytes:
            warn(
                f"the arguments of sampler.call have passed {_MANY_CALL_BYTES >> 20} MB, and every "
                "snapshot holds them all; send a value that replaces an earlier one by "
                "sampler.set(name, value), which keeps only the last of large values"
            )
        return results

    def set(self, name: str, value: Any) -> None:
        """Set an attribute of every env to a copy of `value`, through its wrappers.

        A snapshot keeps the last value, and an earlier one only if it is small and a running
        episode, a call or a task may depend on it. So this is the way to send a model's weights or
        a curriculum's level in every iteration.
        """
        if not isinstance(name, str):
            raise InputError(f"set takes the attribute's name and a value, not {name!r} first")
        self._send(dump_stored((None, (name, value), {})), name)

    def _send(self, message: Message, attribute: str | None = None) -> list[Any]:
        seed = derive_seed(self.seed, "call", len(self._calls.messages))
        results = self._request("call", seed, message, attribute)
        self._calls.add(message, attribute)
        return list(chain(*results))

    def sample_tasks(self, n: int) -> list[Any]:
        """New tasks for `reset_args`, from the first env's `sample_tasks`."""
        check_limit("n", n := check_int("n", n), "n_tasks")
        seed = derive_seed(self.seed, "tasks", self._n_task_draws)
        self._n_task_draws += 1
        return self._of_env_0(self._request("sample_tasks", seed, n, seed)[0], "its tasks")

    def state_dict(self) -> dict[str, Any]:
        """All that an equal sampler needs to go on exactly from here, running episodes too."""
        states = self._states
        if self._backend is not None:
            states = list(chain(*self._request("get_states", self.seed)))
        self._calls.forget_unneeded(states or [])
        settings = {name: getattr(self, name) for name in self._built_with}
        return {
            "format_version": FORMAT_VERSION,
            "settings": {k: v for k, v in settings.items() if v != self._built_with[k]},
            "seed": self.seed,
            "n_batches": self._n_batches,
            "n_task_draws": self._n_task_draws,
            "calls": self._calls.as_dict(),
            "envs": states,
            "n_envs": states and self.n_envs,
            "n_shards": self.env.origin.n_shards,
            "statistics": dict(self._statistics),
            **({"held_moves": self._held_moves} if self._held_moves else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = upgrade_sampler_state(state)
        run, sizes = current().directory, (self.n_envs, self.env.origin.n_shards)
        if run and run.has_changed and (state["n_envs"], state["n_shards"]) != sizes:
            state = state | {"envs": None, "n_envs": sizes[0], "n_shards": sizes[1]}  # all new
        if self._is_seeded_by_rank and run and run.n_saved_learners != current().learners.count:
            state = state | {"seed": self.seed, "envs": None}  # those were learner 0's
        if (n_envs := state["n_envs"] or self.n_envs) != self.n_envs:
            raise InputError(f"n_envs was {n_envs} and is now {self.n_envs}")
        if state["n_shards"] != self.env.origin.n_shards:
            raise InputError(
                f"n_shards was {state['n_shards']} and is now {self.env.origin.n_shards}"
            )
        if any(state["calls"]["messages"]):
            refuse_code("calls of the env's methods")
        self.close()
        self.seed, self._n_batches = state["seed"], state["n_batches"]
        self._n_task_draws = state["n_task_draws"]
        self._calls, self._states = CallHistory(**state["calls"]), state["envs"]
        self._statistics, self._are_states_trusted = state["statistics"], is_trusting()
        vars(self).update(state["settings"], _held_moves=state.get("held_moves", {}))
        if self._statistics:
            self._publish(replace(learned_with(self.policy), statistics=self._statistics))

    def replica(self, seed: int, last: "VectorizedSampler | None") -> "VectorizedSampler":
        """A sampler with envs of its own in this process, which have had this one's calls.

        `last` is what this gave the last time. It is brought up to date, so its episodes go on.
        """
        replica: VectorizedSampler = last or copy.copy(self)
        if last is None:
            vars(replica).update(seed=seed, n_parallel=1, timeout=None, max_restarts=0)
            replica._calls, replica._states, replica._held_moves = CallHistory(), None, {}
        for name in ("policy", "max_path_length", "whole_paths"):
            setattr(replica, name, getattr(self, name))
        attributes = {place: name for name, places in self._calls.sets.items() for place in places}
        for place in range(len(replica._calls.messages), len(self._calls.messages)):
            replica._send(self._calls.messages[place], attributes.get(place))
        return replica

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds envs of its own."""
        return vars(self) | {"_backend": None, "_finalizer": None}

    def _start(self, purpose: str = "sampling") -> InProcess | WorkerPool:
        if self._backend is not None:
            return self._backend
        recipe = with_time_limit(self.env, self.max_path_length)
        self.env.returns_tensors  # noqa: B018  (it may build a copy, so ask before any other is open)
        envs = EnvSet(
            recipe, self.n_envs, purpose, is_trusted=self._are_states_trusted, share=self._share
        )
        n_workers = min(self.n_parallel, envs.n_units)
        backend: InProcess | WorkerPool
        if n_workers == 1 and not self._needs_worker():
            backend = InProcess(envs.n_units)
        else:
            envs = replace(envs, is_on_workers=True)
            backend = WorkerPool(
                envs.n_units,
                n_workers,
                self.timeout,
                backend=self.backend,
                max_restarts=self.max_restarts,
            )
        self._backend, self._finalizer = backend, weakref.finalize(self, backend.close)
        lost = self._request("build", self.seed, envs, self.seed, self._states, self._calls)
        self._states = None
        warn_of_lost_episodes(list(chain(*lost)), "resume")
        return backend

    def _needs_worker(self) -> bool:
        return self.backend != "process" or bool(self.timeout or self.max_restarts)

    def _request(self, name: str, seed: int, *args: Any, report: Report | None = None) -> list[Any]:
        backend = self._start()
        if current().learners.count > 1:
            report = partial(_note_progress, report)
        try:
            return backend.request(name, seed, *args, report=report)
        except BaseException as error:
            if self._share and isinstance(error, Exception):
                current().learners.report_failure(error)
            backend.close(wait=False)  # the envs are in no known state
            self.close()
            raise

    def close(self) -> None:
        """End the workers and close the envs. Further use builds new ones."""
        if self._backend is not None:
            self._backend = None
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def whole_paths_for(env: EnvRecipe, whole_paths: bool | None) -> bool:
    return not env.is_simulator if whole_paths is None else check_bool("whole_paths", whole_paths)


@lru_cache(maxsize=64)
def _first_batch_seed(seed: int) -> int:
    """Batches have consecutive seeds, which cost nothing to find. The low bits count from 0."""
    return derive_seed(seed, "batches") << 32


def _first_path_id(seed: int, n_batches: int) -> int:
    sampler = (_first_batch_seed(seed) >> 32) % 2 ** (63 - SAMPLER_SHIFT)
    return (sampler << SAMPLER_SHIFT) + (n_batches << BATCH_SHIFT) % 2**SAMPLER_SHIFT


def _note_progress(report: Report | None, steps: int) -> None:
    """A learner whose envs take steps does not hang."""
    current().learners.note_progress()
    if report is not None:
        report(steps)


@contextmanager
def _progress_bar(itr: int, total: int | None) -> Iterator[Report]:
    with tqdm(desc=f"itr #{itr}", total=total, unit="step", leave=False, delay=0.3) as bar:

        def report(steps: int) -> None:
            bar.update(min(steps, total or steps) - bar.n)

        yield report
