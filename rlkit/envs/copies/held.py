"""What a sampler needs of the envs that it holds, beyond stepping them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rlkit.envs.batch import EnvBatch
from rlkit.envs.values import Options, Task
from rlkit.envs.wrappers.learned import Learned
from rlkit.types import Array


class BatchStart(NamedTuple):
    """What the envs are told before a batch. The arrays and `tasks` have an entry for each row."""

    seed: int
    rows: np.ndarray  # the numbers of those that take part
    goes_on: np.ndarray  # whether a row continues an episode of an earlier batch
    may_be_cut: bool  # whether this batch may end in mid-episode
    describe: Callable[[int], str]  # names a row and its step, for an error
    tasks: Sequence[Task] | None = None
    max_path_length: int | None = None
    reset_options: Options | Callable[[np.random.Generator], Options] = None
    learned: Learned = Learned()  # what the wrappers begin with
    is_evaluation: bool = False  # then the normalisers learn no more


class HeldEnvs(EnvBatch):
    """A batch that seeds itself, and names the env at fault in an error.

    Row i is the sampler's env `indices[i]`. Each run of `rows_per_stream` rows has one stream of
    action noise, and is saved as one unit.
    """

    indices: range
    rows_per_stream: int

    def begin(self, start: BatchStart) -> None:
        raise NotImplementedError

    def end(self, timesteps: np.ndarray) -> None:
        """Learn where a batch has cut each row's episode, (num_envs,). It is -1 if none goes on."""

    def as_observations(self, saved: np.ndarray) -> Array:
        """Saved observations as the kind of array that the envs return."""
        return saved
