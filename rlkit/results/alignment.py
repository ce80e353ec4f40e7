"""The runs of a group at common x values. report-statistics.js does the same for the page."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlkit.results.series import Series

# Seeds rarely begin and end on the very same step. This share of the axis is not worth showing.
SLACK = 0.02


class Aligned(NamedTuple):
    x: np.ndarray  # (points,)
    values: np.ndarray  # (points, runs), with nan where a run has no value
    measured: np.ndarray  # (points, runs): whether the point lies within the run's own rows


def align(series: Sequence[Series], held: Sequence[bool], max_points: int) -> Aligned:
    """Interpolate each run linearly. One that is `held` keeps its last value to the end.

    The last point has the final value of each run that gets that far, as the table has.
    """
    if len(series) == 1:
        return Aligned(series[0].x, series[0].y[:, None], np.full((len(series[0].x), 1), True))
    starts, ends = (np.array([run.x[row] for run in series]) for row in (0, -1))
    slack = SLACK * (ends.max() - starts.min())
    first = starts[starts <= starts.min() + slack].max()
    last = ends[ends >= ends.max() - slack].min()
    grid = np.unique(np.concatenate([run.x for run in series]))
    grid = grid[(first <= grid) & (grid <= last)]
    if len(grid) > max_points:
        picks = np.linspace(0, len(grid) - 1, max_points).round().astype(int)
        grid = np.union1d(grid[picks], [min(starts.max(), last), max(ends.min(), first)])
    values = np.stack([np.interp(grid, *run, left=np.nan) for run in series], 1)
    values[-1] = [run.y[-1] for run in series]
    ended = grid[:, None] > ends
    values[ended & ~np.array(held)] = np.nan
    return Aligned(grid, values, np.isfinite(values) & ~ended)
