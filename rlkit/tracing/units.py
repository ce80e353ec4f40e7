"""`traceable`, and the replay as a whole of a marked function that takes gradient steps.

Which functions do so shows only when they run. So the first call of an iteration runs in Python,
and if it has taken steps, the second is recorded.
"""

import inspect
import sys
from collections.abc import Callable, Hashable
from functools import partial, wraps
from types import MethodType
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from torch import Tensor, is_grad_enabled

from rlkit.logger.state import state as logger_state
from rlkit.logger.text import log_once
from rlkit.run.context import current
from rlkit.tracing.effects import now, unrecorded
from rlkit.tracing.marks import Untraceable, author_of, is_covered, mark
from rlkit.tracing.record import Record
from rlkit.tracing.recorder import with_copies
from rlkit.tracing.replayer import Replayer
from rlkit.tracing.unwaited import without_waiting
from rlkit.tracing.watchable import PLAIN

_MAX_STEPS = 32  # with more, a recording of the whole would cost more than it saves
_MAX_UNITS_OF_A_STEP = 16
_EARNINGS = 1, 0  # a unit gains only the little that its steps would spend between their programs
_Function = TypeVar("_Function")
_units: WeakValueDictionary[Hashable, "Unit"] = WeakValueDictionary()  # their steps hold them


def traceable(function: _Function) -> _Function:
    """Promise that a function only computes tensors from tensors, so that it may be replayed.

    It may also write to tensors, and take gradient steps. The promise covers the plain functions
    that it calls, but not a `forward` of your own, or any other code of yours that rlkit calls for
    it. On a class, it marks each method.
    """
    if isinstance(function, type):
        for name, member in list(vars(function).items()):
            if mark(member) and (watched := _watched(member)) is not member:
                setattr(function, name, watched)
        return function
    if not mark(function) and not inspect.isbuiltin(function):
        raise TypeError(f"traceable marks a function, a method or a class, not {function!r}")
    return _watched(function)


def _watched(function: Any) -> Any:
    """A function whose calls go through `call_marked`, if it may be one that takes steps.

    One that its module already holds stays itself, or pickle would no longer find it there.
    """
    if not inspect.isfunction(function) or _is_watched(function):
        return function
    name = function.__name__
    is_held = function.__globals__.get(name) is function
    if is_held or name == "forward" or name[:2] == "__" or inspect.isgeneratorfunction(function):
        return function

    @wraps(function)
    def call_traceable(*args: Any, **kwargs: Any) -> Any:
        return call_marked(function, args, kwargs)

    vars(call_traceable)["__prepare_scriptable__"] = lambda: function  # for `torch.jit.script`
    return call_traceable


def _is_watched(function: Any) -> bool:
    return inspect.isfunction(function) and function.__code__.co_name == "call_traceable"


def call_marked(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a marked function, or replay it. Stored launchers refer to this by its name."""
    if now.recorder:
        return function(*args, **kwargs)
    is_method = bool(args) and not isinstance(args[0], Tensor | dict | list | tuple)
    is_method = is_method and type(args[0]) not in PLAIN
    key = function, is_method and id(args[0])
    unit, outer, iteration = _units.get(key), now.steps, logger_state().iteration
    now.steps = steps = []
    try:
        if unit and unit.iteration is iteration:
            steps += unit.steps
            return unit(args[is_method:], kwargs)
        result = function(*args, **kwargs)
    finally:
        now.steps = outer
        if outer is not None and len(outer) <= _MAX_STEPS:
            outer += steps
    if 0 < len(steps) <= _MAX_STEPS:
        unit = unit or Unit(MethodType(function, args[0]) if is_method else function, steps)
        unit.iteration, unit.steps = iteration, steps
        _units[key] = (held := steps[0].dependents)[key] = unit
        if len(held) > _MAX_UNITS_OF_A_STEP:
            del held[next(iter(held))]
    return result


def record_for(method: Any, *args: Any) -> Record | None:
    """The record that this call of a method would replay as a whole, if there is one."""
    if not (inspect.ismethod(method) and _is_watched(method.__func__)):
        return None
    unit = _units.get((vars(method.__func__)["__wrapped__"], id(method.__self__)))
    return unit.replayer.find(unit._call, (args, {}, is_grad_enabled())) if unit else None


def note_step(step: Replayer, is_epoch: bool = False) -> None:
    """Tell the running marked function, if there is one, that it takes a step or an epoch.

    It is then not replayed as a whole if that is an epoch, or a step in which learners pool.
    """
    if now.steps is not None and len(now.steps) <= _MAX_STEPS:
        now.steps += [step] * (_MAX_STEPS + 1 if is_epoch or current().learners.are_pooling else 1)


def is_called_by_traceable() -> bool:
    """Whether traceable code has called the function that asks, and so gets tensors for numbers."""
    return (now.steps is not None or now.recorder is not None) and is_covered(sys._getframe(2))


class Unit:
    """A marked function that took `steps` in its first call of `iteration`."""

    iteration: object
    steps: list[Replayer]

    def __init__(self, function: Callable[..., Any], steps: list[Replayer]) -> None:
        self._function = function
        self.replayer = Replayer(partial(_report, function), _EARNINGS, steps[0].device)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = args, kwargs, is_grad_enabled()
        result = self.replayer(self._call, arguments, self._function, may_record=self._may_record)
        return with_copies(result) if self.replayer.replayed else result

    def _may_record(self, _: object) -> bool:
        if any(step.has_refused for step in self.steps):
            raise Untraceable("one of its steps is not traced")
        return True

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], _: bool) -> Any:
        with unrecorded():
            is_on_gpu = self.replayer.device().type == "cuda"
        with without_waiting(is_on_gpu):
            return self._function(*args, **kwargs)


def _report(function: Callable[..., Any], reason: str) -> None:
    if author_of(function.__module__) != "rlkit":
        log_once(f"{function.__qualname__} is not replayed as a whole, but step by step: {reason}")
