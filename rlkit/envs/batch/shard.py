"""One vector env of a sampler, as an `EnvBatch` that can be called, saved and restored."""

import copy
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlkit.checks import InputError
from rlkit.envs.batch.slot import Message
from rlkit.envs.batch.vector_stepper import VectorStepper
from rlkit.envs.generators import drawing_from
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.tasks.contract import task_method
from rlkit.envs.vector import build_vector_env, layer_with, parameters_of_source, vector_layers
from rlkit.run.seeds import derive_generator, derive_seed, isolated_globals
from rlkit.run.stored import dump_stored, load_stored
from rlkit.types import Cut, Step


class Shard:
    """A batch either goes on with the episodes that the last one cut, or resets all rows with a
    seed. Only the first kind needs the env's state for an exact resume."""

    can_pause = False

    def __init__(self, recipe: EnvRecipe, indices: range, seed: int) -> None:
        self.spec, self.indices = recipe.spec, indices
        self._recipe, self._seed = recipe, derive_seed(seed, "build", indices[0])
        self._is_borrowed = recipe.origin.is_vector_instance
        self._messages: list[Message] = []  # for an env that is made again
        self._n_calls = 0
        self._tasks: tuple[list[Any], int] | None = None  # with their seed
        self._cuts: dict[int, Cut] = {}
        self._is_fresh, self._can_be_pickled = True, True
        self._build(self._seed)
        # EnvPool takes a seed only when it is made, so it is made again for each seeded reset.
        takes_seed = "seed" in parameters_of_source(recipe.origin.source) and not self._is_borrowed
        self._is_rebuilt_to_seed = takes_seed and not self._follows_reset_seed()

    def _build(self, seed: int) -> None:
        origin = self._recipe.origin
        with isolated_globals(seed):
            self.env = build_vector_env(origin.source, origin.kwargs, len(self.indices), seed)
        vector_layers(self.env)[-1].np_random = derive_generator(seed, "env")
        self._stepper = VectorStepper(self.env, self._recipe, self.indices[0])

    def _follows_reset_seed(self) -> bool:
        with warnings.catch_warnings(record=True) as complaints, isolated_globals(self._seed):
            warnings.simplefilter("always")
            first, second = (self._stepper.reset_all(0, None) for _ in range(2))
        return np.array_equal(first, second) and not complaints

    def begin(self, job: Any, describe: Callable[[int], str]) -> list[Cut | None]:
        resets_itself = self._stepper.mode is not AutoresetMode.DISABLED
        if callable(job.reset_options) or (job.reset_options and resets_itself):
            raise InputError(
                "a vector env takes one dict of reset_options for all rows, and only if its "
                "autoreset mode is DISABLED, as its own resets would ignore them"
            )
        cuts, self._cuts = self._cuts, {}
        self._is_fresh = not cuts or job.until == "episodes" or job.tasks is not None
        if self._is_fresh and self._is_rebuilt_to_seed:
            self.close()
            self._build(derive_seed(job.seed, "build", self.indices[0]))
            self._repeat(self._messages, self._tasks)
        if job.tasks is not None:
            self._set_tasks(job.tasks[self.indices[0] : self.indices[-1] + 1], job.seed)
        self._stepper.describe = describe
        return [None if self._is_fresh else cuts.get(row) for row in range(len(self.indices))]

    def reset(self, rows: list[int], seeds: list[int | None], options: list[Any]) -> np.ndarray:
        if not self._is_fresh:
            return self._stepper.reset(rows, options[0])
        self._is_fresh = False
        return self._stepper.reset_all(None if self._is_rebuilt_to_seed else seeds[0], options[0])

    def step(self, rows: list[int], actions: np.ndarray) -> Step:
        return self._stepper.step(actions)

    def cut(self, row: int, cut: Cut, actions: np.ndarray, resets: list[int]) -> None:
        self._cuts[row] = cut

    # Tasks and calls

    def _drawing_from(self, seed: int) -> Any:
        return drawing_from(vector_layers(self.env)[-1], seed)

    def _set_tasks(self, tasks: list[Any], seed: int) -> None:
        with self._drawing_from(derive_seed(seed, "task", self.indices[0])):
            task_method(self.env, "set_tasks")(copy.deepcopy(tasks))
        self._tasks = tasks, seed

    def sample_tasks(self, n: int, seed: int) -> list[Any]:
        with self._drawing_from(seed):
            return list(task_method(self.env, "sample_tasks")(n))

    def call(self, message: Message) -> list[Any]:
        """A result for each row: from the rows' own envs, or else the vector env's, repeated."""
        self._n_calls += 1
        if self._is_rebuilt_to_seed:
            self._messages.append(message)
        if message is None:
            return []
        method, args, kwargs = load_stored(message)
        seed = derive_seed(self._seed, "call", self._n_calls)
        with self._drawing_from(seed), isolated_globals(seed):
            if method is None:
                self._set(*args)
                return []
            if (holder := layer_with(self.env, method)) is not None:
                found = getattr(holder, method)
                return [found(*args, **kwargs) if callable(found) else found] * len(self.indices)
            if (holder := layer_with(self.env, "call")) is not None:
                return list(holder.call(method, *args, **kwargs))
        raise InputError(f"the env has no method {method!r}")

    def _set(self, name: str, value: Any) -> None:
        holder = layer_with(self.env, name)
        if holder is None and (outer := layer_with(self.env, "set_attr")) is not None:
            outer.set_attr(name, [copy.deepcopy(value) for _ in self.indices])
        else:
            setattr(vector_layers(self.env)[-1] if holder is None else holder, name, value)

    def _repeat(self, messages: Sequence[Message], tasks: tuple[list[Any], int] | None) -> None:
        self._messages, self._n_calls = [], 0
        for message in messages:
            self.call(message)
        if tasks is not None:
            self._set_tasks(*tasks)

    # Snapshots

    def get_state(self) -> dict[str, Any]:
        """`task` and `record` are those of a single env, which a shard does not have."""
        stepper = self._stepper
        state: dict[str, Any] = {"task": None, "record": None, "tasks": self._tasks}
        state["env"] = self._env_state()
        if self._cuts:
            observations, timesteps, policy_states = zip(*self._cuts.values(), strict=True)
            state["cuts"] = list(self._cuts), np.array(observations), timesteps, policy_states
            state["rows"] = stepper.obs.copy(), copy.deepcopy(stepper.first_obs), stepper.device
        return state

    def _env_state(self) -> tuple[str, Any] | None:
        if (holder := layer_with(self.env, "state_dict")) is not None:
            return "state_dict", copy.deepcopy(holder.state_dict())
        if self._can_be_pickled:
            with suppress(Exception):
                return "pickle", dump_stored(self.env)
            self._can_be_pickled = False  # it holds a simulator's handle, or processes
        return None

    def restore(self, state: dict[str, Any] | None, calls: Sequence[Message]) -> bool:
        """Bring a new vector env to `state`. False if its running episodes had to be given up."""
        self._repeat(calls, state["tasks"] if state else None)
        match state and state["env"]:
            case "state_dict", saved:
                layer_with(self.env, "load_state_dict").load_state_dict(copy.deepcopy(saved))
            case "pickle", saved:
                pairs = zip(vector_layers(self.env), vector_layers(load_stored(saved)), strict=True)
                for layer, loaded in pairs:
                    inner = {"env": layer.env} if layer is not vector_layers(self.env)[-1] else {}
                    vars(layer).update(vars(loaded) | inner)
            case _:
                return not (state and "cuts" in state)
        if state and "cuts" in state:
            rows, *columns = copy.deepcopy(state["cuts"])
            self._cuts = dict(zip(rows, map(Cut, *columns), strict=True))
            stepper = self._stepper
            stepper.obs, stepper.first_obs, stepper.device = copy.deepcopy(state["rows"])
        return True

    def close(self) -> None:
        if not self._is_borrowed:
            self.env.close()
