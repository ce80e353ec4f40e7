"""The contracts between rlkit's packages.

Shapes are written with N for the steps of a batch, T for those of one path, and obs_dim and
action_dim for the columns of a flat observation and a flat action.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeAlias

import numpy as np

if TYPE_CHECKING:  # workers import this module, and must not import torch
    from torch.distributions import Distribution

# NumPy's array for an env on the host, and torch's tensor for an env that returns tensors. Code
# that takes either uses the operators that they share, and rlkit.arrays for the rest.
Array: TypeAlias = Any

# Arrays that have a row for each step or for each env, by name. A value may be such a dict itself.
Columns: TypeAlias = dict[Any, Any]

# An env in any form that `make_env` takes, such as an id, a class or a recipe; or else its spec.
EnvLike: TypeAlias = Any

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


# A NumPy generator, or the module `np.random`, which has the same methods.
RandomSource: TypeAlias = Any
# The rows that an actor is given: single envs, whose actions must not depend on each other; a whole
# shard of NumPy's arrays; or a whole shard of tensors.
ActorRows: TypeAlias = Literal["apart", "together", "tensors"]


class Policy(Protocol):
    """All that a sampler needs. Algorithms that learn by gradients need a `StochasticPolicy`."""

    def get_actions(self, observations: Any, /) -> tuple[Any, Infos]:
        """An action for each of the env's own observations, and their agent infos."""


class PolicyForEachAgent:
    """A team's policy that consists of one policy for each agent."""

    by_agent: dict[Any, Any]


class HasDistribution(Protocol):
    """What a loss needs of a policy. `StochasticPolicy` is the base class that provides it."""

    def distribution(self, samples_data: Mapping[str, Any], params: Any = None) -> "Distribution":
        """The distribution of flat actions at each step, with batch shape (N,)."""


class Actor:
    """What stands in for a policy where the envs are. A subclass writes `act`.

    An actor that takes all its randomness from `draw_noise`, and computes each row apart from the
    others, acts the same however the envs are shared out among processes.
    """

    noise_dim = 0
    memory_dim = 0  # the numbers that it remembers of each env's running episode
    may_diverge = True  # whether each action must be checked for nan
    takes_tensors = False  # whether `act` may be given tensors, and then returns them
    global_generators: frozenset[str] = frozenset()  # those that it may draw from while it acts
    why_untraced: str | None = None  # why it acts through torch on an env of NumPy's arrays

    def act(self, obs: Array, noise: Array, envs: np.ndarray) -> tuple[Array, Infos]:
        """Flat actions (n, action_dim) for `obs` (n, obs_dim) and `noise` (n, noise_dim).

        Row i of every argument and result belongs to env `envs[i]`, and `envs` ascends. If
        `obs` is a tensor, `noise` is an array from `draw_noise` or a tensor from `draw_noise_like`.
        """
        raise NotImplementedError

    def draw_noise(self, rng: RandomSource, n: int) -> np.ndarray:
        """The randomness of `n` actions, (n, noise_dim). Zeros give the deterministic action."""
        return np.zeros((n, self.noise_dim), np.float32)

    def draw_noise_like(self, obs: Array, rng: RandomSource, n: int) -> Array:
        """The same as a float32 tensor on the device of `obs`, if the actor `takes_tensors`."""
        return obs.new_tensor(self.draw_noise(rng, n), dtype=obs[:0].float().dtype)

    def finish(self, infos: Infos) -> Infos:
        """The agent infos from what `act` gave for many steps: cheaper once than at each step."""
        return infos

    def log_prob_from_infos(self, actions: Array, agent_infos: Infos) -> Array | None:
        """The log-probabilities (N,) of its actions, if the finished infos suffice to find them."""
        return None

    def start(self, envs: np.ndarray, memory: Array | None) -> None:
        """Begin a batch for these envs, with what `memory()` gave at the end of the last."""

    def begin_episodes(self, envs: np.ndarray) -> None:
        """Learn that these envs have been reset."""

    def begin_episodes_where(self, is_new: Array, envs: np.ndarray) -> None:
        """The same for those of all its `envs` that the tensor `is_new`, (n,), marks."""
        if type(self).begin_episodes is not Actor.begin_episodes:
            self.begin_episodes(envs[is_new.cpu().numpy()])

    def memory(self) -> Array | None:
        """What it remembers of the envs' running episodes, (envs, memory_dim)."""
        return None


class Baseline(Protocol):
    """An estimate of the return from each step, which makes the advantages less noisy."""

    def fit(self, paths: list[Path], /) -> None:
        """Learn from the paths' `returns`."""

    def predict(self, path: Path, /) -> np.ndarray:
        """A value for each step, (T,)."""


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
