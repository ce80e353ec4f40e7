"""Ending all the learners of a run when one of them raises, dies or hangs.

The first failure is written to the store that they share. A thread in each learner looks there,
and then interrupts its main thread, which raises the failed learner's own error. The store
holds only text, because torchrun's is open to the network.
"""

from __future__ import annotations

import json
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from subprocess import Popen
from typing import Any, NoReturn

import torch.distributed as dist

from rlkit.run.directory import describe_error
from rlkit.run.learner_link import Disconnected, Link
from rlkit.run.learners import Learners
from rlkit.run.signals import describe_exit, ending_error, handling, noticing_signals

TICK_SECONDS = 0.25
GRACE_SECONDS = 20  # for an interrupted learner to clean up, before it is ended by force
_SECONDS_FOR_A_CAUSE = 5  # after a connection is lost
_CALLS_IN_A_TIMEOUT = 8  # few, since a store that is a file grows with each
_FAILURE = "failure"
_ADVICE = "If its work takes that long, raise algo.learners.timeout"


class LearnerError(RuntimeError):
    """A learner died or hung, or its exception could not be rebuilt here."""


class Watch:
    """Watches this learner's main thread, the next learner's process, and this one's `children`,
    which are learners 1 and up if this one has started them."""

    def __init__(
        self, learners: Learners, store: dist.Store, children: Sequence[Popen[bytes]] = ()
    ) -> None:
        self.learners, self._store, self._children = learners, store, children
        self._main = threading.get_ident()
        self._outer_error = sys.exception()
        self._has_ended = self._has_failed = False
        self._ticks_since_call = 0
        self.frozen_rank: int | None = None  # of a learner whose whole process has stopped
        self._last_seen: dict[str, tuple[object, int]] = {}  # a value, and its age in ticks

    @contextmanager
    def watching(self) -> Iterator[None]:
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        thread = threading.Thread(target=self._watch, args=[reading], daemon=True)
        try:
            with handling(signal.SIGURG, self._interrupt), noticing_signals(writing):
                thread.start()
                try:
                    with self.sharing_failures():
                        yield
                        self._meet("end")  # or closing the link could cut a last message off
                finally:
                    self._has_ended = True
                    os.write(writing, b"\0")
                    thread.join(GRACE_SECONDS)
        finally:
            if link := self.learners.link:
                self.learners.link = None
                link.close()
            os.close(reading)
            os.close(writing)

    @contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """Tell the others of an error in the block, or raise theirs if that has ended it."""
        try:
            yield
        except Disconnected as lost:
            deadline = time.monotonic() + _SECONDS_FOR_A_CAUSE
            with suppress(RuntimeError):
                while not self._store.check([_FAILURE]) and time.monotonic() < deadline:
                    time.sleep(0.02)
            rank = self.learners.rank
            cause = self._publish(LearnerError(f"learner {rank} has lost another learner: {lost}"))
            raise cause from None
        except BaseException as error:
            self._publish(error)
            raise

    def connect(self) -> None:
        """Wait for all the learners to start, and link them."""
        self._meet("start")
        self.learners.report_failure = self._publish
        self.learners.link = Link(self._store, self.learners.rank, self.learners.count)

    def _meet(self, occasion: str) -> None:
        """Wait until all the learners have come here. This needs no link between them."""
        self._store.add(occasion, 1)
        while self._store.add(occasion, 0) < self.learners.count:
            self.learners.note_progress()
            if self._has_failed:
                raise Disconnected
            time.sleep(0.02)

    def _publish(self, error: BaseException) -> BaseException:
        """Record the error, unless another came before it. Returns the one that came first."""
        self._has_failed, record = True, _as_json(error, self.learners.rank)
        try:
            first = self._store.compare_set(_FAILURE, "", record)
        except RuntimeError:  # the store's machine has gone
            return error
        return _from_json(first)

    def _interrupt(self, *_: object) -> None:
        if self._has_failed and not self._has_ended and sys.exception() is self._outer_error:
            raise Disconnected  # but not in the clean-up after an error

    # The thread

    def _watch(self, signals: int) -> None:
        try:
            while not (self._has_ended or self._store.check([_FAILURE])):
                if error := self._find_failure(signals):
                    self._publish(error)
            error = None if self._has_ended else self._publish(LearnerError())
        except RuntimeError as cause:
            error = LearnerError(f"learner {self.learners.rank} has lost the store: {cause}")
        if error is None:
            return
        self._has_failed, deadline = True, time.monotonic() + GRACE_SECONDS
        while not self._has_ended:
            if time.monotonic() > deadline:
                self._end_by_force(error)
            if link := self.learners.link:
                link.cut()
            signal.pthread_kill(self._main, signal.SIGURG)
            time.sleep(TICK_SECONDS / 5)

    def _find_failure(self, signals: int) -> BaseException | None:
        """Wait for a tick, and then look for a failure that no learner can report by raising it."""
        learners, link = self.learners, self.learners.link
        if select.select([signals], [], [], TICK_SECONDS)[0]:
            # Python runs a signal's handler only once the main thread has left gloo.
            error = next(filter(None, map(ending_error, os.read(signals, 64))), None)
            return error if link and link.is_waiting else None
        for rank, child in enumerate(self._children, 1):
            if child.poll() is not None and self._store.add("end", 0) < learners.count:
                return LearnerError(f"learner {rank} {describe_exit(child.returncode)}")
        neighbour = (learners.rank + 1) % learners.count
        seconds = f"{learners.timeout:g} seconds"
        if self._is_silent(neighbour):
            self.frozen_rank = neighbour
            return LearnerError(f"learner {neighbour} has not answered for {seconds}. {_ADVICE}")
        if learners.has_trained or (link and link.is_waiting):
            learners.note_progress()
        if self._is_stale("progress", (learners.n_signs_of_progress, learners.traffic)):
            stack = "".join(traceback.format_stack(sys._current_frames()[self._main], 8))  # noqa: SLF001
            error = LearnerError(
                f"learner {learners.rank} has made no progress for {seconds}. {_ADVICE}"
            )
            error.add_note(f"It hangs here:\n{stack.rstrip()}")
            return error
        return None

    def _is_silent(self, neighbour: int) -> bool:
        """Answer a call to this learner, call the neighbour if that is due, and see if it does."""
        rank, timeout = self.learners.rank, self.learners.timeout
        if (call := self._read(f"call {rank}")) != self._read(f"answer {rank}"):
            self._store.set(f"answer {rank}", call)
        self._ticks_since_call += 1
        if self._ticks_since_call * TICK_SECONDS * _CALLS_IN_A_TIMEOUT >= timeout:
            self._ticks_since_call = 0
            self._store.add(f"call {neighbour}", 1)
        return self._is_stale("answer", (self._read(f"answer {neighbour}"), timeout))

    def _read(self, key: str) -> str:
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def _is_stale(self, name: str, value: object) -> bool:
        """Ticks are counted, and not seconds, so that a job which was suspended goes on."""
        before, age = self._last_seen.get(name, (None, 0))
        self._last_seen[name] = value, (age := age + 1 if value == before else 0)
        return age * TICK_SECONDS > self.learners.timeout

    def _end_by_force(self, error: BaseException) -> NoReturn:
        """End a process that is stuck outside Python. Its children die with it."""
        os.write(2, "".join(traceback.format_exception(error)).encode())
        os._exit(1)


def _as_json(error: BaseException, rank: int) -> str:
    notes = getattr(error, "__notes__", [])
    if error.__traceback__ and isinstance(error, Exception):
        text = "".join(traceback.format_exception(error)).rstrip()
        notes = [f"It was raised in learner {rank}:\n{text}"]
    record = {
        "rank": rank,
        "module": type(error).__module__,
        "class": type(error).__qualname__,
        "args": [arg if isinstance(arg, int | float | None) else str(arg) for arg in error.args],
        "message": str(error),
        "description": describe_error(error),
        "notes": notes,
    }
    return json.dumps(record, default=str)


def _from_json(text: str | bytes) -> BaseException:
    """The error in its own class, if this process has imported that and it reads the same."""
    record = json.loads(text)
    error: BaseException = LearnerError(f"learner {record['rank']} raised {record['description']}")
    for args in [record["message"]], record["args"]:
        with suppress(Exception):
            kind: Any = reduce(getattr, record["class"].split("."), sys.modules[record["module"]])
            if issubclass(kind, BaseException) and str(rebuilt := kind(*args)) == record["message"]:
                error = rebuilt
    for note in record["notes"]:
        error.add_note(note)
    return error
