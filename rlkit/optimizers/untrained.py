"""Noticing a network that a loss depends on, and that nothing trains."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from rlkit.logger.state import state as logger_state
from rlkit.logger.text import warn
from rlkit.networks.modules import held_by


def leaves_of(value: Tensor) -> set[Tensor]:
    """The tensors that `value.backward()` gives gradients to."""
    nodes: list[Any] = [value.grad_fn]
    seen = {None, value.grad_fn}
    for node in nodes:
        new = {earlier for earlier, _ in getattr(node, "next_functions", ())} - seen
        seen |= new
        nodes += new
    return {node.variable for node in nodes if hasattr(node, "variable")}


def note_weights_outside(loss: Tensor, weights: Iterable[Tensor]) -> None:
    """Remember the values of the tensors that the loss reaches, other than `weights`."""
    noted = logger_state().outside_weights
    for leaf in leaves_of(loss).difference(weights, noted):
        noted[leaf] = leaf.detach().clone()


def warn_of_untrained_weights(algo: object) -> None:
    """Name the noted weights that have not moved, and that no optimizer of the algorithm holds."""
    noted, logger_state().outside_weights = logger_state().outside_weights, {}
    if not (unmoved := {weight for weight, before in noted.items() if weight.equal(before)}):
        return
    held = list(held_by(algo))
    for _, value in held:
        for group in getattr(getattr(value, "optimizer", value), "param_groups", ()):
            unmoved.difference_update(group["params"])
    name_of = {weight: name for name, value in held[::-1] for weight, name in _named(name, value)}
    names = {
        name_of.get(weight, f"a weight of the shape {tuple(weight.shape)}")
        for weight in unmoved
        if weight in name_of or isinstance(weight, nn.Parameter)  # the rest are temporaries
    }
    if names:
        warn(
            f"a loss depends on {', '.join(sorted(names))}, which is outside the optimizer and did "
            "not move in this iteration. Add it to an optimizer, or if it is meant to stay as it "
            "is, call requires_grad_(False) on it"
        )


def _named(name: str, value: object) -> Iterator[tuple[Tensor, str]]:
    """A tensor with its name, or each weight of a network with the name of its layer."""
    if isinstance(value, Tensor):
        yield value, name
    elif isinstance(value, nn.Module):
        for path, weight in value.named_parameters(name):
            yield weight, path.rpartition(".")[0]
