"""Acting for a recurrent policy."""

from typing import Any

import numpy as np

from rlkit.actors.base import STATE, ActorWrapper
from rlkit.arrays import copied, like, take
from rlkit.types import Actor, Array, Infos


class RecurrentActor(ActorWrapper):
    """Keeps a state for each env. `inner` takes it, and gives the next one as the info `state`."""

    inner: Any  # its `act` takes the state too

    def __init__(self, inner: Actor, state_dim: int) -> None:
        super().__init__(inner)
        self.memory_dim = state_dim

    def start(self, envs: np.ndarray, memory: Array | None) -> None:
        super().start(envs, None)
        self._first, shape = int(envs[0]), (len(envs), self.memory_dim)
        fits = memory is not None and memory.shape == shape
        self._states: Array = copied(memory) if fits else np.zeros(shape, np.float32)

    def begin_episodes(self, envs: np.ndarray) -> None:
        self._states[envs - self._first] = 0

    def begin_episodes_where(self, is_new: Array, envs: np.ndarray) -> None:
        self._states = like(is_new, self._states).masked_fill(is_new[:, None], 0)

    def memory(self) -> Array:
        return self._states

    def act(self, obs: Array, noise: Array, envs: np.ndarray) -> tuple[Array, Infos]:
        state = self._states = like(obs, self._states)
        if not (has_all := len(envs) == len(state)):
            state = take(state, envs - self._first)
        actions, infos = self.inner.act(obs, noise, envs, state)
        if has_all:
            self._states = infos.pop("state")
        else:
            self._states[envs - self._first] = infos.pop("state")
        return actions, infos | {STATE: state}

    def log_prob_from_infos(self, actions: Array, agent_infos: Infos) -> Array | None:
        return self.inner.log_prob_from_infos(actions, agent_infos)

    def finish(self, infos: Infos) -> Infos:
        return self.inner.finish(infos) | {STATE: infos[STATE]}
