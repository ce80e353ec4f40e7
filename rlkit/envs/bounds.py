"""The bounds of a Box, and the map to them from [-1, 1]."""

import numpy as np
from gymnasium import spaces

from rlkit.checks import InputError
from rlkit.envs.spaces import FlatSpace, Space, flat_space

_HUGE = 1e8


def finite_bounds(box: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Give `low` and `high` in float64, with infinity for a bound that only stands for it.

    That is one of 1e8 or more, such as the largest float32, unless the whole range lies out there
    as [2.4e9, 2.5e9] does.
    """
    low, high = box.low.astype(float), box.high.astype(float)
    no_low, no_high = (low <= -_HUGE) & (low / 1e4 <= high), (high >= _HUGE) & (high / 1e4 >= low)
    return np.where(no_low, -np.inf, low), np.where(no_high, np.inf, high)


def flat_bounds(space: Space) -> tuple[np.ndarray, np.ndarray]:
    """The `finite_bounds` of each flat column, each (flat_dim,). A discrete column has none."""
    space = flat_space(space)
    low, high = np.full(space.flat_dim, -np.inf), np.full(space.flat_dim, np.inf)
    for leaf, columns in space.leaves():
        if isinstance(leaf, spaces.Box):
            low[columns], high[columns] = map(np.ravel, finite_bounds(leaf))
    return low, high


def centre_and_radius(space: Space) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the radius of each flat column's range: 0 and 1 where a bound is missing."""
    low, high = flat_bounds(space)
    bounded = np.isfinite(low) & np.isfinite(high)
    low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
    return (high + low) / 2, (high - low) / 2


def real_ranges(space: FlatSpace) -> tuple[np.ndarray, np.ndarray]:
    """Give a centre and a radius, each (n_real,), for exploring the real columns of an action.

    With a bound missing, that is 1 around the allowed value nearest to 0.
    """
    centre, radius = centre_and_radius(space)
    real = np.r_[0:0, *(columns for kind, columns in space.parts() if kind == "real")]
    return np.clip(centre, *flat_bounds(space))[real], np.where(radius > 0, radius, 1.0)[real]


def require_finite_box(space: FlatSpace, user: str) -> tuple[np.ndarray, np.ndarray]:
    """Give the finite bounds of each column of a flat action, which `user` says that it needs."""
    if any(part.kind != "real" for part in space.parts()):
        other = "DQN or PPO" if isinstance(space, spaces.Discrete) else "PPO or TRPO"
        raise InputError(f"{user} needs actions in a Box, not in {space}; for those, use {other}")
    low, high = flat_bounds(space)
    if not np.isfinite([low, high]).all():
        raise InputError(
            f"{user} needs finite bounds on every action, which {space} lacks; give the Box "
            "bounds, as the env argument clip_actions does for a task of mjlab, or use PPO or TRPO"
        )
    return low, high
