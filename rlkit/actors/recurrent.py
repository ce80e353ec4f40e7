"""Acting for a recurrent policy."""

from typing import Any

import numpy as np

from rlkit.actors.base import STATE
from rlkit.types import Actor, Infos


class RecurrentActor(Actor):
    """Keeps a state for each env. `step` takes it, and gives the next one as the info `state`."""

    def __init__(self, step: Any, state_dim: int) -> None:
        self.step, self.state_dim = step, state_dim
        self.noise_dim, self.why_untraced = step.noise_dim, step.why_untraced
        self.global_generators = step.global_generators

    def start(self, envs: np.ndarray) -> None:
        self._first = int(envs[0])
        self.states = np.zeros((len(envs), self.state_dim), np.float32)

    def begin_episode(self, env: int, state: np.ndarray | None = None) -> None:
        fits = state is not None and state.shape == self.states.shape[1:]
        self.states[env - self._first] = state if fits else 0

    def state_of(self, env: int) -> np.ndarray | None:
        return self.states[env - self._first].copy()

    def draw_noise(self, rng: Any, n: int) -> np.ndarray:
        return self.step.draw_noise(rng, n)

    def act(self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, Infos]:
        state = self.states[envs - self._first]
        actions, infos = self.step.act(obs, noise, envs, state)
        self.states[envs - self._first] = infos.pop("state")
        return actions, infos | {STATE: state}

    def finish(self, infos: Infos) -> Infos:
        return self.step.finish(infos) | {STATE: infos[STATE]}
