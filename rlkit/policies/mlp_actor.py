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
        # A row of x @ W depends on the rest of the batch. A stack of one-row products does not.
        x = x[:, None, :] @ self.weights[0]
        x += self.biases[0]
        for weight, bias in zip(self.weights[1:], self.biases[1:], strict=True):
            x = NONLINEARITIES[self.nonlinearity](x) @ weight
            x += bias
        return x[:, 0]


@dataclass
class MLPActor(Actor):
    network: Layers  # a mean for each real column of the action, a logit for each other one
    log_std: np.ndarray | Layers
    min_log_std: float
    parts: list[Part]
    normalization: tuple[np.ndarray, ...] | None  # shift, scale
    deterministic: bool

    def __post_init__(self) -> None:
        self.noise_dim = self.parts[-1].columns.stop
        real = np.zeros(self.noise_dim, bool)
        for kind, columns in self.parts:
            real[columns] = kind == "real"
        self._real = slice(None) if real.all() else np.flatnonzero(real) if real.any() else None
        self._discrete = [part for part in self.parts if part.kind != "real"]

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
            shift, scale = self.normalization
            x = np.minimum(np.maximum((x - shift) * scale, -OBS_CLIP), OBS_CLIP)
        outputs = self.network(x)
        actions = np.zeros(outputs.shape, np.float32)
        infos = {}
        if self._real is not None:
            mean = outputs[:, self._real]
            log_std = np.empty_like(mean)
            raw = self.log_std(x) if isinstance(self.log_std, Layers) else self.log_std
            np.maximum(raw, self.min_log_std, out=log_std)
            actions[:, self._real] = mean + np.exp(log_std) * noise[:, self._real]
            infos = {"mean": mean, "log_std": log_std}
        if self._discrete:
            probs = [_draw(part, outputs, noise, actions) for part in self._discrete]
            infos["prob"] = probs[0] if len(probs) == 1 else np.concatenate(probs, 1)
        return actions, infos


def _draw(part: Part, outputs: np.ndarray, noise: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Fill in a discrete part of `actions`, and return its probabilities."""
    logits = outputs[:, part.columns]
    scores = logits + noise[:, part.columns]
    if part.kind == "bits":
        actions[:, part.columns] = scores > 0
        return _sigmoid(logits)
    actions[np.arange(len(actions)), scores.argmax(1) + part.columns.start] = 1
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)
