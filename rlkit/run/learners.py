"""The learners of a run, and the means to pool what each of them has computed."""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from rlkit.checks import check_int, check_positive
from rlkit.types import Unchanging

if TYPE_CHECKING:  # a worker does without torch
    from rlkit.run.learner_link import Link

_Value = TypeVar("_Value")
_Numbers = TypeVar("_Numbers")  # a number, a NumPy array or a tensor


class Learners(Unchanging):
    """`algo.learners`: the processes that train one policy, each on its share of the envs.

    All learners must make the same calls of `sum`, `mean`, `max`, `any`, `gather` and `broadcast`,
    in the same order. Each call waits for the others, and gives every learner the same bits. With
    one learner, a call hands back what it was given.

    rank: this learner's number, from 0. Learner 0 evaluates, and writes the run's files.
    count: the number of learners.
    batch_rows: this learner's steps in the batch of `optimize_policy`, or in MAML its tasks. They
        weight its part of a trust-region step, and of a gradient step whose batch has no tensor.
    timeout: the seconds after which a learner that has neither pooled, nor stepped an env, nor
        called `note_progress` is taken to hang, which ends the run. A launcher may set it.
    """

    def __init__(
        self, rank: int = 0, count: int = 1, local_rank: int = 0, local_count: int | None = None
    ) -> None:
        self.rank, self.count = rank, count
        self.local_rank, self.local_count = local_rank, local_count or count  # on this machine
        self.link: Link | None = None
        # Tells the others of an error at once, ahead of a clean-up that may hang.
        self.report_failure: Callable[[Exception], object] = _ignore
        self.batch_rows = 1
        self.n_signs_of_progress = 0
        self.has_trained = False  # after `train()`, a launcher may take as long as it likes
        self._timeout = 1800.0
        self._is_alone = count == 1

    @property
    def timeout(self) -> float:
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._timeout = check_positive("timeout", seconds)

    @property
    def are_pooling(self) -> bool:
        """Whether there are other learners, and this one is not `alone`."""
        return not self._is_alone

    @property
    def traffic(self) -> tuple[int, int]:
        """The number of poolings so far, and the bytes that this learner has put into them."""
        return (self.link.n_collectives, self.link.n_bytes) if self.link else (0, 0)

    def share(self, total: int) -> range:
        """This learner's part of `range(total)`. The parts differ in length by at most 1."""
        total = check_int("total", total, at_least=0)
        if self._is_alone:
            return range(total)
        return range(self.rank * total // self.count, (self.rank + 1) * total // self.count)

    def sum(self, value: _Numbers) -> _Numbers:
        """The sum over the learners of a number, an array or a tensor. No gradient flows back."""
        return value if self._is_alone else self._reduce(value, None)

    def mean(self, value: _Numbers, rows: float = 1) -> _Numbers:
        """The mean over all learners' rows, where `value` is the mean over this one's `rows`.

        The value of a learner without rows does not count, even if it is nan.
        """
        return value if self._is_alone else self._reduce(value, float(rows))

    def batch_mean(self, value: _Numbers) -> _Numbers:
        """`mean`, for a value that is a mean over this learner's `batch_rows`."""
        return self.mean(value, self.batch_rows)

    def max(self, value: Any) -> Any:
        """The largest of the learners' numbers or 0-d tensors."""
        if self._is_alone:
            return value
        by_rank = value.new_zeros(self.count) if hasattr(value, "detach") else np.zeros(self.count)
        by_rank[self.rank] = value
        return self.sum(by_rank).max()

    def any(self, wish: object) -> bool:
        """Whether any learner's `wish` is true, so that all of them take the same branch."""
        return bool(wish) if self._is_alone else any(self.gather(bool(wish), "a decision"))

    def gather(self, value: _Value, what: str = "an object") -> list[_Value]:
        """Every learner's `value`, by rank. It must be something that `pickle` takes.

        `what` names the call, so that learners which are out of step are found out.
        """
        if self._is_alone:
            return [value]
        return list(map(pickle.loads, self._link().swap(what, [pickle.dumps(value)] * self.count)))

    def broadcast(self, value: _Value, what: str = "learner 0's object") -> _Value:
        """Learner 0's `value`."""
        if self._is_alone:
            return value
        message = b"" if self.rank else pickle.dumps(value)
        first = self._link().swap(what, [message] * self.count)[0]
        return pickle.loads(first) if self.rank else value

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Pool nothing and share nothing out in the block, as for work on one learner's task."""
        before, self._is_alone = self._is_alone, True
        try:
            yield
        finally:
            self._is_alone = before

    def note_progress(self) -> None:
        """Show that this learner does not hang, in work that may take longer than `timeout`."""
        self.n_signs_of_progress += 1

    def _reduce(self, value: Any, rows: float | None) -> Any:
        if hasattr(value, "detach"):
            return self._link().reduce_tensor(value.detach(), rows)
        pooled = self._link().reduce_array(np.asarray(value), rows)
        return pooled if isinstance(value, np.ndarray) else pooled.item()

    def _link(self) -> "Link":
        if self.link is None:
            raise RuntimeError("the learners can pool only while their run is going")
        return self.link


def _ignore(error: Exception) -> None:
    pass


def torchrun_learners() -> Learners | None:
    """This process's place among those that torchrun has started, if there are several."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    return Learners(*(int(os.environ[name]) for name in names))
