"""Numbers that change as a run goes on."""

import math
from collections.abc import Sequence

from torch.optim import Optimizer

from rlkit.checks import InputError, check_float, check_positive
from rlkit.types import Schedule


def check_schedule(
    name: str, schedule: Schedule, at_least: float = 0, at_most: float = math.inf
) -> Schedule:
    if callable(schedule):
        check_float(f"{name} at progress 0", schedule(0.0), at_least, at_most)
        return schedule
    if not isinstance(schedule, list | tuple):
        return check_float(name, schedule, at_least, at_most)
    if not 1 <= len(schedule) <= 3:
        raise InputError(
            f"{name} takes a number, (start, end) or (start, end, share), not {schedule!r}"
        )
    ends = [check_float(name, value, at_least, at_most) for value in schedule[:2]]
    shares = [check_positive(f"the share of {name}", share, at_most=1) for share in schedule[2:]]
    return ends[0] if len(ends) == 1 else (*ends, *shares)


def value_at(schedule: Schedule, progress: float) -> float:
    if callable(schedule):
        return float(schedule(progress))
    if not isinstance(schedule, Sequence):
        return float(schedule)
    start, end, share = (*schedule, 1)[:3]
    return start + (end - start) * min(progress / share, 1)


def is_constant(schedule: Schedule) -> bool:
    return not (callable(schedule) or isinstance(schedule, list | tuple))


def follow_learning_rate(optimizer: Optimizer, before: float, now: float) -> float:
    """Move the optimizer's rates with a schedule that went from `before` to `now`. Returns `now`.

    One group of weights takes the new value, and several are all scaled by one factor. While the
    schedule stands still the optimizer is left alone, so a user's own rates or scheduler work.
    """
    groups = optimizer.param_groups if now != before else []
    for group in groups:
        if reference := before if len(groups) > 1 and before else float(groups[0]["lr"]):
            group["schedule_ratio"] = float(group["lr"]) / reference  # kept for a rate of 0
    for group in groups:
        group["lr"] = now * group.get("schedule_ratio", 1.0)
    return now
