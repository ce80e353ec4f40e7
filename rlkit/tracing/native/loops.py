"""Writing the kernel that computes a formula at each entry of an array.

The kernel for `out = a * b`, where `b` is a column, reads like this:

    for i0 in range(n0):
        x2 = p2[i0 * s2_0]
        for i1 in range(n1):
            x1 = p1[i0 * s1_0 + i1]
            p0[i0 * s0_0 + i1] = x1 * x2

Its text depends only on the formula, the dtypes, and how each array moves in the inner loop.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from rlkit.tracing.native.fusion import TEXTS, Formula
from rlkit.tracing.values import address_of, select

_STILL, _NEXT, _STRIDED = range(3)  # how an array moves in the inner loop


def loop(
    formula: Formula, out: np.ndarray, operands: Sequence[np.ndarray]
) -> tuple[str, list[int]]:
    """The source and the arguments of a kernel that sets `out` to the formula of the operands.

    An operand may be `out` itself. If `out` is broadcast, that makes a reduction.
    """
    # An array that is used twice is passed once, so the compiler can tell that no others overlap.
    arrays: dict[tuple[int, str, tuple[int, ...]], int] = {}
    _, *numbers = (
        arrays.setdefault((address_of(x), x.dtype.name, _strides(x, out.shape)), len(arrays))
        for x in (out, *operands)
    )
    addresses, dtypes, strides = zip(*arrays, strict=True)
    sizes, steps = zip(*_merged_axes(out.shape, strides), strict=True)
    moves = tuple(step if step in (_STILL, _NEXT) else _STRIDED for step in steps[-1])
    source = _source(formula, tuple(numbers), dtypes, moves, len(sizes))
    return source, [*sizes, *addresses, *(step for axis in steps for step in axis)]


def _strides(array: np.ndarray, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides in entries that the array has when it is broadcast to the shape."""
    axes = zip(array.shape, array.strides, strict=True)
    own = [0 if n == 1 else stride // array.itemsize for n, stride in axes]
    return (0,) * (len(shape) - array.ndim) + tuple(own)


def _merged_axes(
    shape: tuple[int, ...], strides: Sequence[tuple[int, ...]]
) -> list[tuple[int, tuple[int, ...]]]:
    """Two or more loops, each as its length and the step of each array, the innermost last."""
    axes = [axis for axis in zip(shape, zip(*strides, strict=True), strict=True) if axis[0] != 1]
    if 0 not in (steps[0] for _, steps in axes):
        axes.sort(key=lambda axis: -axis[1][0])  # `out` is written in the order of its memory
    merged: list[tuple[int, tuple[int, ...]]] = []
    for n, steps in axes:
        if merged and merged[-1][1] == tuple(n * step for step in steps):
            n *= merged.pop()[0]
        merged.append((n, steps))
    return [(1, (_NEXT,) * len(strides))] * (2 - len(merged)) + merged


@cache
def _source(
    formula: Formula,
    numbers: tuple[int, ...],
    dtypes: tuple[str, ...],
    moves: tuple[int, ...],
    n_loops: int,
) -> str:
    """`numbers` says which of the arrays each operand of the formula is. The first is `out`."""
    arrays, last = range(len(dtypes)), n_loops - 1
    stored = ["uint8" if dtype == "bool" else dtype for dtype in dtypes]
    names = [f"n{d}" for d in range(n_loops)] + [f"p{a}" for a in arrays]
    names += [f"s{a}_{d}" for d in range(n_loops) for a in arrays]
    unused = {f"s{a}_{last}" for a in arrays if moves[a] != _STRIDED}
    head = [
        f"{name} = pointer(args[{i}], {stored[int(name[1:])]})"
        if name[0] == "p"
        else f"{name} = args[{i}]"
        for i, name in enumerate(names)
        if name not in unused
    ]

    def entry(a: int) -> str:
        inner = {_STILL: [], _NEXT: [f"i{last}"], _STRIDED: [f"i{last} * s{a}_{last}"]}[moves[a]]
        return f"p{a}[{' + '.join([f'i{d} * s{a}_{d}' for d in range(last)] + inner)}]"

    outer: list[str] = []
    inner: list[str] = []
    for a in dict.fromkeys(numbers):
        lines = outer if moves[a] == _STILL and a else inner
        lines.append(f"x{a} = {entry(a)}{' != 0' * (dtypes[a] == 'bool')}")

    def computed(part: Formula | int) -> tuple[str, str]:
        """Add the lines that compute a part, and return its variable and its dtype."""
        if isinstance(part, int):
            return f"x{numbers[part]}", dtypes[numbers[part]]
        operands = list(map(computed, part.operands))
        condition = [operands.pop(0)[0]] if part.function is select else []
        common = np.result_type(*(dtype for _, dtype in operands)).name
        text = TEXTS[part.function].format(*condition, *(_as(common, *x) for x in operands))
        # Numba widens whole numbers, so only floats and booleans are sure to keep their dtype.
        known = common if part.dtype.startswith("float") else ""
        inner.append(f"t{len(inner)} = {_as(part.dtype, text, known)}")
        return f"t{len(inner) - 1}", part.dtype

    result = _as(stored[0], *computed(formula))
    inner.append(f"{entry(0)} = {result}")
    lines = head
    for d in range(n_loops):
        lines += ["    " * d + line for line in (outer if d == last else [])]
        lines.append("    " * d + f"for i{d} in range(n{d}):")
    lines += ["    " * n_loops + line for line in inner]
    return "\n    ".join(["def kernel(args, run):", *lines, "return 0"])


def _as(wanted: str, text: str, dtype: str) -> str:
    return text if dtype == wanted else f"{'boolean' if wanted == 'bool' else wanted}({text})"
