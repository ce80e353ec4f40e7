"""Instructions, and a table of them that runs without Python."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from rlkit.checks import InputError
from rlkit.tracing.native import second_core
from rlkit.tracing.native.cache import kernel_function, load_kernels, loaded
from rlkit.tracing.native.fusion import Formula
from rlkit.tracing.native.loops import loop
from rlkit.tracing.values import address_of, copy

_Pairs = Sequence[tuple[np.ndarray, np.ndarray]]
_RUN_TABLE, _IN_HALVES = second_core.RUN_TABLE, "kernel = in_halves"
_TAKE_ROWS, _KEEP = "kernel = take_rows", "kernel = keep"
_FOR_RUNNING = _RUN_TABLE, _TAKE_ROWS, _KEEP, second_core.SERVE


class Instruction(NamedTuple):
    """`words` are their own number, a kernel, and its arguments. A kernel goes by its source."""

    words: list[int | str]
    held: Any  # the arrays that it has the addresses of, which must stay alive


def instruction(source: str, *args: Any) -> Instruction:
    words = [address_of(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    return Instruction([len(words) + 2, source, *words], args)


def in_halves(first: list[Instruction], second: list[Instruction]) -> Instruction:
    """Two lists of instructions that touch nothing of each other's, and so may run at once."""
    words = _words(first)
    arguments = *second_core.shared_arguments(), len(words), *words, *_words(second)
    return instruction(_IN_HALVES, *arguments)._replace(held=(first, second))


class Instructions:
    """Runs instructions in their order."""

    def __init__(self, instructions: Iterable[Instruction]) -> None:
        self._instructions = list(instructions)
        self._table = _table(self._instructions)
        self._address, self._run = address_of(self._table), kernel_function(_RUN_TABLE)
        self._has_halves = any(each.words[1] == _IN_HALVES for each in self._instructions)

    def __call__(self) -> None:
        if self._has_halves:
            second_core.wake()
        if not self._run(self._address, 1):
            raise InputError("a distribution got an invalid argument, or an index is out of bounds")

    def run_on_rows(self, taken: _Pairs, rows: np.ndarray, stacked: _Pairs) -> int:
        """Do the loop of `Program.run_on_rows` in one call. Returns the number of whole runs."""
        n_runs, size = (rows := np.ascontiguousarray(rows, np.int64)).shape
        before = [instruction(_TAKE_ROWS, to, x, rows, size, to.nbytes // size) for x, to in taken]
        after = [instruction(_KEEP, stack, x, x.nbytes) for stack, x in stacked]
        table = np.concatenate([_table(before)[:-1], self._table[:-1], _table(after)])
        if self._has_halves:
            second_core.wake()
        return self._run(address_of(table), n_runs)


def _words(instructions: Iterable[Instruction]) -> list[int | str]:
    return [*(word for each in instructions for word in each.words), 0]


def _load(instructions: Iterable[Instruction]) -> None:
    load_kernels([*_FOR_RUNNING, *(word for word in _words(instructions) if isinstance(word, str))])


def _table(instructions: list[Instruction]) -> np.ndarray:
    _load(instructions)
    return np.array(
        [loaded[w] if isinstance(w, str) else w for w in _words(instructions)], np.int64
    )


def joined(calls: list[Any]) -> list[Callable[[], Any]]:
    """The calls, with each stretch of instructions among them as one."""
    if instructions := [call for call in calls if isinstance(call, Instruction)]:
        _load(instructions)  # all at once, as each compilation starts a process
    stretches = groupby(calls, key=lambda call: isinstance(call, Instruction))
    return [x for is_code, run in stretches for x in ([Instructions(run)] if is_code else run)]


def formula_loop(formula: Formula, out: np.ndarray, *operands: np.ndarray) -> Instruction:
    source, arguments = loop(formula, out, operands)
    return instruction(source, *arguments)._replace(held=(out, operands))


def copy_loop(x: np.ndarray, out: np.ndarray) -> Instruction:
    return formula_loop(Formula(copy, out.dtype.name, (0,)), out, x)
