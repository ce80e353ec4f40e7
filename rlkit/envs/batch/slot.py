"""One env of a sampler, with the record from which another process can restore it.

Simulators cannot be pickled in mid-episode, but a seeded reset and the same actions lead to the
same state. So an env is stored as its last seed and the actions since, and these are replayed.
"""

import copy
import inspect
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np

from rlkit.checks import InputError
from rlkit.envs.copies import close_env, open_copies, turn_at
from rlkit.envs.generators import EnvGenerators, attribute_holders, drawing_from, seed_spaces
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spaces import env_actions
from rlkit.envs.spec import env_method, layers, spec_of
from rlkit.envs.tasks.contract import task_method
from rlkit.envs.values import read_flag, reset_env
from rlkit.run.seeds import derive_generator, derive_seed, isolated_globals
from rlkit.run.sparse import dense_blocks, join_rows, sparse_rows
from rlkit.run.stored import load_stored
from rlkit.types import Cut

Message = bytes | None  # a stored pickle of (a method, or None to set an attribute; args; kwargs)


def build_seeded(recipe: EnvRecipe, seed: int) -> Any:
    """A copy that is reproducible even in what it draws before its first reset."""
    with isolated_globals(seed):
        env = recipe.build()
    layers(env)[-1].np_random = derive_generator(seed, "env")
    seed_spaces(env, seed)
    return env


class EnvSlot:
    def __init__(self, recipe: EnvRecipe, index: int, seed: int) -> None:
        self._seed = derive_seed(seed, "build", index)
        self.env = build_seeded(recipe, self._seed)
        self.index, self.turn = index, turn_at(self.env)
        open_copies[self] = recipe.origin.name
        self.spec = spec_of(self.env) if recipe.agents else recipe.spec
        self._remembering = [x for x in layers(self.env) if hasattr(type(x), "state_dict")]
        self._generators = EnvGenerators(self.env)
        self._n_calls = 0
        self._task: tuple[int, Any, int] | None = None  # the calls before it, the task, its seed
        self.running: Cut | None = None  # where a batch cut the running episode
        self._record: dict[str, Any] = {}  # all since the last seeded reset

    def reset(self, seed: int | None, options: Any, may_be_cut: bool) -> Any:
        """Seeding is slow, so only an env's first reset in each batch has a seed."""
        self.running = None
        if may_be_cut:
            if seed is not None:
                self._record = {"seed": seed, "first_call": self._n_calls, **self._memory()}
                self._record.update(options=[], actions=[], call_steps=[])
            self._record["options"].append(options and copy.deepcopy(options))
        return reset_env(self.env, seed, options)[0]

    def cut(self, cut: Cut, actions: np.ndarray, resets: list[int]) -> None:
        """Keep a batch's actions for the episode that it left running.

        `resets` are the steps of the batch before which the env was reset.
        """
        if resets:
            self._record["lengths"] = np.diff(resets).tolist()  # of the episodes before this one
            self._record["actions"] = [sparse_rows(actions[resets[0] :])]
        else:
            self._record["actions"].append(sparse_rows(actions))
        self.running = cut

    def set_task(self, task: Any, seed: int) -> None:
        with drawing_from(layers(self.env)[-1], derive_seed(seed, "task", self.index)):
            task_method(self.env, "set_task")(copy.deepcopy(task))
        self._task, self.running = (self._n_calls, task, seed), None

    def sample_tasks(self, n: int, seed: int) -> list[Any]:
        with drawing_from(layers(self.env)[-1], seed):
            return list(task_method(self.env, "sample_tasks")(n))

    def call(self, message: Message) -> list[Any]:
        """Call a method, or set an attribute. Returns the result in a list, as a shard does.

        A message of None is only counted.
        """
        method, args, kwargs = load_stored(message) if message else (None, (), {})
        if method is not None and not any(hasattr(layer, method) for layer in layers(self.env)):
            raise InputError(f"the env has no method {method!r}")
        self._n_calls += 1
        if self.running is not None:
            self._record["call_steps"].append(self.running.timestep)
        if message is None:
            return []
        seed = derive_seed(self._seed, "call", self._n_calls)
        with drawing_from(layers(self.env)[-1], seed), isolated_globals(seed):
            if method is None:
                _set_attribute(self.env, *args)
                return []
            found = env_method(self.env, method)
            return [found(*args, **kwargs) if callable(found) else found]

    def _memory(self) -> dict[str, Any]:
        """What the env carries from one episode into the next."""
        memory = [copy.deepcopy(layer.state_dict()) for layer in self._remembering]
        return {"memory": memory, "generators": self._generators.get_states()}

    def close(self) -> None:
        open_copies.pop(self, None)
        close_env(self.env)

    def get_state(self) -> dict[str, Any]:
        if self.running is None:
            return {"task": self._task, **self._memory(), "record": None}
        self._record["actions"] = [actions := join_rows(self._record["actions"])]
        record = copy.deepcopy(self._record | {"actions": actions})
        record.update(observation=self.running.observation, policy_state=self.running.policy_state)
        memory = {key: record.pop(key) for key in ("memory", "generators")}
        return {"task": self._task, **memory, "record": record}

    def restore(self, state: dict[str, Any] | None, calls: Sequence[Message]) -> bool:
        """Bring a new env to `state`. False if its episode did not replay and was given up."""
        state = state or {"task": None, "memory": None, "record": None}
        record = state["record"]
        if state["task"] is not None:
            self._catch_up(calls, state["task"][0])
            self.set_task(*state["task"][1:])
        self._catch_up(calls, record["first_call"] if record else len(calls))
        if state["memory"] is not None:
            for layer, memory in zip(self._remembering, state["memory"], strict=True):
                layer.load_state_dict(copy.deepcopy(memory))
            self._generators.set_states(state["generators"])
        replayed = record is None or self._replay(record, calls)
        self._catch_up(calls, len(calls))
        return replayed

    def _catch_up(self, calls: Sequence[Message], stop: int) -> None:
        for message in calls[self._n_calls : stop]:
            self.call(message)

    def _replay(self, record: dict[str, Any], calls: Sequence[Message]) -> bool:
        resets = list(accumulate(record["lengths"], initial=0))
        options = dict(zip(resets, record["options"], strict=True))
        call_steps = [resets[-1] + step for step in record["call_steps"]]
        ended = False
        blocks = (env_actions(self.spec.action_space, b) for b in dense_blocks(record["actions"]))
        for step, action in enumerate(chain.from_iterable(blocks)):
            if step in options:
                self.reset(None if step else record["seed"], copy.deepcopy(options[step]), True)
            elif ended:
                return False
            self._catch_up(calls, record["first_call"] + bisect_right(call_steps, step))
            observation, _, terminated, truncated, _ = self.env.step(action)
            ended = read_flag("terminated", terminated) or read_flag("truncated", truncated)
        flat = self.spec.observation_space.flatten(observation)
        if ended or not np.array_equal(flat, record["observation"]):
            return False
        self._catch_up(calls, len(calls))
        self._record.update(call_steps=list(record["call_steps"]), lengths=list(record["lengths"]))
        self._record["actions"] = [record["actions"]]
        self.running = Cut(flat, step + 1 - resets[-1], record["policy_state"])
        return True


def _set_attribute(env: Any, name: str, value: Any) -> None:
    """On the outermost layer that has the attribute itself, or else on the innermost."""
    holders = attribute_holders(env)
    owners = (x for x in holders if inspect.getattr_static(x, name, holders) is not holders)
    setattr(next(owners, holders[-1]), name, value)
