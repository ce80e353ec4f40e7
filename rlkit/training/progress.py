"""How far a run has come: its length, its clock, and the console's progress bar."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any, Protocol

from rlkit import logger
from rlkit.checks import InputError, check_int, check_optional_int
from rlkit.logger.console import progress_bar
from rlkit.logger.csv_output import Row
from rlkit.logger.state import state as logger_state
from rlkit.logger.table import read_cells
from rlkit.run.context import current
from rlkit.run.directory import is_pruning, resume_command

# Called as `callback(algo, itr, row)` in each iteration. A true result stops the run.
Callback = Callable[[Any, int, dict[str, Any]], object]


class Counters(Protocol):
    """An algorithm's counts of iterations and of env steps, and the limits of both."""

    current_itr: int
    total_env_steps: int
    n_itr: int | None
    n_timesteps: int | None


class _Default(int):
    """A default that can be told from the same number passed by hand."""


DEFAULT_N_ITR = _Default(500)


def check_length(n_itr: int | None, n_timesteps: int | None) -> tuple[int | None, int | None]:
    """Check a run's length. The default of `n_itr` does not apply when `n_timesteps` is given."""
    n_timesteps = check_optional_int("n_timesteps", n_timesteps)
    is_unlimited = n_timesteps and (n_itr is None or isinstance(n_itr, _Default))
    return None if is_unlimited else check_int("n_itr", n_itr), n_timesteps


def is_reached(done: Sequence[int], length: Sequence[int | None]) -> bool:
    """Whether either count has reached its limit. Both pairs are (iterations, env steps)."""
    return any(count >= (limit or math.inf) for count, limit in zip(done, length, strict=True))


class RunLength:
    """A run's progress towards its length, which is a pair (n_itr, n_timesteps)."""

    # Within an iteration, the env steps before the batch that is being learnt from.
    learnt_steps: int | None = None

    def __init__(self, length: tuple[int | None, int | None]) -> None:
        self.horizon = length  # schedules keep to it, even if a resume makes the run longer
        self.stopped_under: list[Any] | None = None  # its length and callbacks, if it stopped early

    def progress(self, iterations: int, env_steps: int) -> float:
        """The share of the horizon that is done. A batch counts once it has been learnt from."""
        counts = iterations, env_steps if self.learnt_steps is None else self.learnt_steps
        return min(1, max(n / end for n, end in zip(counts, self.horizon, strict=True) if end))

    def state_dict(self) -> dict[str, Any]:
        return {"horizon": self.horizon, "stop": self.stopped_under}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.horizon, self.stopped_under = state["horizon"], state["stop"]


def check_callbacks(callbacks: object) -> list[Callback]:
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks must be a list of functions of (algo, itr, row)")
    return list(callbacks)


def call_back(callbacks: Sequence[Callback], algo: object, itr: int) -> bool:
    """Call each callback with the row as it is by then. Returns whether one asks to stop."""
    read_cells(logger_state().row)
    answers = [bool(callback(algo, itr, dict(logger_state().row))) for callback in callbacks]
    return any(answers)


class Pruning:
    """Holds a callback's `TrialPruned` back, until the row and the snapshot are written."""

    def __init__(self) -> None:
        self.error: Exception | None = None

    def watching(self, callback: Callback) -> Callback:
        """Wrap the callback, so that it asks to stop where it would raise that."""

        def call(algo: object, itr: int, row: Row) -> object:
            try:
                return callback(algo, itr, row)
            except Exception as error:
                if not is_pruning(error):
                    raise
                self.error = error
                return True

        return call


class Clock:
    """Times the iterations across resumes. As a callback, it records `Time` and `ItrTime`."""

    started_at = 0.0

    def __init__(self) -> None:
        self.seconds = 0.0  # of training, until `started_at`

    def begin_row(self, itr: int, env_steps: int) -> None:
        self.started_at = perf_counter()
        # Traced code is recorded anew in each iteration, so that a resumed run does the same.
        logger_state().iteration = object()
        logger.record_tabular("Iteration", itr)
        logger.record_tabular("TotalEnvSteps", env_steps)  # to fix the column's place in the row

    def __call__(self, algo: object, itr: int, row: Row) -> None:
        elapsed = perf_counter() - self.started_at
        logger.record_tabular("Time", self.seconds + elapsed)
        logger.record_tabular("ItrTime", elapsed)

    def add_elapsed_time(self) -> None:
        now = perf_counter()
        self.seconds, self.started_at = self.seconds + now - self.started_at, now

    def state_dict(self) -> dict[str, float]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.seconds = state["seconds"]


@contextmanager
def training_bar(algo: Counters, share_done: Callable[[], float]) -> Iterator[Callback]:
    """Show a progress bar, and give the callback that moves it once an iteration is counted."""
    newest_return = math.nan

    def position() -> tuple[float, str]:
        shown = "no return yet" if math.isnan(newest_return) else f"return {newest_return:.5g}"
        return min(1, share_done()), f"{algo.total_env_steps:,} steps, {shown}"

    def advance(algo: Counters, itr: int, row: Row) -> None:
        nonlocal newest_return
        value = row.get("AverageReturn", row.get("EvalAverageReturn"))
        if isinstance(value, int | float) and not math.isnan(value):  # nan: no episode has ended
            newest_return = value
        update(*position())

    with progress_bar(*position()) as update:
        yield advance


def describe_finish(algo: Counters, has_reached_length: bool, name: str, longer: int) -> str:
    """Say why `train()` has nothing to do, and that it goes on if `name` is set to `longer`."""
    if run := current().directory:
        command = f"{resume_command(run.path, run.metadata)} --{name.replace('_', '-')} {longer}"
        advice = f"resume it with a larger {name}, as in `{command}`"
    else:
        advice = f"set a larger length, as in algo.{name} = {longer}, and call train() again"
    cause = "" if has_reached_length else ", when a callback or target_return stopped it"
    return (
        f"{type(algo).__name__} has already finished, after {algo.current_itr:,} iterations and "
        f"{algo.total_env_steps:,} env steps{cause}. To go on, {advice}"
    )
