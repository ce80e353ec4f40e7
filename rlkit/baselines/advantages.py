"""Generalised advantage estimation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlkit.baselines.base import StateBaseline, timesteps_of
from rlkit.baselines.inputs import LAST_ROWS, reads_states, require_key
from rlkit.baselines.shared import predict_each
from rlkit.checks import InputError, check_float
from rlkit.types import Baseline, Path


def compute_advantages(
    paths: Sequence[Path],
    baseline: Baseline,
    discount: float,
    gae_lambda: float,
    rewards: Sequence[Any] | None = None,
    bootstrap_truncated: bool = True,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The advantages and the returns of the paths: two lists with an array (T,) for each.

        A[t] = sum over k of (discount * gae_lambda)^k * (r + discount * V(next) - V)[t + k]
        returns = A + V

    `rewards`, an array for each path, takes the place of the paths' own. After a termination
    V(next) is 0, and after a time limit too unless `bootstrap_truncated`. The paths and the
    baseline are left as they are.
    """
    discount = check_float("discount", discount, 0, 1)
    decay = discount * check_float("gae_lambda", gae_lambda, 0, 1)
    if rewards is None:
        rewards = [path["rewards"] for path in paths]
    if len(rewards) != len(paths):
        raise InputError(f"rewards has {len(rewards)} entries for {len(paths)} paths")
    goes_on = [
        not path["terminals"][-1] and (bootstrap_truncated or not path["truncated"])
        for path in paths
    ]
    advantages, returns = [], []
    for path, r, values in zip(paths, rewards, _values(paths, baseline, goes_on), strict=True):
        r = _per_step(r, len(path["rewards"]), "the rewards")
        advantages.append(discounted_sums(r + discount * values[1:] - values[:-1], decay))
        returns.append(advantages[-1] + values[:-1])
    return advantages, returns


def discounted_sums(values: np.ndarray, discount: float) -> np.ndarray:
    """result[t] = sum over k of discount^k * values[t + k]"""
    total = 0.0
    sums = [total := value + discount * total for value in values[::-1].tolist()]
    return np.array(sums[::-1])


def _per_step(values: Any, n: int, what: str) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu().numpy()
    array = np.asarray(values, dtype=float)
    if array.shape not in ((n,), (n, 1)):
        raise InputError(f"{what} must have one number for each of {n} steps, not {array.shape}")
    if not np.isfinite(array).all():
        raise InputError(f"{what} hold a nan or an infinite number")
    return array.reshape(n)


def _values(paths: Sequence[Path], baseline: Baseline, goes_on: list[bool]) -> list[np.ndarray]:
    """For each path, the values of its T steps and of what comes after them."""
    what = f"the predictions of {type(baseline).__name__}"
    keys = list(LAST_ROWS) if reads_states(baseline) else ["observations"]
    if paths and getattr(baseline.predict, "__func__", None) is StateBaseline.predict:
        # It looks at each step alone, so one call serves for all paths.
        steps = [x for p in paths for t in [timesteps_of(p)] for x in (t, t[-1:] + 1)]
        inputs = {key: _with_last_rows(paths, key) for key in keys}
        joined = baseline.predict(inputs | {"timesteps": np.concatenate(steps)})
        stops = np.cumsum([len(path["rewards"]) + 1 for path in paths])
        joined = _per_step(joined, stops[-1], what)
        joined[stops - 1] *= goes_on
        return np.split(joined, stops[:-1])
    longer = [_one_step_longer(p) if on else p for p, on in zip(paths, goes_on, strict=True)]
    values = []
    for path, predicted, bootstrapped in zip(
        paths, predict_each(baseline, longer), goes_on, strict=True
    ):
        predicted = _per_step(predicted, len(path["rewards"]) + bootstrapped, what)
        values.append(predicted if bootstrapped else np.append(predicted, 0))
    return values


def _with_last_rows(paths: Sequence[Path], key: str) -> np.ndarray:
    """Each path's observations or states, followed by the one after its last step."""
    for path in paths:
        require_key(path, key)
        require_key(path, LAST_ROWS[key])
    return np.concatenate([x for path in paths for x in (path[key], path[LAST_ROWS[key]][None])])


def _one_step_longer(path: Path) -> Path:
    """The new step has the last observation and state, and no reward. Other keys repeat."""
    n = len(path["rewards"])

    def padded(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: padded(item) for key, item in value.items()}
        if isinstance(value, list) and len(value) == n:
            return value + value[-1:]
        per_step = getattr(value, "shape", ())[:1] == (n,)  # an array or a tensor
        return value[[*range(n), n - 1]] if per_step else value

    longer = padded(path)
    for key, last in LAST_ROWS.items():
        if last in path:
            longer |= {key: _with_last_rows([path], key), last: path[last]}
    return longer | {
        "rewards": np.append(path["rewards"], 0),
        "timesteps": np.append(timesteps_of(path), timesteps_of(path)[-1] + 1),
    }
