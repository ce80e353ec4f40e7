"""Statistics over runs, each with a percentile bootstrap interval."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import numpy as np

from rlkit.checks import InputError, check_choice, check_float

STATISTICS = {"mean": "mean", "iqm": "interquartile mean"}
N_RESAMPLES, SEED = 4000, 0
MAX_EXHAUSTIVE = 5  # with so few runs, the bootstrap takes every possible resample


def check_estimate(statistic: str, confidence: float) -> None:
    check_choice("statistic", statistic, STATISTICS)
    if not 0 <= check_float("confidence", confidence) < 1:
        raise InputError(f"confidence must be a share such as 0.95, not {confidence!r}")


def _middle(n: int, statistic: str) -> slice:
    cut = n // 4 if statistic == "iqm" else 0
    return slice(cut, n - cut)


@lru_cache(maxsize=8)
def _weights(n: int, statistic: str) -> np.ndarray:
    """The weights, (n, resamples), that turn sorted values into each resample's statistic."""
    if n <= MAX_EXHAUSTIVE:
        ranks = np.array(list(product(range(n), repeat=n)))
    else:
        ranks = np.random.default_rng(SEED).integers(n, size=(N_RESAMPLES, n))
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
            result[1:, points] = _bounds(samples @ _weights(n, statistic), confidence).T
    return result


def _bounds(resampled: np.ndarray, confidence: float) -> np.ndarray:
    """The percentiles, (..., 2), of a statistic of (..., resamples)."""
    tail = int((1 - confidence) / 2 * resampled.shape[-1])
    return np.sort(resampled)[..., [tail, -1 - tail]]


def stratified_iqm(scores: Sequence[np.ndarray], confidence: float) -> np.ndarray:
    """The interquartile mean of all runs and its bounds, (3, points).

    `scores` has an array of (points, runs) for each env. A resample draws each env's runs from
    that env alone (Agarwal et al., 2021). With one run in each env there is no interval.
    """
    pooled = np.concatenate([np.sort(env_scores) for env_scores in scores], axis=1)
    sizes = [env_scores.shape[1] for env_scores in scores]
    middle = _middle(sum(sizes), "iqm")
    result = np.full((3, len(pooled)), np.nan)
    result[0] = np.sort(pooled)[:, middle].mean(1)
    if confidence and max(sizes) > 1:
        rng, starts = np.random.default_rng(SEED), np.cumsum([0, *sizes[:-1]])
        draws = [rng.integers(n, size=(N_RESAMPLES, n)) for n in sizes]
        resamples = np.hstack(draws) + np.repeat(starts, sizes)
        for point, values in enumerate(pooled):
            result[1:, point] = _bounds(np.sort(values[resamples])[:, middle].mean(1), confidence)
    return result


@lru_cache(maxsize=256)
def _shares(n: int, stream: int) -> np.ndarray:
    """Each run's share in each resample, (resamples, n). Streams are independent of each other."""
    return np.random.default_rng([SEED, stream]).multinomial(n, np.full(n, 1 / n), N_RESAMPLES) / n


def probability_of_improvement(
    pairs: Sequence[tuple[np.ndarray, np.ndarray]], confidence: float
) -> tuple[float, float, float]:
    """The probability that a run of one group scores above a run of another, and its bounds.

    `pairs` has the two groups' scores for each env. The result is the mean over envs of the
    Mann-Whitney statistic, in which a tie counts half (Agarwal et al., 2021).
    """
    ordered = [(np.sort(ours)[:, None], np.sort(theirs)) for ours, theirs in pairs]
    wins = [(ours > theirs) + (ours == theirs) / 2 for ours, theirs in ordered]
    # Rounded, so that an even match is exactly 0.5 from either side.
    probability = round(float(np.mean([env_wins.mean() for env_wins in wins])), 12)
    if not confidence or all(env_wins.size == 1 for env_wins in wins):
        return probability, np.nan, np.nan
    resampled = [
        (_shares(w.shape[0], 2 * env) @ w * _shares(w.shape[1], 2 * env + 1)).sum(1)
        for env, w in enumerate(wins)
    ]
    low, high = _bounds(np.mean(resampled, 0), confidence).clip(0, 1).tolist()
    return probability, low, high
