"""What an env can be made from: an id, a function or an instance."""

import importlib
import sys
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration

from rlkit.checks import InputError, import_extra
from rlkit.envs.adapters.team import ParallelId
from rlkit.envs.batch import EnvBatch
from rlkit.envs.layers import UserEnv
from rlkit.envs.mjlab import MjlabTask, is_mjlab_id
from rlkit.envs.registry import PETTINGZOO_FAMILIES, EnvSource, portable
from rlkit.envs.wrappers.atari import is_atari_id
from rlkit.run.pickling import copy_of, dumps
from rlkit.run.trust import refuse_untrusted


class BuildsEnvs:
    """The base class of recipes. An env's function may return one in place of the env."""

    def build(self) -> UserEnv:
        raise NotImplementedError


def is_instance(source: object) -> bool:
    return not isinstance(source, type) and hasattr(type(source), "step")


def registration_of(name: str) -> Registration | ParallelId | MjlabTask:
    if is_mjlab_id(name):
        return MjlabTask(str(name))
    refuse_untrusted(name)
    module, _, env_id = name.rpartition(":")
    try:
        if module:
            importlib.import_module(module)
        if is_atari_id(env_id):
            import_extra("ale_py")
        if env_id not in gymnasium.registry and env_id.startswith(PETTINGZOO_FAMILIES):
            return ParallelId(name)
        if module and env_id in getattr(sys.modules.get("pettingzoo"), "parallel_registry", ()):
            return ParallelId(name)
        if env_id not in gymnasium.registry:
            # As gymnasium.make does, take the newest version if the id names none.
            versions = [s for s in gymnasium.registry.values() if s.id == f"{env_id}-v{s.version}"]
            env_id = max(versions, key=lambda spec: spec.version or 0).id if versions else env_id
        return portable(gymnasium.spec(env_id))
    except (gymnasium.error.Error, ImportError) as error:
        is_missing = isinstance(error, gymnasium.error.UnregisteredEnv) and not module
        hint = f" (if a package registers it, write PACKAGE:{name})" if is_missing else ""
        raise InputError(f"unknown env {name!r}: {error}{hint}") from None


def construct(source: EnvSource, kwargs: dict[str, Any], copies: bool = True) -> UserEnv:
    """Build an env from any source. Without `copies`, an instance is given itself."""
    refuse_untrusted(kwargs)
    source = registration_of(source) if isinstance(source, str) else source
    env = source if isinstance(source, BuildsEnvs) else _call(source, kwargs, copies)
    env = env.build() if isinstance(env, BuildsEnvs) else env
    if not is_instance(env):
        raise InputError(f"the env function must return an env, but it returned {env!r}")
    return env


def _call(source: EnvSource, kwargs: dict[str, Any], copies: bool) -> object:
    if isinstance(source, Registration):
        try:
            return gymnasium.make(source, **kwargs)
        except (TypeError, ValueError, AssertionError) as error:
            if not kwargs or isinstance(error, InputError):
                raise
            cause = str(error).split(" was raised from")[0]
            raise InputError(f"cannot make {source.id} with {kwargs}: {cause}") from error
    if is_instance(source):
        try:
            if copies:
                return copy_of(source)
            dumps(source)  # to refuse early what cannot be copied
            return source
        except Exception as error:
            raise InputError(
                f"this {type(source).__name__} cannot be copied with all that is set on it "
                f"({error}); pass a function that builds the env and sets it up instead"
            ) from error
    if source is None:
        raise InputError("the snapshot does not hold its env; name the env yourself")
    if not callable(source):
        raise InputError(not_an_env(source))
    if isinstance(source, type) and issubclass(source, EnvBatch):
        raise InputError(f"{source.__name__} is a vector env, and not one env; use make_vec_env")
    return source(**kwargs)


def not_an_env(source: object) -> str:
    return getattr(source, "message", None) or (  # a sealed entry of a snapshot explains itself
        "an env is a gymnasium id, a function that returns an env, an env, or the result of "
        f"make_env; this is a {type(source).__name__}"
    )
