"""How the built-in policies act: in NumPy, with the same bits for a row in any batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rlkit.envs.spaces import Part
from rlkit.policies.actors import STATE, Actor, Infos
from rlkit.policies.layers import Layers, for_rows, sigmoid
from rlkit.policies.masks import masked

OBS_CLIP = 10.0


@dataclass
class NumpyActor(Actor):
    network: Any  # gives a mean for each real column of the action, a logit for each other one
    dtype: np.dtype
    log_std: np.ndarray | Layers
    min_log_std: float
    parts: list[Part]
    normalization: list[np.ndarray] | None  # shift, scale
    mask: slice | None
    deterministic: bool

    def __post_init__(self) -> None:
        self.noise_dim = self.parts[-1].columns.stop
        real = np.zeros(self.noise_dim, bool)
        for kind, columns in self.parts:
            real[columns] = kind == "real"
        self._real = slice(None) if real.all() else np.flatnonzero(real) if real.any() else None
        self._discrete = [part for part in self.parts if part.kind != "real"]
        self._limits = np.array(-OBS_CLIP, np.float32), np.array(OBS_CLIP, np.float32)
        # Finite weights and bounded inputs give finite outputs.
        bounded = (
            self.normalization is not None or getattr(self.network, "nonlinearity", "") == "tanh"
        )
        self.may_diverge = not bounded or isinstance(self.log_std, Layers)
        one_choice = [part.kind for part in self.parts] == ["choice"] and self.noise_dim <= 64
        self._one_hots = np.eye(self.noise_dim, dtype=np.float32) if one_choice else None
        self._spread: list[np.ndarray] = []

    def draw_noise(self, rng: Any, n: int) -> np.ndarray:
        noise = super().draw_noise(rng, n)
        if not self.deterministic:
            # The largest of logits plus Gumbel noise is a draw from their softmax, and a logit
            # plus logistic noise is positive with the probability sigmoid(logit).
            draws = {"real": rng.standard_normal, "choice": rng.gumbel, "bits": rng.logistic}
            for kind, columns in self.parts:
                noise[:, columns] = draws[kind](size=(n, columns.stop - columns.start))
        return noise

    def act(self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, Infos]:
        x = self._inputs(obs)
        return self._choose(self.network(x), x, noise)

    def act_from(
        self, obs: np.ndarray, state: np.ndarray, n_hidden: int, noise: np.ndarray
    ) -> tuple[np.ndarray, Infos, np.ndarray]:
        """The same for a recurrent network, with its next state."""
        x = self._inputs(obs)
        outputs, hidden = self.network(
            np.concatenate([x, state[:, n_hidden:]], 1), state[:, :n_hidden]
        )
        return *self._choose(outputs, x, noise), hidden

    def _inputs(self, obs: np.ndarray) -> np.ndarray:
        x = np.ascontiguousarray(obs, self.dtype)
        if self.normalization is not None:
            if self.normalization[0].shape != x.shape:
                self.normalization = for_rows(self.normalization, len(x))
            x = x - self.normalization[0]
            x *= self.normalization[1]
            np.minimum(np.maximum(x, self._limits[0], out=x), self._limits[1], out=x)
        return x

    def _choose(
        self, outputs: np.ndarray, x: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, Infos]:
        if self.mask is not None:
            outputs = masked(outputs, x[:, self.mask], self.parts)
        infos = {"outputs": outputs}
        if self._real is not None:
            if isinstance(self.log_std, Layers):
                self._set_spread(self.log_std(x))
            elif not self._spread or len(self._spread[0]) != len(x):
                self._set_spread(*for_rows([self.log_std], len(x)))
            infos["log_std"], scale = self._spread
            noise = noise * scale
        elif self._one_hots is not None:
            return self._one_hots.take((outputs + noise).argmax(1), 0), infos
        actions = (outputs + noise).astype(np.float32, copy=False)
        for kind, columns in self._discrete:
            scores = actions[:, columns]
            if kind == "bits":
                scores[:] = scores > 0
            else:
                chosen = scores.argmax(1)
                scores.fill(0)
                scores[np.arange(len(x)), chosen] = 1
        return actions, infos

    def _set_spread(self, log_std: np.ndarray) -> None:
        """The real columns' log deviations, and the scale of the noise in every column."""
        log_std = np.maximum(log_std, self.min_log_std)
        scale = np.ones((len(log_std), self.noise_dim), np.float32)
        scale[:, self._real] = np.exp(log_std)
        self._spread = [log_std, scale]

    def finish(self, infos: Infos) -> Infos:
        outputs, finished = infos["outputs"], {}
        if self._real is not None:
            finished = {"mean": outputs[:, self._real], "log_std": infos["log_std"]}
        if self._discrete:
            probs = [_probabilities(kind, outputs[:, columns]) for kind, columns in self._discrete]
            finished["prob"] = np.concatenate(probs, 1)
        return finished


class RecurrentActor(Actor):
    """Keeps a state for each env: the layer's, and then the last action."""

    def __init__(self, step: Any, n_hidden: int, n_action: int) -> None:
        self.step, self.n_hidden, self.n_action = step, n_hidden, n_action
        self.noise_dim = step.noise_dim
        self.global_generators = step.global_generators

    def start(self, envs: np.ndarray) -> None:
        self._first = int(envs[0])
        self.states = np.zeros((len(envs), self.n_hidden + self.n_action), np.float32)

    def begin_episode(self, env: int, state: np.ndarray | None = None) -> None:
        fits = state is not None and state.shape == self.states.shape[1:]
        self.states[env - self._first] = state if fits else 0

    def state_of(self, env: int) -> np.ndarray | None:
        return self.states[env - self._first].copy()

    def draw_noise(self, rng: Any, n: int) -> np.ndarray:
        return self.step.draw_noise(rng, n)

    def act(self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, Infos]:
        state = self.states[envs - self._first]
        actions, infos, hidden = self.step.act_from(obs, state, self.n_hidden, noise)
        self.states[envs - self._first] = np.concatenate([hidden, actions[:, : self.n_action]], 1)
        return actions, infos | {STATE: state}

    def finish(self, infos: Infos) -> Infos:
        return self.step.finish(infos) | {STATE: infos[STATE]}


def _probabilities(kind: str, logits: np.ndarray) -> np.ndarray:
    if kind == "bits":
        return sigmoid(logits)
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)
