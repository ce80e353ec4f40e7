"""The runs of a group at common x values."""

from collections.abc import Sequence

import numpy as np

from rlkit.results.series import Series

# Seeds rarely begin and end on the very same step. This share of the axis is not worth showing.
_SLACK = 0.02


def align(series: Sequence[Series], max_points: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Interpolate each run linearly. The last point has each run's final value, as the table has.

    A run that stops short keeps its last value, or one lucky seed would stand for them all.
    Returns x, the values as (points, runs), and whether each point lies within all runs' rows.
    """
    if len(series) == 1:
        return series[0].x, series[0].y[:, None], np.full(len(series[0].x), True)
    starts, ends = (np.array([run.x[row] for run in series]) for row in (0, -1))
    slack = _SLACK * (ends.max() - starts.min())
    first = starts[starts <= starts.min() + slack].max()
    last = ends[ends >= ends.max() - slack].min()
    grid = np.unique(np.concatenate([run.x for run in series]))
    grid = grid[(first <= grid) & (grid <= last)]
    if len(grid) > max_points:
        picks = np.linspace(0, len(grid) - 1, max_points).round().astype(int)
        grid = np.union1d(grid[picks], [min(starts.max(), last), max(ends.min(), first)])
    values = np.stack([np.interp(grid, *run, left=np.nan) for run in series], 1)
    values[-1] = [run.y[-1] for run in series]
    return grid, values, (starts.max() <= grid) & (grid <= ends.min())
