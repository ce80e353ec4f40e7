"""Recipes from which any process can build copies of an env."""

import importlib
import pickle
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import gymnasium
from gymnasium.envs.registration import EnvSpec as _Registration
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from rlkit._checks import InputError, missing_extra
from rlkit.envs.normalized import NormalizedActions
from rlkit.envs.registry import portable
from rlkit.envs.spec import EnvSpec, layers, spec_of
from rlkit.run.pickling import dumps
from rlkit.run.seeds import isolated_globals


@dataclass(frozen=True, eq=False, repr=False)
class EnvRecipe:
    """What `make_env` returns. `spec` describes the env, and `build()` makes a copy of it."""

    spec: EnvSpec
    _name: str
    _source: Any  # gymnasium's registration, a function, or an instance
    _kwargs: dict[str, Any] = field(default_factory=dict)
    _normalized: bool = False

    _constant = True

    def build(self) -> gymnasium.Env:
        env = _construct(self._source, self._kwargs)
        return NormalizedActions(env) if self._normalized else env

    @property
    def observation_space(self) -> Any:
        return self.spec.observation_space

    @property
    def action_space(self) -> Any:
        return self.spec.action_space

    def __repr__(self) -> str:
        arguments = "".join(f", {key}={value!r}" for key, value in self._kwargs.items())
        made = f"make_env({self._name!r}{arguments})"
        return f"normalize({made})" if self._normalized else made

    def _summary(self) -> dict[str, Any]:
        return {"name": self._name, "kwargs": self._kwargs, "normalized": self._normalized}

    @cached_property
    def _storable(self) -> bool:
        try:
            dumps((self._source, self._kwargs))
        except Exception:
            return False  # training in one process needs no pickle, so its snapshots do without
        return True

    def _to_plain(self) -> dict[str, Any]:
        source = self._source if self._storable else None
        kwargs = self._kwargs if self._storable else {}
        env_id = source.id if isinstance(source, _Registration) else None
        return self._summary() | {
            "spec": self.spec,
            "id": env_id,
            "source": source,
            "kwargs": kwargs,
        }

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Self:
        # An id that this process knows needs no stored code, and so no trust.
        source = gymnasium.registry.get(plain["id"], plain["source"])
        return cls(plain["spec"], plain["name"], source, plain["kwargs"], plain["normalized"])


def _is_instance(source: Any) -> bool:
    return not isinstance(source, type) and hasattr(type(source), "step")


def _registration(name: str) -> Any:
    module, _, env_id = name.rpartition(":")
    try:
        if module:
            importlib.import_module(module)
        if env_id not in gymnasium.registry:
            # As gymnasium.make does, take the newest version if the id names none.
            versions = [s for s in gymnasium.registry.values() if s.id == f"{env_id}-v{s.version}"]
            env_id = max(versions, key=lambda spec: spec.version or 0).id if versions else env_id
        return portable(gymnasium.spec(env_id))
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"unknown env {name!r}: {error}") from None


def _construct(source: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(source, _Registration):
        try:
            return gymnasium.make(source, **kwargs)
        except gymnasium.error.DependencyNotInstalled as error:
            raise missing_extra(error) from None
        except (TypeError, ValueError, AssertionError) as error:
            if not kwargs or isinstance(error, InputError):
                raise
            cause = str(error).split(" was raised from")[0]
            raise InputError(f"cannot make {source.id} with {kwargs}: {cause}") from error
    if _is_instance(source):
        try:
            return pickle.loads(dumps(source))
        except Exception as error:
            raise InputError(
                f"this {type(source).__name__} cannot be copied with all that is set on it "
                f"({error}); pass a function that builds the env and sets it up instead"
            ) from error
    if source is None:
        raise InputError("the snapshot does not hold its env; name the env yourself")
    if not callable(source):
        raise InputError(_not_an_env(source))
    env = source(**kwargs)
    if isinstance(env, EnvRecipe):
        return env.build()
    if not _is_instance(env):
        raise InputError(f"the env function must return an env, but it returned {env!r}")
    return env


def _not_an_env(source: Any) -> str:
    return getattr(source, "message", None) or (  # a sealed entry of a snapshot explains itself
        "an env is a gymnasium id, a function that returns an env, an env, or the result of "
        f"make_env; this is a {type(source).__name__}"
    )


def _recipe(name: str, source: Any, kwargs: dict[str, Any], normalized: bool) -> EnvRecipe:
    if kwargs and _is_instance(source):
        raise InputError(f"{', '.join(kwargs)} cannot be passed to an env that is already made")
    with isolated_globals():
        env = _construct(source, kwargs)
    try:
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise InputError("pass one env, not a vector env: the sampler makes its own copies")
        for layer in layers(env):
            if isinstance(layer, NormalizeObservation | NormalizeReward):
                warnings.warn(
                    f"{type(layer).__name__} keeps statistics in each copy of the env, where "
                    "snapshots do not reach them; use the policy's normalize_obs=True, and "
                    "MLPBaseline, which scales returns",
                    stacklevel=3,
                )
        spec = spec_of(NormalizedActions(env) if normalized else env)
    finally:
        if hasattr(env, "close"):
            env.close()
    return EnvRecipe(spec, name, source, kwargs, normalized)


def make_env(env: Any, **kwargs: Any) -> EnvRecipe:
    """A recipe from a gymnasium id, a function that returns an env, an instance, or a recipe.

    `kwargs` go to `gymnasium.make` or to the function. An instance is never stepped: its copies
    are, and they have all that is set on it.
    """
    if isinstance(env, EnvRecipe):
        if not kwargs:
            return env
        return _recipe(env._name, env._source, env._kwargs | kwargs, env._normalized)
    if isinstance(env, str | _Registration):
        source = _registration(env) if isinstance(env, str) else env
        return _recipe(source.id, source, kwargs, False)
    if _is_instance(env):
        name = type(getattr(env, "unwrapped", env)).__name__
    elif callable(env):
        name = getattr(env, "__name__", type(env).__name__)
    else:
        raise InputError(_not_an_env(env))
    return _recipe(name, env, kwargs, False)


def normalize(env: Any) -> EnvRecipe:
    """A recipe whose actions are mapped from [-1, 1] to the env's bounds, where they are finite.

    Observations are normalised by the policy (`normalize_obs=True`), not here.
    """
    recipe = make_env(env)
    return _recipe(recipe._name, recipe._source, recipe._kwargs, True)


def as_spec(env: Any) -> EnvSpec:
    if isinstance(env, EnvSpec):
        return env
    return spec_of(env) if _is_instance(env) else make_env(env).spec
