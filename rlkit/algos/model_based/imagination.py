"""An ensemble of models as an `EnvBatch`, so that the ordinary sampler steps it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from rlkit.algos.model_based.rules import BLEW_UP, TaskRules
from rlkit.arrays import on_host
from rlkit.checks import InputError, check_choice, check_int, check_optional_int
from rlkit.envs.batch import EnvBatch, ResetOptions, Step
from rlkit.envs.config import EnvConfig
from rlkit.envs.copies.env_set import EnvSet, batches_of
from rlkit.envs.copies.held import HeldEnvs, Job
from rlkit.envs.recipe import EnvRecipe, Inspection, make_env
from rlkit.envs.registry import EnvSource
from rlkit.envs.spec import EnvSpec, check_fit
from rlkit.networks.modules import to_numpy
from rlkit.networks.policies.random import RandomPolicy
from rlkit.samplers.vectorized import VectorizedSampler
from rlkit.types import Actor, Array, Path

_N_TRIAL_STEPS = 200
_MAX_DEVIATIONS = 100  # from the mean of the real observations, past which one has blown up


class Dynamics(Protocol):
    """What imagined steps need of a `DynamicsEnsemble`."""

    env_spec: EnvSpec
    n_models: int
    input_mean: Tensor  # of the real observations and actions, (obs_dim + action_dim,)
    input_std: Tensor

    def predict(self, observations: Array, actions: Array, members: Array, /) -> np.ndarray:
        """The next observations (N, obs_dim), each by the member that `members` (N,) names."""


def _random_paths(env: EnvRecipe) -> list[Path]:
    options: dict[str, Any] = {"whole_paths": False, "n_parallel": 1, "backend": "process"}
    with VectorizedSampler(env, RandomPolicy(env), _N_TRIAL_STEPS, seed=0, **options) as sampler:
        return sampler.obtain_samples(log=False)


class Imagination:
    """What `DynamicsEnsemble.as_env` was given. `sampler.set` replaces its public attributes."""

    def __init__(
        self,
        dynamics: Dynamics,
        env: EnvSource,
        reward_fn: Callable[[Array, Array, Array], Array] | None,
        done_fn: Callable[[Array], Array] | None,
        starts: Sequence[Array] | None,
        horizon: int | None,
    ) -> None:
        self.dynamics, self.env = dynamics, make_env(env)
        check_fit("ensemble", dynamics.env_spec, self.env.spec)
        self.rules = TaskRules(self.env, reward_fn, done_fn)
        self.starts, self.horizon = starts, horizon
        self.check()
        if None in (reward_fn, done_fn) and not self.env.origin.is_vector_instance:
            # The functions that rlkit has found know nothing of the wrappers around the env.
            paths = _random_paths(self.env)
            if reward_fn is None:
                self.rules.check_rewards(paths)
            if done_fn is None:
                self.rules.check_endings(paths, self.env.spec.max_path_length)

    def check(self) -> None:
        self.horizon = check_optional_int("horizon", self.horizon)
        if self.starts is None:
            if self.env.origin.is_vector_instance:
                raise InputError(
                    "a vector env that is already made has no copy to reset, so imagined paths "
                    "must start from stored observations"
                )
            return
        size = self.env.observation_space.flat_dim
        parts = (
            [np.asarray(x) for x in self.starts] if isinstance(self.starts, tuple | list) else []
        )
        n = len(parts[0]) if parts and parts[0].ndim else 0
        if not (n and [part.shape for part in parts] == [(n, size), (n,)]):
            raise InputError(f"starts must be flat observations (M, {size}) and time steps (M,)")
        if not (
            np.isfinite(parts[0]).all() and parts[1].dtype.kind in "iu" and parts[1].min() >= 0
        ):
            raise InputError("starts must have finite observations, and whole time steps from 0 on")
        self.starts = parts

    def recipe(self, n_shards: int) -> EnvRecipe:
        name, n_shards = f"models of {self.env.origin.name}", check_int("n_shards", n_shards)
        origin = EnvConfig(name, self, n_shards=n_shards)
        return EnvRecipe(self.env.spec, origin, inspection=Inspection(returns_tensors=False))

    def __call__(self, num_envs: int) -> "ModelBatch":
        return ModelBatch(copy.copy(self), num_envs)


class ModelBatch(EnvBatch):
    """A shard of imagined envs. Its only state is where its rows are."""

    can_pause = True
    not_saved = ("source", "_real")

    def __init__(self, source: Imagination, num_envs: int) -> None:
        super().__init__(source.env.spec, num_envs)
        self.source = source
        self._real: HeldEnvs | None = None  # one real env, from whose resets paths may start
        self._obs = np.zeros((num_envs, self.spec.observation_space.flat_dim), np.float32)
        self._first_timesteps, self._n_steps = np.zeros(num_envs, int), np.zeros(num_envs, int)
        self._members: np.ndarray | None = None  # of each row, once they have tasks

    def reset(self, rows: np.ndarray, seed: int | None, options: ResetOptions) -> np.ndarray:
        self._n_steps[rows] = self._first_timesteps[rows] = 0
        if self.source.starts is None:
            self._obs[rows] = [self._real_reset(each) for each in options or [None] * len(rows)]
        else:
            observations, timesteps = self.source.starts
            drawn = self.np_random.integers(len(timesteps), size=len(rows))
            self._obs[rows], self._first_timesteps[rows] = observations[drawn], timesteps[drawn]
        return self._obs[rows]

    def _real_reset(self, options: Mapping[str, Any] | None) -> np.ndarray:
        seed, row = int(self.np_random.integers(2**31)), np.array([0])
        if self._real is None:
            (self._real,) = batches_of([EnvSet(self.source.env, 1, "imagined paths").build(0, 0)])
        job = Job(seed, Actor(), np.ones(1, int), "episodes", None)
        self._real.begin(job, row, np.array([False]), str)
        return on_host(self._real.reset(row, None, [options]))[0]

    def first_timesteps(self, rows: np.ndarray) -> np.ndarray:
        return self._first_timesteps[rows]

    @np.errstate(all="ignore")
    def step(self, rows: np.ndarray, actions: np.ndarray) -> Step:
        """A step whose prediction blows up stays where it is, and ends as at a time limit."""
        dynamics, obs, size = self.source.dynamics, self._obs[rows], self._obs.shape[1]
        if self._members is None:
            members = self.np_random.integers(dynamics.n_models, size=len(rows))
        else:
            members = self._members[rows]
        next_obs = dynamics.predict(obs, actions, members).astype(np.float32, copy=False)
        mean, std = to_numpy(dynamics.input_mean)[:size], to_numpy(dynamics.input_std)[:size]
        blew_up = ~(abs(next_obs - mean) <= _MAX_DEVIATIONS * std).all(1)
        next_obs[blew_up] = obs[blew_up]
        rewards, terminated = self.source.rules.outcomes(obs, actions, next_obs)
        self._obs[rows] = next_obs
        self._n_steps[rows] += 1
        truncated = blew_up | (self._n_steps[rows] >= (self.source.horizon or np.inf))
        infos = {BLEW_UP: blew_up, f"_{BLEW_UP}": blew_up} if blew_up.any() else None
        return Step(next_obs, rewards, terminated, truncated, infos)

    def states(self, rows: np.ndarray) -> None:
        raise InputError("the models predict observations, and have no state()")

    def sample_tasks(self, n: int) -> list[int]:
        """Give the members in turn as tasks, so that each has its share."""
        return [task % self.source.dynamics.n_models for task in range(n)]

    def set_tasks(self, tasks: Sequence[int | None]) -> None:
        """A task is a member's number, or None for a random member at each step."""
        members, n_models = np.array(tasks), self.source.dynamics.n_models
        if all(task is None for task in tasks):
            self._members = None
        elif members.dtype.kind in "iu" and np.isin(members, range(n_models)).all():
            self._members = members
        else:
            raise InputError(f"an ensemble's task is a member's number, from 0 to {n_models - 1}")

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        raise InputError(f"an ensemble's env has no method {name!r}")

    def set(self, name: str, value: Any) -> None:
        name = check_choice("the attribute", name, ("dynamics", "starts", "horizon"))
        setattr(self.source, name, value)
        self.source.check()

    def close(self) -> None:
        if self._real is not None:
            self._real.close()
