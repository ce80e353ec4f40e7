"""What stands in for code, and for the names of code, in a file that is opened without trust."""

import os
import pickletools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from rlkit.checks import InputError

_ADVICE = "if you trust the file, pass trusted=True (--trusted on the command line)"
# All that a pickle of plain data, arrays, tensors and generators refers to, by its module.
_DATA = {
    "builtins": "bytearray complex frozenset range set slice",
    "collections": "OrderedDict deque",
    "gymnasium.envs.registration": "EnvSpec",
    "gymnasium.spaces.box": "Box",
    "gymnasium.spaces.discrete": "Discrete",
    "gymnasium.spaces.multi_discrete": "MultiDiscrete",
    "gymnasium.vector.vector_env": "AutoresetMode",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy.core.numeric": "_frombuffer",
    "numpy.random._mt19937": "MT19937",
    "numpy.random._pcg64": "PCG64",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    "rlkit": "array_view load_format_1 new_array new_pcg64 new_tensor tensor_view "
    "update_attributes",
}
_is_trusting = [True]


class Sealed:
    """Stands in for a user's own object."""

    def __init__(self, type_name: str) -> None:
        self.message = (
            f"this {type_name} is stored as a pickle, which can run code when it is opened; "
            + _ADVICE
        )

    def __repr__(self) -> str:
        return f"<sealed: {self.message!r}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(vars(self).get("message", name))


class UntrustedText(str):
    """A stored string of the form `module:Name`. It is ordinary text, but makes no env."""


def mark_untrusted(text: str) -> str:
    """Mark text that may name a module before a colon, unless it is an absolute path."""
    return UntrustedText(text) if ":" in text and not os.path.isabs(text) else text


def map_text(function: Callable[[str], str], data: Any) -> Any:
    """A copy of plain data, with `function` applied to each string in it."""
    if isinstance(data, str):
        return function(data)
    if isinstance(data, dict):
        return type(data)(map_text(function, pair) for pair in data.items())
    if type(data) in (list, tuple, set):
        return type(data)(map_text(function, item) for item in data)
    return data


def refuse_untrusted(value: object) -> None:
    """Refuse untrusted text anywhere in a value that is about to name an env or go to one."""
    if isinstance(value, UntrustedText):
        raise InputError(f"the stored text {value!r} names a module to import; {_ADVICE}")
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value.flat)
    if isinstance(value, dict | list | tuple | set | deque):
        for item in value.items() if isinstance(value, dict) else value:
            refuse_untrusted(item)


@contextmanager
def trusting(is_trusted: bool) -> Iterator[None]:
    """Let the pickles that are opened in the block hold nothing but data, unless `is_trusted`."""
    _is_trusting.append(is_trusted)
    try:
        yield
    finally:
        _is_trusting.pop()


def is_trusting() -> bool:
    return _is_trusting[-1]


def refuse_code(what: str) -> None:
    if not is_trusting():
        raise InputError(f"the snapshot holds {what}, which could run code; {_ADVICE}")


def is_data(module: str, name: str) -> bool:
    """Whether a pickle may refer to this class or function without trust."""
    return name in _DATA.get(module.replace("numpy._core", "numpy.core"), "").split()


def refuse_unless_data(module: str, name: str) -> None:
    if not is_data(module, name):
        refuse_code(f"a pickle of {name}")


def refuse_names_of_modules(pickled: bytes) -> None:
    """Refuse an untrusted pickle whose strings may name a module, as they cannot be marked."""
    for _, text, _ in () if is_trusting() else pickletools.genops(pickled):
        if isinstance(text, str) and not text.startswith("gymnasium.envs."):
            refuse_untrusted(mark_untrusted(text))
