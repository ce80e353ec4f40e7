"""`GradientStep` as the built-in algorithms use it."""

from rlkit.optimizers.gradient_step import GradientStep


class BuiltInStep(GradientStep):
    """Gives a gradient to every tensor that the loss reaches, as `loss.backward()` does.

    A subclass's loss may hold tensors that it steps itself, such as a Lagrange multiplier.
    """

    _fills_all_gradients = True
