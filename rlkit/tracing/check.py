"""Holding a replay to what torch computed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from rlkit.tracing.marks import TryAgain, Untraceable


def check_replay(replayed: Sequence[np.ndarray], computed: Sequence[Tensor], floor: float) -> None:
    """Refuse a replay unless each array agrees with torch's.

    It may differ by a thousandth of its largest entry, plus `floor`.
    """
    for array, tensor in zip(replayed, computed, strict=True):
        wanted = tensor.detach().numpy()
        _require_close(array, wanted, 1e-3 * _largest(wanted) + floor)


def check_parts(replayed: Sequence[np.ndarray], computed: Sequence[Tensor]) -> None:
    """The same for the parts of a gradient, of which some may be mere rounding errors."""
    largest = max(map(_largest, replayed))
    try:
        check_replay(replayed, computed, 1e-5 * largest + 1e-6)
    except Untraceable as refusal:
        # It is only a little off if rounding has moved one input of a ReLU across 0.
        check_replay(replayed, computed, 0.05 * largest)
        raise TryAgain(*refusal.args) from None


@np.errstate(all="ignore")
def check_write(before: np.ndarray, replayed: np.ndarray, wanted: np.ndarray) -> None:
    """Refuse a write that is off by a thousandth of its largest change, and more than rounding."""
    change = _largest(np.subtract(wanted, before, dtype=float))
    _require_close(replayed, wanted, 1e-3 * change + 1e-6 * _largest(wanted) + 3e-7)


def _largest(array: np.ndarray) -> float:
    largest = float(np.abs(array).max(initial=0))
    return largest if largest < np.inf else _largest(array[np.isfinite(array)])


@np.errstate(all="ignore")
def _require_close(array: np.ndarray, wanted: np.ndarray, tolerance: float) -> None:
    if (array.shape, array.dtype) == (wanted.shape, wanted.dtype):
        close = abs(np.subtract(array, wanted, dtype=float)) <= tolerance
        if close.all() or (close | (array == wanted) | (array != array) & (wanted != wanted)).all():
            return
    raise Untraceable("its replay gave another result than torch")


@contextmanager
def refusing_on_error() -> Iterator[None]:
    """Turn any error into a refusal, since torch may run what the table of ops cannot."""
    try:
        yield
    except (Untraceable, OSError, MemoryError):  # a run must not depend on what the machine lacks
        raise
    except Exception as error:
        raise Untraceable(f"its replay failed with {error!r}") from error
