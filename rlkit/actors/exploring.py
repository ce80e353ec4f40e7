"""Exploring around another actor's deterministic actions."""

import numpy as np

from rlkit.actors.base import ActorWrapper
from rlkit.arrays import astype, clip, like, on_host
from rlkit.types import Actor, Array, Infos, RandomSource


class ExploringActor(ActorWrapper):
    """Starts from the deterministic actions of `inner`, whose infos then no longer apply."""

    def _greedy(self, obs: Array, envs: np.ndarray) -> Array:
        return self.inner.act(obs, np.zeros((len(obs), self.inner.noise_dim), np.float32), envs)[0]

    def finish(self, infos: Infos) -> Infos:
        return {}


class EpsilonActor(ExploringActor):
    """Takes `random`'s action with the chance `epsilon`, as the last column of its noise says."""

    def __init__(self, greedy: Actor, random: Actor, epsilon: float) -> None:
        super().__init__(greedy)
        self.random, self.epsilon = random, epsilon
        self.noise_dim, self.may_diverge = random.noise_dim + 1, False

    def draw_noise(self, rng: RandomSource, n: int) -> np.ndarray:
        explores = rng.random((n, 1)) < self.epsilon
        return np.concatenate([self.random.draw_noise(rng, n), explores], 1)

    def act(self, obs: Array, noise: np.ndarray, envs: np.ndarray) -> tuple[Array, Infos]:
        explores = (noise[:, -1] > 0).nonzero()[0]
        if len(explores) == len(obs):
            return like(obs, self.random.act(on_host(obs), noise[:, :-1], envs)[0]), {}
        actions = self._greedy(obs, envs)
        if len(explores):
            seen = on_host(obs[explores])
            actions[explores] = like(obs, self.random.act(seen, noise[explores, :-1], explores)[0])
        return actions, {}


class NoisyActor(ExploringActor):
    """Adds Gaussian noise. `std` and the bounds have an entry for each column of an action."""

    def __init__(self, actor: Actor, std: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        super().__init__(actor)
        self.std, self.low, self.high, self.noise_dim = std, low, high, len(std)

    def draw_noise(self, rng: RandomSource, n: int) -> np.ndarray:
        return self.std * rng.standard_normal((n, self.noise_dim))

    def act(self, obs: Array, noise: np.ndarray, envs: np.ndarray) -> tuple[Array, Infos]:
        actions = self._greedy(obs, envs) + like(obs, noise)
        return astype(clip(actions, self.low, self.high), np.float32), {}
