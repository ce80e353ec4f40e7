"""The mean or the interquartile mean over seeds, with a percentile bootstrap interval."""

from functools import lru_cache
from itertools import product

import numpy as np

from rlkit.checks import InputError, check_choice, check_float

STATISTICS = {"mean": "mean", "iqm": "interquartile mean"}
N_RESAMPLES = 4000


def check_estimate(statistic: str, confidence: float) -> None:
    check_choice("statistic", statistic, STATISTICS)
    if not 0 <= check_float("confidence", confidence) < 1:
        raise InputError(f"confidence must be a share such as 0.95, not {confidence!r}")


def _middle(n: int, statistic: str) -> slice:
    cut = n // 4 if statistic == "iqm" else 0
    return slice(cut, n - cut)


@lru_cache(maxsize=8)
def _weights(n: int, statistic: str) -> np.ndarray:
    """(n, resamples). Either statistic of a resample is a weighted sum of the sorted values."""
    if n <= 5:  # few enough to take every possible resample
        ranks = np.array(list(product(range(n), repeat=n)))
    else:
        ranks = np.random.default_rng(0).integers(n, size=(N_RESAMPLES, n))
    kept = np.sort(ranks)[:, _middle(n, statistic)]
    weights = np.zeros((n, len(kept)))
    np.add.at(weights, (kept, np.arange(len(kept))[:, None]), 1 / kept.shape[1])
    return weights


def estimate(values: np.ndarray, statistic: str, confidence: float) -> np.ndarray:
    """The statistic and its lower and upper bounds, (3, points), for `values` of (points, runs).

    nan stands for a run that has no value at a point. One value has no interval.
    """
    ordered, counts = np.sort(values), np.isfinite(values).sum(1)
    result = np.full((3, len(values)), np.nan)
    for n in np.unique(counts[counts > 0]).tolist():
        points = counts == n
        samples = ordered[points, :n]
        result[0, points] = samples[:, _middle(n, statistic)].mean(1)
        if n > 1 and confidence:
            resampled = np.sort(samples @ _weights(n, statistic))
            tail = int((1 - confidence) / 2 * resampled.shape[1])
            result[1:, points] = resampled[:, [tail, -1 - tail]].T
    return result
