"""Grids of settings."""

import inspect
from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from typing import Any, Self, TypeVar

from rlkit.checks import InputError, suggestion
from rlkit.limits import LIMITS
from rlkit.run.nested import Settings

_Item = TypeVar("_Item")


class VariantGenerator:
    """The product of lists of values, some of which may depend on others."""

    def __init__(self) -> None:
        self._values: Settings = {}

    def add(self, key: str, values: Iterable[Any] | Callable[..., Iterable[Any]]) -> Self:
        """Add a key with a list of values, or a function that makes one from the keys it names."""
        if key in self._values:
            raise InputError(f"the key {key!r} was already added")
        self._values[key] = values if callable(values) else _listed(key, values)
        if self._values[key] == []:
            raise InputError(f"{key!r} has no values, so there would be no variants")
        return self

    def variants(self) -> list[Settings]:
        """List every combination of the values. The key that was added last varies fastest."""
        needs = {key: self._needs(key) for key in self._values}
        try:
            TopologicalSorter(needs).prepare()
        except CycleError as error:
            raise InputError(f"keys depend on each other: {' -> '.join(error.args[1])}") from None
        variants: list[Settings] = [{}]
        done: set[str] = set()
        while waiting := [key for key in needs if key not in done]:
            key = next(key for key in waiting if done.issuperset(needs[key]))
            extended = (v | {key: x} for v in variants for x in self._of(key, v, needs[key]))
            variants = within_limit(extended)
            done.add(key)
        return [{key: variant[key] for key in self._values} for variant in variants]

    def _needs(self, key: str) -> list[str]:
        if not callable(self._values[key]):
            return []
        names = []
        for name, parameter in inspect.signature(self._values[key]).parameters.items():
            if name in self._values:
                names.append(name)
            elif parameter.default is parameter.empty:
                hint = suggestion(name, self._values)
                raise InputError(f"{key!r} depends on {name!r}, which is not a key{hint}")
        return names

    def _of(self, key: str, variant: Settings, needs: list[str]) -> list[Any]:
        values = self._values[key]
        return (
            _listed(key, values(**{n: variant[n] for n in needs})) if callable(values) else values
        )


def _listed(key: str, values: object) -> list[Any]:
    if isinstance(values, str | dict) or not isinstance(values, Iterable):
        raise InputError(f"the values of {key!r} must be a list, such as [{values!r}]")
    return within_limit(values)


def within_limit(items: Iterable[_Item]) -> list[_Item]:
    """List variants, values, seeds or runs, and stop reading as soon as there are too many."""
    listed = list(islice(items, LIMITS["runs"] + 1))
    if len(listed) > LIMITS["runs"]:
        raise InputError(f"the grid has too many entries: the limit is {LIMITS['runs']:,}")
    return listed
