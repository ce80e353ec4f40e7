"""Acting with Gaussian noise on another actor's actions."""

from typing import Any

import numpy as np

from rlkit.types import Actor, Infos


class NoisyActor(Actor):
    """`actor` is deterministic. `std` and the bounds have an entry for each column of an action."""

    def __init__(self, actor: Actor, std: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        self.actor, self.std, self.low, self.high = actor, std, low, high
        self.noise_dim = len(std)
        self.global_generators, self.why_untraced = actor.global_generators, actor.why_untraced

    def draw_noise(self, rng: Any, n: int) -> np.ndarray:
        return self.std * rng.standard_normal((n, self.noise_dim))

    def act(self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, Infos]:
        actions, _ = self.actor.act(obs, np.zeros_like(noise[:, : self.actor.noise_dim]), envs)
        return (actions + noise).clip(self.low, self.high).astype(np.float32), {}

    def start(self, envs: np.ndarray) -> None:
        self.actor.start(envs)

    def begin_episode(self, env: int, state: np.ndarray | None = None) -> None:
        self.actor.begin_episode(env, state)
