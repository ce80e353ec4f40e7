"""Wrappers that are named by text: `module:Name`, or `module:Name={"argument": 1}`.

As text they reach workers and snapshots without a pickle.
"""

import importlib
import inspect
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from rlkit.checks import InputError, suggestion
from rlkit.envs.layers import UserEnv
from rlkit.envs.sources import is_instance
from rlkit.run.trust import refuse_untrusted

_FORM = re.compile(r"\s*(\w+(?:\.\w+)*):(\w+)\s*(?:=(.*))?", re.DOTALL)
_EXAMPLE = """'gymnasium.wrappers:FrameStackObservation={"stack_size": 4}'"""


def check_wrappers(wrappers: str | Sequence[str]) -> tuple[str, ...]:
    """Check one text or a list of them, from the innermost wrapper to the outermost.

    The word "none" stands for an empty list, which a flag cannot give.
    """
    texts = (
        [wrappers] if isinstance(wrappers, str) or not isinstance(wrappers, Sequence) else wrappers
    )
    texts = [text for text in texts if text != "none"]
    for text in texts:
        _parse(text)
    return tuple(map(str, texts))


def apply_wrappers(env: UserEnv, wrappers: Sequence[str]) -> UserEnv:
    for text in wrappers:
        module, name, arguments = _parse(text)
        wrapper = _find(module, name)
        try:
            if _is_of_gymnasium(module, name):
                arguments = {k: _without_list(wrapper, k, v) for k, v in arguments.items()}
            env = wrapper(env, **arguments)
        except (TypeError, ValueError, AssertionError) as error:
            cause = str(error) or "it does not fit this env or these arguments"
            raise InputError(f"cannot apply the wrapper {text}: {cause}") from error
        if not is_instance(env):
            raise InputError(f"the wrapper {text} must return an env, but it returned {env!r}")
    return env


def _without_list(wrapper: Any, name: str, value: Any) -> Any:
    """JSON has only lists, but gymnasium's wrappers take bounds as arrays, shapes as tuples."""
    if not isinstance(value, list):
        return value
    declared = str(inspect.get_annotations(wrapper.__init__).get(name)).lower()
    return np.array(value, np.float32) if re.search("array|obstype", declared) else tuple(value)


def _parse(text: object) -> tuple[str, str, dict[str, Any]]:
    """The module, the name and the arguments. Stored text that needs trust is refused."""
    if not (isinstance(text, str) and (match := _FORM.fullmatch(text))):
        raise InputError(
            f"a wrapper is the text module:Name, with any arguments as in {_EXAMPLE}, not {text!r}"
        )
    module, name, written = match.groups("{}")
    if module == "__main__":
        raise InputError(f"workers cannot import the wrapper {text}; move it to a module")
    try:
        arguments = json.loads(written)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise InputError(
            f"the arguments of the wrapper {text} must be a JSON object, as in {_EXAMPLE}"
        )
    if needs_trust(text):
        refuse_untrusted(text)
    return module, name, arguments


def needs_trust(text: str) -> bool:
    """Whether a stored wrapper needs trust: all do but those of gymnasium that write no files."""
    match = _FORM.fullmatch(text)
    return not (match and _is_of_gymnasium(match[1], match[2])) or match[2] == "RecordVideo"


def _is_of_gymnasium(module: str, name: str) -> bool:
    return f"{module}.".startswith("gymnasium.wrappers.") and name in gymnasium.wrappers.__all__


def _find(module_name: str, name: str) -> Callable[..., UserEnv]:
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(f"cannot import the wrapper {module_name}:{name}: {error}") from error
    if not callable(wrapper := getattr(module, name, None)):
        raise InputError(f"{module_name} has no wrapper {name}{suggestion(name, dir(module))}")
    return wrapper
