"""Joining elementwise calls into formulas, which take one pass through memory."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from rlkit.tracing.values import Value, copy, select

# The text of each function in a kernel. Its operands have the same dtype, except a condition.
_CHEAP: dict[Any, str] = {
    np.add: "{} + {}",
    np.subtract: "{} - {}",
    np.multiply: "{} * {}",
    np.true_divide: "{} / {}",
    np.negative: "-{}",
    np.absolute: "abs({})",
    np.sqrt: "math.sqrt({})",
    np.reciprocal: "float32(1) / {}",
    np.maximum: "select(({0} > {1}) | ({0} != {0}), {0}, {1})",
    np.minimum: "select(({0} < {1}) | ({0} != {0}), {0}, {1})",
    np.equal: "{} == {}",
    np.not_equal: "{} != {}",
    np.less: "{} < {}",
    np.less_equal: "{} <= {}",
    np.greater: "{} > {}",
    np.greater_equal: "{} >= {}",
    np.isnan: "{0} != {0}",
    np.bitwise_and: "{} & {}",
    np.bitwise_or: "{} | {}",
    np.invert: "~{}",
    np.logical_and: "boolean({}) & boolean({})",
    np.logical_or: "boolean({}) | boolean({})",
    np.logical_not: "not {}",
    select: "select({}, {}, {})",
    copy: "{}",
}
# These take long to compile, so each has one kernel to itself.
_COSTLY: dict[Any, str] = {f: f"{f.__name__}({{}})" for f in (np.exp, np.tanh, np.log, np.log1p)}
_COSTLY[np.power] = "{} ** {}"
TEXTS = _CHEAP | _COSTLY
_MAX_OPERANDS = 6  # with more, a loop is no longer vectorised


class Formula(NamedTuple):
    """A function in `TEXTS` of other formulas, or of the call's operands by their numbers."""

    function: Any
    dtype: str
    operands: tuple["Formula | int", ...]


def formula_of(value: Value) -> Formula | None:
    """The value as a function of its operands, or None if a loop cannot compute it."""
    if isinstance(value.function, Formula):
        return value.function
    if value.kind not in ("elementwise", "out") or value.function not in TEXTS:
        return None
    return Formula(value.function, value.dtype.name, tuple(range(len(value.operands))))


def fused(values: list[Value], results: list[Value]) -> list[Value]:
    """The values, without those that have become a part of the formula of their only reader."""
    readers = Counter(operand for value in values for operand in set(value.operands))
    readers.update(results)
    absorbed: set[Value] = set()
    candidates: dict[Value, Formula] = {}
    for value in values:
        if not (value.ndim and (formula := formula_of(value)) and formula.function in _CHEAP):
            continue
        leaves: dict[Value, int] = {}
        parts, operands = [], value.operands
        for i, operand in enumerate(operands):
            inner = candidates.get(operand)
            if (
                inner
                and readers[operand] == 1
                and operand.shape == value.shape
                and len({*leaves, *operand.operands, *operands[i + 1 :]}) <= _MAX_OPERANDS
            ):
                parts.append(_renumbered(inner, operand.operands, leaves))
                absorbed.add(operand)
            else:
                parts.append(leaves.setdefault(operand, len(leaves)))
        value.function = candidates[value] = formula._replace(operands=tuple(parts))
        value.kind, value.args = "elementwise", tuple(leaves)
    still_read = {operand for value in values for operand in value.operands}
    return [value for value in values if value not in absorbed or value in still_read]


def _renumbered(part: Formula | int, operands: list[Value], leaves: dict[Value, int]) -> Any:
    if isinstance(part, int):
        return leaves.setdefault(operands[part], len(leaves))
    return part._replace(operands=tuple(_renumbered(x, operands, leaves) for x in part.operands))
