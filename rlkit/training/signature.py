"""An algorithm's arguments, gathered from its own constructor and those that it passes on to."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from rlkit.envs.function_values import is_own_function
from rlkit.run.arguments import ANY_FUNCTION
from rlkit.types import Schedule


def parameters_of(cls: type) -> dict[str, inspect.Parameter]:
    """Every argument that a class takes, with those that its `**kwargs` hand to its bases."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        _, *declared = inspect.signature(vars(base)["__init__"]).parameters.values()
        named = [p for p in declared if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        found |= {parameter.name: parameter for parameter in named if parameter.name not in found}
        if len(named) == len(declared):
            break
    refused = getattr(cls, "refused_arguments", ())  # only an algorithm has any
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
    """The attributes that are named after an argument of a subclass of `root`."""
    bases = [base for base in type(algo).__mro__ if issubclass(base, root)]
    refused = algo.refused_arguments
    names = [name for base in bases for name in parameters_of(base) if name not in refused]
    return {name: getattr(algo, name) for name in names if hasattr(algo, name)}


def unnamed(value: Any) -> Any:
    """Hide the name of a user's function from `summarize`, so that it is free to change."""
    return ANY_FUNCTION if is_own_function(value) else value


def schedules_of(cls: type) -> set[str]:
    """The arguments that the class or one of its bases declares as functions of the progress."""
    kinds = (Schedule, Schedule | None, Callable[[float], float])
    return {
        name
        for base in cls.__mro__
        if inspect.isfunction(constructor := vars(base).get("__init__"))
        for name, annotation in inspect.get_annotations(constructor).items()
        if annotation in kinds
    }


def refuse_arguments(reasons: Mapping[str, str], kwargs: dict[str, Any]) -> None:
    """Refuse the base class's arguments that a class lists in its `refused_arguments`."""
    for name in reasons.keys() & kwargs.keys():
        raise TypeError(f"unexpected keyword argument {name!r}: {reasons[name]}")
