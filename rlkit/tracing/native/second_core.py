"""A thread that takes half of each large product, if a second core is free.

The halves are the same whoever computes them, so no result depends on that. The main thread offers
one half, and takes it back if the other thread has not begun by the time that its own is done.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from rlkit.run.context import current
from rlkit.run.platforms import usable_cores
from rlkit.tracing.native.cache import kernel_function, loaded
from rlkit.tracing.values import address_of, aligned

RUN_TABLE, SERVE = "kernel = run_table", "kernel = serve"
_PATIENCE = 5000  # looks at the offer, a few milliseconds' worth, before the thread goes to sleep
_CAN_GIVE_WAY = hasattr(os, "sched_yield")  # to other programs, while a thread waits
_offer = aligned(np.zeros(8, np.int64))  # in a cache line of its own
_serving: list[Future[int]] = []


@cache
def shared_arguments() -> tuple[int, str, int]:
    """The arguments that the kernels `in_halves` and `serve` both begin with."""
    give_way = 0
    if _CAN_GIVE_WAY:
        give_way = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
    return address_of(_offer), RUN_TABLE, give_way


def wake() -> None:
    """Have the thread look for offers, until none has come for a while."""
    is_asleep = not _serving or _serving[0].done()
    if is_asleep and _CAN_GIVE_WAY and usable_cores() >= 2 * current().learners.local_count:
        _serving[:] = [_submit()()]


@cache
def _submit() -> Callable[[], Future[Any]]:
    offer, run_table, give_way = shared_arguments()
    arguments = (ctypes.c_int64 * 3)(offer, loaded[run_table], give_way)
    thread, serve = ThreadPoolExecutor(1), kernel_function(SERVE)
    return lambda: thread.submit(serve, arguments, _PATIENCE)
