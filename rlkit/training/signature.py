"""An algorithm's arguments, gathered from its own constructor and those that it passes on to."""

import inspect
from typing import Any


def parameters_of(cls: type) -> dict[str, inspect.Parameter]:
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        _, *own = inspect.signature(vars(base)["__init__"]).parameters.values()
        named = [p for p in own if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        found |= {parameter.name: parameter for parameter in named if parameter.name not in found}
        if len(named) == len(own):
            break
    refused = getattr(cls, "_not_arguments", ())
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
