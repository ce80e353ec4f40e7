"""Knowing a function of one argument, such as a schedule, by its values and not by its name."""

import copy
import inspect
import io
import sys
import zlib
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import numpy as np

from rlkit.run.object_contents import names_in
from rlkit.run.seeds import isolated_globals
from rlkit.run.stable_names import is_ours

OWN_FUNCTION = "a function of your own"
_LIBRARIES = {"rlkit", "gymnasium", "numpy", "torch", *sys.stdlib_module_names}


def is_library(value: Any) -> bool:
    """Whether a class or a function is Python's, rlkit's, or of a package that rlkit builds on."""
    return str(getattr(value, "__module__", "")).partition(".")[0] in _LIBRARIES


def is_own_function(value: Any) -> bool:
    """Whether this is a function that the user may rename, unlike `torch.tanh`."""
    return (inspect.isfunction(value) or inspect.ismethod(value)) and not is_library(value)


def describe_values(function: Callable[[Any], Any], points: Iterable[Any]) -> float | str:
    """The function's one value at the points; or five of its values and a checksum of them all.

    A copy is called, so a function that counts its calls or draws numbers is left as it was.
    One that cannot be copied is not called.
    """
    try:
        with isolated_globals(0), redirect_stdout(None):
            twin = _copy_of(function, {})
            values = np.concatenate([np.ravel(twin(point)).astype(float) for point in points])
    except Exception:
        return OWN_FUNCTION
    if (values == values[0]).all():
        return float(values[0])
    # Two formulas for one curve differ in their last bits.
    scale = np.abs(values).max()
    with np.errstate(invalid="ignore"):
        shape = np.round(values / scale, 9) + 0.0
    checksum = zlib.crc32(shape.tobytes() + f"{scale:.9g}".encode())
    shown = ", ".join(f"{value * scale:.6g}" for value in shape[:: max(1, len(shape) // 4)])
    return f"{shown} (checksum {checksum:08x})"


def _copy_of(value: Any, copies: dict[int, Any]) -> Any:
    """A deep copy that, unlike `copy.deepcopy`, also copies the variables that a function uses."""
    if id(value) in copies:
        return copies[id(value)]
    again = partial(_copy_of, copies=copies)
    if isinstance(value, partial):
        keywords = {name: again(item) for name, item in value.keywords.items()}
        return partial(again(value.func), *map(again, value.args), **keywords)
    if isinstance(value, MethodType):
        return MethodType(again(value.__func__), again(value.__self__))
    if isinstance(value, FunctionType) and not is_library(value):
        names, cells = dict(value.__globals__), value.__closure__ or ()
        new_cells = tuple(CellType() for _ in cells)
        twin = copies[id(value)] = FunctionType(value.__code__, names, closure=new_cells)
        for part in ("__defaults__", "__kwdefaults__", "__dict__"):
            setattr(twin, part, again(getattr(value, part)))
        names |= {name: again(names[name]) for name in names.keys() & names_in(value.__code__)}
        for new, cell in zip(new_cells, cells, strict=True):
            if cell != CellType():  # an empty cell is a variable that is assigned later
                new.cell_contents = again(cell.cell_contents)
        return twin
    if isinstance(value, gymnasium.Env):
        raise TypeError("a copy of an env may start a simulator")
    if isinstance(value, io.TextIOBase):
        return io.StringIO()
    is_shared = isinstance(value, ModuleType) or any(map(is_ours, type(value).__mro__))
    return value if is_shared else copy.deepcopy(value, copies)
