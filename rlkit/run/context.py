"""The seed and the defaults that apply to whatever is built now."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

from threadpoolctl import ThreadpoolController

from rlkit.checks import InputError, check_int
from rlkit.run.learners import Learners
from rlkit.run.seeds import derive_seed, draw_seed, isolated_globals, seed_globals

if TYPE_CHECKING:
    from rlkit.run.directory import RunDirectory

BACKENDS = ("process", "ray")


@dataclass
class Context:
    seed: int | None = None
    n_parallel: int = 1
    backend: str = "process"
    directory: "RunDirectory | None" = None
    # n_itr and n_timesteps, when a resume overrides what the launcher asks for.
    length: dict[str, int | None] = field(default_factory=dict)
    device: str | None = None  # when a resume overrides the launcher's
    compiler: str = "auto"  # what runs replayed updates. Until `train` has chosen, "auto" is NumPy.
    # How many seeds each purpose has taken. With one count for all, an added evaluation would
    # shift the seed of a sampler that is built after it.
    seeds_taken: dict[str, int] = field(default_factory=dict)
    learners: Learners = field(default_factory=Learners)
    scorer: Any = None  # in a run of a search, the `Scorer` of training/scoring.py


_contexts = [Context()]
_running = threading.RLock()


def current() -> Context:
    return _contexts[-1]


def set_seed(seed: int) -> None:
    """Seed Python, NumPy, torch, and every sampler or algorithm later built without a seed."""
    import torch  # noqa: F401  (so that it is seeded before the first weights are drawn)

    context = current()
    context.seed = check_int("seed", seed, at_least=0)
    context.seeds_taken.clear()
    seed_globals(context.seed)


def resolve_seed(seed: int | None, purpose: str) -> int:
    """The given seed, or else the run's next one for that purpose."""
    if seed is not None:
        return check_int("seed", seed, at_least=0)
    context = current()
    if context.seed is None:
        return draw_seed()
    count = context.seeds_taken.get(purpose, 0)
    context.seeds_taken[purpose] = count + 1
    return derive_seed(context.seed, purpose, count)


@cache
def _thread_pools(has_scipys: bool) -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> AbstractContextManager[object]:
    """Limit BLAS to one thread, as in a worker, so that NumPy's results are identical there."""
    pools = _thread_pools("scipy.linalg" in sys.modules)
    if all(pool.num_threads == 1 for pool in pools.lib_controllers):
        return nullcontext()
    return pools.limit(limits=1)


@contextmanager
def sparing_old_objects(is_worth_it: bool) -> Iterator[None]:
    """Keep the garbage collector from going through all of torch's objects again and again."""
    if is_ours := is_worth_it and not gc.get_freeze_count():
        gc.collect()  # or an earlier run's garbage would stay
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()


@contextmanager
def one_run_at_a_time() -> Iterator[None]:
    if not _running.acquire(blocking=False):
        raise InputError(
            "another thread has a run going, and the threads of a process share its logger and its "
            "random generators; give each run a process of its own, as run_sweep does"
        )
    try:
        yield
    finally:
        _running.release()


@contextmanager
def activate(context: Context, seed: int) -> Iterator[None]:
    """Make `context` current and seed it. Gradients differ with the thread count, so fix that.

    Afterwards the caller has its own thread count and global generators again.
    """
    import torch

    threads = torch.get_num_threads()
    _contexts.append(context)
    try:
        with one_blas_thread(), isolated_globals():
            torch.set_num_threads(1)
            set_seed(seed)
            yield
    finally:
        _contexts.pop()
        torch.set_num_threads(threads)
