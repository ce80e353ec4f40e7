"""argparse with one-line errors, and flags drawn from a signature."""

import argparse
import inspect
import json
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, NoReturn

from rlkit.checks import InputError, suggestion
from rlkit.run.nested import Settings
from rlkit.types import Schedule


class Parser(argparse.ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        raw = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=raw, **keywords)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # -1e3 is a value, not a flag

    def destinations(self) -> set[str]:
        """The names under which `parse_args` gives the arguments."""
        return {action.dest for action in self._actions}

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (--[^\s=]+)", message):
            message += suggestion(unknown[1], self._option_string_actions)
        raise InputError(f"{message} (see `{self.prog} --help`)")


def find_modules_here() -> None:
    """Let a wrapper or an env come from a file in the working directory, as `python -m` does.

    Call this only where the user has named the module, or trusts the file that does.
    """
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def whole_number(text: str) -> int:
    """Read an integer, which may be written as 1000000, 1_000_000 or 1e6."""
    try:
        if text.lstrip("-").isdecimal():
            return int(text)
        if float(text).is_integer():
            return int(float(text))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")


def json_object(text: str) -> Settings:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object such as '{{\"key\": 1}}'")
    return value


def word_or_json(text: str) -> Settings | str:
    return json_object(text) if text.lstrip().startswith("{") else text


def _or_none(read_number: Callable[[str], float]) -> Callable[[str], float | None]:
    @wraps(read_number)  # argparse puts its name in errors
    def read(text: str) -> float | None:
        return None if text.lower() == "none" else read_number(text)

    return read


class _StoreOptional(argparse.Action):
    """A lone `none` is None, also where the flag takes several numbers."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, None if values == [None] else values)


def _flag_options(annotation: Any) -> dict[str, Any] | None:
    """Tell argparse how to read a value of this type, or give None if no flag can."""
    if annotation in (Schedule, Schedule | None):
        return {"type": float, "nargs": "+", "metavar": "X"}
    if isinstance(annotation, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    if typing.get_origin(annotation) is Sequence:
        item = _flag_options(typing.get_args(annotation)[0])
        return item and item | {"nargs": "*"}
    by_type: dict[object, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        int: {"type": whole_number, "metavar": "N"},
        float: {"type": float, "metavar": "X"},
        str: {"metavar": "TEXT"},
        Any: {"type": word_or_json, "metavar": "TEXT"},
        dict: {"type": json_object, "metavar": "JSON"},
    }
    return by_type.get(typing.get_origin(annotation) or annotation)


def add_flags(
    group: argparse._ArgumentGroup, owner: object, parameters: Mapping[str, inspect.Parameter]
) -> None:
    """Add a flag for each parameter. Its help is the entry `name: ...` in the owner's docstring."""
    bases = getattr(owner, "__mro__", [owner])
    docs = "\n".join(inspect.cleandoc(base.__doc__ or "") for base in reversed(bases))
    lines = docs.replace("\n    ", " ").splitlines()  # an indented line continues an entry
    described = dict(line.strip().split(": ", 1) for line in lines if ": " in line)
    for name, parameter in parameters.items():
        if options := _flag_options(parameter.annotation):
            is_optional = types.NoneType in typing.get_args(parameter.annotation)
            if is_optional and options.get("type") in (float, whole_number):
                options |= {"type": _or_none(options["type"]), "action": _StoreOptional}
            flag, text = "--" + name.replace("_", "-"), described.get(name, "").replace("%", "%%")
            group.add_argument(flag, default=argparse.SUPPRESS, help=text, **options)
