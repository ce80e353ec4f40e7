"""One vector env of a sampler, as an `EnvBatch` that can be called, saved and restored."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlkit.checks import InputError
from rlkit.envs.adapters.env_crawl import VectorEnvCrawl
from rlkit.envs.adapters.outside import OwnGlobals, used_outside
from rlkit.envs.adapters.slot import Message
from rlkit.envs.adapters.vector_access import call_rows, seed_generators, seeded, set_attribute
from rlkit.envs.adapters.vector_stepper import VectorStepper
from rlkit.envs.learned import Learners
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.states import StateReader
from rlkit.envs.tasks.contract import task_method
from rlkit.envs.vector import Registration, build_vector_env, parameters_of_source, vector_layers
from rlkit.run.seeds import derive_seed, isolated_globals
from rlkit.run.stored_pickles import load_stored
from rlkit.types import Cut, Step


class Shard:
    """A batch either goes on with the episodes that the last one cut, or resets all rows with a
    seed. Only the first kind needs the env's state for an exact resume."""

    can_pause = False

    def __init__(self, recipe: EnvRecipe, indices: range, seed: int) -> None:
        self.spec, self.indices = recipe.spec, indices
        self._recipe, self._seed = recipe, derive_seed(seed, "build", indices[0])
        self._is_borrowed = recipe.origin.is_vector_instance
        self._messages: list[Message] = []  # kept only for an env that is made again
        self._last_sets: dict[str, int] = {}  # their places there, if no call has come since
        self._n_calls = 0
        self._tasks: tuple[list[Any], int] | None = None  # with their seed
        self._cuts: dict[int, Cut] = {}
        self._resets_all = True
        self._build(self._seed)
        # EnvPool takes a seed only when it is made, so it is made again for each seeded reset.
        takes_seed = "seed" in parameters_of_source(recipe.origin.source)
        self._is_rebuilt_to_seed = takes_seed and not self._follows_reset_seed()

    def _build(self, seed: int) -> None:
        origin = self._recipe.origin
        with isolated_globals(seed):
            self.env = build_vector_env(origin.source, origin.kwargs, len(self.indices), seed)
        seed_generators(self.env, derive_seed(seed, "env"))
        self._stepper = VectorStepper(self.env, self._recipe, self.indices[0])
        self.learners, self._globals = Learners(self.env), OwnGlobals(seed)
        self._crawl = VectorEnvCrawl(vector_layers(self.env)[::-1])
        self._globals.add_to(self._crawl, used_outside(self._crawl))

    def _follows_reset_seed(self) -> bool:
        with warnings.catch_warnings(record=True) as caught, isolated_globals(self._seed):
            warnings.simplefilter("always")
            first, second = (self._stepper.reset_all(0, None) for _ in range(2))
        return np.array_equal(first, second) and not any("seed" in str(w.message) for w in caught)

    def begin(self, job: Any, describe: Callable[[int], str]) -> list[Cut | None]:
        self._check(job)
        cuts, self._cuts = self._cuts, {}
        self._resets_all = not cuts or job.until == "episodes" or job.tasks is not None
        if not self._resets_all:
            self._stepper.check_undisturbed()
        elif self._is_rebuilt_to_seed:
            self.close()
            self._build(derive_seed(job.seed, "build", self.indices[0]))
            self._repeat(self._messages, self._tasks)
        self.learners.take(job.learned, job.is_evaluation)
        if job.tasks is not None:
            self._set_tasks(job.tasks[self.indices.start : self.indices.stop], job.seed)
        self._stepper.describe = describe
        return [None if self._resets_all else cuts.get(row) for row in range(len(self.indices))]

    def _check(self, job: Any) -> None:
        resets_itself = self._stepper.mode is not AutoresetMode.DISABLED
        if callable(job.reset_options) or (job.reset_options and resets_itself):
            raise InputError(
                "a vector env takes one dict of reset_options for all rows, and only if its "
                "autoreset mode is DISABLED, as its own resets would ignore them"
            )
        wanted = min(job.max_path_length or math.inf, self.spec.max_path_length or math.inf)
        origin = self._recipe.origin  # only an id is given a limit by the sampler
        limit = isinstance(origin.source, Registration) and origin.kwargs.get("max_episode_steps")
        if limit and limit < wanted:
            raise InputError(
                f"the vector env was made with max_episode_steps={limit}, so max_path_length "
                f"cannot now be raised to {job.max_path_length}"
            )

    def reset(self, rows: list[int], seeds: list[int | None], options: list[Any]) -> np.ndarray:
        with self._globals:
            if not self._resets_all:
                return self._stepper.reset(rows, options[0])
            self._resets_all, seed = False, None if self._is_rebuilt_to_seed else seeds[0]
            return self._stepper.reset_all(seed, options[0])

    def first_timesteps(self, rows: list[int]) -> Sequence[int]:
        return ()

    def step(self, rows: list[int], actions: np.ndarray) -> Step:
        with self._globals:
            return self._stepper.step(actions)

    def state_reader(self, space: Any, describe: Callable[[int], str]) -> StateReader:
        return StateReader(self.env, space, describe)

    def cut(self, row: int, cut: Cut, actions: np.ndarray, resets: list[int]) -> None:
        self._cuts[row] = cut

    # Tasks and calls

    def _set_tasks(self, tasks: list[Any], seed: int) -> None:
        with seeded(self.env, derive_seed(seed, "task", self.indices[0])):
            task_method(self.env, "set_tasks")(copy.deepcopy(tasks))
        self._tasks = tasks, seed

    def sample_tasks(self, n: int, seed: int) -> list[Any]:
        with seeded(self.env, seed):
            return list(task_method(self.env, "sample_tasks")(n))

    def call(self, message: Message) -> list[Any]:
        """Call a method, or set an attribute. A message of None is only counted."""
        self._n_calls += 1
        if self._is_rebuilt_to_seed:
            self._messages.append(message)
        if message is None:
            return []
        method, args, kwargs = load_stored(message)
        unlearned = self.learners.leaving_out(args[0] if method is None else None)
        with seeded(self.env, derive_seed(self._seed, "call", self._n_calls)), unlearned:
            if method is not None:
                self._last_sets = {}
                return call_rows(self.env, method, args, kwargs)
            set_attribute(self.env, *args)
        if self._is_rebuilt_to_seed:
            if args[0] in self._last_sets:
                self._messages[self._last_sets[args[0]]] = None
            self._last_sets[args[0]] = self._n_calls - 1
        return []

    def _repeat(self, messages: Sequence[Message], tasks: tuple[list[Any], int] | None) -> None:
        self._messages, self._last_sets, self._n_calls = [], {}, 0
        for message in messages:
            self.call(message)
        if tasks is not None:
            self._set_tasks(*tasks)

    # Snapshots

    def get_state(self) -> dict[str, Any]:
        """`task` and `record` are those of a single env, which a shard does not have."""
        state: dict[str, Any] = {"task": None, "record": None, "tasks": self._tasks}
        state["now"] = self._crawl.save()
        if self._cuts:
            observations, timesteps, policy_states = zip(*self._cuts.values(), strict=True)
            state["cuts"] = list(self._cuts), np.array(observations), timesteps, policy_states
            state["rows"] = copy.deepcopy((self._stepper.obs, self._stepper.first_obs))
        return state

    def restore(self, state: dict[str, Any] | None, calls: Sequence[Message]) -> bool:
        """Bring a new vector env to `state`. False if its running episodes had to be given up."""
        self._repeat(calls, state["tasks"] if state else None)
        if not state:
            return True
        # An env or a wrapper may make its arrays and its generators only when it is reset.
        self._stepper.reset_all(None if self._is_rebuilt_to_seed else 0, None)
        self._crawl.load(state["now"], self._stepper.device or "cpu")
        if not self._crawl.covers(state["now"]["lost"]):
            return "cuts" not in state
        if "cuts" in state:
            rows, *columns = copy.deepcopy(state["cuts"])
            self._cuts = dict(zip(rows, map(Cut, *columns), strict=True))
            self._stepper.obs, self._stepper.first_obs = copy.deepcopy(state["rows"])
        return True

    def close(self) -> None:
        if not self._is_borrowed:
            self.env.close()
