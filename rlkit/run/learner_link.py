"""The connections between a run's learners: gloo, and NCCL for tensors on GPUs.

Every collective begins with one message from each learner to each other one. It says what is
being pooled, so that learners which are out of step get an error and not each other's bytes. It
also carries the data if that is small, so that a small collective takes one trip.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rlkit.checks import InputError

_HEADER = struct.Struct("<112sqd")  # what is pooled, the bytes of the data, and the rows
_SMALL_BYTES = 2**20  # from all the other learners together
_FOREVER = timedelta(days=365)  # learner_watch.py decides when a wait has been too long
_CONNECTING = timedelta(minutes=5)
_UNUSED_TAG = 1


class Disconnected(BaseException):
    """Another learner has failed. No `except Exception` may take this for an error of its own."""


class Link:
    def __init__(self, store: dist.Store, rank: int, count: int) -> None:
        self.n_collectives = self.n_bytes = 0
        self.is_waiting = False
        self._store, self._rank, self._count = store, rank, count
        with _new_threads_wait_their_turn():
            own_store = dist.PrefixStore("gloo", store)
            self._gloo: Any = dist.ProcessGroupGloo(own_store, rank, count, _CONNECTING)
        self._others = [other for other in range(count) if other != rank]
        self._room = _SMALL_BYTES // len(self._others)
        size = _HEADER.size + self._room
        self._inboxes = {other: torch.empty(size, dtype=torch.uint8) for other in self._others}

    def swap(self, what: str, messages: Sequence[bytes]) -> list[bytes]:
        """Send each learner its entry of `messages`. Returns what each has sent to this one."""
        self.n_bytes += max(map(len, messages))
        heads = self._begin(what, messages)
        late = {
            other: torch.empty(size, dtype=torch.uint8)
            for other, (size, _) in heads.items()
            if size > self._room
        }
        long = [other for other in self._others if len(messages[other]) > self._room]
        self._exchange({other: _as_tensor(messages[other]) for other in long}, late)
        received = list(messages)
        for other, (size, _) in heads.items():
            data = late[other].numpy() if other in late else self._data_from(other, size)
            received[other] = data.tobytes()
        return received

    def reduce_array(self, array: np.ndarray, rows: float | None) -> np.ndarray:
        """The sum over the learners; or with `rows`, the mean that is weighted by them."""
        if array.dtype.kind not in "biuf":
            raise InputError("sum and mean take a number, an array or a tensor; gather takes more")
        if array.dtype.kind != "f":
            array = array.astype(np.int64 if rows is None else float)
        if array.nbytes > self._room:
            return self._all_reduce(self._gloo, torch.from_numpy(array.copy()), rows).numpy()
        self.n_bytes += array.nbytes
        heads = self._begin(_describe(array, rows), [array.tobytes()] * self._count, rows or 0)
        weights = self._weights(heads, rows)
        total = np.zeros(array.shape, array.dtype)
        for rank, weight in enumerate(weights):  # in one order, so that all get the same bits
            if weight:
                part = array
                if rank != self._rank:
                    part = self._data_from(rank, array.nbytes).view(array.dtype)
                total += (part if rows is None else part * weight).reshape(array.shape)
        return total

    def reduce_tensor(self, tensor: Tensor, rows: float | None) -> Tensor:
        if tensor.dtype == torch.bfloat16:  # NumPy has no such type
            return self.reduce_tensor(tensor.float(), rows).bfloat16()
        if tensor.is_cuda and tensor.is_floating_point() and dist.is_nccl_available():
            copy = tensor.clone(memory_format=torch.contiguous_format)
            return self._all_reduce(self._nccl, copy, rows)
        return torch.from_numpy(self.reduce_array(tensor.cpu().numpy(), rows)).to(tensor.device)

    def cut(self) -> None:
        """Close the connections, which ends any wait for them, here and in the other learners."""
        with suppress(RuntimeError):  # gloo has no call for this, but does it after a timeout
            inbox = torch.empty(1)
            self._gloo.recv_anysource([inbox], _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        self.cut()
        self._gloo = None  # it stops listening now, whoever still holds this link
        if (nccl := vars(self).pop("_nccl", None)) is not None:
            nccl.abort()

    @cached_property
    def _nccl(self) -> Any:
        store, options = dist.PrefixStore("nccl", self._store), dist.ProcessGroupNCCL.Options()
        return dist.ProcessGroupNCCL(store, self._rank, self._count, options)

    def _all_reduce(self, group: Any, tensor: Tensor, rows: float | None) -> Tensor:
        """Pool a tensor in place. Each entry is summed once and sent on, so all get its bits."""
        self.n_bytes += tensor.nbytes
        heads = self._begin(_describe(tensor, rows), [b""] * self._count, rows or 0)
        if rows is not None:
            weight = self._weights(heads, rows)[self._rank]
            tensor = tensor.mul_(weight) if weight else tensor.zero_()
        if group is not self._gloo:
            group.allreduce([tensor]).wait()  # only the GPU waits
            return tensor
        options = dist.AllreduceOptions()
        options.timeout = _FOREVER
        self._wait([group.allreduce([tensor], options)])
        return tensor

    def _weights(self, heads: dict[int, tuple[int, float]], rows: float | None) -> list[float]:
        if rows is None:
            return [1.0] * self._count
        counts = [heads[rank][1] if rank in heads else rows for rank in range(self._count)]
        if not (min(counts) >= 0 and (total := sum(counts)) > 0):
            raise InputError(f"a mean needs rows, but the learners have {counts}")
        return [count / total for count in counts]

    def _begin(
        self, what: str, messages: Sequence[bytes], rows: float = 0
    ) -> dict[int, tuple[int, float]]:
        """Swap headers, with the messages that fit. Returns each other learner's size and rows."""
        self.n_collectives += 1
        label, outgoing = what.encode(), {}
        for other in self._others:
            header = _HEADER.pack(label, size := len(messages[other]), rows)
            outgoing[other] = _as_tensor(header + messages[other] if size <= self._room else header)
        self._exchange(outgoing, self._inboxes)
        own, heads = _HEADER.unpack_from(header)[0], {}
        for other, inbox in self._inboxes.items():
            theirs, size, its_rows = _HEADER.unpack_from(inbox.numpy().data)
            if theirs != own:
                its_what = theirs.rstrip(b"\0").decode(errors="replace")
                raise InputError(
                    f"the learners are out of step: learner {self._rank} pools {what}, but learner "
                    f"{other} {its_what}. All must make the same calls of algo.learners, so decide "
                    "a branch or a loop's length from what has been pooled, as by learners.any"
                )
            heads[other] = size, its_rows
        return heads

    def _data_from(self, other: int, size: int) -> np.ndarray:
        return self._inboxes[other].numpy()[_HEADER.size : _HEADER.size + size]

    def _exchange(self, outgoing: dict[int, Tensor], inboxes: dict[int, Tensor]) -> None:
        try:
            works = [self._gloo.recv([inbox], other, 0) for other, inbox in inboxes.items()]
            works += [self._gloo.send([data], other, 0) for other, data in outgoing.items()]
        except RuntimeError as error:
            raise Disconnected(error) from None
        self._wait(works)

    def _wait(self, works: list[Any]) -> None:
        try:
            self.is_waiting = True
            for work in works:
                work.wait(_FOREVER)
        except RuntimeError as error:
            raise Disconnected(error) from None
        finally:
            self.is_waiting = False


@contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """On Linux, keep the threads that the block starts from taking a busy core when they wake.

    gloo's thread spins while the main thread holds a connection's lock. If it has taken the main
    thread's core, that lasts for a whole time slice: 4 ms, in a collective of 0.1 ms.
    """
    is_changed = False
    with suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_changed = True
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _describe(values: np.ndarray | Tensor, rows: float | None) -> str:
    return f"a {'sum' if rows is None else 'mean'} of {values.dtype} {tuple(values.shape)}"
