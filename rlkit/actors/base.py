"""From a policy to its actor, and from an actor to the policy's `get_actions`."""

import inspect
import pickle
import random
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import numpy as np

from rlkit.checks import InputError
from rlkit.envs.spec import EnvSpec
from rlkit.run.pickling import dumps
from rlkit.types import Actor, ActorRows, Array, Infos, Policy, RandomSource

STATE = "recurrent_state"  # the agent info that holds the state before each step


# Off while a sampler calls a user's get_actions, which may call a built-in one: paths must hold
# actions as they were drawn, or their probabilities are wrong. The sampler clips them itself.
_clipping = ContextVar("clipping", default=True)

# While the learner's object is unchanged, a worker goes on with its own copy of it, so that what
# the object remembers of a running episode is not wound back at every batch.
_load_policy: Callable[[bytes], Any] = lru_cache(maxsize=4)(pickle.loads)


class ActorWrapper(Actor):
    """Changes how `inner` acts, and passes all else on to it."""

    def __init__(self, inner: Actor) -> None:
        self.inner, self.noise_dim, self.may_diverge = inner, inner.noise_dim, inner.may_diverge
        self.takes_tensors, self.global_generators = inner.takes_tensors, inner.global_generators
        self.why_untraced, self.memory_dim = inner.why_untraced, inner.memory_dim

    def draw_noise(self, rng: RandomSource, n: int) -> np.ndarray:
        return self.inner.draw_noise(rng, n)

    def draw_noise_like(self, obs: Array, rng: RandomSource, n: int) -> Array:
        return self.inner.draw_noise_like(obs, rng, n)

    def finish(self, infos: Infos) -> Infos:
        return self.inner.finish(infos)

    def start(self, envs: np.ndarray, memory: Array | None) -> None:
        self.inner.start(envs, memory)

    def begin_episodes(self, envs: np.ndarray) -> None:
        self.inner.begin_episodes(envs)

    def begin_episodes_where(self, is_new: Array, envs: np.ndarray) -> None:
        self.inner.begin_episodes_where(is_new, envs)

    def memory(self) -> Array | None:
        return self.inner.memory()


class GetActionsActor(Actor):
    """Any object with `get_actions`. It always sees a row for every env, so it may keep state."""

    global_generators = frozenset({"np.random", "random", "torch"})

    def __init__(self, policy: Policy, spec: EnvSpec, deterministic: bool) -> None:
        self.policy, self.spec = policy, spec
        taken = inspect.signature(policy.get_actions).parameters.values()
        asks = deterministic and any(
            p.name == "deterministic" or p.kind is p.VAR_KEYWORD for p in taken
        )
        self._is_copy = False
        self.keywords = {"deterministic": True} if asks else {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"policy": dumps(self.policy)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, policy=_load_policy(state["policy"]), _is_copy=True)

    def start(self, envs: np.ndarray, memory: Array | None) -> None:
        self._first = int(envs[0])
        self._dones = np.zeros(len(envs), bool)
        self._obs: np.ndarray | None = None
        if self._is_copy:
            _reseed_generators(self.policy)

    def begin_episodes(self, envs: np.ndarray) -> None:
        self._dones[envs - self._first] = True

    def act(self, obs: np.ndarray, noise: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, Infos]:
        rows, n = envs - self._first, len(self._dones)
        if self._obs is None:
            self._obs = np.repeat(obs[:1], n, axis=0)
        self._obs[rows] = obs
        if self._dones.any() and hasattr(self.policy, "reset"):
            self.policy.reset(self._dones)
        self._dones = np.zeros(n, bool)
        observations = self.spec.observation_space.unflatten_n(self._obs)
        token = _clipping.set(False)
        try:
            result = self.policy.get_actions(observations, **self.keywords)
        finally:
            _clipping.reset(token)
        name = type(self.policy).__name__
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InputError(f"{name}.get_actions must return (actions, a dict of agent infos)")
        if len(result[0]) != n:
            raise InputError(f"{name} gave {len(result[0])} actions for {n} observations")
        try:
            actions = self.spec.action_space.flatten_n(result[0]).astype(np.float32)
        except InputError as error:
            raise InputError(f"{name} gave an action that the env cannot take: {error}") from None
        return actions[rows], _take(result[1], rows, n)


def _reseed_generators(policy: Policy) -> None:
    """Reseed the policy's generators, so that the workers differ."""
    for value in getattr(policy, "__dict__", {}).values():
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(random.getrandbits(64)).state
        elif isinstance(value, np.random.RandomState | random.Random):
            value.seed(random.getrandbits(32))


def _take(infos: Infos, rows: np.ndarray, n: int) -> Infos:
    taken: Infos = {}
    for key, value in infos.items():
        if isinstance(value, dict):
            taken[key] = _take(value, rows, n)
        elif np.ndim(value) == 0 or len(value) != n:
            raise InputError(f"the agent info {key!r} must have an entry for each observation")
        else:
            taken[key] = np.asarray(value)[rows]
    return taken


def state_dim_of(policy: Policy) -> int:
    """The size of the state that a recurrent policy carries from step to step; else 0."""
    return policy.recurrent_state_dim if isinstance(policy, ActsThroughActor) else 0


def actor_for_policy(
    policy: Policy,
    spec: EnvSpec,
    deterministic: bool,
    params: Any = None,
    rows: ActorRows = "apart",
) -> Actor:
    """The policy's own actor, or one that calls its `get_actions` if it has written that itself."""
    cls = type(policy)
    if isinstance(policy, ActsThroughActor) and not has_own_get_actions(policy):
        if type(policy).get_action is not ActsThroughActor.get_action:
            raise InputError(
                f"a sampler would never call {cls.__name__}.get_action; override get_actions "
                "instead, or give that method another name"
            )
        return policy.make_actor(deterministic, params, rows)
    if state_dim_of(policy):
        name = type(policy).__name__
        raise InputError(f"{name} is recurrent, so a sampler cannot use its own get_actions")
    if params is not None:
        raise InputError("params needs a StochasticPolicy that leaves get_actions as it is")
    return GetActionsActor(policy, spec, deterministic)


def has_own_get_actions(policy: "ActsThroughActor") -> bool:
    is_assigned = "get_actions" in vars(policy)
    return is_assigned or type(policy).get_actions is not ActsThroughActor.get_actions


class ActsThroughActor:
    """`get_action` and `get_actions` for a policy that can make an actor."""

    env_spec: EnvSpec

    def make_actor(
        self, deterministic: bool = False, params: Any = None, rows: ActorRows = "apart"
    ) -> Actor:
        """The actor that a sampler runs, with `params` in place of the weights, if any."""
        raise NotImplementedError

    @property
    def recurrent_state_dim(self) -> int:
        """The size of the state that the policy carries from step to step."""
        return 0

    def log_prob_of_steps(self, paths: Any, params: Any = None) -> Array | None:
        """The log-probability (N,) of each action in a `PathBatch`, or None if that is unknown."""
        return None

    @property
    def observation_space(self) -> Any:
        return self.env_spec.observation_space

    @property
    def action_space(self) -> Any:
        return self.env_spec.action_space

    def reset(self, dones: Any = None) -> None:
        """Clear the recurrent state where `dones` is true, or everywhere."""

    def get_actions(self, observations: Any, deterministic: bool = False) -> tuple[Any, Infos]:
        """Actions that the env accepts for a batch of raw observations, and their agent infos."""
        try:
            obs = self._flat_observations(observations)
        except InputError as error:
            raise InputError(f"the policy cannot take this observation: {error}") from None
        actor = self.make_actor(deterministic)
        actions, infos = self._act(actor, obs)
        return self.action_space.to_values(actions, _clipping.get()), actor.finish(infos)

    def _flat_observations(self, observations: Any) -> np.ndarray:
        return self.observation_space.flatten_n(observations)

    def _act(self, actor: Any, obs: np.ndarray) -> tuple[np.ndarray, Infos]:
        noise = actor.draw_noise(np.random, len(obs)).astype(np.float32, copy=False)
        return actor.act(obs, noise, np.arange(len(obs)))

    def get_action(self, observation: Any, deterministic: bool = False) -> tuple[Any, Infos]:
        """The same for one observation."""
        keywords = {"deterministic": True} if deterministic else {}
        actions, infos = self.get_actions([observation], **keywords)
        return actions[0], {key: value[0] for key, value in infos.items()}
