"""The kernels that are not loops over a formula, and the functions that formulas use.

A kernel is `kernel(args, run)`. `args` points to its arguments, which are whole numbers, and `run`
counts the runs of the table. It returns 0, or 1 if a check has failed.

cache.py runs this file as a program, which reads a list of sources as JSON and compiles them.
"""

import json
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import boolean, float32, int32, int64, types, uint8
from numba.core import cgutils
from numba.extending import intrinsic, overload

Kernel = Callable[[Any, int], int]
_WORD = ir.IntType(64)
_inlined = partial(numba.njit, error_model="numpy", fastmath={"contract"}, forceinline=True)


def compiled(source: str) -> list[str] | None:
    """The source, the LLVM code of the `kernel` that it defines, and the kernel's name in that."""
    exec(source, names := vars(types) | globals())
    signature = int64(types.CPointer(int64), int64)
    try:
        kernel = numba.cfunc(signature, error_model="numpy")(names["kernel"])
    except numba.TypingError:
        return None
    return [source, kernel.inspect_llvm(), kernel.native_name]


# What Numba has no words for


@intrinsic
def pointer(typing: Any, address: Any, dtype: Any) -> Any:
    kind = types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return kind(int64, dtype), emit


@intrinsic
def address_of(typing: Any, entries: Any) -> Any:
    return int64(entries), lambda context, builder, signature, args: builder.ptrtoint(*args, _WORD)


@intrinsic
def same_bits(typing: Any, number: Any, dtype: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(dtype.instance_type))

    return dtype.instance_type(number, dtype), emit


@intrinsic
def select(typing: Any, condition: Any, x: Any, y: Any) -> Any:
    """`x if condition else y`, without a branch."""
    return x(boolean, x, x), lambda context, builder, signature, args: builder.select(*args)


@intrinsic
def call(typing: Any, address: Any, words: Any) -> Any:
    """Call the function at an address with a tuple of whole numbers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_WORD, [_WORD] * len(words)).as_pointer()
        given = [builder.extract_value(args[1], i) for i in range(len(words))]
        return builder.call(builder.inttoptr(args[0], kind), given)

    return int64(int64, words), emit


@intrinsic
def move(typing: Any, to: Any, source: Any, n_bytes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(arg, ir.IntType(8).as_pointer()) for arg in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(int64, int64, int64), emit


@intrinsic
def exchange(typing: Any, address: Any, expected: Any, new: Any) -> Any:
    """Atomically set the word at an address, if it is as expected. Returns what it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = builder.inttoptr(args[0], _WORD.as_pointer())
        return builder.extract_value(builder.cmpxchg(word, *args[1:], "seq_cst"), 0)

    return int64(int64, int64, int64), emit


# The C library's functions take one number at a time. In float32, these forms are vectorised.

_LOG2_HIGH, _LOG2_LOW = 0.693359375, math.log(2) - 0.693359375  # the first is exact in 9 bits
_ROOT_OF_HALF = int(np.float32(math.sqrt(0.5)).view(np.int32))  # its bits
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


@_inlined
def _split_exponential(x: Any) -> Any:
    """n and p with exp(x) = 2^n (1 + p), for |x| < 128. p is Taylor's series within ln(2) / 2."""
    rounder = float32(1.5 * 2**23)  # a sum with this keeps only the whole part, in its last bits
    shifted = x * float32(1 / math.log(2)) + rounder
    n = shifted - rounder
    r = x - n * float32(_LOG2_HIGH) - n * float32(_LOG2_LOW)
    tail = float32(1 / 120) + r * (float32(1 / 720) + r * float32(1 / 5040))
    p = r + r * r * (float32(1 / 2) + r * (float32(1 / 6) + r * (float32(1 / 24) + r * tail)))
    return int32(same_bits(shifted, int32) - same_bits(rounder, int32)), p


@_inlined
def _power_of_two(n: Any) -> Any:
    return same_bits(int32((n + 127) << 23), float32)


def _exp(x: Any) -> Any:
    x = select(x < float32(-110), float32(-110), select(x > float32(100), float32(100), x))
    n, p = _split_exponential(x)
    half = int32(n >> 1)  # in two factors, so that the result can underflow and overflow
    return (float32(1) + p) * _power_of_two(half) * _power_of_two(int32(n - half))


def _tanh(x: Any) -> Any:
    """e / (e + 2) with e = exp(2 |x|) - 1, which is found without cancellation near 0."""
    size = select(abs(x) > float32(10), float32(10), abs(x))
    n, p = _split_exponential(size + size)
    e = _power_of_two(n) * p + (_power_of_two(n) - float32(1))
    return math.copysign(e / (e + float32(2)), x)


def _log(x: Any) -> Any:
    """With x = 2^n m and m near 1, log m = 2 atanh((m - 1) / (m + 1))."""
    is_tiny = x < float32(_SMALLEST_NORMAL)
    bits = int32(same_bits(select(is_tiny, x * float32(2**24), x), int32) - _ROOT_OF_HALF)
    n = float32(int32(bits >> 23)) - select(is_tiny, float32(24), float32(0))
    m = same_bits(int32((bits & (2**23 - 1)) + _ROOT_OF_HALF), float32)
    s = (m - float32(1)) / (m + float32(1))
    q = s * s
    series = q * (float32(2 / 3) + q * (float32(2 / 5) + q * (float32(2 / 7) + q * float32(2 / 9))))
    value = n * float32(_LOG2_HIGH) + (s + s + (s * series + n * float32(_LOG2_LOW)))
    edge = select(x == 0, float32(-math.inf), select(x > 0, x, float32(math.nan)))
    return select((x > float32(0)) & (x < float32(math.inf)), value, edge)


def _log1p(x: Any) -> Any:
    """log(1 + x), times a factor that undoes the rounding of the sum."""
    total = float32(1) + x
    is_itself = (total == float32(1)) | (x == float32(math.inf))
    return select(is_itself, x, log(total) * (x / (total - float32(1))))


def _in_float32(function: Callable[[Any], Any], own: Callable[[Any], Any]) -> Any:
    """A function for kernels: `own` for a float32, and the C library's otherwise."""

    def library(x: Any) -> Any:
        return function(x)

    def choose(x: Any) -> Any:
        return own if x == float32 else library

    def name(x: Any) -> None:
        """Stands for the function in a kernel's source."""

    options = {"error_model": "numpy", "fastmath": {"contract"}, "forceinline": True}
    overload(name, jit_options=options)(choose)
    return name


exp, tanh = _in_float32(math.exp, _exp), _in_float32(math.tanh, _tanh)
log, log1p = _in_float32(math.log, _log), _in_float32(math.log1p, _log1p)

# Kernels


def run_table(table: Any, n_runs: int) -> int:
    """Run instructions until the word 0, and return the number of runs before a check failed."""
    for run in range(n_runs):
        i = 0
        while table[i] != 0:
            if call(table[i + 1], (address_of(table) + 8 * (i + 2), run)) != 0:
                return run
            i += table[i]
    return n_runs


# The word at `offer` is 0, or the address of a table plus one of these.
_OFFERED, _TAKEN, _DONE = range(3)


def in_halves(args: Any, run: int) -> int:
    """Run the first of the two tables that end the arguments, and offer the second to `serve`."""
    offer, run_table, give_way, first = args[0], args[1], args[2], address_of(args) + 8 * 4
    second = first + 8 * args[3]
    is_offered = exchange(offer, 0, second + _OFFERED) == 0
    call(run_table, (first, int64(1)))
    if not is_offered or exchange(offer, second + _OFFERED, 0) == second + _OFFERED:
        call(run_table, (second, int64(1)))
    else:
        while exchange(offer, second + _DONE, 0) != second + _DONE:
            call(give_way, (run,))
    return 0


def serve(args: Any, patience: int) -> int:
    """Run the tables that are offered, until `patience` looks in a row have found none."""
    offer, run_table, give_way, looks = args[0], args[1], args[2], 0
    while looks < patience:
        half = exchange(offer, 0, 0)
        if half != 0 and half % 8 == _OFFERED and exchange(offer, half, half + _TAKEN) == half:
            call(run_table, (half, int64(1)))
            exchange(offer, half + _TAKEN, half + _DONE)
            looks = 0
        else:
            call(give_way, (looks,))
            looks += 1
    return 0


def call_blas(args: Any, run: int) -> int:
    a = args
    call(a[0], (a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13]))
    return 0


def require_all(args: Any, run: int) -> int:
    conditions, failed = pointer(args[0], uint8), False
    for i in range(args[1]):
        failed |= conditions[i] == uint8(0)
    return failed


def take_rows(args: Any, run: int) -> int:
    """Copy this run's rows of an array into a minibatch."""
    rows, size, n_bytes = pointer(args[2], int64), args[3], args[4]
    for i in range(size):
        move(args[0] + i * n_bytes, args[1] + rows[run * size + i] * n_bytes, n_bytes)
    return 0


def keep(args: Any, run: int) -> int:
    """Copy an output to this run's place in a stack."""
    move(args[0] + run * args[2], args[1], args[2])
    return 0


def take(dtype: Any) -> Kernel:
    def kernel(args: Any, run: int) -> int:
        out, x, positions = (
            pointer(args[0], dtype),
            pointer(args[1], dtype),
            pointer(args[2], int64),
        )
        for i in range(args[3]):
            out[i] = x[positions[i]]
        return 0

    return kernel


def put(dtype: Any, adds: bool) -> Kernel:
    def kernel(args: Any, run: int) -> int:
        out, x, positions = (
            pointer(args[0], dtype),
            pointer(args[1], dtype),
            pointer(args[2], int64),
        )
        for i in range(args[3]):
            out[positions[i]] = out[positions[i]] + x[i] if adds else x[i]
        return 0

    return kernel


def argmax(dtype: Any) -> Kernel:
    """The first largest entry of each row, or its first nan."""

    def kernel(args: Any, run: int) -> int:
        out, x, width = pointer(args[0], int64), pointer(args[1], dtype), args[3]
        for row in range(args[2]):
            best, found = x[row * width], 0
            for i in range(1, width):
                wins = (best == best) & ~(x[row * width + i] <= best)
                best, found = select(wins, x[row * width + i], best), select(wins, i, found)
            out[row] = found
        return 0

    return kernel


if __name__ == "__main__":
    json.dump(list(map(compiled, json.load(sys.stdin))), sys.stdout)
