"""Networks in NumPy. Each row of a batch gets products of its own, because in one product over the
whole batch a row's bits depend on the other rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rlkit.run.keys import Keys


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 * np.tanh(0.5 * x) + 0.5


NONLINEARITIES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.exp(np.minimum(x, 0)) - 1),
    "silu": lambda x: x * sigmoid(x),
    "sigmoid": sigmoid,
}


def for_rows(vectors: list[np.ndarray], n: int) -> list[np.ndarray]:
    """Each vector n times over: at these sizes, broadcasting costs more than the arithmetic."""
    return [np.atleast_2d(vector)[:1].repeat(n, 0) for vector in vectors]


@dataclass
class Layers:
    weights: list[np.ndarray]  # (inputs, outputs), C-ordered
    biases: list[np.ndarray]
    nonlinearity: str

    def __call__(self, x: np.ndarray) -> np.ndarray:
        activate = NONLINEARITIES[self.nonlinearity]
        if self.biases[0].shape[:-1] != x.shape[:1]:
            self.biases = for_rows(self.biases, len(x))
        for index, weight in enumerate(self.weights):
            x = np.vecmat(activate(x) if index else x, weight)
            x += self.biases[index]
        return x


@dataclass(frozen=True)
class ImageLayout:
    """Where flat observations hold an image."""

    _keys = Keys(
        fixed={
            "columns": "columns",
            "shape": "shape",
            "channels_first": "channels_first",
            "scale": "scale",
            "frames": "frames",
        }
    )
    columns: slice
    shape: tuple[int, int, int]
    channels_first: bool
    scale: float
    frames: int = 1  # of that shape, one after another; a network sees them as more channels

    _constant = True


@dataclass
class ConvLayers:
    image: ImageLayout
    kernels: list[np.ndarray]  # (size, size, inputs, outputs), C-ordered
    biases: list[np.ndarray]
    strides: tuple[int, ...]
    pads: tuple[int, ...]
    head: Layers

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        n, image, columns = len(obs), self.image, self.image.columns
        x = obs[:, columns].reshape(n, image.frames, *image.shape) * obs.dtype.type(image.scale)
        x = x.transpose((0, 3, 4, 1, 2) if image.channels_first else (0, 2, 3, 1, 4))
        x = x.reshape(*x.shape[:3], -1)
        for kernel, bias, stride, pad in zip(
            self.kernels, self.biases, self.strides, self.pads, strict=True
        ):
            x = np.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0))) if pad else x
            windows = sliding_window_view(x, kernel.shape[:2], (1, 2))[:, ::stride, ::stride]
            height, width = windows.shape[1:3]
            patches = np.ascontiguousarray(windows.transpose(0, 1, 2, 4, 5, 3))
            x = patches.reshape(n, height * width, -1) @ kernel.reshape(-1, len(bias)) + bias
            x = NONLINEARITIES[self.head.nonlinearity](x).reshape(n, height, width, -1)
        features = x.transpose(0, 3, 1, 2).reshape(n, -1)
        return self.head(
            np.concatenate([features, obs[:, : columns.start], obs[:, columns.stop :]], 1)
        )


@dataclass
class Cell:
    """One step of torch's GRU or LSTM, and the layer after it."""

    inputs: Layers
    recurrent: Layers
    head: Layers

    def __call__(self, x: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs and the next state: h for a GRU, h and c side by side for an LSTM."""
        size = len(self.recurrent.weights[0])
        h, c = np.ascontiguousarray(state[:, :size]), state[:, size:]
        new, old = self.inputs(x), self.recurrent(h)
        if c.size:
            keep_new, keep_old, candidate, show = np.split(new + old, 4, axis=1)
            c = sigmoid(keep_old) * c + sigmoid(keep_new) * np.tanh(candidate)
            h = sigmoid(show) * np.tanh(c)
        else:
            reset, keep = np.split(sigmoid(new[:, : 2 * size] + old[:, : 2 * size]), 2, axis=1)
            h = (1 - keep) * np.tanh(new[:, 2 * size :] + reset * old[:, 2 * size :]) + keep * h
        return self.head(h), np.concatenate([h, c], 1)
