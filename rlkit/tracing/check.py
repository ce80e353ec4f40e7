"""Holding a replay to what torch computed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from rlkit.tracing.marks import Untraceable


@np.errstate(all="ignore")
def check_replay(replayed: Sequence[np.ndarray], computed: Sequence[Tensor], floor: float) -> None:
    """Each array must agree to a thousandth of its largest entry, or to within `floor`."""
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
    """An operation in a form that the table does not know may fail in any way. torch still can."""
    try:
        yield
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(f"its replay failed with {error!r}") from error
