"""What the loop tells the user of its progress."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rlkit.logger.console import progress_bar
from rlkit.run.context import current
from rlkit.run.directory import resume_command


@contextmanager
def training_bar(algo: Any) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function to call with each row, once the algorithm has counted that iteration."""
    newest_return = math.nan

    def position() -> tuple[float, str]:
        pairs = (algo.current_itr, algo.n_itr), (algo.total_env_steps, algo.n_timesteps)
        done = min(1, max(count / end for count, end in pairs if end))
        shown = "no return yet" if math.isnan(newest_return) else f"return {newest_return:.5g}"
        return done, f"{algo.total_env_steps:,} steps, {shown}"

    def advance(row: dict[str, Any]) -> None:
        nonlocal newest_return
        value = row.get("AverageReturn")
        if isinstance(value, int | float) and not math.isnan(value):  # nan: no episode has ended
            newest_return = value
        update(*position())

    with progress_bar(*position()) as update:
        yield advance


def describe_finish(algo: Any, has_reached_length: bool) -> str:
    """Why `train()` has nothing to do, and how to go on."""
    is_by_steps = algo.n_itr is None or algo.total_env_steps >= (algo.n_timesteps or math.inf)
    name = "n_timesteps" if is_by_steps else "n_itr"
    longer = 2 * max(getattr(algo, name), algo.total_env_steps if is_by_steps else algo.current_itr)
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
