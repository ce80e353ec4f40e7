"""Acting for several tasks, or members of a population, each with weights of its own."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlkit.actors.base import ActorWrapper, ActsThroughActor, has_own_get_actions, state_dim_of
from rlkit.arrays import concatenate, map_leaves
from rlkit.checks import InputError
from rlkit.types import Actor, Array, Infos, Policy


class TaskActor(ActorWrapper):
    """An actor for each task from number `first` on. The envs of a task are neighbours."""

    def __init__(self, actors: list[Actor], envs_per_task: int, first: int = 0) -> None:
        super().__init__(actors[0])
        self.actors, self.edges = actors, (first + np.arange(len(actors) + 1)) * envs_per_task

    def _shares(self, envs: np.ndarray) -> Iterator[tuple[Actor, slice]]:
        """Yield each actor that has any of these envs, and their places."""
        edges = envs.searchsorted(self.edges).tolist()
        for actor, first, stop in zip(self.actors, edges, edges[1:], strict=False):
            if first < stop:
                yield actor, slice(first, stop)

    def start(self, envs: np.ndarray, memory: Array | None) -> None:
        self._envs = envs
        for actor, own in self._shares(envs):
            actor.start(envs[own], None if memory is None else memory[own])

    def begin_episodes(self, envs: np.ndarray) -> None:
        for actor, own in self._shares(envs):
            actor.begin_episodes(envs[own])

    def begin_episodes_where(self, is_new: Array, envs: np.ndarray) -> None:
        for actor, own in self._shares(envs):
            actor.begin_episodes_where(is_new[own], envs[own])

    def memory(self) -> Array | None:
        parts = [actor.memory() for actor, _ in self._shares(self._envs)]
        return None if parts[0] is None else concatenate(parts)

    def act(self, obs: Array, noise: Array, envs: np.ndarray) -> tuple[Array, Infos]:
        results = [actor.act(obs[own], noise[own], envs[own]) for actor, own in self._shares(envs)]
        return map_leaves(lambda *parts: concatenate(parts), *results)


def takes_params(policy: Policy) -> bool:
    """Whether the policy's actor can use other weights. That is faster than `with_params`."""
    is_plain = isinstance(policy, ActsThroughActor) and not has_own_get_actions(policy)
    return is_plain and not state_dim_of(policy)


def with_params(policy: Any, params: Any) -> Any:
    """A copy of the policy that has these weights."""
    if not hasattr(policy, "set_param_values"):
        raise InputError(f"params needs set_param_values, which {type(policy).__name__} lacks")
    (policy := copy.deepcopy(policy)).set_param_values(params)
    return policy
