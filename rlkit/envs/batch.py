"""`EnvBatch`: envs that are stepped with one call. The sampler knows no other kind of env."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rlkit.checks import InputError, check_limit
from rlkit.envs.spec import EnvSpec
from rlkit.envs.values import Task
from rlkit.types import Array

# The `options` of gymnasium's `reset` for each of the rows that are reset, or None for none.
ResetOptions = Sequence[Mapping[str, Any] | None] | None


class Step(NamedTuple):
    """What one step did to n rows of an `EnvBatch`.

    observations: flat, (n, obs_dim). Where an episode has ended, this is its true last one.
    rewards, terminated, truncated: (n,).
    infos: a dict of arrays with n rows. An optional mask under "_key" says which rows have "key".
    restarted: whether a row only began its next episode, which is not recorded as a step, (n,).
    """

    observations: Array
    rewards: Array
    terminated: Array
    truncated: Array
    infos: Any = None
    restarted: Array | None = None


class EnvBatch:
    """`num_envs` envs, called rows, that are held in arrays. Write `reset` and `step`.

    `spec` describes one row. The sampler resets a row when its episode ends or reaches the spec's
    time limit. The arrays may be NumPy's, or tensors on any one device, and may be reused. `rows`
    is always a NumPy array of row numbers, in ascending order.

    Draw from `np_random`, which the sampler seeds. Set `can_pause` if `step` may be given only some
    of the rows; the others then wait while the last episodes of a batch are finished.
    """

    can_pause = False

    def __init__(self, spec: EnvSpec, num_envs: int) -> None:
        check_limit("num_envs", num_envs, "n_envs")
        self.spec, self.num_envs = spec, num_envs

    @cached_property
    def np_random(self) -> np.random.Generator:
        """The generator to draw from. In a constructor, it follows from the seed of the shard."""
        return np.random.default_rng(np.random.randint(2**63, dtype=np.uint64))

    def reset(self, rows: np.ndarray, seed: int | None, options: ResetOptions) -> Array:
        """Begin new episodes in `rows`, and return their flat observations, (len(rows), obs_dim).

        There is a `seed`, for generators of your own, whenever no earlier episode goes on.
        """
        raise NotImplementedError(f"{type(self).__name__} must define reset(rows, seed, options)")

    def step(self, rows: np.ndarray, actions: Array) -> Step:
        """Take a step in `rows` with flat `actions`, (len(rows), action_dim).

        They are float32, within their bounds, and one-hot where they are discrete.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step(rows, actions)")

    def first_timesteps(self, rows: np.ndarray) -> np.ndarray | int:
        """The time steps at which the episodes of these rows have just begun."""
        return 0

    def states(self, rows: np.ndarray) -> Array | None:
        """What a critic may know beyond the observations, (len(rows), ...); or None."""
        return None

    def sample_tasks(self, n: int) -> Sequence[Task]:
        """Draw `n` tasks, for meta-learning."""
        raise InputError(f"{type(self).__name__} has no tasks: add sample_tasks and set_tasks")

    def set_tasks(self, tasks: Sequence[Task]) -> None:
        """Give each row its task for the episodes that follow."""
        raise InputError(f"{type(self).__name__} has no tasks: add sample_tasks and set_tasks")

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method for `sampler.call`, and return a result for each row."""
        return [call_or_read(self, name, *args, **kwargs)] * self.num_envs

    def set(self, name: str, value: Any) -> None:
        """Set an attribute for `sampler.set`."""
        setattr(self, name, value)

    def close(self) -> None:
        """Free what the envs hold."""


def call_or_read(holder: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """The result of an env's method, or the value of its attribute."""
    if not hasattr(holder, name):
        raise InputError(f"the env has no method {name!r}")
    return found(*args, **kwargs) if callable(found := getattr(holder, name)) else found


class BatchWrapper(EnvBatch):
    """A wrapper changes what the `inner` batch takes or gives in its resets and steps."""

    def __init__(self, inner: EnvBatch) -> None:
        self.inner, self.spec = inner, inner.spec
        self.num_envs, self.can_pause = inner.num_envs, inner.can_pause

    def reset(self, rows: np.ndarray, seed: int | None, options: ResetOptions) -> Array:
        return self.inner.reset(rows, seed, options)

    def step(self, rows: np.ndarray, actions: Array) -> Step:
        return self.inner.step(rows, actions)

    def first_timesteps(self, rows: np.ndarray) -> np.ndarray | int:
        return self.inner.first_timesteps(rows)

    def states(self, rows: np.ndarray) -> Array | None:
        return self.inner.states(rows)
