"""The contracts between rlkit's packages.

Shapes are written with N for the steps of a batch, T for those of one path, and obs_dim and
action_dim for the columns of a flat observation and a flat action.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

if TYPE_CHECKING:  # workers import this module, and must not import torch
    from torch.distributions import Distribution

# NumPy's array for an env on the host, and torch's tensor for an env that returns tensors. Code
# that takes either uses the operators that they share, and rlkit.arrays for the rest.
Array: TypeAlias = Any

# Arrays that have a row for each step or for each env, by name. A value may be such a dict itself.
Columns: TypeAlias = dict[Any, Any]

# Consecutive steps of one episode, as NumPy arrays: `observations` (T, obs_dim), `actions`
# (T, action_dim), `rewards`, `terminals` and `timesteps` (T,), and the dicts `env_infos` and
# `agent_infos`. `last_observation` (obs_dim,) follows the last step, and `truncated` says that a
# time limit ended the episode there. On request, it also has the env's `states` (T, state_dim) and
# `last_state`.
Path = dict[str, Any]

# The steps of many paths, joined into tensors of N rows under the same keys, with `advantages`,
# `returns` and `old_log_prob`. `paths` and `episodes` are lists.
SamplesData = dict[str, Any]

# The totals of a finished episode, such as its `return` and its `length`.
Episode = dict[str, Any]

# What a policy says about its actions: arrays with a row for each, by name.
Infos = dict[str, Any]

# A constant; (start, end) or (start, end, share of the run), in a straight line; or a function of
# the run's progress, which goes from 0 to 1.
Schedule = float | Sequence[float] | Callable[[float], float]


class Policy(Protocol):
    """All that a sampler needs. Algorithms that learn by gradients need a `StochasticPolicy`."""

    def get_actions(self, observations: Any, /) -> tuple[Any, Infos]:
        """An action for each of the env's own observations, and their agent infos."""


class HasDistribution(Protocol):
    """What a loss needs of a policy. `StochasticPolicy` is the base class that provides it."""

    def distribution(self, samples_data: Mapping[str, Any], params: Any = None) -> "Distribution":
        """The distribution of flat actions at each step, with batch shape (N,)."""


class Actor:
    """What stands in for a policy where the envs are, for one batch.

    An actor that takes all its randomness from `draw_noise`, and computes each row apart from the
    others, acts the same however the envs are shared out among processes. A subclass writes `act`.
    """

    noise_dim = 0
    may_diverge = True  # whether each action must be checked for nan
    global_generators: frozenset[str] = frozenset()  # those that it may draw from while it acts
    why_untraced: str | None = None  # why it acts through torch, if it does

    def act(self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, Infos]:
        """Flat actions (n, action_dim) for `obs` (n, obs_dim) and `noise` (n, noise_dim).

        Row i of every argument and result belongs to env `envs[i]`, and `envs` ascends.
        """
        raise NotImplementedError

    def draw_noise(self, rng: Any, n: int) -> np.ndarray:
        """The randomness of `n` actions, (n, noise_dim). Zeros give the deterministic action."""
        return np.zeros((n, self.noise_dim), np.float32)

    def finish(self, infos: Infos) -> Infos:
        """The agent infos from what `act` gave for many steps: cheaper once than at each step."""
        return infos

    # Only an actor that remembers, such as a recurrent one, needs these three.

    def start(self, envs: np.ndarray) -> None:
        """Learn which envs this copy acts for."""

    def begin_episode(self, env: int, state: np.ndarray | None = None) -> None:
        """Learn that an env has been reset; or with `state`, that its episode goes on."""

    def state_of(self, env: int) -> np.ndarray | None:
        """What it remembers of an episode that will go on in the next batch."""
        return None


class Baseline(Protocol):
    """An estimate of the return from each step, which makes the advantages less noisy."""

    def fit(self, paths: list[Path], /) -> None:
        """Learn from the paths' `returns`."""

    def predict(self, path: Path, /) -> np.ndarray:
        """A value for each step, (T,)."""


class Step(NamedTuple):
    """What one step did to n rows of an `EnvBatch`. The loop may write to `observations`."""

    observations: np.ndarray  # (n, obs_dim); where an episode ended, its true last one
    rewards: Sequence[float] | np.ndarray
    terminated: Sequence[Any] | np.ndarray
    truncated: Sequence[Any] | np.ndarray
    infos: Sequence[dict[str, Any]] | None  # None if all are empty
    ended: Sequence[int]  # the places of the rows that terminated or were truncated
    restarted: Sequence[int] = ()  # and of those that made no transition, but began an episode


class Cut(NamedTuple):
    """Where a batch left an episode that goes on in the next."""

    observation: np.ndarray
    timestep: int
    policy_state: Any


class EnvBatch(Protocol):
    """Envs that are stepped with one call. Row i is the sampler's env `indices[i]`."""

    spec: Any
    indices: range
    can_pause: bool  # whether `step` may be given only some of the rows

    def begin(self, job: Any, describe: Callable[[int], str]) -> list[Cut | None]:
        """Take up the job's tasks. Returns each row's running episode, or None if it needs a reset.

        `describe(row)` names a row and its step, for an error.
        """

    def reset(self, rows: list[int], seeds: list[int | None], options: list[Any]) -> np.ndarray:
        """The first observations of new episodes, (len(rows), obs_dim).

        A row that can only restart in the next step gives any valid observation for now.
        """

    def first_timesteps(self, rows: list[int]) -> Sequence[int]:
        """The time steps at which those episodes began. It is empty if all begin at 0."""

    def step(self, rows: list[int], actions: np.ndarray) -> Step:
        """`actions` are flat, (len(rows), action_dim)."""

    def state_reader(self, space: Any, describe: Callable[[int], str]) -> Callable[..., np.ndarray]:
        """A function from rows to what their `state()` is now, (len(rows), state_dim)."""

    def cut(self, row: int, cut: Cut, actions: np.ndarray, resets: list[int]) -> None:
        """Keep a running episode. The row took `actions`, and was reset before steps `resets`."""


# How rlkit's own classes appear in a run's files.


class Unchanging:
    """Training does not change such an object, so a resume keeps the one that was built."""


class Summarized:
    """An argument that describes itself in a run's record of its settings."""

    def summarize_settings(self) -> Any:
        """What a resume compares with the record: text, or a dict of settings."""
        raise NotImplementedError


class PlainData:
    """An object that a snapshot stores without a pickle, so that opening it needs no trust."""

    def to_plain_data(self) -> dict[str, Any] | None:
        """All that `from_plain_data` needs, or None if only a pickle would be faithful."""
        raise NotImplementedError

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> Self:
        raise NotImplementedError
