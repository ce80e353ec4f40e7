"""An ensemble of models as an `EnvBatch`, so that the ordinary sampler steps it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rlkit.algos.model_based.rules import TaskRules
from rlkit.checks import InputError, check_choice, check_int, check_optional_int
from rlkit.envs.adapters.env_set import EnvSet, Unit, batches_of
from rlkit.envs.adapters.slot import Message
from rlkit.envs.learned import Learners
from rlkit.envs.origin import Origin
from rlkit.envs.recipe import EnvRecipe, make_env
from rlkit.envs.spec import check_fit
from rlkit.networks.modules import to_numpy
from rlkit.networks.policies.random import RandomPolicy
from rlkit.run.seeds import derive_generator, derive_seed
from rlkit.run.stored_pickles import load_stored
from rlkit.samplers.vectorized import VectorizedSampler
from rlkit.types import Cut, Path, Step

if TYPE_CHECKING:
    from rlkit.algos.model_based.dynamics import DynamicsEnsemble

_BLEW_UP = "blew_up"  # the info of a step whose prediction was refused
_N_TRIAL_STEPS = 200
_MAX_DEVIATIONS = 100  # from the mean of the real observations, past which one has blown up


def has_blown_up(path: Path) -> bool:
    return bool(path["env_infos"].get(_BLEW_UP, [0])[-1] == 1)


def _random_paths(env: EnvRecipe) -> list[Path]:
    options: dict[str, Any] = {"whole_paths": False, "n_parallel": 1, "backend": "process"}
    with VectorizedSampler(env, RandomPolicy(env), _N_TRIAL_STEPS, seed=0, **options) as sampler:
        return sampler.obtain_samples(log=False)


class Imagination:
    """What `DynamicsEnsemble.as_env` was given. `sampler.set` replaces its public attributes."""

    def __init__(
        self,
        dynamics: "DynamicsEnsemble",
        env: Any,
        reward_fn: Any,
        done_fn: Any,
        starts: Any,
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
        return EnvRecipe(self.env.spec, Origin(name, self, n_shards=n_shards))

    def make_batch(self, indices: range, seed: int) -> "ModelBatch":
        return ModelBatch(copy.copy(self), indices, seed)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise InputError("an ensemble's env is only for a sampler, and makes no gymnasium env")


class ModelBatch:
    """A shard of imagined envs. All its randomness comes from the batch's seed, so its only state
    is where its rows are."""

    can_pause = True

    def __init__(self, source: Imagination, indices: range, seed: int) -> None:
        self.env, self.spec, self.indices = source, source.env.spec, indices
        self._seed = derive_seed(seed, "build", indices[0])
        self._real: Unit | None = None
        self.learners = Learners(None)
        self._obs = np.zeros((len(indices), self.spec.observation_space.flat_dim), np.float32)
        self._first_timesteps, self._n_steps = np.zeros((2, len(indices)), int)
        self._members: np.ndarray | None = None  # of each row, once they have tasks
        self._cuts: dict[int, Cut] = {}

    def begin(self, job: Any, describe: Callable[[int], str]) -> list[Cut | None]:
        self._rng, self._job = derive_generator(job.seed, "models", self.indices[0]), job
        cuts, self._cuts = self._cuts, {}
        if job.tasks is not None:
            self._members = self._members_for(job.tasks[self.indices.start : self.indices.stop])
        goes_on = job.tasks is None and job.until != "episodes"
        dynamics, size = self.env.dynamics, self._obs.shape[1]
        self._mean = to_numpy(dynamics.input_mean[:size])
        self._reach = _MAX_DEVIATIONS * to_numpy(dynamics.input_std[:size])
        return [cuts.get(row) if goes_on else None for row in range(len(self.indices))]

    def _members_for(self, tasks: list[Any]) -> np.ndarray | None:
        """The task None stands for a random member at each step."""
        if all(task is None for task in tasks):
            return None
        members, n_models = np.array(tasks), self.env.dynamics.n_models
        if not (members.dtype.kind in "iu" and np.isin(members, range(n_models)).all()):
            raise InputError(f"an ensemble's task is a member's number, from 0 to {n_models - 1}")
        return members

    def reset(self, rows: list[int], seeds: list[int | None], options: list[Any]) -> np.ndarray:
        self._n_steps[rows] = self._first_timesteps[rows] = 0
        if self.env.starts is None:
            self._obs[rows] = [self._real_reset(its_options) for its_options in options]
        else:
            observations, timesteps = self.env.starts
            drawn = self._rng.integers(len(timesteps), size=len(rows))
            self._obs[rows], self._first_timesteps[rows] = observations[drawn], timesteps[drawn]
        return self._obs[rows]

    def _real_reset(self, options: Any) -> np.ndarray:
        self._real = self._real or EnvSet(self.env.env, 1, "imagined paths").build(0, self._seed)
        (batch,) = batches_of([self._real])
        unlimited = replace(self._job, max_path_length=None, reset_options=None)
        batch.begin(replace(unlimited, quotas=[1], until="episodes", tasks=None), str)
        return batch.reset([0], [int(self._rng.integers(2**31))], [options])[0]

    def first_timesteps(self, rows: list[int]) -> Sequence[int]:
        return self._first_timesteps[rows].tolist()

    @np.errstate(all="ignore")
    def step(self, rows: list[int], actions: np.ndarray) -> Step:
        """A step whose prediction blows up stays where it is, and ends as at a time limit."""
        dynamics, rules, obs = self.env.dynamics, self.env.rules, self._obs[rows]
        if self._members is None:
            members = self._rng.integers(dynamics.n_models, size=len(rows))
        else:
            members = self._members[rows]
        next_obs = dynamics.predict(obs, actions, members).astype(np.float32, copy=False)
        blew_up = ~(abs(next_obs - self._mean) <= self._reach).all(1)
        next_obs[blew_up] = obs[blew_up]
        rewards, terminated = rules.outcomes(obs, actions, next_obs)

        self._obs[rows] = next_obs
        self._n_steps[rows] += 1
        truncated = blew_up | (self._n_steps[rows] >= (self.env.horizon or np.inf))
        infos = [{_BLEW_UP: True} if flag else {} for flag in blew_up] if blew_up.any() else None
        ended = np.flatnonzero(terminated | truncated).tolist()
        return Step(next_obs, rewards, terminated, truncated, infos, ended)

    def state_reader(self, space: Any, describe: Callable[[int], str]) -> Any:
        raise InputError("the models predict observations, and have no state()")

    def cut(self, row: int, cut: Cut, actions: np.ndarray, resets: list[int]) -> None:
        self._cuts[row] = cut

    # What a back end asks of the envs that it holds

    def sample_tasks(self, n: int, seed: int) -> list[int]:
        """The members in turn, so that each has its share."""
        return [task % self.env.dynamics.n_models for task in range(n)]

    def call(self, message: Message) -> list[Any]:
        if message is not None:
            method, arguments, _ = load_stored(message)
            if method is not None:
                raise InputError(f"an ensemble's env has no method {method!r}")
            name = check_choice("the attribute", arguments[0], ("dynamics", "starts", "horizon"))
            setattr(self.env, name, arguments[1])
            self.env.check()
        return []

    def get_state(self) -> dict[str, Any]:
        cuts = {row: tuple(cut) for row, cut in self._cuts.items()}
        rows = copy.deepcopy((self._obs, self._n_steps, self._members, cuts))
        return {"task": None, "record": None, "rows": rows}

    def restore(self, state: dict[str, Any] | None, calls: Sequence[Message]) -> bool:
        for message in calls:
            self.call(message)
        if state:
            self._obs, self._n_steps, self._members, cuts = copy.deepcopy(state["rows"])
            self._cuts = {row: Cut(*cut) for row, cut in cuts.items()}
        return True

    def close(self) -> None:
        if self._real is not None:
            self._real.close()
