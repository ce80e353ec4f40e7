"""What an env can be made from: an id, a function or an instance."""

import importlib
import sys
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration

from rlkit.checks import InputError, import_extra
from rlkit.envs.adapters.team import ParallelId
from rlkit.envs.atari import is_atari_id
from rlkit.envs.registry import PETTINGZOO_FAMILIES, portable
from rlkit.run.pickling import copy_of, dumps
from rlkit.run.trust import refuse_untrusted


def is_instance(source: Any) -> bool:
    return not isinstance(source, type) and hasattr(type(source), "step")


def registration_of(name: str) -> Any:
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


def construct(source: Any, kwargs: dict[str, Any], copies: bool = True) -> Any:
    """A new env, or whatever a function returns. Without `copies`, an instance is given itself."""
    refuse_untrusted(kwargs)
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
    return source(**kwargs)


def not_an_env(source: Any) -> str:
    return getattr(source, "message", None) or (  # a sealed entry of a snapshot explains itself
        "an env is a gymnasium id, a function that returns an env, an env, or the result of "
        f"make_env; this is a {type(source).__name__}"
    )
