"""One vector env or `EnvBatch` of a sampler, which can be seeded, called, saved and restored."""

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlkit.arrays import any_true, like, on_host
from rlkit.checks import InputError
from rlkit.envs.adapters.checked import CheckedBatch
from rlkit.envs.adapters.vector_env import VectorEnvBatch
from rlkit.envs.batch import EnvBatch, ResetOptions, Step
from rlkit.envs.copies.collisions import claim
from rlkit.envs.copies.crawl import VectorEnvCrawl
from rlkit.envs.copies.global_state import OwnGlobals, used_outside
from rlkit.envs.copies.held import BatchStart, HeldEnvs
from rlkit.envs.copies.single import Message, SavedEnv
from rlkit.envs.copies.spares import beside_spares, close_spares
from rlkit.envs.layers import UserEnv, layers
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.values import BadValue, Task, name_envs
from rlkit.envs.vector import (
    Registration,
    build_vector_env,
    holds_single_envs,
    parameters_of_source,
)
from rlkit.envs.wrappers.action_scaling import ScaledActions
from rlkit.envs.wrappers.learned import Learners
from rlkit.envs.wrappers.reward_reduction import ReducedRewards
from rlkit.run.seeds import derive_generator, derive_seed, isolated_globals
from rlkit.run.stored_pickles import load_stored
from rlkit.types import Array


class Shard(HeldEnvs):
    """A batch either goes on with the episodes that the last one cut, or resets all rows with a
    seed. Only the first kind needs the env's state for an exact resume.

    `env` is what the recipe's source made, `batch` is that as an `EnvBatch`, and `_wrapped` is the
    batch within the recipe's wrappers.
    """

    is_replayed = False
    _is_rebuilt_to_seed = False

    def __init__(self, recipe: EnvRecipe, indices: range, seed: int) -> None:
        super().__init__(recipe.spec, len(indices))
        self.indices, self.rows_per_stream = indices, len(indices)
        self._recipe, self._seed = recipe, derive_seed(seed, "build", indices[0])
        self._messages: list[Message] = []  # kept only for an env that is made again
        self._last_sets: dict[str, int] = {}  # their places there, if no call has come since
        self._n_calls = 0
        self._tasks: tuple[Sequence[Task], int] | None = None  # with their seed
        self._is_cut = False
        self._build(self._seed)
        # EnvPool takes a seed only when it is made, so it is made again for each seeded reset.
        takes_seed = "seed" in parameters_of_source(recipe.origin.source)
        takes_seed &= isinstance(self.batch, VectorEnvBatch)
        self._is_rebuilt_to_seed = takes_seed and not self._follows_reset_seed()

    def _build(self, seed: int) -> None:
        origin, spec = self._recipe.origin, self._recipe.spec
        with isolated_globals(seed):
            build = partial(build_vector_env, origin.source, origin.kwargs, self.num_envs, seed)
            self.env = beside_spares(build)
        _seed_generators(self.env, derive_seed(seed, "env"))
        raw_actions, has_metric = spec.raw_action_space, origin.reward_metric is not None
        is_scaled = origin.normalized and raw_actions is not None
        self.batch: EnvBatch
        self._wrapped: EnvBatch
        if isinstance(self.env, EnvBatch):
            self.batch, self._wrapped = self.env, CheckedBatch(self.env, has_metric)
        else:
            spec = replace(spec, action_space=raw_actions) if is_scaled else spec
            self.batch = self._wrapped = VectorEnvBatch(self.env, spec, origin.masked, has_metric)
        if has_metric:
            self._wrapped = ReducedRewards(self._wrapped, origin.reward_metric)
        if is_scaled:
            self._wrapped = ScaledActions(self._wrapped)
        self.can_pause = self.batch.can_pause
        self.learners, self._globals = Learners(self.env), OwnGlobals(seed)
        self._crawl = VectorEnvCrawl(layers(self.env)[::-1])
        self._globals.add_to(self._crawl, used_outside(self._crawl))

    def _follows_reset_seed(self) -> bool:
        rows = np.arange(self.num_envs)
        with warnings.catch_warnings(record=True) as caught, isolated_globals(self._seed):
            warnings.simplefilter("always")
            first, second = (on_host(self._reset(rows, 0, None)) for _ in range(2))
        return np.array_equal(first, second) and not any("seed" in str(w.message) for w in caught)

    # A batch

    def begin(self, start: BatchStart) -> None:
        self._check(start)
        self._describe, self._is_cut, self._reset_seed = start.describe, False, None
        claim(layers(self.env)[-1], self, any_true(start.goes_on))
        if not any_true(start.goes_on):
            self._reset_seed = derive_seed(start.seed, "reset", self.indices[0]) % 2**31
            if self._is_rebuilt_to_seed:
                self.close()
                self._build(derive_seed(start.seed, "build", self.indices[0]))
                self._repeat(self._messages, self._tasks)
                claim(layers(self.env)[-1], self, goes_on=False)
        self.learners.take(start.learned, start.is_evaluation)
        if start.tasks is not None:
            self._set_tasks(start.tasks, start.seed)

    def _check(self, start: BatchStart) -> None:
        options = start.reset_options
        if (
            options
            and isinstance(self.batch, VectorEnvBatch)
            and (callable(options) or self.batch.mode is not AutoresetMode.DISABLED)
        ):
            raise InputError(
                "a vector env takes one dict of reset_options for all rows, and only if its "
                "autoreset mode is DISABLED, as its own resets would ignore them"
            )
        wanted = min(start.max_path_length or math.inf, self.spec.max_path_length or math.inf)
        origin = self._recipe.origin  # only an id is given a limit by the sampler
        limit = isinstance(origin.source, Registration) and origin.kwargs.get("max_episode_steps")
        if limit and limit < wanted:
            raise InputError(
                f"the vector env was made with max_episode_steps={limit}, so max_path_length "
                f"cannot now be raised to {start.max_path_length}"
            )

    def reset(self, rows: np.ndarray, seed: int | None, options: ResetOptions) -> Array:
        seed, self._reset_seed = self._reset_seed, None
        with self._globals:
            return self._reset(rows, seed, options)

    def _reset(self, rows: np.ndarray, seed: int | None, options: ResetOptions) -> Array:
        try:
            if seed is not None and self._is_rebuilt_to_seed:  # it took its seed when it was made
                assert isinstance(self.batch, VectorEnvBatch)
                return self.batch.reset_all(None, options[0] if options else None)
            return self._wrapped.reset(rows, seed, options)
        except BadValue as error:
            if error.row is None:
                raise error.located(self._name()) from None
            row = error.row if isinstance(self.batch, VectorEnvBatch) else rows[error.row]
            raise error.located(f"the reset of env {self.indices[row]} (row {row})") from None

    def step(self, rows: np.ndarray, actions: Array) -> Step:
        try:
            with self._globals:
                return self._wrapped.step(rows, actions)
        except BadValue as error:
            where = self._name() if error.row is None else self._describe(rows[error.row])
            raise error.located(where) from None

    def _name(self) -> str:
        return f"the vector env of {name_envs(self.indices)}"

    def first_timesteps(self, rows: np.ndarray) -> np.ndarray | int:
        return self.batch.first_timesteps(rows)

    def states(self, rows: np.ndarray) -> Any:
        return self.batch.states(rows)

    def end(self, timesteps: np.ndarray) -> None:
        self._is_cut = any_true(timesteps >= 0)

    # Tasks and calls

    def _set_tasks(self, tasks: Sequence[Task], seed: int) -> None:
        with _seeded(self.env, derive_seed(seed, "task", self.indices[0])):
            self.batch.set_tasks(copy.deepcopy(tasks))
        self._tasks = tasks, seed

    def draw_tasks(self, n: int, seed: int) -> list[Task]:
        with _seeded(self.env, seed):
            return list(self.batch.sample_tasks(n))

    def receive(self, message: Message) -> list[Any]:
        """Call a method, or set an attribute. A message of None is only counted."""
        self._n_calls += 1
        if self._is_rebuilt_to_seed:
            self._messages.append(message)
        if message is None:
            return []
        method, args, kwargs = load_stored(message)
        unlearned = self.learners.leaving_out(args[0] if method is None else None)
        with _seeded(self.env, derive_seed(self._seed, "call", self._n_calls)), unlearned:
            if method is not None:
                self._last_sets = {}
                return self.batch.call(method, *args, **kwargs)
            self.batch.set(*args)
        if self._is_rebuilt_to_seed:
            if args[0] in self._last_sets:
                self._messages[self._last_sets[args[0]]] = None
            self._last_sets[args[0]] = self._n_calls - 1
        return []

    def _repeat(
        self, messages: Sequence[Message], tasks: tuple[Sequence[Task], int] | None
    ) -> None:
        self._messages, self._last_sets, self._n_calls = [], {}, 0
        for message in messages:
            self.receive(message)
        if tasks is not None:
            self._set_tasks(*tasks)

    # Snapshots

    def save(self) -> SavedEnv:
        """The shard's state. Its `task` and `record` are None, as only a single env has those."""
        state: SavedEnv = {"task": None, "record": None, "tasks": self._tasks}
        state["now"] = self._crawl.save()
        if self._is_cut and isinstance(batch := self.batch, VectorEnvBatch):
            rows = batch.resets_itself.nonzero()[0]
            first = on_host(batch.first_observations)[rows]
            state["rows"] = on_host(batch.observations).copy(), rows, first
        return state

    def restore(self, state: SavedEnv | None, calls: Sequence[Message]) -> bool:
        """Bring a new shard to `state`. False if its running episodes had to be given up."""
        claim(layers(self.env)[-1], self, goes_on=False)
        self._repeat(calls, state["tasks"] if state else None)
        if not state:
            return True
        # An env or a wrapper may make its arrays and its generators only when it is reset.
        self._example = self._reset(np.arange(self.num_envs), 0, None)[:0]
        self._crawl.load(state["now"], getattr(self._example, "device", "cpu"))
        if not self._crawl.covers(state["now"]["lost"]):
            return state["episodes"] is None
        self._is_cut = state["episodes"] is not None
        if self._is_cut and isinstance(batch := self.batch, VectorEnvBatch):
            observations, rows, first = state["rows"]
            batch.observations = self.as_observations(observations.copy())
            batch.first_observations = self.as_observations(observations.copy())
            batch.first_observations[rows] = self.as_observations(first)
            batch.resets_itself[rows] = True
        return True

    def as_observations(self, saved: np.ndarray) -> Array:
        return like(self._example, saved)

    def close(self) -> None:
        if not self._recipe.origin.is_vector_instance:
            self.env.close()
            close_spares(self._recipe.origin.source)


def _seed_generators(env: UserEnv, seed: int) -> None:
    """Give the vector env a new `np_random`, or one to each of the envs that it holds."""
    base = layers(env)[-1]
    if holds_single_envs(base):
        base.set_attr("np_random", [derive_generator(seed, row) for row in range(env.num_envs)])
    else:
        base.np_random = derive_generator(seed)


@contextmanager
def _seeded(env: UserEnv, seed: int) -> Iterator[None]:
    """Seed what an env draws outside its episodes, so that a resume draws the same."""
    base = layers(env)[-1]
    generators = base.np_random
    _seed_generators(env, seed)
    with isolated_globals(seed):
        yield
    if holds_single_envs(base):
        base.set_attr("np_random", generators)
    else:
        base.np_random = generators
