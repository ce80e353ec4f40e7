"""Instructions, and a table of them that runs without Python."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from rlkit.checks import InputError
from rlkit.tracing.native import second_core
from rlkit.tracing.native.cache import kernel_address, kernel_function
from rlkit.tracing.native.fusion import Formula
from rlkit.tracing.native.loops import loop
from rlkit.tracing.values import address_of, copy

_IN_HALVES = "kernel = in_halves"
_Pairs = Sequence[tuple[np.ndarray, np.ndarray]]


class Instruction(NamedTuple):
    """`words` are their own number, a kernel's address, and its arguments."""

    source: str  # of the kernel
    words: list[int]
    held: Any  # the arrays that it has the addresses of, which must stay alive


def instruction(source: str, *args: Any) -> Instruction:
    words = [address_of(arg) if isinstance(arg, np.ndarray) else int(arg) for arg in args]
    return Instruction(source, [len(words) + 2, kernel_address(source), *words], args)


class Instructions:
    """Runs instructions in their order."""

    def __init__(self, instructions: Iterable[Instruction]) -> None:
        self._instructions = list(instructions)
        self._table = _table(self._instructions)
        self.start = np.array(address_of(self._table))  # the arguments of `run_table`
        self._start, self._run = address_of(self.start), kernel_function("kernel = run_table")
        self._has_halves = any(each.source == _IN_HALVES for each in self._instructions)

    def __call__(self) -> None:
        if self._has_halves:
            second_core.wake()
        if not self._run(self._start, 1):
            raise InputError("a distribution got an invalid argument, or an index is out of bounds")

    def run_on_rows(self, taken: _Pairs, rows: np.ndarray, stacked: _Pairs) -> int:
        """Do the loop of `Program.run_on_rows` in one call. Returns the number of whole runs."""
        n_runs, size = (rows := np.ascontiguousarray(rows, np.int64)).shape
        before = [
            instruction("kernel = take_rows", part, array, rows, size, part.nbytes // size)
            for array, part in taken
        ]
        after = [instruction("kernel = keep", stack, x, x.nbytes) for stack, x in stacked]
        table = np.concatenate([_table(before)[:-1], self._table[:-1], _table(after)])
        if self._has_halves:
            second_core.wake()
        return self._run(ctypes.byref(ctypes.c_int64(address_of(table))), n_runs)


def _table(instructions: list[Instruction]) -> np.ndarray:
    return np.array([*(word for each in instructions for word in each.words), 0], np.int64)


def in_halves(first: list[Instruction], second: list[Instruction]) -> Instruction:
    """Two lists of instructions that touch nothing of each other's, and so may run at once."""
    halves = Instructions(first), Instructions(second)
    arguments = *second_core.shared_arguments(), *(half.start for half in halves)
    return instruction(_IN_HALVES, *arguments)._replace(held=halves)


def joined(calls: list[Any]) -> list[Callable[[], Any]]:
    """The calls, with each stretch of instructions among them as one."""
    stretches = groupby(calls, key=lambda call: isinstance(call, Instruction))
    return [x for is_code, run in stretches for x in ([Instructions(run)] if is_code else run)]


def formula_loop(formula: Formula, out: np.ndarray, *operands: np.ndarray) -> Instruction:
    source, arguments = loop(formula, out, operands)
    return instruction(source, *arguments)._replace(held=(out, operands))


def copy_loop(x: np.ndarray, out: np.ndarray) -> Instruction:
    return formula_loop(Formula(copy, out.dtype.name, (0,)), out, x)
