"""What a sampler needs of the envs that it holds, beyond stepping them."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np
from gymnasium.vector import VectorEnv

from rlkit.checks import InputError
from rlkit.envs.batch import EnvBatch, call_or_read
from rlkit.envs.config import EnvConfig
from rlkit.envs.copies.crawl import EnvCrawl
from rlkit.envs.copies.generators import OwnGlobals, drawing_from
from rlkit.envs.copies.spares import close_env, close_spares, open_copies
from rlkit.envs.layers import UserEnv, attribute_holders, layer_with, layers
from rlkit.envs.spaces import FlatSpace
from rlkit.envs.tasks.contract import task_method
from rlkit.envs.values import Options, Task
from rlkit.envs.vector import holds_single_envs, rows_have
from rlkit.envs.wrappers.learned import Learned, Learners
from rlkit.run.seeds import derive_seed
from rlkit.run.stored_pickles import load_stored
from rlkit.types import Actor, Array

# An env stops at its quota of steps; or finishes its episode after them; or counts episodes.
Until = Literal["step", "episode end", "episodes"]
Describe = Callable[[int], str]  # names a row and its step, for an error
Message = bytes | None  # a stored pickle of (a method, or None to set an attribute; args; kwargs)
SavedEnv = dict[str, Any]  # of a unit. The step loop adds its running `episodes`.

_last_users: WeakValueDictionary[int, "Unit"] = WeakValueDictionary()  # by the id of each env


@dataclass(slots=True)
class Job:
    """What to sample in one batch. `quotas` and `tasks` have an entry for each env."""

    seed: int
    actor: Actor
    quotas: np.ndarray
    until: Until
    max_path_length: int | None
    reset_options: Options | Callable[[np.random.Generator], Options] = None
    tasks: Sequence[Task] | None = None
    discount: float | None = None  # if given, only the episodes' totals are wanted, and no paths
    state_space: FlatSpace | None = None  # if given, `state()` is recorded
    learned: Learned = field(default_factory=Learned)  # what the wrappers begin with
    is_evaluation: bool = False  # then the normalisers learn no more


class HeldEnvs(EnvBatch):
    """A batch that seeds itself, and names the env at fault in an error.

    Row i is the sampler's env `indices[i]`. Each run of `rows_per_stream` rows has one stream of
    action noise, and is one `Unit`.
    """

    indices: range
    rows_per_stream: int

    def begin(self, job: Job, rows: np.ndarray, goes_on: np.ndarray, describe: Describe) -> None:
        """Let `rows` take part in a batch. `goes_on`, (num_envs,), marks the running episodes."""
        raise NotImplementedError

    def end(self, timesteps: np.ndarray) -> None:
        """Learn where a batch has cut each row's episode, (num_envs,). It is -1 if none goes on."""

    def as_observations(self, saved: np.ndarray) -> Array:
        """Saved observations as the kind of array that the envs return."""
        return saved


class Unit:
    """A single env or a shard: what a worker holds whole, and can call, save and restore."""

    env: UserEnv
    is_replayed: bool | None = False  # whether a running episode is saved as its actions
    _origin: EnvConfig
    _seed: int
    _n_calls = 0

    def _track(self, crawl: EnvCrawl, seed: int) -> None:
        """Find what the new env's snapshots must hold, and give it its own global generators."""
        self._crawl, self._base = crawl, crawl.layers[0]
        self.learners, self.globals = Learners(self.env), OwnGlobals(seed, crawl)

    def _claim(self, goes_on: bool) -> None:
        """Note that this steps the env. If an episode `goes_on`, nothing else may have."""
        if _last_users.get(id(self._base)) is self:
            return
        if goes_on:
            raise InputError(
                "another sampler or an evaluation has used this very env, so its episode cannot go "
                "on; pass a function that builds a new env each time it is called"
            )
        _last_users[id(self._base)] = self

    def draw_tasks(self, n: int, seed: int) -> list[Task]:
        with drawing_from(self.env, seed):
            return list(task_method(self.env, "sample_tasks")(n))

    def _give_tasks(self, method: str, tasks: Task, seed: int, first_env: int) -> None:
        with drawing_from(self.env, derive_seed(seed, "task", first_env)):
            task_method(self.env, method)(copy.deepcopy(tasks))

    def receive(self, message: Message) -> list[Any]:
        """Call a method, which gives a result for each row, or set an attribute.

        A message of None is only counted.
        """
        self._n_calls += 1
        if message is None:
            return []
        method, args, kwargs = load_stored(message)
        unlearned = self.learners.leaving_out(args[0] if method is None else None)
        with drawing_from(self.env, derive_seed(self._seed, "call", self._n_calls)), unlearned:
            if method is not None:
                return _call(self.env, method, *args, **kwargs)
            _set(self.env, *args)
        return []

    def close(self) -> None:
        open_copies.pop(self, None)
        if not self._origin.is_vector_instance:
            close_env(self.env)
            close_spares(self._origin.source)


def _call(env: UserEnv, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Call the outermost layer that has the method, or else the envs that are a vector's rows."""
    if isinstance(env, EnvBatch):
        return env.call(name, *args, **kwargs)
    holder, base = layer_with(env, name), layers(env)[-1]
    if holder is None and rows_have(base, name):
        return list(base.call(name, *args, **kwargs))
    n_rows = env.num_envs if isinstance(env, VectorEnv) else 1
    return [call_or_read(holder, name, *args, **kwargs)] * n_rows


def _set(env: UserEnv, name: str, value: Any) -> None:
    """Set it on the outermost layer that has the attribute itself, or else on the innermost env."""
    holders = attribute_holders(env)
    owners = [x for x in holders if inspect.getattr_static(x, name, holders) is not holders]
    if isinstance(env, EnvBatch):
        env.set(name, value)
    elif not owners and holds_single_envs(holders[-1]):
        holders[-1].set_attr(name, [copy.deepcopy(value) for _ in range(env.num_envs)])
    else:
        setattr(owners[0] if owners else holders[-1], name, value)
