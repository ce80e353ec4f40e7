"""One env of a sampler, with the record from which another process can restore it.

Simulators cannot be pickled in mid-episode, but a seeded reset and the same actions lead to the
same state. So an episode is stored as its seed and its actions, and restored by replaying them.
"""

import copy
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlkit._checks import InputError
from rlkit.envs.recipe import EnvRecipe
from rlkit.envs.spaces import env_actions
from rlkit.envs.spec import layers
from rlkit.run.seeds import derive_generator, derive_seed, isolated_globals


def env_method(env: Any, name: str) -> Any:
    """Wrappers do not forward attributes, so look through them. None if no layer has it."""
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), None)


def build_seeded(recipe: EnvRecipe, seed: int) -> Any:
    """A copy that is reproducible even in what it draws before its first reset."""
    with isolated_globals(seed):
        env = recipe.build()
    layers(env)[-1].np_random = derive_generator(seed, "env")
    env.action_space.seed(derive_seed(seed, "actions"))
    env.observation_space.seed(derive_seed(seed, "observations"))
    return env


class EnvSlot:
    def __init__(self, recipe: EnvRecipe, index: int, seed: int) -> None:
        self.env = build_seeded(recipe, derive_seed(seed, "build", index))
        self.index = index
        self.spec = recipe.spec
        self._remembering = [x for x in layers(self.env) if hasattr(type(x), "state_dict")]
        self._n_calls = 0
        self._task: tuple[int, Any] | None = None  # how many calls came before it, and the task
        # The episode that is running: None between episodes.
        self.episode: dict[str, Any] | None = None

    @property
    def timestep(self) -> int:
        """How many steps the running episode had at the end of the last batch."""
        return sum(map(len, self.episode["actions"])) if self.episode else 0

    def reset(self, seed: int, options: Any, may_be_cut: bool) -> Any:
        self.episode = {"seed": seed, "actions": [], "first_call": self._n_calls, "call_steps": []}
        if may_be_cut:
            self.episode.update(options=copy.deepcopy(options), memory=self._memory())
        result = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InputError("the env's reset must return (observation, info), as in gymnasium")
        return result[0]

    def cut(self, actions: np.ndarray, observation: np.ndarray) -> None:
        """Remember the running episode's share of a batch."""
        assert self.episode is not None
        self.episode["actions"].append(actions.copy())
        self.episode["observation"] = observation.copy()

    def set_task(self, task: Any) -> None:
        if (set_task := env_method(self.env, "set_task")) is None:
            raise InputError("reset_args needs an env with a method set_task(task)")
        set_task(copy.deepcopy(task))
        self._task, self.episode = (self._n_calls, task), None

    def call(self, pickled: bytes) -> Any:
        name, args, kwargs = pickle.loads(pickled)
        if not any(hasattr(layer, name) for layer in layers(self.env)):
            raise InputError(f"the env has no method {name!r}")
        method = env_method(self.env, name)
        self._n_calls += 1
        if self.episode:
            self.episode["call_steps"].append(self.timestep)
        return method(*args, **kwargs) if callable(method) else method

    def _memory(self) -> list[Any]:
        return [copy.deepcopy(layer.state_dict()) for layer in self._remembering]

    def get_state(self) -> dict[str, Any]:
        if self.episode is None:
            return {"task": self._task, "memory": self._memory(), "episode": None}
        episode = copy.deepcopy(self.episode | {"actions": np.concatenate(self.episode["actions"])})
        return {"task": self._task, "memory": episode.pop("memory"), "episode": episode}

    def restore(self, state: dict[str, Any] | None, calls: Sequence[bytes]) -> bool:
        """Bring a new env to `state`. False if its episode did not replay and was given up."""
        state = state or {"task": None, "memory": None, "episode": None}
        episode = state["episode"]
        if state["task"] is not None:
            self._catch_up(calls, state["task"][0])
            self.set_task(state["task"][1])
        self._catch_up(calls, episode["first_call"] if episode else len(calls))
        if state["memory"] is not None:
            for layer, memory in zip(self._remembering, state["memory"], strict=True):
                layer.load_state_dict(copy.deepcopy(memory))
        replayed = episode is None or self._replay(episode, calls)
        if not replayed:
            self.episode = None
        self._catch_up(calls, len(calls))
        return replayed

    def _catch_up(self, calls: Sequence[bytes], stop: int) -> None:
        for pickled in calls[self._n_calls : stop]:
            self.call(pickled)

    def _replay(self, episode: dict[str, Any], calls: Sequence[bytes]) -> bool:
        observation = self.reset(episode["seed"], copy.deepcopy(episode["options"]), True)
        for index, actions in enumerate(np.split(episode["actions"], episode["call_steps"])):
            self._catch_up(calls, episode["first_call"] + index)
            for action in env_actions(self.spec.action_space, actions):
                observation, _, terminated, truncated, _ = self.env.step(action)
                if terminated or truncated:
                    return False
            if len(actions):
                self.cut(actions, self.spec.observation_space.flatten(observation))
        return self.episode is not None and np.array_equal(
            self.episode["observation"], episode["observation"]
        )
