"""Exploring around another actor's deterministic actions."""

import numpy as np

from rlkit.actors.base import ActorWrapper
from rlkit.actors.tensors import float32_zeros, noise_on_device
from rlkit.arrays import astype, clip, concatenate, constant_like, like
from rlkit.types import Actor, Array, Infos, RandomSource


class ExploringActor(ActorWrapper):
    """Starts from the deterministic actions of `inner`, whose infos then no longer apply."""

    def _greedy(self, obs: Array, envs: np.ndarray) -> tuple[Array, Infos]:
        """The actions, and for tensors the infos, as `inner` has yet to check those."""
        actions, infos = self.inner.act(
            obs, float32_zeros(obs, (len(obs), self.inner.noise_dim)), envs
        )
        return actions, {} if isinstance(obs, np.ndarray) else infos

    def draw_noise_like(self, obs: Array, rng: RandomSource, n: int) -> Array:
        return noise_on_device(self, obs, rng, n)

    def finish(self, infos: Infos) -> Infos:
        if infos:
            self.inner.finish(infos)
        return {}


class EpsilonActor(ExploringActor):
    """Takes `random`'s action with the chance `epsilon`, as the last column of its noise says."""

    def __init__(self, greedy: Actor, random: Actor, epsilon: float) -> None:
        super().__init__(greedy)
        self.random, self.epsilon = random, epsilon
        self.noise_dim, self.may_diverge = random.noise_dim + 1, False

    def draw_noise(self, rng: RandomSource, n: int) -> Array:
        explores = rng.random((n, 1)) < self.epsilon
        return concatenate([self.random.draw_noise(rng, n), explores], 1)

    def act(self, obs: Array, noise: Array, envs: np.ndarray) -> tuple[Array, Infos]:
        if not isinstance(obs, np.ndarray):  # to pick out rows, the host would have to wait
            noise, (actions, infos) = like(obs, noise), self._greedy(obs, envs)
            drawn = self.random.act(obs, noise[:, :-1], envs)[0]
            return drawn.where(noise[:, -1:] > 0, actions), infos
        explores = (noise[:, -1] > 0).nonzero()[0]
        if len(explores) == len(obs):
            return self.random.act(obs, noise[:, :-1], envs)
        actions = self._greedy(obs, envs)[0]
        if len(explores):
            actions[explores] = self.random.act(obs[explores], noise[explores, :-1], explores)[0]
        return actions, {}


class NoisyActor(ExploringActor):
    """Adds Gaussian noise. `std` and the bounds have an entry for each column of an action."""

    def __init__(self, actor: Actor, std: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        super().__init__(actor)
        self.std, self.low, self.high, self.noise_dim = std, low, high, len(std)

    def draw_noise(self, rng: RandomSource, n: int) -> Array:
        normal = rng.standard_normal((n, self.noise_dim))
        return constant_like(normal, self.std) * normal

    def act(self, obs: Array, noise: Array, envs: np.ndarray) -> tuple[Array, Infos]:
        actions, infos = self._greedy(obs, envs)
        return astype(clip(actions + like(obs, noise), self.low, self.high), np.float32), infos
