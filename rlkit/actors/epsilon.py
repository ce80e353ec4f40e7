"""Epsilon-greedy acting."""

from typing import Any

import numpy as np

from rlkit.types import Actor, Infos


class EpsilonActor(Actor):
    """The last column of its noise says whether a step explores."""

    def __init__(self, greedy: Actor, random: Actor, epsilon: float) -> None:
        self.greedy, self.random, self.epsilon = greedy, random, epsilon
        self.noise_dim, self.may_diverge = random.noise_dim + 1, False
        self.global_generators, self.why_untraced = greedy.global_generators, greedy.why_untraced

    def draw_noise(self, rng: Any, n: int) -> np.ndarray:
        explores = rng.random((n, 1)) < self.epsilon
        return np.concatenate([self.random.draw_noise(rng, n), explores], 1)

    def act(self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, Infos]:
        explores = noise[:, -1:] > 0
        if explores.all():
            return self.random.act(obs, noise[:, :-1], envs)
        actions, _ = self.greedy.act(obs, np.zeros_like(noise[:, : self.greedy.noise_dim]), envs)
        if explores.any():
            actions = np.where(explores, self.random.act(obs, noise[:, :-1], envs)[0], actions)
        return actions, {}
