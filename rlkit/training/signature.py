"""An algorithm's arguments, gathered from its own constructor and those that it passes on to."""

import inspect
from collections.abc import Mapping
from typing import Any

from rlkit.run.arguments import summarize


def parameters_of(cls: type) -> dict[str, inspect.Parameter]:
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        _, *declared = inspect.signature(vars(base)["__init__"]).parameters.values()
        named = [p for p in declared if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        found |= {parameter.name: parameter for parameter in named if parameter.name not in found}
        if len(named) == len(declared):
            break
    refused = getattr(cls, "__rlkit_refused_arguments__", ())
    return {name: parameter for name, parameter in found.items() if name not in refused}


def given_arguments(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """What a call of the constructor passes by name, with that constructor's defaults."""
    signature = inspect.signature(cls.__init__)
    try:
        bound = signature.bind(None, *args, **kwargs)
    except TypeError:
        return {}  # the constructor will say what is wrong
    bound.apply_defaults()
    named = list(bound.arguments.items())[1:]
    return {name: value for name, value in named if name in parameters_of(cls)} | kwargs


def current_arguments(algo: Any, root: type) -> dict[str, Any]:
    """A summary of the attributes that are named after an argument of a subclass of `root`."""
    bases = [base for base in type(algo).__mro__ if issubclass(base, root)]
    refused = getattr(algo, "__rlkit_refused_arguments__", ())
    names = [name for base in bases for name in parameters_of(base) if name not in refused]
    return summarize({name: getattr(algo, name) for name in names if hasattr(algo, name)})


def refuse_arguments(reasons: Mapping[str, str], kwargs: dict[str, Any]) -> None:
    """A class lists in `__rlkit_refused_arguments__` those of its base that it does not take."""
    for name in reasons.keys() & kwargs.keys():
        raise TypeError(f"unexpected keyword argument {name!r}: {reasons[name]}")
