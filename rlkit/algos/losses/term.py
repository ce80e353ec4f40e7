"""A weighted, logged term of a loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from rlkit import logger
from rlkit.checks import InputError
from rlkit.networks.policies.stochastic import StochasticPolicy
from rlkit.training.schedules import check_schedule
from rlkit.types import PolicyForEachAgent, SamplesData, Schedule, Summarized


class LossTerm(Summarized):
    """Adds `weight * function(policy, batch)` to every step's loss. `weight` may be a schedule.

    It is logged as `<name>Loss`, before weighting, and `<name>Weight`.
    """

    def __init__(
        self, name: str, function: Callable[[Any, SamplesData], Tensor], weight: Schedule = 1.0
    ) -> None:
        if not (isinstance(name, str) and callable(function)):
            raise InputError("a LossTerm takes a name, and a function of (policy, batch)")
        self.name, self.function = name, function
        self.weight = check_schedule("weight", weight)

    def check_policy(self, policy: StochasticPolicy) -> None:
        """Refuse a policy that the term does not fit."""

    def extra_columns(self, policy: StochasticPolicy) -> dict[str, float]:
        """Return further columns to record. It is called once in each iteration."""
        return {}

    def summarize_settings(self) -> dict[str, Any]:
        return {"name": self.name, "weight": self.weight}


def check_terms(terms: Sequence[LossTerm], policy: StochasticPolicy) -> list[LossTerm]:
    if not isinstance(terms, Sequence) or not all(isinstance(term, LossTerm) for term in terms):
        raise InputError("extra_losses must be a list of LossTerm objects")
    if len({term.name for term in terms} - {"Policy", "Value"}) < len(terms):
        raise InputError("each of extra_losses needs a name of its own, and not Policy or Value")
    if terms and isinstance(policy, PolicyForEachAgent):
        raise InputError("extra_losses need one policy, and not AgentPolicies")
    for term in terms:
        term.check_policy(policy)
    return list(terms)


def add_terms(
    loss: Tensor,
    terms: Sequence[LossTerm],
    policy: StochasticPolicy,
    batch: SamplesData,
    weights: Mapping[str, Tensor],
) -> Tensor:
    """Add the terms to `loss`. `weights` has those of their weights that are not 0, by column."""
    for term in terms:
        value = term.function(policy, batch)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise InputError(f"the loss term {term.name} must give a tensor with one number")
        logger.record_tabular(f"{term.name}Loss", value)
        if (weight := weights.get(f"{term.name}Weight")) is not None:
            loss = loss + weight * value.sum()
    return loss
