"""How long a run goes on, and how far it has come."""

import math
from collections.abc import Sequence
from typing import Any

from rlkit.checks import check_int, check_optional_int


class _Default(int):
    """A default that can be told from the same number passed by hand."""


DEFAULT_N_ITR = _Default(500)


def check_length(n_itr: Any, n_timesteps: Any) -> tuple[int | None, int | None]:
    """The default of `n_itr` does not apply when `n_timesteps` is given."""
    n_timesteps = check_optional_int("n_timesteps", n_timesteps)
    is_unlimited = n_timesteps and (n_itr is None or isinstance(n_itr, _Default))
    return None if is_unlimited else check_int("n_itr", n_itr), n_timesteps


def is_reached(done: Sequence[int], length: Sequence[int | None]) -> bool:
    """Whether either count has reached its limit. Both pairs are (iterations, env steps)."""
    return any(count >= (limit or math.inf) for count, limit in zip(done, length, strict=True))


class RunLength:
    """A run's progress towards its length, which is a pair (n_itr, n_timesteps)."""

    def __init__(self, length: tuple[int | None, int | None]) -> None:
        self.horizon = length  # schedules keep to it, even if a resume makes the run longer
        self.pending_steps = 0  # those of the batch that is being learnt from
        self.stopped_under: list[Any] | None = None  # its length and callbacks, if it stopped early

    def progress(self, iterations: int, env_steps: int) -> float:
        """From 0 to 1. A batch counts once it has been learnt from, so the first update is at 0."""
        counts = iterations, env_steps - self.pending_steps
        return min(1, max(n / end for n, end in zip(counts, self.horizon, strict=True) if end))

    def state_dict(self) -> dict[str, Any]:
        return {"horizon": self.horizon, "pending": self.pending_steps, "stop": self.stopped_under}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.horizon, self.pending_steps = state["horizon"], state["pending"]
        self.stopped_under = state["stop"]
