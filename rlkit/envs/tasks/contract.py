"""Envs that have tasks."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv

from rlkit.checks import InputError
from rlkit.envs.batch import EnvBatch
from rlkit.envs.layers import UserEnv, env_method, layers
from rlkit.envs.spaces import Space
from rlkit.envs.values import Options, StepResult, Task, Value

_METHODS = {
    "sample_tasks": "sample_tasks(n), which draws a list of n tasks from self.np_random",
    "set_task": "set_task(task), which makes one of them the task of the episodes that follow",
}
_VECTOR_METHODS = {
    "sample_tasks": _METHODS["sample_tasks"],
    "set_tasks": "set_tasks(tasks), which gives each row its task for the episodes that follow",
}


def _task_methods(env: UserEnv) -> dict[str, Any]:
    """Find each method that the env needs for tasks, or None where it lacks it."""
    if isinstance(env, EnvBatch):  # whose base class has methods that only refuse
        own = (x for x in _VECTOR_METHODS if getattr(type(env), x) is not getattr(EnvBatch, x))
        return dict.fromkeys(_VECTOR_METHODS) | {name: getattr(env, name) for name in own}
    names = _VECTOR_METHODS if isinstance(env, VectorEnv) else _METHODS
    return {name: env_method(env, name) for name in names}


def task_method(env: UserEnv, name: str) -> Callable[..., Any]:
    if (methods := _task_methods(env))[name] is None:
        texts = _METHODS | _VECTOR_METHODS
        missing = "; and ".join(texts[key] for key, method in methods.items() if method is None)
        raise InputError(f"{type(layers(env)[-1]).__name__} has no tasks: add {missing}")
    return methods[name]


def require_tasks(env: UserEnv) -> None:
    for name in _task_methods(env):
        task_method(env, name)


class AppendTaskContext(gymnasium.Wrapper, RecordConstructorArgs):
    """The policy sees the task: the observation is flattened, and the task's numbers follow.

    Those are the env's `task_context(task)` if it has that method, and else the task itself. Until
    `set_task` is called, each episode draws a new task, so that any algorithm can learn them all.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)
        require_tasks(env)
        if (
            isinstance(space := env.observation_space, gymnasium.spaces.Dict)
            and "action_mask" in space.spaces
        ):
            raise InputError(
                "AppendTaskContext flattens observations, which would hide action_mask"
            )
        self._is_set = False
        self._context = self._context_of(task_method(env, "sample_tasks")(1)[0])
        flat: Space = gymnasium.spaces.flatten_space(env.observation_space)
        unbounded = np.full(len(self._context), np.inf)
        low, high = np.append(flat.low, -unbounded), np.append(flat.high, unbounded)
        self.observation_space = gymnasium.spaces.Box(low, high, dtype=np.float64)

    def _context_of(self, task: Task) -> np.ndarray:
        describe = env_method(self.env, "task_context")
        try:
            return np.array(describe(task) if describe else task, float).ravel()
        except (TypeError, ValueError):
            raise InputError(
                f"the task {task!r} is not numbers; give the env a method task_context(task) that "
                "returns some"
            ) from None

    def _enter_task(self, task: Task) -> None:
        task_method(self.env, "set_task")(task)
        self._context = self._context_of(task)

    def set_task(self, task: Task) -> None:
        self._enter_task(task)
        self._is_set = True

    def _observe(self, observation: Value) -> np.ndarray:
        flat: Any = gymnasium.spaces.flatten(self.env.observation_space, observation)
        return np.append(flat, self._context)

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[np.ndarray, dict]:
        if not self._is_set:
            if seed is not None:
                self.env.reset(seed=seed, options=options)  # seeds the draw of the task
            self._enter_task(task_method(self.env, "sample_tasks")(1)[0])
            seed = None
        observation, info = self.env.reset(seed=seed, options=options)
        return self._observe(observation), info

    def step(self, action: Value) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._observe(observation), reward, terminated, truncated, info
