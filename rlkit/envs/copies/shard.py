"""One vector env or `EnvBatch` of a sampler, which can be seeded, called, saved and restored."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlkit.arrays import any_true, like, on_host
from rlkit.checks import InputError
from rlkit.envs.adapters.checked import CheckedBatch
from rlkit.envs.adapters.simulator import simulator_in
from rlkit.envs.adapters.tensor_env import PendingStep, TensorEnvBatch
from rlkit.envs.adapters.vector_env import VectorEnvBatch
from rlkit.envs.batch import BatchWrapper, EnvBatch, ResetOptions, Step
from rlkit.envs.config import build_bare, wrap
from rlkit.envs.copies.crawl import SimulatorCrawl, VectorEnvCrawl
from rlkit.envs.copies.generators import seed_generators
from rlkit.envs.copies.held import Describe, HeldEnvs, Job, Message, SavedEnv, Unit
from rlkit.envs.copies.spares import beside_spares
from rlkit.envs.layers import layers
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.values import BadValue, Task, name_envs
from rlkit.envs.vector import Registration, autoreset_mode_of, parameters_of_source
from rlkit.envs.wrappers.action_scaling import ActionScale
from rlkit.run.seeds import derive_seed, isolated_globals
from rlkit.run.stored_pickles import load_stored
from rlkit.types import Array


class Shard(Unit, HeldEnvs, BatchWrapper):
    """A batch either goes on with the episodes that the last one cut, or resets all rows with a
    seed. Only the first kind needs the env's state for an exact resume.

    `env` is what the recipe's source made, and `inner` is its adapter.
    """

    inner: CheckedBatch | VectorEnvBatch
    _crawl: VectorEnvCrawl
    _is_rebuilt_to_seed = _is_cut = False

    def __init__(self, recipe: EnvRecipe, indices: range, seed: int) -> None:
        self.spec, self.num_envs = recipe.spec, len(indices)
        self.indices, self.rows_per_stream = indices, len(indices)
        self._origin, self._seed = recipe.origin, derive_seed(seed, "build", indices[0])
        self._name = f"the vector env of {name_envs(indices)}"
        # For an env that is made again: each message with its number, and what it set, if anything.
        self._messages: list[tuple[int, Message, str | None]] = []
        self._tasks: tuple[Sequence[Task], int] | None = None  # with their seed
        raw = recipe.spec.raw_action_space if recipe.origin.normalized else None
        self._scale = None if raw is None else ActionScale(raw)
        self._env_spec = recipe.spec if raw is None else replace(recipe.spec, action_space=raw)
        self._returns_tensors = recipe.returns_tensors
        self._build(self._seed)
        # EnvPool takes a seed only when it is made, so it is made again for each seeded reset.
        takes_seed = "seed" in parameters_of_source(recipe.origin.source)
        takes_seed &= isinstance(self.inner, VectorEnvBatch) and not self.simulator
        self._is_rebuilt_to_seed = takes_seed and not self._follows_reset_seed()

    def _build(self, seed: int) -> None:
        origin = self._origin
        with isolated_globals(seed):
            self.env = beside_spares(partial(build_bare, origin, n_rows=self.num_envs, seed=seed))
        seed_generators(self.env, derive_seed(seed, "env"))
        if isinstance(self.env, EnvBatch):
            self.inner = CheckedBatch(self.env, origin.reward_metric)
        else:
            resets_rows = autoreset_mode_of(self.env) is not AutoresetMode.DISABLED
            adapter = TensorEnvBatch if self._returns_tensors and resets_rows else VectorEnvBatch
            self.inner = adapter(wrap(self.env, origin), self._env_spec, origin.reward_metric)
        self.can_pause, self.simulator = self.inner.can_pause, simulator_in(self.env)
        crawl = SimulatorCrawl if self.simulator else VectorEnvCrawl
        self._track(crawl(layers(self.env)[::-1]), seed)

    def _follows_reset_seed(self) -> bool:
        rows = np.arange(self.num_envs)
        with warnings.catch_warnings(record=True) as caught, isolated_globals(self._seed):
            warnings.simplefilter("always")
            first, second = (on_host(self._reset(rows, 0, None)) for _ in range(2))
        return np.array_equal(first, second) and not any("seed" in str(w.message) for w in caught)

    def begin(self, job: Job, rows: np.ndarray, goes_on: np.ndarray, describe: Describe) -> None:
        self._check(job)
        self._describe, self._is_cut, self._reset_seed = describe, False, None
        if not any_true(goes_on):
            self._reset_seed = derive_seed(job.seed, "reset", self.indices[0]) % 2**31
            if self._is_rebuilt_to_seed:
                self._rebuild(derive_seed(job.seed, "build", self.indices[0]))
        self._claim(any_true(goes_on))
        self.learners.take(job.learned, job.is_evaluation)
        if job.tasks is not None:
            self._set_tasks(job.tasks[self.indices.start : self.indices.stop], job.seed)

    def _check(self, job: Job) -> None:
        if not isinstance(self.inner, VectorEnvBatch):
            return
        options, kwargs = job.reset_options, self._origin.kwargs
        if options and (callable(options) or self.inner.mode is not AutoresetMode.DISABLED):
            raise InputError(
                "a vector env takes one dict of reset_options for all rows, and only if its "
                "autoreset mode is DISABLED, as its own resets would ignore them"
            )
        is_cut = job.max_path_length != self.spec.max_path_length
        if self.simulator and is_cut and job.until != "episodes":
            raise InputError(
                "a simulator ends its own episodes, as it cannot be asked to reset a row; set the "
                "length in its configuration, and leave out max_path_length"
            )
        wanted = min(job.max_path_length or math.inf, self.spec.max_path_length or math.inf)
        is_id = isinstance(self._origin.source, Registration)  # only that gets the sampler's limit
        if is_id and (limit := kwargs.get("max_episode_steps")) and limit < wanted:
            raise InputError(
                f"the vector env was made with max_episode_steps={limit}, so max_path_length "
                f"cannot now be raised to {job.max_path_length}"
            )

    def _rebuild(self, seed: int) -> None:
        """Make the env again, with the calls and the tasks that it has had."""
        self.close()
        self._build(seed)
        n_calls = self._n_calls
        for number, message, _ in self._messages:
            self._n_calls = number  # which seeds the call
            super().receive(message)
        self._n_calls = n_calls
        if self._tasks is not None:
            self._set_tasks(*self._tasks)

    def reset(self, rows: np.ndarray, seed: int | None, options: ResetOptions) -> Array:
        seed, self._reset_seed = self._reset_seed, None
        with self.globals:
            return self._reset(rows, seed, options)

    def _reset(self, rows: np.ndarray, seed: int | None, options: ResetOptions) -> Array:
        try:
            if seed is not None and self._is_rebuilt_to_seed:  # it took its seed when it was made
                assert isinstance(self.inner, VectorEnvBatch)
                return self.inner.reset_all(None, options[0] if options else None)
            return self.inner.reset(rows, seed, options)
        except BadValue as error:
            if error.row is None:
                raise error.located(self._name) from None
            row = error.row if isinstance(self.inner, VectorEnvBatch) else rows[error.row]
            raise error.located(f"the reset of env {self.indices[row]} (row {row})") from None

    def step(self, rows: np.ndarray, actions: Array) -> Step:
        try:
            with self.globals:
                return self.inner.step(rows, self._scaled(actions))
        except BadValue as error:
            raise self.located(error, rows) from None

    def advance(self, observations: Array, actions: Array) -> PendingStep:
        """Step all rows of a `TensorEnvBatch`, without reading the results."""
        assert isinstance(self.inner, TensorEnvBatch)
        with self.globals:
            return self.inner.advance(observations, self._scaled(actions))

    def _scaled(self, actions: Array) -> Array:
        return self._scale.of_rows(actions) if self._scale else actions

    def located(self, error: BadValue, rows: np.ndarray) -> InputError:
        """The error of a step of `rows`, with the name of the env at fault."""
        return error.located(self._name if error.row is None else self._describe(rows[error.row]))

    def end(self, timesteps: np.ndarray) -> None:
        self._is_cut = any_true(timesteps >= 0)

    def _set_tasks(self, tasks: Sequence[Task], seed: int) -> None:
        self._give_tasks("set_tasks", tasks, seed, self.indices[0])
        self._tasks = tasks, seed

    def receive(self, message: Message) -> list[Any]:
        if self._is_rebuilt_to_seed and message is not None:
            method, args, _ = load_stored(message)
            attribute = args[0] if method is None else None
            # A value replaces an earlier one, unless a call has seen that.
            sets = takewhile(lambda kept: kept[2] is not None, reversed(self._messages))
            for replaced in [kept for kept in sets if kept[2] == attribute]:
                self._messages.remove(replaced)
            self._messages.append((self._n_calls, message, attribute))
        return super().receive(message)

    def save(self) -> SavedEnv:
        """The shard's state. Its `task` and `record` are None, as only a single env has those."""
        state: SavedEnv = {"task": None, "record": None, "tasks": self._tasks}
        state["now"] = self._crawl.save()
        if self._is_cut and isinstance(batch := self.inner, VectorEnvBatch):
            rows = batch.resets_itself.nonzero()[0]
            first = on_host(batch.first_observations)[rows]
            state["rows"] = on_host(batch.observations).copy(), rows, first
        return state

    def restore(self, state: SavedEnv | None, calls: Sequence[Message]) -> bool:
        """Bring a new shard to `state`. False if its running episodes had to be given up."""
        self._claim(goes_on=False)
        for message in calls:
            self.receive(message)
        if not state:
            return True
        if state["tasks"] is not None:
            self._set_tasks(*state["tasks"])
        # An env or a wrapper may make its arrays and its generators only when it is reset.
        self._example = self._reset(np.arange(self.num_envs), 0, None)[:0]
        self._crawl.load(state["now"], getattr(self._example, "device", "cpu"))
        if not self._crawl.covers(state["now"]["lost"]):
            return state["episodes"] is None
        self._is_cut = state["episodes"] is not None
        if self._is_cut and isinstance(batch := self.inner, VectorEnvBatch):
            observations, rows, first = state["rows"]
            batch.observations = self.as_observations(observations.copy())
            batch.first_observations = self.as_observations(observations.copy())
            batch.first_observations[rows] = self.as_observations(first)
            batch.resets_itself[rows] = True
        return True

    def as_observations(self, saved: np.ndarray) -> Array:
        return like(self._example, saved)
