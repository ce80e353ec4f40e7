"""`GradientStep` as the built-in algorithms use it."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from rlkit.networks.policies.per_agent import policies_in
from rlkit.optimizers.gradient_record import Evaluation
from rlkit.optimizers.gradient_step import GradientStep, clip_gradient


def built_in_step(algo: Any, loss: Callable[..., Any], name: str | None) -> GradientStep:
    """A step with the `optimizer` and the `max_grad_norm` that the algorithm has at each moment."""
    return (_Step if len(policies_in(algo.policy)) == 1 else _StepForEachAgent)(algo, loss, name)


class _Step(GradientStep):
    # A subclass's loss may hold tensors that it steps itself, such as a Lagrange multiplier. They
    # get their gradients, as from `loss.backward()`.
    _fills_all_gradients = True

    def __init__(self, algo: Any, loss: Callable[..., Any], name: str | None) -> None:
        self.algo, self.loss, self.name = algo, loss, name

    def _algorithm(self) -> Any:
        return self.algo

    optimizer: Any = property(attrgetter("algo.optimizer"))
    max_grad_norm: Any = property(attrgetter("algo.max_grad_norm"))


class _StepForEachAgent(_Step):
    """Each agent's gradient is clipped apart from the others'."""

    max_grad_norm = None

    def _evaluate(self, batch: Any, numbers: dict[str, Any]) -> Evaluation:
        evaluation = super()._evaluate(batch, numbers)
        for policy in policies_in(self.algo.policy):
            clip_gradient(list(policy.parameters()), self.algo.max_grad_norm)
        return evaluation
