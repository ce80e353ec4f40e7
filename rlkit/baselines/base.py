"""What the built-in baselines share, and how any baseline's values become advantages."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from rlkit.arrays import arange_like, is_tensor, library_of, like, map_leaves, on_host, take
from rlkit.baselines.inputs import Inputs
from rlkit.checks import InputError, check_float
from rlkit.data.advantages import generalized_advantages, one_per_step
from rlkit.data.paths import LAST_ROWS, PathBatch
from rlkit.data.samples_data import without_partial_state
from rlkit.envs.recipe import EnvRecipe, as_spec
from rlkit.envs.spec import EnvSpec
from rlkit.types import Array, Baseline, Path, PlainData

Steps = Mapping[str, Any]  # arrays with a row for each step, under the keys of a path


class BatchedBaseline:
    """A baseline that values all paths in one call. A subclass writes `fit` and `predict_steps`."""

    env_spec: EnvSpec
    value_inputs = Inputs()

    def predict(self, path: Path) -> np.ndarray:
        """Return the value of each step of the path, (T,)."""
        return on_host(self.predict_steps(path))

    def predict_steps(self, steps: Steps) -> Array:
        """The value of each step, (N,), from arrays or tensors (N, ...) under a path's keys."""
        raise NotImplementedError(f"{type(self).__name__} must define predict(path)")


class ZeroBaseline(BatchedBaseline, PlainData):
    """Values every state at 0."""

    def __init__(self, env_spec: EnvSpec | EnvRecipe) -> None:
        self.env_spec = as_spec(env_spec)

    def fit(self, paths: list[Path]) -> None:
        pass

    def predict_steps(self, steps: Steps) -> Array:
        return np.zeros(len(timesteps_of(steps)))

    def to_plain_data(self) -> dict[str, Any]:
        return {"env_spec": self.env_spec}

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        return cls(plain["env_spec"])


def compute_advantages(
    paths: Sequence[Path],
    baseline: Baseline,
    discount: float,
    gae_lambda: float,
    rewards: Sequence[Array] | None = None,
    bootstrap_truncated: bool = True,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The advantages and the returns of the paths: two lists with an array (T,) for each.

        A[t] = sum over k of (discount * gae_lambda)^k * (r + discount * V(next) - V)[t + k]
        returns = A + V

    `rewards`, an array for each path, takes the place of the paths' own. After a termination
    V(next) is 0, and after a time limit too unless `bootstrap_truncated`. The paths and the
    baseline are left as they are.
    """
    batch = PathBatch.from_paths(paths)
    if rewards is not None and len(rewards) != len(batch):
        raise InputError(f"rewards has {len(rewards)} entries for {len(batch)} paths")
    if not batch:
        return [], []
    joined = batch.steps["rewards"] if rewards is None else join_rewards(batch, rewards)
    advantages, returns = advantages_and_returns(
        batch, joined, baseline, discount, gae_lambda, bootstrap_truncated
    )
    edges = batch.stops[:-1]
    return np.split(on_host(advantages), edges), np.split(on_host(returns), edges)


def join_rewards(paths: PathBatch, rewards: Sequence[Array]) -> np.ndarray:
    """Check an array of rewards (T,) for each path, and join them, (N,)."""
    pairs = zip(rewards, paths.lengths.tolist(), strict=True)
    return np.concatenate([on_host(one_per_step(part, n, "the rewards")) for part, n in pairs])


def advantages_and_returns(
    paths: PathBatch,
    rewards: Array,
    baseline: Baseline,
    discount: float,
    gae_lambda: float,
    bootstrap_truncated: bool,
) -> tuple[Array, Array]:
    """Estimate the advantages and the returns of `rewards`, as arrays (N,) of the batch's kind."""
    discount = check_float("discount", discount, 0, 1)
    gae_lambda = check_float("gae_lambda", gae_lambda, 0, 1)
    ends = paths.terminated if bootstrap_truncated else paths.terminated | paths.truncated
    steps = _OneStepLonger(paths)
    rewards = like(ends, one_per_step(rewards, len(steps.own_rows), "the rewards"))
    what = f"the predictions of {type(baseline).__name__}"
    if getattr(baseline.predict, "__func__", None) is BatchedBaseline.predict:
        assert isinstance(baseline, BatchedBaseline)
        predicted = one_per_step(baseline.predict_steps(steps), len(steps.source_rows), what)
    else:
        predicted = np.concatenate(list(_predicted_path_by_path(paths, ends, baseline, what)))
    predicted = like(ends, predicted)
    predicted[steps.added_rows] *= ~ends
    values, next_values = take(predicted, steps.own_rows), take(predicted, steps.own_rows + 1)
    advantages = generalized_advantages(
        rewards, values, next_values, steps.stops, discount, gae_lambda
    )
    return advantages, advantages + values


def reads_states(baseline: Baseline) -> bool:
    """Whether a baseline needs the env's states. A user's class says so in its `inputs`."""
    inputs = getattr(baseline, "inputs", ())
    names = [*inputs] if isinstance(inputs, list | tuple) else [inputs]
    names += baseline.value_inputs.keys if isinstance(baseline, BatchedBaseline) else ()
    return any(isinstance(name, str) and name == "states" for name in names)


def timesteps_of(steps: Steps) -> Array:
    """Each step's number in its episode, (T,). A path that has none begins at 0."""
    if (timesteps := steps.get("timesteps")) is None:
        return np.arange(len(steps["observations" if "observations" in steps else "states"]))
    return timesteps if is_tensor(timesteps) else np.asarray(timesteps)


def timesteps_in(paths: PathBatch) -> Array:
    """Each step's number in its episode, for all the paths, (N,)."""
    timesteps = paths.steps.get("timesteps")
    return np.concatenate(list(map(timesteps_of, paths))) if timesteps is None else timesteps


class _OneStepLonger(Mapping[str, Any]):
    """The steps of a batch with one more after each path, (N + P, ...), made as they are read.

    The added step has the path's last observation and state. Other keys repeat the step before it.
    """

    def __init__(self, paths: PathBatch) -> None:
        self.paths, self.steps, self.stops = paths, paths.steps, paths.stops
        self.path_index, self._made = paths.path_index, dict[str, Any]()
        n_steps, n_paths = paths.n_steps, len(paths)
        numbers = arange_like(self.path_index, n_paths)
        self.own_rows = arange_like(numbers, n_steps) + self.path_index
        self.added_rows = like(numbers, self.stops) + numbers
        is_own = library_of(numbers).ones_like(arange_like(numbers, n_steps + n_paths))
        is_own[self.added_rows] = 0
        self.source_rows = is_own.cumsum(0) - 1

    def __getitem__(self, key: str) -> Any:
        if key not in self._made:
            self._made[key] = self._longer(key)
        return self._made[key]

    def _longer(self, key: str) -> Any:
        if key == "path_index":
            return take(self.path_index, self.source_rows)
        column = timesteps_in(self.paths) if key == "timesteps" else self.steps[key]
        column = without_partial_state(column) if key == "agent_infos" else column
        longer = map_leaves(lambda array: take(array, self.source_rows), column)
        if key == "timesteps":
            longer[self.added_rows] += 1
        elif key in LAST_ROWS:
            longer[self.added_rows] = self.paths.last_rows(key)
        return longer

    def __contains__(self, key: object) -> bool:
        return key in ("timesteps", "path_index") or key in self.steps

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.steps, "timesteps", "path_index"]))

    def __len__(self) -> int:
        return len(list(iter(self)))


def _predicted_path_by_path(
    paths: PathBatch, ends: Array, baseline: Baseline, what: str
) -> Iterator[np.ndarray]:
    """Ask a user's `predict` for the values of each path's steps and of what follows, (T + 1,)."""
    for path, has_ended in zip(paths, ends.tolist(), strict=True):
        n = len(path["rewards"]) + (not has_ended)
        values = baseline.predict(path if has_ended else _path_one_step_longer(path))
        values = on_host(one_per_step(values, n, what))
        yield np.append(values, 0) if has_ended else values


def _path_one_step_longer(path: Path) -> Path:
    """The added step has the last observation and state, and no reward. Other keys repeat."""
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
            longer |= {key: np.concatenate([path[key], [path[last]]]), last: path[last]}
    return longer | {
        "rewards": np.append(path["rewards"], 0),
        "timesteps": np.append(timesteps_of(path), timesteps_of(path)[-1] + 1),
    }
