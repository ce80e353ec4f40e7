"""The gradient step of a built-in algorithm."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from rlkit.optimizers.gradient_step import GradientStep


class OwnStep(GradientStep):
    """It takes the `optimizer` and the `max_grad_norm` that the algorithm has at each moment.

    A subclass's loss may hold tensors that it steps itself, such as a Lagrange multiplier. They
    get their gradients, as from `loss.backward()`.
    """

    _fills_all_gradients = True

    def __init__(self, algo: Any, loss: Callable[..., Any], name: str | None) -> None:
        self.algo, self.loss, self.name = algo, loss, name

    optimizer: Any = property(attrgetter("algo.optimizer"))
    max_grad_norm: Any = property(attrgetter("algo.max_grad_norm"))
