"""What lets an actor's formulas run on a device as they do in NumPy, with no waiting for it."""

import numpy as np

from rlkit.arrays import library_of
from rlkit.run.seeds import isolated_globals
from rlkit.types import Actor, Array, RandomSource

Shape = tuple[int, int]


class _TorchDraws:
    """The methods of a NumPy generator that actors use, on torch's generator for a device."""

    def __init__(self, model: Array) -> None:
        self._torch = torch = library_of(model)
        self._kind = {"dtype": torch.float32, "device": model.device}

    def random(self, size: Shape) -> Array:
        return self._torch.rand(size, **self._kind)

    def standard_normal(self, size: Shape) -> Array:
        return self._torch.randn(size, **self._kind)

    def standard_exponential(self, size: Shape) -> Array:
        return self._torch.empty(size, **self._kind).exponential_()

    def logistic(self, size: Shape) -> Array:
        return self.random(size).logit_(2**-24)


def noise_on_device(actor: Actor, obs: Array, rng: RandomSource, n: int) -> Array:
    """The actor's `draw_noise`, drawn on the device of `obs` as a function of `rng` alone."""
    with isolated_globals(int(rng.random() * 2**53)):
        noise: Array = actor.draw_noise(_TorchDraws(obs), n)
    return noise.float()


def float32_zeros(model: Array, shape: Shape) -> Array:
    if isinstance(model, np.ndarray):
        return np.zeros(shape, np.float32)
    return model.new_zeros(shape, dtype=library_of(model).float32)
