"""Workers that are Ray actors.

A worker's CPU is reserved apart from its actor. A run's samplers take turns, so the workers with
the same number share one CPU; and a replacement can start even if the cluster has shrunk.
"""

import os
import pickle
import sys
import time
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

from rlkit import logger
from rlkit.actors.remote import Actions, Question
from rlkit.run.platforms import ONE_THREAD
from rlkit.samplers.backends.cluster import check_cpus, connect
from rlkit.samplers.backends.worker import WorkerLost, answer, open_host

_QUIET_SECONDS = 5


def _ray() -> Any:
    return sys.modules["ray"]


class _Actor:
    def __init__(self, indices: range, setup: bytes, sys_path: list[str], cwd: str) -> None:
        os.environ.update(ONE_THREAD)
        sys.path += [entry for entry in sys_path if entry not in sys.path]
        with suppress(OSError):  # the nodes need not share a file system
            os.chdir(cwd)
        self._host = open_host(indices, setup)
        self._news: list[int] = []
        self._questions: SimpleQueue[bytes] = SimpleQueue()
        self._actions: SimpleQueue[bytes] = SimpleQueue()

    def answer(self, request: bytes) -> bytes:
        try:
            return answer(self._host, request, self._news.append, self._ask)
        finally:
            self._news.clear()

    def _ask(self, question: Question) -> Actions:
        self._questions.put(pickle.dumps(("question", question)))
        return pickle.loads(self._actions.get())

    def next_question(self, actions: bytes | None) -> bytes:
        """Answer the last question, and wait for another. Ray calls this in a thread of its own."""
        if actions is not None:
            self._actions.put(actions)
        return self._questions.get()

    def progress(self) -> int | None:
        """The newest step count, or None. Ray calls this in a second thread, during `answer`."""
        news = self._news[-1:]
        self._news.clear()
        return news[0] if news else None

    def close(self) -> None:
        self._host.close()


@cache
def _actor_class() -> Any:
    # Ray puts an actor that asks for nothing on a random node, so this one asks for a byte.
    threads = {"progress": 1, "questions": 1}
    return _ray().remote(num_cpus=0, memory=1, concurrency_groups=threads)(_Actor)


class _Cpu:
    """Reserved while anything refers to it. If its node dies, Ray moves it when it can."""

    def __init__(self) -> None:
        self.group = _ray().util.placement_group([{"CPU": 1}])
        self.session = _session()
        weakref.finalize(self, _release, self.group, self.session, os.getpid())

    def node(self) -> str | None:
        table = _ray().util.placement_group_table(self.group)
        return table["bundles_to_node_id"][0] if table["state"] == "CREATED" else None


def _session() -> tuple[str, str] | None:
    """A program may disconnect from Ray and connect again, and old handles are then void."""
    if not _ray().is_initialized():
        return None
    context = _ray().get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _release(group: Any, session: Any, owner: int) -> None:
    if os.getpid() == owner and _session() == session:
        _ray().util.remove_placement_group(group)


_cpus: weakref.WeakValueDictionary[int, _Cpu] = weakref.WeakValueDictionary()


def _cpu(number: int) -> _Cpu:
    cpu = _cpus.get(number)
    if cpu is None or cpu.session != _session():
        cpu = _cpus[number] = _Cpu()
    return cpu


def _wait_for_cpus(cpus: list[_Cpu]) -> None:
    next_notice = time.monotonic() + _QUIET_SECONDS
    while missing := sum(cpu.node() is None for cpu in cpus):
        if time.monotonic() > next_notice:
            check_cpus(len(cpus))
            logger.log(f"Waiting for {missing} of {len(cpus)} CPUs that other work on Ray holds")
            next_notice += 60
        time.sleep(0.05)


class RayWorker:
    @staticmethod
    @contextmanager
    def room_for(n_workers: int) -> Iterator[None]:
        """Holds the CPUs until the workers that are made in the block do."""
        connect()
        held = {number: cpu for number, cpu in _cpus.items() if cpu.session == _session()}
        if not held.keys() >= set(range(n_workers)):
            check_cpus(n_workers)
        cpus = [_cpu(number) for number in range(n_workers)]
        try:
            _wait_for_cpus([cpu for number, cpu in enumerate(cpus) if number not in held])
            yield
        finally:
            cpus.clear()  # a traceback would keep them

    def __init__(self, number: int, indices: range, setup: bytes, timeout: float) -> None:
        ray = _ray()
        self._cpu: _Cpu | None = _cpu(number)
        self._session = _session()
        deadline = time.monotonic() + _QUIET_SECONDS
        while (node := self._cpu.node()) is None and time.monotonic() < deadline:
            time.sleep(0.05)
        if node is None:
            logger.log(f"The Ray cluster has no free CPU for worker {number}, so it shares one")
            strategy, self.where = "SPREAD", "Ray actor"
        else:
            strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, True)
            names = {each["NodeID"]: each["NodeManagerHostname"] for each in ray.nodes()}
            self.where = f"Ray actor on {names.get(node, node)}"
        path = [os.path.abspath(entry) for entry in sys.path]
        placed = _actor_class().options(scheduling_strategy=strategy)
        self._actor = placed.remote(indices, setup, path, os.getcwd())
        self.reply = self.arrived = self._progress = None
        self.send_actions(None)

    @staticmethod
    def publish(message: bytes) -> Any:
        """The weights enter the object store once, and cross to each node once."""
        return _ray().put(message)

    @staticmethod
    def wait(workers: Collection[Any], seconds: float) -> list[Any]:
        by_call = {call: worker for worker in workers for call in (worker.reply, worker.question)}
        if not _ray().wait(list(by_call), timeout=seconds)[0]:
            return []
        ready, _ = _ray().wait(list(by_call), num_returns=len(by_call), timeout=0)
        for call in ready:
            by_call[call].arrived = call
        return list(dict.fromkeys(by_call[call] for call in ready))

    def send(self, message: Any) -> None:
        self.reply, self._progress = self._actor.answer.remote(message), None

    def send_actions(self, message: bytes | None) -> None:
        call = self._actor.next_question.options(concurrency_group="questions")
        self.question = call.remote(message)

    def receive(self) -> tuple[str, Any]:
        call, self.arrived = self.arrived, None
        if call == self.reply:
            self.reply = None
        try:
            return pickle.loads(_ray().get(call))  # a copy, so its arrays can be written to
        except _ray().exceptions.RayError as error:
            raise WorkerLost(f"was lost: {_cause(error)}") from None

    def check(self, watched: bool) -> int | None:
        ray, steps = _ray(), None
        if self._progress is not None and ray.wait([self._progress], timeout=0)[0]:
            with suppress(ray.exceptions.RayError):  # the reply will tell of it
                steps = ray.get(self._progress)
            self._progress = None
        if watched and self._progress is None:
            self._progress = self._actor.progress.options(concurrency_group="progress").remote()
        return steps

    def dismiss(self) -> None:
        if self._is_reachable():
            self.reply = self._actor.close.remote()

    def end(self, deadline: float) -> None:
        if self._is_reachable():
            if self.reply is not None:
                _ray().wait([self.reply], timeout=max(0, deadline - time.monotonic()))
            _ray().kill(self._actor)
        self._actor = self.reply = self.question = self.arrived = self._progress = None
        self._cpu = None

    def _is_reachable(self) -> bool:
        return self._actor is not None and _session() == self._session


def _cause(error: Exception) -> str:
    """Ray's message on one line, without the indented lines that identify the actor."""
    lines = [line for line in str(error).splitlines() if line and not line[0].isspace()]
    return " ".join(lines).rstrip(".")
