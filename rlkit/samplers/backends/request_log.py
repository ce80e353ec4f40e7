"""What brings a new worker to where a lost one was: a checkpoint, and the requests since.

A checkpoint holds the running episodes' actions, so one after every request would cost more than
the small batches of A2C or DQN do. Requests are deterministic, so repeating them is as good.
"""

import time
from collections.abc import Callable
from typing import Any

from rlkit.samplers.calls import CallHistory

_MAX_SECONDS = 2.0
_MAX_BYTES = 2**25


class RequestLog:
    def __init__(self) -> None:
        self._build: tuple[Any, ...] | None = None
        self._checkpoint: list[Any] | None = None  # the envs' states, worker by worker
        self._calls, self._calls_at_checkpoint = CallHistory(), CallHistory()
        self._requests: list[bytes] = []
        self._bytes, self._since = 0, time.monotonic()

    def add(self, name: str, seed: int, args: tuple[Any, ...], message: bytes) -> None:
        """Note a request that every worker has answered."""
        if name == "build":
            recipe, env_seed, _, calls = args
            self._build, self._calls = (seed, recipe, env_seed), CallHistory(**calls.as_dict())
        elif name == "call":
            self._calls.add(*args)
        self._requests.append(message)
        self._bytes += len(message)

    def is_long(self) -> bool:
        return self._bytes > _MAX_BYTES or time.monotonic() - self._since > _MAX_SECONDS

    def begin_again(self, checkpoint: list[Any]) -> None:
        self._calls.forget_unneeded([state for share in checkpoint for state in share])
        self._checkpoint, self._calls_at_checkpoint = (
            checkpoint,
            CallHistory(**self._calls.as_dict()),
        )
        self._requests, self._bytes, self._since = [], 0, time.monotonic()

    def history(self, number: int, indices: range, pack: Callable[..., bytes]) -> list[bytes]:
        """The messages for a new worker. The first, if there is any, is a `build`."""
        if self._checkpoint is None or self._build is None:
            return list(self._requests)
        seed, recipe, env_seed = self._build
        states = dict(zip(indices, self._checkpoint[number], strict=True))
        build = pack("build", seed, (recipe, env_seed, states, self._calls_at_checkpoint))
        return [build, *self._requests]
