"""What `make_multitask_env` builds: each copy is one task's env, and shows which task that is."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from rlkit.checks import InputError, check_choice
from rlkit.envs.copies.spares import build_env
from rlkit.envs.layers import spec_of
from rlkit.envs.spaces import Space
from rlkit.envs.spec import EnvSpec, have_same_layout
from rlkit.envs.values import Value
from rlkit.types import PlainData, Unchanging


@dataclass(frozen=True, eq=False)
class TaskSet(Unchanging, PlainData):
    """The source of a multitask recipe. It holds the recipe of each task by its name."""

    recipes: dict[str, Any]
    scale_rewards: bool

    def __call__(self, task: str | None = None, **kwargs: Any) -> gymnasium.Env:
        """Build a task's env with further arguments. To look at any copy, the first one serves."""
        names = list(self.recipes)
        task = names[0] if task is None else task
        origin = self.recipes[check_choice("task", task, names)].origin
        env = build_env(replace(origin, kwargs=origin.kwargs | kwargs))
        if limit := spec_of(env).max_path_length:  # a sampler keeps only to the longest of all
            env = gymnasium.wrappers.TimeLimit(env, limit)
        return ShowsTask(env, task, names)

    def to_plain_data(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        return cls(**plain)


class ShowsTask(gymnasium.ObservationWrapper, RecordConstructorArgs):
    """An env whose flat observations end in a one-hot vector for `task_name` among `names`."""

    def __init__(self, env: gymnasium.Env, task_name: str, names: list[str]) -> None:
        RecordConstructorArgs.__init__(self, task_name=task_name, names=names)
        super().__init__(env)
        self.task_name, self._index = task_name, names.index(task_name)
        self.observation_space = space = _with_task(env.observation_space, len(names))
        self._one_hot = (np.arange(len(names)) == self._index).astype(space.dtype or np.float32)
        self._is_vector = isinstance(space, spaces.Box)
        self._is_dict = isinstance(env.observation_space, spaces.Dict)

    def observation(self, observation: Value) -> Value:
        if self._is_vector:
            return np.concatenate([np.ravel(observation), self._one_hot], dtype=self._one_hot.dtype)
        entries = observation if self._is_dict else {"observation": observation}
        return {**entries, "task": self._index}


def _with_task(space: Space, n_tasks: int) -> Space:
    """A vector grows. A Dict gains the entry `task`, and any other space is put into one."""
    if isinstance(space, spaces.Box) and len(space.shape) == 1:
        dtype: Any = np.float64 if space.dtype == np.float64 else np.float32
        low, high = np.append(space.low, [0] * n_tasks), np.append(space.high, [1] * n_tasks)
        return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)
    entries = dict(space.items()) if isinstance(space, spaces.Dict) else {"observation": space}
    if "task" in entries:
        raise InputError("the tasks' observations have an entry 'task' already; rename it")
    return spaces.Dict([*entries.items(), ("task", spaces.Discrete(n_tasks))])


def common_spec(specs: Mapping[str, EnvSpec]) -> EnvSpec:
    """The spec of the multitask env, from those of its tasks, whose spaces must be equal."""
    (first_name, first), *others = specs.items()
    for name, spec in others:
        for kind in "observation_space", "action_space":
            its, expected = getattr(spec, kind), getattr(first, kind)
            if its != expected or not have_same_layout(its, expected):
                is_mendable = kind == "action_space" and have_same_layout(its, expected)
                message = (
                    f"the tasks must have the same {kind}, but that of {name!r} is {its}, and that "
                    f"of {first_name!r} is {expected}"
                ) + "; normalize(env) gives each the bounds -1 and 1" * is_mendable
                raise InputError(" ".join(message.split()))
    limits = [spec.max_path_length or 0 for spec in specs.values()]
    share_units = all(spec.raw_action_space == first.raw_action_space for _, spec in others)
    return replace(
        first,
        observation_space=_with_task(first.observation_space, len(specs)),
        max_path_length=max(limits) if all(limits) else None,
        raw_action_space=first.raw_action_space if share_units else None,
        stored_layout=None,
    )


def refuse_other_order(trained: list[str], evaluated: list[str]) -> None:
    """A policy knows a task by its place, so a name must have the same one in both lists."""
    if any(name in trained and trained.index(name) != at for at, name in enumerate(evaluated)):
        raise InputError(
            f"eval_env has the tasks {evaluated}, but the policy knows each by its place in "
            f"{trained}; keep that order, or choose one with make_env(env, task=NAME)"
        )
