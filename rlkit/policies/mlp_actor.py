"""The MLP policies' forward pass in NumPy, with the same bits for a row in any batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlkit.envs.spaces import Part
from rlkit.policies.actors import Actor, Infos

OBS_CLIP = 10.0


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 * np.tanh(0.5 * x) + 0.5


NONLINEARITIES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.exp(np.minimum(x, 0)) - 1),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
}


@dataclass
class Layers:
    weights: list[np.ndarray]  # (inputs, outputs), C-ordered
    biases: list[np.ndarray]
    nonlinearity: str

    def __call__(self, x: np.ndarray) -> np.ndarray:
        activate = NONLINEARITIES[self.nonlinearity]
        if self.biases[0].shape[:-1] != x.shape[:1]:
            self.biases = _for_rows(self.biases, len(x))
        for index, weight in enumerate(self.weights):
            # A product for each row. In x @ weight, a row's bits depend on the rest of the batch.
            x = np.vecmat(activate(x) if index else x, weight)
            x += self.biases[index]
        return x


def _for_rows(vectors: list[np.ndarray], n: int) -> list[np.ndarray]:
    """Each vector n times over: at these sizes, broadcasting costs more than the arithmetic."""
    return [np.atleast_2d(vector)[:1].repeat(n, 0) for vector in vectors]


@dataclass
class MLPActor(Actor):
    network: Layers  # a mean for each real column of the action, a logit for each other one
    log_std: np.ndarray | Layers
    min_log_std: float
    parts: list[Part]
    normalization: list[np.ndarray] | None  # shift, scale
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
        bounded = self.normalization is not None or self.network.nonlinearity == "tanh"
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
        x = np.ascontiguousarray(obs, self.network.weights[0].dtype)
        if self.normalization is not None:
            if self.normalization[0].shape != x.shape:
                self.normalization = _for_rows(self.normalization, len(x))
            x = x - self.normalization[0]
            x *= self.normalization[1]
            np.minimum(np.maximum(x, self._limits[0], out=x), self._limits[1], out=x)
        infos = {"outputs": self.network(x)}
        if self._real is not None:
            if isinstance(self.log_std, Layers):
                self._set_spread(self.log_std(x))
            elif not self._spread or len(self._spread[0]) != len(x):
                self._set_spread(*_for_rows([self.log_std], len(x)))
            infos["log_std"], scale = self._spread
            noise = noise * scale
        elif self._one_hots is not None:
            return self._one_hots.take((infos["outputs"] + noise).argmax(1), 0), infos
        actions = (infos["outputs"] + noise).astype(np.float32, copy=False)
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


def _probabilities(kind: str, logits: np.ndarray) -> np.ndarray:
    if kind == "bits":
        return _sigmoid(logits)
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)
