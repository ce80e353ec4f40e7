"""Attributes of an algorithm that its parts act on, so that a new value must reach those parts."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rlkit.checks import InputError

# Hands an algorithm's new value to the parts that act on it, and returns the value to keep.
PassOn = Callable[[Any, Any], Any]


class _Setting:
    """The value is in the algorithm's `__dict__`, where snapshots and ordinary reads find it."""

    def __init__(self, pass_on: PassOn | None) -> None:
        self.pass_on = pass_on

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, algo: object, value: object) -> None:
        if "sampler" in vars(algo) and self.name in vars(algo):  # otherwise it is being built
            if self.pass_on is not None:
                value = self.pass_on(algo, value)
            elif value != (before := getattr(algo, self.name)):
                raise InputError(
                    f"{self.name} cannot change from {before} once the algorithm is built; pass it "
                    "to the constructor"
                )
        vars(algo)[self.name] = value


class _SamplerSetting(_Setting):
    """The sampler owns the value, unless it is of a user's class that has no such attribute."""

    def __get__(self, algo: object, owner: type) -> object:
        if algo is None:
            return self
        if self.name not in (own := vars(algo)):
            raise AttributeError(self.name)
        return getattr(own.get("sampler"), self.name, own[self.name])


def setting(pass_on: PassOn | None = None, *, of_sampler: bool = False) -> Any:
    """Declare an attribute whose every new value goes through `pass_on(algo, value)`.

    Without `pass_on`, a change is refused. With `of_sampler`, a read gives the sampler's value.
    """
    return (_SamplerSetting if of_sampler else _Setting)(pass_on)


def read_settings(algo: object) -> dict[str, object]:
    """The settings that may change. This also copies the sampler's to where snapshots look."""
    settings = {
        name: getattr(algo, name)
        for cls in type(algo).__mro__
        for name, declared in vars(cls).items()
        if isinstance(declared, _Setting) and declared.pass_on and name in vars(algo)
    }
    vars(algo).update(settings)
    return settings


@contextmanager
def restoring_settings(algo: object) -> Iterator[None]:
    """Pass on the settings that the block, a resume, writes straight into the `__dict__`."""
    before = read_settings(algo)
    yield
    for name, old in before.items():
        if (new := vars(algo)[name]) != old:
            vars(algo)[name] = old
            setattr(algo, name, new)


def refuse_stale_optimizers(
    old_networks: Iterable[object], networks: Iterable[object], attributes: Iterable[object]
) -> None:
    """Refuse networks that replace those which an optimizer among `attributes` still holds."""
    before, now = (
        {weight for net in nets if isinstance(net, torch.nn.Module) for weight in net.parameters()}
        for nets in (old_networks, networks)
    )
    optimizers = [value for value in attributes if isinstance(value, torch.optim.Optimizer)]
    held = {w for each in optimizers for group in each.param_groups for w in group["params"]}
    if held & (before - now) and any(weight.requires_grad for weight in now - before - held):
        raise InputError(
            "the policy or the baseline has other weights than the optimizer was made for, "
            "so they would never learn. Pass it to the algorithm's constructor, copy its "
            "weights with load_state_dict, or replace the optimizer too"
        )
