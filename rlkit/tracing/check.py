"""Holding a replay to what torch computed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from rlkit.tracing.marks import Untraceable


@np.errstate(all="ignore")
def check_replay(replayed: Sequence[np.ndarray], computed: Sequence[Tensor], floor: float) -> None:
    """Refuse a replay unless each array agrees with torch's.

    It may differ by a thousandth of its largest entry, plus `floor`.
    """
    for array, tensor in zip(replayed, computed, strict=True):
        wanted = tensor.detach().numpy()
        if (array.shape, array.dtype) == (wanted.shape, wanted.dtype):
            array, wanted = array.astype(float), wanted.astype(float)
            tolerance = 1e-3 * abs(wanted).max(initial=0, where=np.isfinite(wanted)) + floor
            close = abs(array - wanted) <= tolerance
            if (
                close.all()
                or (close | (array == wanted) | np.isnan(array) & np.isnan(wanted)).all()
            ):
                continue
        raise Untraceable("its replay gave another result than torch")


@contextmanager
def refusing_on_error() -> Iterator[None]:
    """Turn any error into a refusal, since torch may run what the table of ops cannot."""
    try:
        yield
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(f"its replay failed with {error!r}") from error
